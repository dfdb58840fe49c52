"""Biases, and products with a weight matrix."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import shape, static
from fusions.graph.nodes import attribute, constant, either_order, is_float, kind, made_by, operands, optional, tensor


@dataclass(frozen=True)
class Linear:
    """y = x @ matrix + bias"""

    x: ir.Value
    weight: ir.Value
    transposed: bool
    bias: np.ndarray
    nodes: tuple[ir.Node, ...]

    @property
    def dims(self) -> tuple[int, ...]:
        return (static(shape(self.weight)) or ())[:: -1 if self.transposed else 1]


def is_vector(value: ir.Value, beside: ir.Value) -> bool:
    """Whether it holds exactly one number for each column of `beside`, and would not add axes to it."""
    own, whole = static(shape(value)), shape(beside)
    return bool(own and whole and len(own) <= len(whole) and own[-1] == whole[-1] and set(own[:-1]) <= {1})


def split_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """x and the bias, if the value is x + bias with x [..., width] and the bias [width]. Else itself and None."""
    if node := made_by(value, "Add"):
        for x, bias in sorted(either_order(node), key=lambda pair: tensor(pair[1]) is None):
            if is_vector(bias, x):
                return x, bias
    return value, None


def recognise_linear(y: ir.Value) -> Linear | None:
    """y = x @ W + bias, by MatMul or Gemm. x is [..., rows], W a constant [rows, columns], the bias [columns]."""
    result, added = split_bias(y)
    node = made_by(result, "MatMul", "Gemm")
    if node is None or not is_float(y):
        return None
    x, weight = operands(node)[:2]
    if tensor(weight) is None or len(shape(weight) or ()) != 2 or len(shape(x) or ()) < 2:
        return None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    bias = np.zeros(static((shape(result) or ())[-1:]) or ())
    for vector in filter(None, (added, optional(node, 2) if kind(node) == "Gemm" else None)):
        if (data := constant(vector)) is None or not is_vector(vector, result):
            return None
        bias = bias + data.ravel()
    nodes = (node, *filter(None, [made_by(y, "Add")]))
    return Linear(x, weight, bool(attribute(node, "transB")), bias, nodes)
