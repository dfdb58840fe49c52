"""Runs convolutions channels-last, which is how tensor cores read them. `transpose` then removes what lies between."""

import onnx_ir as ir

from fusions.algebra.dims import shape, static
from fusions.catalog import Fusion
from fusions.graph.nodes import operands, optional, settings, tensor
from fusions.lower.builder import Builder
from fusions.report import Refusal

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def to_channels_last(conv: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """conv(x, filters) becomes to_first(NhwcConv(to_last(x), to_last(filters))).

    x is [batch, channel, height, width], which `to_last` makes [batch, height, width, channel].
    """
    x, filters = operands(conv)[:2]
    if not build.has("ms::NhwcConv") or len(dims := static(shape(filters)) or ()) != 4:
        return None
    build.require_float(x)
    if tensor(filters) is None:
        raise Refusal("its filters are not constants")
    moved = build.transpose(filters, TO_LAST)
    attributes = {"kernel_shape": dims[2:]} | settings(conv)
    y = build.op("ms::NhwcConv", build.transpose(x, TO_LAST), moved, optional(conv, 2), **attributes)
    return {conv.outputs[0]: build.transpose(y, TO_FIRST)}


CHANNELS_LAST = Fusion(
    "Two-dimensional convolutions in channels-last layout. CUDA only.",
    ("Conv",),
    to_channels_last,
    after=("batch_norm", "conv_pad", "fold_scale"),
)
