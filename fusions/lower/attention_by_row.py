"""Attention on packed tokens, as a Loop over the rows of the batch. Each row costs the square of its own length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import SHAPE, Shape, shape
from fusions.graph.nodes import BOOL, INT64, MS, dtype_of, kind, operands, optional, settings
from fusions.lower.builder import Builder

LEAST_OPSET, CARRIES_SEQUENCES = 11, 13
"""Before a Loop can carry a sequence, its pieces must be padded to one shape, which takes two more copies."""
_BIASES, _SCORES_BIAS, _PAST = 3, 5, 6
"""Places among MultiHeadAttention's inputs."""


class Rows(NamedTuple):
    """Where each row's real tokens lie among the packed ones, as [batch, 1]. `turns` is 0 if there are no tokens."""

    starts: ir.Value
    ends: ir.Value
    turns: ir.Value
    length: ir.Value
    """Of a padded row, as [1]."""
    real: ir.Value
    """The places of the packed tokens among the padded ones."""


def can_attend_by_row(node: ir.Node, tokens: Shape, build: Builder) -> bool:
    if kind(node) != "ms::MultiHeadAttention" or optional(node, _PAST) or len(node.outputs) > 1:
        return False
    given = [shape(optional(node, place)) or () for place in range(3)]
    bias = optional(node, _SCORES_BIAS)
    fits = bias is None or known(bias)[0] in (1, tokens[0])
    return build.opset >= LEAST_OPSET and fits and all(len(dims) == 3 and dims[:2] == tokens for dims in given)


def attend_by_row(attention: ir.Node, packed: Sequence[ir.Value], rows: Rows, build: Builder) -> ir.Value:
    """`packed` has Q, K and V, each as [1, real tokens, features]. So is the result."""
    dtype, width = dtype_of(packed[0]), known(operands(attention)[2])[2]
    assert isinstance(width, int)
    body, always = _Body(f"{attention.outputs[0].name}/by_row", build), build.constant(True, BOOL)
    piece, length = body.attend(attention, packed, rows)
    if build.opset >= CARRIES_SEQUENCES:
        # An empty first piece gives a batch of no rows its shape.
        nothing = build.op("SequenceConstruct", build.constant(np.empty((1, 0, width)), dtype))
        nothing.type = ir.SequenceType(ir.TensorType(dtype))
        pieces = build.op("Loop", rows.turns, always, nothing, body=body.appending(piece, nothing.type))
        pieces.type = nothing.type
        result = build.op("ConcatFromSequence", pieces, axis=1)
    else:
        pieces = build.op("Loop", rows.turns, always, body=body.stacking(piece, length, rows.length))
        pieces.type = ir.TensorType(dtype)
        result = build.op("Gather", build.op("Reshape", pieces, build.constant([-1, width], INT64)), rows.real)
    result.type = ir.TensorType(dtype)
    SHAPE.set(result, (*known(packed[0])[:2], width))
    return result


class _Body:
    def __init__(self, stem: str, build: Builder) -> None:
        self._stem, self._build = stem, build
        self._row = ir.Value(name=f"{stem}/row", type=ir.TensorType(INT64), shape=ir.Shape([]))
        goes_on = ir.Value(name=f"{stem}/goes_on", type=ir.TensorType(BOOL), shape=ir.Shape([]))
        self._graph = ir.Graph([self._row, goes_on], [], nodes=[], name="one_row")
        self._give(self._op("Identity", goes_on), goes_on.type)

    def attend(self, attention: ir.Node, packed: Sequence[ir.Value], rows: Rows) -> tuple[ir.Value, ir.Value]:
        """The row's result, and its length."""
        start, end = (self._op("Gather", bounds, self._row) for bounds in (rows.starts, rows.ends))
        inputs: list[ir.Value | None] = [self._op("Slice", x, start, end, self._integers(1)) for x in packed]
        inputs.append(optional(attention, _BIASES))
        length = self._op("Sub", end, start)
        if bias := optional(attention, _SCORES_BIAS):
            inputs += [None, self._corner(bias, length)]
        if inputs[-1] is None:  # onnxruntime can crash on a trailing empty input
            inputs.pop()
        piece = self._op("MultiHeadAttention", *inputs, domain=MS, **settings(attention))
        piece.type = packed[0].type
        return piece, length

    def appending(self, piece: ir.Value, pieces_type: ir.SequenceType) -> ir.Graph:
        self._graph.inputs.append(so_far := ir.Value(name=f"{self._stem}/so_far", type=pieces_type))
        self._give(self._op("SequenceInsert", so_far, piece), pieces_type)
        return self._graph

    def stacking(self, piece: ir.Value, length: ir.Value, padded_length: ir.Value) -> ir.Graph:
        missing = self._op("Sub", padded_length, length)
        pads = self._op("Concat", self._integers(0, 0, 0, 0), missing, self._integers(0), axis=0)
        self._give(self._op("Pad", piece, pads), piece.type)
        return self._graph

    def _give(self, output: ir.Value, type_: ir.TypeProtocol | None) -> None:
        output.type = type_
        self._graph.outputs.append(output)

    def _corner(self, bias: ir.Value, length: ir.Value) -> ir.Value:
        """This row's part of [batch or 1, heads or 1, length, length]."""
        zero, one = self._integers(0), self._integers(1)
        row = zero if known(bias)[0] == 1 else self._op("Add", zero, self._row)
        starts = self._op("Concat", row, zero, zero, axis=0)
        ends = self._op("Concat", self._op("Add", row, one), length, length, axis=0)
        return self._op("Slice", bias, starts, ends, self._integers(0, 2, 3))

    def _integers(self, *numbers: int) -> ir.Value:
        return self._build.constant(numbers, INT64)

    def _op(self, operator: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        result = ir.Value(name=f"{self._stem}/{len(self._graph)}")
        ir.node(operator, inputs, attributes, domain=domain, outputs=[result], graph=self._graph)
        return result
