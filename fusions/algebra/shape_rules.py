"""The output shapes of the operators through which onnx's own inference loses symbolic sizes.

A rule takes the node and the shape of its first input, and gives None for a size that it cannot tell.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from fusions.algebra.contents import Unknown, known, measured, parameter, permutation, reduced_axes, slices
from fusions.algebra.dims import (
    OPEN_END,
    Dim,
    Shape,
    broadcast,
    clamped,
    divide,
    floor_divide,
    least,
    minimum,
    nonnegative,
    product,
    shape,
    size,
    static,
    uncapped,
    unless_zero,
    vanishes_with,
)
from fusions.graph.nodes import ELEMENTWISE, RESHAPES, UNARY, attribute, kind, names, optional, tensor

Partial = Sequence[Dim | None]
_LAYERS = names("Einsum InstanceNormalization Softmax")
_BETWEEN_LAYERS = RESHAPES | names("Add Cast Concat Div Expand Gather Gemm MatMul Mul Slice Split Tile Transpose Where")
_REACH = 48


def _sizes(node: ir.Node, index: int) -> list[Any]:
    """A list of sizes given as an input; if they are computed from data, at least their number."""
    try:
        return parameter(node, "shape", index) or []
    except Unknown:
        if not (count := static(shape(node.inputs[index]))):
            raise
        return [size(f"{node.outputs[0].name}<{axis}>") for axis in range(count[0])]


def _reshape(node: ir.Node, x: Shape) -> Partial:
    target, copies = _sizes(node, 1), not attribute(node, "allowzero")
    asked = [x[axis] if copies and dim == 0 else dim for axis, dim in enumerate(target)]
    dims = list(asked)
    for axis, dim in enumerate(asked):
        # A size that turns out to be 0 or -1 has those numbers' special meanings.
        if not isinstance(dim, int) and dim not in x[axis : axis + 1] and least(dim) < 1:
            length = clamped(dim) if vanishes_with(product(x), clamped(dim)) else dim
            is_as_asked = not copies or axis >= len(x) or vanishes_with(x[axis], length)
            if not is_as_asked and vanishes_with(product(x), length):
                # The result is then empty, which takes a zero here unless another size may be one.
                is_as_asked = least(product(asked[:axis] + asked[axis + 1 :])) > 0 and -1 not in asked
                is_as_asked = is_as_asked or _serves_a_layer(node)
            if nonnegative(length):
                dims[axis] = length if is_as_asked else unless_zero(length, x[axis])
            else:
                dims[axis] = size(f"{target}[{axis}] of {x}")
    if -1 in dims:
        rest = floor_divide(product(x), -product(dims))
        cancels = divide(product(x), -product(dims)) is not None  # else it is only ever measured
        is_quotient = copies or not cancels or _zeros_cancel(x, dims) or _serves_a_layer(node)
        dims[dims.index(-1)] = rest if is_quotient else size(f"the rest of {x} as {target}")
    # A size that was cut short would leave too few elements, so in a run that succeeds it was not.
    uncut = list(map(uncapped, dims))
    return uncut if uncut != dims and product(uncut) == product(x) and least(product(x)) > 0 else dims


def _zeros_cancel(x: Shape, target: list[Dim]) -> bool:
    """With allowzero, onnxruntime works out a -1 beside a 0 from the sizes that are not 0."""
    own, asked = (Counter(dim for dim in dims if dim != -1 and least(dim) < 1) for dims in (x, target))
    return not asked or own == asked


def _serves_a_layer(reshape: ir.Node) -> bool:
    """Whether it lays out data for attention or a group norm. Its result is then taken to have the shape asked for.

    Where a size is 0, onnxruntime may give that result, which is empty either way, another axis's length instead.
    """
    found = [reshape]
    for node in found:
        if kind(node) in _LAYERS or (kind(node) == "MatMul" and all(tensor(x) is None for x in node.inputs)):
            return True
        if kind(node) in _BETWEEN_LAYERS and len(found) < _REACH:
            near = (*(x.producer() for x in node.inputs[:1] if x), *node.outputs[0].consumers())
            found += [other for other in near if other is not None and other not in found]
    return False


def _unsqueeze(node: ir.Node, x: Shape) -> Partial:
    axes = parameter(node, "axes", 1) or []
    dims = list(x)
    for axis in sorted(axis % (len(x) + len(axes)) for axis in axes):
        dims.insert(axis, 1)
    return dims


def _squeeze(node: ir.Node, x: Shape) -> Partial:
    if axes := parameter(node, "axes", 1):
        return [dim for axis, dim in enumerate(x) if axis not in axes and axis - len(x) not in axes]
    if static(x) is None:
        raise Unknown
    return [dim for dim in x if dim != 1]


def _flatten(node: ir.Node, x: Shape) -> Partial:
    axis = attribute(node, "axis", 1)
    return product(x[:axis]), product(x[axis:])


def _concat(node: ir.Node, x: Shape) -> Partial:
    shapes, joined = [known(value) for value in node.inputs], attribute(node, "axis") % len(x)
    # onnxruntime ignores the other axes of an empty input, so only one that is not empty vouches for them.
    columns = list(zip(*shapes, strict=True))
    differing = [axis for axis, sizes in enumerate(columns) if axis == joined or len(set(sizes)) > 1]
    filled = [dims for dims in shapes if all(least(dims[axis]) > 0 for axis in differing)]
    result: list[Dim | None] = [sum(sizes) if axis == joined else sizes[0] for axis, sizes in enumerate(columns)]
    for axis in set(differing) - {joined}:
        result[axis] = min((dims[axis] for dims in filled), key=_complexity, default=None)
    return result


def _complexity(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else len(repr(dim))


def _gather(node: ir.Node, x: Shape) -> Partial:
    axis = attribute(node, "axis", 0) % len(x)
    return x[:axis] + known(node.inputs[1]) + x[axis + 1 :]


def _slice(node: ir.Node, x: Shape) -> Partial:
    try:
        cuts = slices(node, len(x))
    except Unknown:
        axes = parameter(node, "axes", 3) or range(len(x))
        return [None if axis in axes or axis - len(x) in axes else dim for axis, dim in enumerate(x)]
    return [_slice_length(cuts[axis], dim) if axis in cuts else dim for axis, dim in enumerate(x)]


def _slice_length(cut: slice, dim: Dim) -> Dim | None:
    start, stop = cut.start, cut.stop
    if static((start, stop, cut.step)) and isinstance(dim, int):
        return len(range(dim)[cut]) if cut.step > 0 or start >= -dim else None
    if (start, cut.step) == (-1, -1) and isinstance(stop, int) and stop <= -OPEN_END:
        return dim  # reversed
    if cut.step != 1:
        return None
    start, stop = (dim + x if isinstance(x, int) and x < 0 and nonnegative(dim + x) else x for x in (start, stop))
    if isinstance(stop, int) and stop >= OPEN_END:
        stop = dim
    name = f"({dim})[{start}:{stop}]"
    if stop == dim and not isinstance(start, int) and (least(-start) > 0 or -start == dim):  # the last 0 would be all
        return _shorter(-start, dim, name)
    if nonnegative(start) and (stop == dim or (isinstance(stop, int) and stop < 0)):
        return clamped((dim if stop == dim else dim + stop) - start)
    if not (nonnegative(start) and nonnegative(stop - start)):
        return size(name)
    if nonnegative(dim - stop):
        return stop - start
    # A fixed length may well be cut down to 1 and broadcast, so it is not treated as that length.
    if isinstance(stop - start, int) or not isinstance(dim, int) or dim < 2 or nonnegative(start + 1 - dim):
        return size(name)
    return _shorter(stop, dim, name) if start == 0 else size(name, "capped", stop - start, dim - start)


def _shorter(a: Dim, b: Dim, otherwise: str) -> Dim:
    return size(otherwise) if (found := minimum(a, b)) is None else found


def _matmul(node: ir.Node, a: Shape) -> Partial:
    b = known(node.inputs[1])
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def _gemm(node: ir.Node, a: Shape) -> Partial:
    return a[attribute(node, "transA", 0)], known(node.inputs[1])[1 - attribute(node, "transB", 0)]


def _reduce(node: ir.Node, x: Shape) -> Partial:
    axes, keep = reduced_axes(node, len(x)), attribute(node, "keepdims", 1)
    return [1 if axis in axes else dim for axis, dim in enumerate(x) if keep or axis not in axes]


def _range(node: ir.Node, _: Shape) -> Partial:
    start, limit, step = ((parameter(node, "", index) or [None])[0] for index in range(3))
    if static((start, limit, step)):
        return [len(range(start, limit, step))]
    if isinstance(step, float):
        raise Unknown
    return [clamped(limit - start) if step == 1 else None]


def _window(node: ir.Node, x: Shape) -> Partial:
    """Convolution and pooling."""
    filters = known(node.inputs[1]) if node.op_type.endswith("Conv") else ()
    kernel = attribute(node, "kernel_shape") or filters[slice(1, 3) if node.domain else slice(2, None)]
    rank, auto_pad = len(kernel), attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    if attribute(node, "ceil_mode"):
        sides = zip(x[2:], kernel, strides, dilations, pads, pads[rank:], strict=False)
        return *x[:2], *(_windows_rounded_up(*side) if auto_pad == "NOTSET" else None for side in sides)
    spatial = []
    for axis, dim in enumerate(x[2:]):
        reach = dilations[axis] * (kernel[axis] - 1) - pads[axis] - pads[rank + axis]
        span = dim - 1 - (0 if auto_pad.startswith("SAME") else reach)
        # onnxruntime lets a pooling window be larger than the image, and then rounds the other way.
        uncertain = not filters and strides[axis] > 1 and not nonnegative(span)
        spatial.append(size(f"({span})/{strides[axis]}+1") if uncertain else floor_divide(span, strides[axis]) + 1)
    return x[0], filters[0] if filters else x[1], *spatial


def _windows_rounded_up(length: Dim, kernel: int, stride: int, dilation: int, before: int, after: int) -> int | None:
    """onnxruntime drops a last window that starts in the padding, which onnx counts before opset 22."""
    if not isinstance(length, int) or (span := length + before + after - dilation * (kernel - 1) - 1) < 0:
        return None
    last = -(-span // stride)
    return last + (last * stride < length + before)


def _channels_last(node: ir.Node, x: Shape) -> Partial:
    batch, channels, *sides = _window(node, (x[0], x[3], x[1], x[2]))
    return batch, *sides, channels


def _resize(node: ir.Node, x: Shape) -> Partial:
    if attribute(node, "axes") or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Unknown
    if optional(node, 3) is not None:
        return _sizes(node, 3)
    scales = parameter(node, "scales", len(node.inputs) - 1) or []
    if not all(scale.is_integer() for scale in scales):
        raise Unknown
    return [dim * int(scale) for dim, scale in zip(x, scales, strict=True)]


def _pad(node: ir.Node, x: Shape) -> Partial:
    pads = parameter(node, "pads", 1) or []
    if optional(node, 3) is not None:
        raise Unknown
    return [dim + pads[axis] + pads[len(x) + axis] for axis, dim in enumerate(x)]


def _projected(node: ir.Node, x: Shape) -> Partial:
    return x[0], x[1], attribute(node, "qkv_hidden_sizes", [floor_divide(known(node.inputs[1])[1], 3)])[-1]


def _attended(node: ir.Node, query: Shape) -> Partial:
    if len(query) == 5:
        return query[0], query[1], query[2] * query[4]
    value = known(node.inputs[2])
    return query[0], query[1], value[2] if len(value) == 3 else value[1] * value[3]


_KEEP_SHAPE = UNARY | names(
    "BatchNormalization CastLike CumSum Dropout GroupNormalization InstanceNormalization LayerNormalization LogSoftmax "
    "RMSNormalization ScatterElements ScatterND SimplifiedLayerNormalization Softmax Trilu ms::BiasAdd ms::BiasGelu "
    "ms::FastGelu ms::GroupNorm ms::RotaryEmbedding"
)
# Fused operators with several outputs: (the input that gives the type, the outputs that are alike, their shape)
FUSED: dict[str, tuple[int, tuple[int, ...], Callable[[ir.Node, Shape], Partial]]] = {
    "ms::Attention": (0, (0,), _projected),
    "ms::EmbedLayerNormalization": (2, (0, 2), lambda node, ids: (*ids, known(node.inputs[2])[1])),
    "ms::MultiHeadAttention": (0, (0,), _attended),
    "ms::SkipGroupNorm": (0, (0, 1), lambda _, x: x),
    "ms::SkipLayerNormalization": (0, (0, 3), lambda _, x: x),
    "ms::SkipSimplifiedLayerNormalization": (0, (0, 3), lambda _, x: x),
}
RULES: dict[str, Callable[[ir.Node, Shape], Partial]] = {
    **dict.fromkeys(ELEMENTWISE, lambda node, _: broadcast(*map(known, node.inputs))),
    **dict.fromkeys(_KEEP_SHAPE, lambda _, x: x),
    **dict.fromkeys(names("ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"), _reduce),
    **dict.fromkeys(names("AveragePool Conv MaxPool"), _window),
    "Concat": _concat,
    "ConstantOfShape": lambda node, _: _sizes(node, 0),
    "Expand": lambda node, x: broadcast(x, tuple(_sizes(node, 1))),
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "ms::NhwcConv": _channels_last,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": lambda node, x: [len(measured(node, x))],
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": lambda node, x: [dim * times for dim, times in zip(x, _sizes(node, 1), strict=True)],
    "Transpose": lambda node, x: [x[axis] for axis in permutation(node)],
    "Unsqueeze": _unsqueeze,
}
