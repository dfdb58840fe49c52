"""silu(group_norm(x + skip + bias)) on CUDA, channels last, with or without the SiLU and the sum.

The kernel's variance is mean(x²) - mean(x)², in float32 and not clamped. Where the mean dwarfs the spread, that is
noise, or negative and so NaN. Data that may be like that is centred first, which changes no group norm.
"""

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import floor_divide, shape
from fusions.catalog import Fusion
from fusions.graph.nodes import FLOAT, constant, either_order, kind, made_by, only_reader, operands, optional, settings
from fusions.lower.builder import Builder
from fusions.lower.channels_last import TO_FIRST, TO_LAST
from fusions.recognise.activations import recognise_swish
from fusions.recognise.group_norm import may_share_an_offset, recognise_group_norm
from fusions.recognise.linear import split_bias
from fusions.report import Refusal


def fuse_group_norm(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """silu(group_norm(x)), with or without the SiLU, becomes to_first(GroupNorm(to_last(x), scale, shift)).

    x is [batch, channel, height, width], and the scale and the shift are [channel].
    """
    if (norm := recognise_group_norm(anchor)) is None:
        return None
    largest = build.require("ms::GroupNorm").largest_group
    build.require_float(norm.x)
    group_size = norm.scale.size // norm.groups
    if len(known(norm.x)) != 4 or group_size % 2 or group_size > largest:
        raise Refusal(f"the kernel takes rank 4, with an even number of channels in a group, up to {largest}")
    y, readers = norm.y, norm.y.consumers()
    for swish in (recognise_swish(node) for node in readers if kind(node) == "Sigmoid"):
        if swish and swish.x is norm.y and swish.alpha == 1 and len(readers) == 2 and swish.y.producer() in readers:
            y = swish.y
    x = build.transpose(norm.x, TO_LAST)
    if may_share_an_offset(norm):
        x = _centred(x, norm.groups, build)
    inputs = x, build.constant(norm.scale, FLOAT), build.constant(norm.shift, FLOAT)
    result = build.op("ms::GroupNorm", *inputs, groups=norm.groups, epsilon=norm.epsilon, activation=int(y != norm.y))
    return {y: build.transpose(result, TO_FIRST)}


def _centred(x: ir.Value, groups: int, build: Builder) -> ir.Value:
    *lead, channels = known(x)
    grouped = build.reshape(x, (*lead, groups, floor_divide(channels, groups)))
    return build.reshape(build.op("Sub", grouped, build.op("ReduceMean", grouped, axes=[1, 2, 4])), known(x))


def fuse_skip_group_norm(norm: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """GroupNorm(x + skip + bias) becomes SkipGroupNorm(x, skip, bias), which can also return the sum.

    x is [batch, height, width, channel], the skip is that or [batch, 1, 1, channel], and the bias is [channel].
    """
    total, scale, shift = operands(norm)
    if (add := made_by(total, "Add")) is None or not settings(norm).get("channels_last", 1):
        return None
    build.require("ms::SkipGroupNorm")
    dims = known(total)
    for x, skip in either_order(add):
        if shape(x) == dims and shape(skip) in (dims, (dims[0], 1, 1, dims[3])):
            x, skip, bias = _take_biases(x, skip, build)
            if shape(skip) != dims:
                skip = build.reshape(skip, (dims[0], dims[3]))
            inputs = [x, scale, shift, skip, bias]
            return build.norm_of_sum("ms::SkipGroupNorm", inputs, norm.outputs[0], total, 1, **settings(norm))
    raise Refusal("the addends are not shown to have the same shape, or one row for each image")


def _take_biases(x: ir.Value, skip: ir.Value, build: Builder) -> tuple[ir.Value, ir.Value, ir.Value | None]:
    """cuDNN adds a convolution's bias with a kernel of its own, while SkipGroupNorm adds one for nothing."""
    addends, total = [], None
    for value in (x, skip):
        rest, bias = split_bias(value)
        if (conv := made_by(value, "ms::NhwcConv")) and (bias := optional(conv, 2)):
            (rest,) = build.copy(conv, conv.inputs[:2])
        if bias is None or constant(bias) is None or only_reader(value) is None:
            rest = value
        else:
            bias = build.reshape(bias, known(x)[-1:])
            total = bias if total is None else build.op("Add", total, bias)
        addends.append(rest)
    return addends[0], addends[1], total


GROUP_NORM = Fusion(
    "Group norm, with the SiLU after it. CUDA only.", ("InstanceNormalization", "GroupNormalization"), fuse_group_norm
)
SKIP_GROUP_NORM = Fusion(
    "A residual sum or a time embedding, the convolutions' biases, and the group norm after them. CUDA only.",
    ("ms::GroupNorm",),
    fuse_skip_group_norm,
    after=("group_norm", "transpose"),
)
