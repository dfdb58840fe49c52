"""Which nodes may be quantized, and what the recipe says about each."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.calibration import Arrays, file_of, label
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import FLOAT, kind, tensor, walk
from fusions.graph.weights import row_blocks
from fusions.lower.builder import Builder
from fusions.passes.whole_numbers import handling_whole_numbers
from fusions.recipe import Recipe
from fusions.report import Report

INT8, UINT8 = ir.DataType.INT8, ir.DataType.UINT8


class Quantized(NamedTuple):
    """The real numbers are (whole - zero) * step."""

    whole: ir.Value
    step: ir.Value
    zero: ir.Value

    @classmethod
    def of(cls, x: ir.Value, step: ir.Value, zero: ir.Value, build: Builder) -> Quantized:
        if build.opset < 10:  # There is no QuantizeLinear. Callers keep x within the range, and Cast truncates.
            levels = build.op("Add", build.op("Div", x, step), build.op("Add", build.cast(zero, FLOAT), 0.5))
            return cls(build.cast(levels, UINT8), step, zero)
        return cls(typed(build.op("QuantizeLinear", x, step, zero), UINT8), step, zero)

    def real(self, build: Builder) -> ir.Value:
        return typed(build.op("DequantizeLinear", *self), FLOAT)


class Plan:
    def __init__(self, model: ir.Model, recipe: Recipe, report: Report) -> None:
        self._graph, self._recipe, self._report = model.graph, recipe, report
        self._schemes, self._kept = dict(recipe.schemes or ()), set(recipe.keep_fp32)
        self._exact = handling_whole_numbers(model.graph)

    def nodes(self, *kinds: str) -> list[ir.Node]:
        """In order, without those that carry whole numbers or that the recipe keeps."""
        found = (node for node in walk(self._graph) if kind(node) in kinds)
        return [node for node in found if node not in self._exact and id_of(node) not in self._kept]

    def scheme(self, role: str, *nodes: ir.Node) -> str | None:
        """The scheme for a layer. A survey has none, and labels the nodes that a calibration can watch instead."""
        if self._recipe.schemes == () and nodes[0].graph is self._graph:
            for place, node in enumerate(nodes):
                node.doc_string = label(role, id_of(nodes[0]), place)
        return self._schemes.get(id_of(nodes[0]))

    def fitted(self, node: ir.Node, scheme: str) -> Arrays:
        assert self._recipe.calibration is not None
        with np.load(Path(self._recipe.calibration, file_of(id_of(node), scheme))) as archive:
            return dict(archive)

    def replace(self, node: ir.Node, result: ir.Value, last: ir.Node | None = None) -> None:
        """`last` is a node after it whose work the result includes."""
        self._report.lowered.append(id_of(node))
        redirect((last or node).outputs[0], result)
        remove_unused([last or node])


def id_of(node: ir.Node) -> str:
    return str(node.outputs[0].name)


def is_weight(value: ir.Value, rank: int, dtypes: Container[ir.DataType] = (FLOAT,)) -> bool:
    """Whether it is a constant of that rank, of finite numbers."""
    data = tensor(value)
    if data is None or data.dtype not in dtypes or len(data.shape) != rank or not data.size:
        return False
    return all(np.isfinite(rows).all() for rows in row_blocks(data))


def typed(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """State a type that inference may not know, and that the emitter would take from the first input."""
    value.type = ir.TensorType(dtype)
    return value
