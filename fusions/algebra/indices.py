"""Asks what an integer or boolean tensor holds at a symbolic index, by pushing the index back through the graph.

Exporters build even plain padding from Range, comparisons and GatherND. Read this way, such a mask is a
formula like `key <= query and mask[batch, key] != 0`.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, content, fill_of, known, parameter, permutation, slices
from fusions.algebra.dims import Dim, Shape, matches, nonnegative, product, static, without_ones
from fusions.algebra.poly import Atom, atom, terms_of
from fusions.algebra.ties import is_alias
from fusions.graph.nodes import (
    BOOL,
    FLOAT,
    INT32,
    INT64,
    RESHAPES,
    attribute,
    either_order,
    kind,
    made_by,
    operands,
    scalar,
)

Index = tuple[Dim, ...]
MAX_STEPS = 200


class Position(Atom):
    """A place along one axis of the tensor that is being read."""


@dataclass(frozen=True)
class Lookup:
    """Holds where `(source[index] == number) == equal`."""

    source: ir.Value
    index: Index
    number: float
    equal: bool
    dims: Shape = ()
    """The part of the source that is read, where a reader has worked that out."""
    is_flat: bool = False
    """Whether it is read as one long row, so that an index past the end of a row runs on into the next."""


@dataclass(frozen=True)
class AtLeastZero:
    formula: Dim


Condition = Lookup | AtLeastZero


class Indices:
    """A reader for tensors of one shape. `index` has an atom for each axis, or 0 where the axis has size 1."""

    def __init__(self, dims: Shape) -> None:
        self.index: Index = tuple(0 if dim == 1 else atom(Position(f"@{axis}")) for axis, dim in enumerate(dims))
        self._extents = {position: dim for position, dim in zip(self.index, dims, strict=True) if dim != 1}
        self._steps, self._read_flat = 0, set[ir.Value]()

    def number(self, value: ir.Value, index: Index) -> Any:
        """The integer at the index, as a polynomial in the index's atoms and the model's sizes."""
        value, index = self._origin(value, index)
        if value.dtype not in (INT64, INT32, BOOL):
            raise Unknown
        if (data := content(value)) is not None:
            return _regular_entry(data, index)
        node = value.producer()
        match kind(node) if node else None, node:
            case "ConstantOfShape", ir.Node() as node:
                return int(fill_of(node))
            case "Range", ir.Node() as node:
                start, step = ((parameter(node, "", place) or [])[0] for place in (0, 2))
                return start + index[0] * step
            case ("Add" | "Sub" | "Mul") as name, ir.Node() as node:
                a, b = (self._operand_number(node, place, index) for place in (0, 1))
                return a + b if name == "Add" else a - b if name == "Sub" else a * b
        raise Unknown

    def conditions(self, value: ir.Value, index: Index, truth: bool) -> list[Condition]:
        """What must all hold for the element at the index to be nonzero (or zero, if `truth` is false)."""
        value, index = self._origin(value, index)
        node = value.producer()
        name = kind(node) if node else ""
        if node is None:
            return self._compared(value, index, 0, not truth)
        if name in ("Not", "Cast") and (name == "Not" or value.dtype == BOOL):
            return self.conditions(operands(node)[0], index, truth == (name == "Cast"))
        if name == ("And" if truth else "Or"):
            return [c for x in operands(node) for c in self.conditions(x, _narrowed(index, x, value), truth)]
        if name in ("Equal", "Sub"):
            for x, other in either_order(node):
                if (number := scalar(other)) is not None:
                    return self._compared(x, _narrowed(index, x, value), number, truth == (name == "Equal"))
        if name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            a, b = (self._operand_number(node, place, index) for place in (0, 1))
            margin = (a - b if name.startswith("Greater") else b - a) - (not name.endswith("Equal"))
            return _at_least_zero(margin if truth else -margin - 1)
        if name == "Trilu":
            if self.conditions(operands(node)[0], index, True):
                raise Unknown
            diagonal = (parameter(node, "", 1) or [0])[0]
            margin = (index[-1] - index[-2] - diagonal) * (1 if attribute(node, "upper", 1) else -1)
            return _at_least_zero(margin if truth else -margin - 1)
        return self._compared(value, index, 0, not truth)

    def _compared(self, value: ir.Value, index: Index, number: float, equal: bool) -> list[Condition]:
        value, index = self._origin(value, index)
        filled, data = made_by(value, "ConstantOfShape"), content(value)
        everywhere = np.array(fill_of(filled)) if filled else data
        if everywhere is not None and everywhere.dtype != object and ((everywhere == number) == equal).all():
            return []
        if value.dtype == BOOL and number == 1:
            number, equal = 0, not equal
        if number == 0 and made_by(value, "Trilu", "Not", "Or" if equal else "And"):
            return self.conditions(value, index, not equal)
        if number == 0 and (made_by(value, "Equal") or (value.dtype == BOOL and made_by(value, "Cast"))):
            return self.conditions(value, index, not equal)
        if value.dtype is None or np.array(number).astype(value.dtype.numpy()) != number:
            raise Unknown
        return [Lookup(value, index, number, equal, is_flat=_input_behind(value) in self._read_flat)]

    def _operand_number(self, node: ir.Node, place: int, index: Index) -> Any:
        operand = operands(node)[place]
        return self.number(operand, _narrowed(index, operand, node.outputs[0]))

    def _origin(self, value: ir.Value, index: Index) -> tuple[ir.Value, Index]:
        """Step back through the operators that only move an element."""
        while True:
            self._steps += 1
            if self._steps > MAX_STEPS:
                raise Unknown
            node = value.producer()
            if node is None or content(value) is not None or (step := self._step_back(node, value, index)) is None:
                return value, index
            value, index = step

    def _step_back(self, node: ir.Node, value: ir.Value, index: Index) -> tuple[ir.Value, Index] | None:
        name = kind(node)
        source = operands(node)[0] if node.inputs else value
        if name in RESHAPES:
            while earlier := made_by(source, *RESHAPES):
                source = operands(earlier)[0]
            try:
                return source, self._reshaped(index, known(value), known(source), operator.eq)
            except Unknown:
                if (given := _input_behind(source)) is None:
                    return None
            with suppress(Unknown):
                place = self._reshaped(index, known(value), known(source), _may_be_equal)
                self._read_flat.add(given)
                return source, place
            return None
        match name:
            case "Identity" if not (is_alias(node) and source.is_graph_input()):
                return source, index
            case "Cast" if value.dtype in (INT64, INT32, FLOAT) and source.dtype in (INT64, INT32, BOOL):
                return source, index
            case "Expand":
                return source, _narrowed(index, source, value)
            case "Transpose":
                return source, tuple(index[axis] for axis in np.argsort(permutation(node)))
            case "Slice":
                cuts = slices(node, len(index))
                if all(cut.step == 1 and nonnegative(cut.start) for cut in cuts.values()):
                    return source, tuple(i + cuts[axis].start if axis in cuts else i for axis, i in enumerate(index))
            case "Concat" if isinstance(place := index[axis := attribute(node, "axis") % len(index)], int):
                if all(known(part)[axis] == 1 for part in operands(node)):
                    return operands(node)[place], (*index[:axis], 0, *index[axis + 1 :])
            case "Gather" | "GatherElements" | "GatherND" if not attribute(node, "batch_dims"):
                return source, self._gathered(node, index)
        return None

    def _gathered(self, node: ir.Node, index: Index) -> Index:
        source, positions = operands(node)
        rank, axis = len(known(positions)), attribute(node, "axis", 0) % len(known(source))
        if node.op_type == "GatherND":
            if not isinstance(depth := known(positions)[-1], int):
                raise Unknown
            found = (*(self.number(positions, (*index[: rank - 1], i)) for i in range(depth)), *index[rank - 1 :])
        elif node.op_type == "Gather":
            found = (*index[:axis], self.number(positions, index[axis : axis + rank]), *index[axis + rank :])
        else:
            found = (*index[:axis], self.number(positions, index), *index[axis + 1 :])
        if not all(map(nonnegative, found)):
            raise Unknown
        return found

    def _reshaped(self, index: Index, dims: Shape, source: Shape, fits: Callable[[Dim, Dim], bool]) -> Index:
        if without_ones(dims) == without_ones(source):
            moving = iter(position for position, dim in zip(index, dims, strict=True) if dim != 1)
            return tuple(0 if dim == 1 else next(moving) for dim in source)
        rest = sum(position * product(dims[axis + 1 :]) for axis, position in enumerate(index))
        found: list[Dim] = []
        for axis, dim in enumerate(source):
            stride = product(source[axis + 1 :])
            fitting = (p for p, extent in self._extents.items() if fits(extent, dim))
            found.append(next((p for p in fitting if terms_of(p * stride).items() <= terms_of(rest).items()), 0))
            rest -= found[-1] * stride
        if rest != 0:
            raise Unknown
        return tuple(found)


def _input_behind(value: ir.Value) -> ir.Value | None:
    """The graph input of which the value is only a cast or a test."""
    while node := made_by(value, "Cast", "Not", "Equal"):
        if kind(node) == "Equal" and scalar(node.inputs[1]) is None:
            return None
        value = operands(node)[0]
    return value if value.is_graph_input() else None


def _may_be_equal(a: Dim, b: Dim) -> bool:
    return a == b or not (isinstance(a, int) or isinstance(b, int))


def _narrowed(index: Index, operand: ir.Value, result: ir.Value) -> Index:
    """The index into an operand that was broadcast to the result."""
    own, whole = known(operand), known(result)
    pairs = list(zip(own, whole[len(whole) - len(own) :], index[len(whole) - len(own) :], strict=True))
    if not all(dim == 1 or matches(dim, full) for dim, full, _ in pairs):
        raise Unknown
    return tuple(0 if dim == 1 else position for dim, _, position in pairs)


def _regular_entry(data: np.ndarray, index: Index) -> Any:
    """An entry of a table that is the same everywhere, or that counts along one axis."""
    if data.size == 0:
        raise Unknown
    if (place := static(index)) is not None:
        return data.item(place)
    first = data.flat[0]
    if data.dtype != object and (data == first).all():
        return int(first)
    if data.dtype != object and data.size in data.shape and (np.diff(data.ravel()) == 1).all():
        return int(first) + index[data.shape.index(data.size)]
    raise Unknown


def _at_least_zero(formula: Dim) -> list[Condition]:
    return [] if nonnegative(formula) else [AtLeastZero(formula)]
