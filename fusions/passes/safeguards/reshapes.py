"""Below opset 14 a Reshape can ask for a size of 0 only as its one -1, which cannot stand beside another 0.

So where several sizes may be 0 at once, the Reshape makes one of them, and an Expand makes the others from ones.
That is a copy, which is why it waits until the fusions have cancelled what Reshapes they can.
"""

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import INT64, kind, operands, optional, walk
from fusions.lower.builder import Builder
from fusions.lower.facts import SIZES_WITH_ZEROS


def allow_several_zeros(model: ir.Model, build: Builder) -> None:
    for reshape in [node for node in walk(model.graph) if kind(node) == "Reshape"]:
        if (target := optional(reshape, 1)) is not None and (sizes := SIZES_WITH_ZEROS.of(target)) is not None:
            build.begin(reshape, "zeros")
            dims = known(reshape.outputs[0])
            with_ones = build.op("Reshape", operands(reshape)[0], _with_one_zero(sizes, len(dims), build))
            redirect(reshape.outputs[0], build.op("Expand", with_ones, sizes, dims=dims))
            remove_unused([reshape])
            build.end()


def _with_one_zero(sizes: ir.Value, rank: int, build: Builder) -> ir.Value:
    """-1 for the first of the smallest sizes, and 1 for any other that is 0."""
    order = build.op("Add", build.op("Mul", sizes, rank), build.constant(range(rank), INT64))
    is_first = build.op("Equal", order, build.op("ReduceMin", order, axes=[0]))
    return build.op("Where", is_first, -1, build.op("Where", build.op("Equal", sizes, 0), 1, sizes))
