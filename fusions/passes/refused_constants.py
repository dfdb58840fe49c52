"""Mends the inputs that onnxruntime takes if they are computed, and refuses or gets wrong as constants."""

import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import INT32, INT64, attribute, constant, dtype_of, kind, operands, walk
from fusions.lower.builder import Builder


def mend_refused_constants(model: ir.Model, build: Builder) -> None:
    for node in list(walk(model.graph)):
        if kind(node) == "Range":
            _make_bounds_scalar(node, build)
        elif kind(node) == "Reshape" and attribute(node, "allowzero"):
            _hide_ambiguous_target(node, build)
        elif kind(node) == "Div" and node.outputs[0].dtype in (INT32, INT64):
            _hide_reciprocal(node, build)


def _make_bounds_scalar(node: ir.Node, build: Builder) -> None:
    build.begin(node, "scalar")
    for index, bound in enumerate(operands(node)):
        if shape(bound) == (1,):
            node.replace_input_with(index, build.op("Squeeze", bound, axes=[0]))


def _hide_ambiguous_target(node: ir.Node, build: Builder) -> None:
    """A -1 beside a 0. The tensor is empty, so adding its size changes nothing."""
    x, target = operands(node)
    if (sizes := constant(target)) is not None and 0 in sizes and -1 in sizes:
        build.begin(node, "hidden")
        (zero,) = build.node("Size", [x], {})
        node.replace_input_with(1, build.node("Add", [target, zero], {})[0])


def _hide_reciprocal(node: ir.Node, build: Builder) -> None:
    """onnxruntime turns 1 / x * y into y / x, even for whole numbers."""
    one, x = operands(node)
    if (data := constant(one)) is not None and data.size == 1 and data.item() == 1:
        build.begin(node, "negated")
        (quotient,) = build.node("Div", [build.constant(-data, dtype_of(one)), x], {})
        redirect(node.outputs[0], build.node("Neg", [quotient], {})[0])
        remove_unused([node])
