"""Keeps a quantized product from returning finite values for a token that holds a NaN or an infinity.

The kernels take a token's scale from maximum reductions, which skip a NaN unless every element is NaN. A token whose
features are all NaN therefore needs no check, and `find_uniform_values` proves that for most inputs of a transformer.
"""

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.graph.nodes import RESHAPES, attribute, constant, dtype_of, kind, made_by, names, operands, tensor, walk
from fusions.graph.weights import row_blocks
from fusions.lower.builder import Builder

MAX_CONSTANT_MAGNITUDE = 1e6
"""A larger constant could make a normalized activation overflow."""

_LAYER_NORMS = {"LayerNormalization": 1, "ms::SkipLayerNormalization": 2}
_RMS_NORMS = {"RMSNormalization": 1, "SimplifiedLayerNormalization": 1}
"""Each operator with the index of its first parameter input."""
_SUMS = names("Add Sub Sum")
_ROW_WISE = _SUMS | names("Gelu Identity Mul Relu Sigmoid Split Tanh ms::BiasGelu ms::FastGelu ms::Gelu ms::QuickGelu")


def find_uniform_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values of a sorted `graph` whose every row (last axis) is bounded or entirely NaN, for any input."""
    uniform: set[ir.Value] = set()
    unbounded: set[ir.Value] = set()  # Like `uniform`, except that elements may overflow to infinity.

    def is_uniform(value: ir.Value | None) -> bool:
        return value is None or value in uniform or _is_bounded_constant(value)

    for node in walk(graph):
        operator, inputs = kind(node), operands(node)
        if operator in _LAYER_NORMS or operator in _RMS_NORMS:
            # A mean spreads an infinity over its row as NaN; an RMS norm does not. A residual connection around the
            # RMS norm carries the infinity on, to a norm that has none and whose consumers are checked.
            has_residual = inputs[0] in unbounded and any(kind(user) in _SUMS for user in inputs[0].consumers())
            parameters = inputs[(_LAYER_NORMS | _RMS_NORMS)[operator] :]
            if (operator in _LAYER_NORMS or has_residual or is_uniform(inputs[0])) and all(map(is_uniform, parameters)):
                uniform.add(node.outputs[0])
        elif operator in ("MatMul", "Gemm") and _is_linear_layer(node) and all(map(is_uniform, inputs[2:])):
            (uniform if all(map(is_uniform, inputs[:2])) else unbounded).update(node.outputs)
        elif operator in _ROW_WISE:
            data = inputs[:1] if operator == "Split" else inputs
            if all(map(is_uniform, data)):
                uniform.update(node.outputs)
            elif operator in _SUMS and all(value in unbounded or is_uniform(value) for value in data):
                unbounded.update(node.outputs)
        elif _selects_within_rows(node) and is_uniform(inputs[0]):
            uniform.update(node.outputs)
    return uniform


def is_nonnegative(x: ir.Value) -> bool:
    """Whether every element of `x` is at least 0, or NaN."""
    while producer := made_by(x, "MaxPool", "Transpose", *RESHAPES):
        x = operands(producer)[0]
    return made_by(x, "Relu") is not None


def add_nan_to_nonfinite_rows(target: ir.Value, x: ir.Value, feature_count: int, build: Builder) -> ir.Value:
    """Return `target` + 0 for each finite row of `x` [..., feature_count], and NaN for each other row."""
    # onnxruntime packs a 2-D constant to 16 columns, which takes twice as long as a matrix-vector product.
    batch_axes = (1,) if len(shape(x) or ()) > 2 else ()
    zeros = build.constant(np.zeros((*batch_axes, feature_count, 1)), dtype_of(x))
    # onnxruntime would fuse an Add into a Gemm, whose bias cannot be wider than its result.
    return build.op("Sum", target, build.op("MatMul", x, zeros), dims=shape(target))


def _is_linear_layer(node: ir.Node) -> bool:
    return tensor(operands(node)[1]) is not None and not attribute(node, "transA", 0)


def _selects_within_rows(node: ir.Node) -> bool:
    """Whether each output row holds elements of one input row only."""
    if kind(node) == "Gather":
        rank = len(shape(operands(node)[0]) or ())
        return rank > 1 and attribute(node, "axis", 0) % rank != rank - 1
    if kind(node) not in RESHAPES:
        return kind(node) == "Slice"
    before, after = shape(operands(node)[0]), shape(node.outputs[0])
    return bool(before and after and isinstance(before[-1], int) and before[-1] == after[-1])


def _is_bounded_constant(value: ir.Value) -> bool:
    if (data := tensor(value)) is None or not data.dtype.is_floating_point() or data.dtype.bitwidth < 16:
        return False
    blocks = row_blocks(data) if (small := constant(value)) is None else [small]
    return all(float(np.abs(block).max(initial=0)) <= MAX_CONSTANT_MAGNITUDE for block in blocks)
