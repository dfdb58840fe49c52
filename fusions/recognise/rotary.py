"""Rotary embeddings: each pair of columns (a, b) becomes (a cos - b sin, b cos + a sin).

Spellings differ in how they slice, negate and join. So the last axis is worked out column by column, with a
polynomial in each, and the result is compared with that formula.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.algebra.columns import FOLLOWED, equal_columns, moved, moving
from fusions.algebra.contents import Unknown, fixed, known
from fusions.algebra.dims import Shape, broadcast, padded, product, shape, static
from fusions.algebra.poly import Atom, Poly, atom, terms_of
from fusions.graph.nodes import PICKS, attribute, kind, made_by, only_reader, operands, scalar
from fusions.report import Refusal

_MAX_STEPS = 8


@dataclass(frozen=True)
class Table:
    """The columns of a tensor that hold the cosine, or the sine, of each pair."""

    value: ir.Value
    dims: Shape
    """Its shape, at rank 4."""
    columns: tuple[int, ...]


@dataclass(frozen=True)
class Rotary:
    """The first `2 * len(cos.columns)` columns of x are rotated, and any others pass through."""

    x: ir.Value
    y: ir.Value
    cos: Table
    sin: Table
    interleaved: bool


@dataclass(frozen=True, eq=False, repr=False)
class _Column(Atom):
    """One column of a table, or of x if there is no table."""

    table: ir.Value | None
    index: int


class _Turn(NamedTuple):
    """The two table columns that give one column of the result."""

    cos: _Column
    sin: _Column


def recognise_rotary(anchor: ir.Node) -> Rotary | None:
    """y[a], y[b] = x[a] cos - x[b] sin, x[b] cos + x[a] sin, for the pairs (j, j + half) or (2j, 2j + 1) of columns.

    x and y have three leading axes, over which the tables broadcast. The anchor is the Neg or the Sub that gives the
    formula its one minus sign.
    """
    x = _sliced_source(operands(anchor)[-1])
    if x is None or (tail := static(known(x)[3:])) is None or product(tail) % 2:
        return None
    shapes = (known(x), (*known(x)[:3], product(tail)))
    columns, y = _Columns(x), anchor.outputs[0]
    for _ in range(_MAX_STEPS):
        if (reader := only_reader(y)) is None:
            return None
        y = reader.outputs[0]
        if shape(y) in shapes and made_by(y, "Add", "Concat", "Reshape") and (found := columns.rotation(y)):
            return _with_rest(found)
    return None


def _sliced_source(value: ir.Value) -> ir.Value | None:
    term = made_by(value, "Mul")
    for part in operands(term) if term else [value]:
        while node := made_by(part, "Squeeze", "Unsqueeze"):
            part = operands(node)[0]
        cut = made_by(part, *PICKS)
        dims = shape(cut.inputs[0]) or () if cut else ()
        # A table is the same for all heads, and so is smaller than its product with the data.
        if cut and len(dims) >= 4 and (term is None or dims[:3] == known(term.outputs[0])[:3]):
            pairs = made_by(cut.inputs[0], "Reshape") if len(dims) == 5 else None
            return operands(pairs if pairs and known(pairs.inputs[0])[:3] == dims[:3] else cut)[0]
    return None


class _Columns:
    """Reads tensors of the shape [*lead, columns...] as one polynomial for each column, over those of x and tables."""

    def __init__(self, x: ir.Value) -> None:
        self.x, self.lead = x, known(x)[:3]
        self.tables: dict[ir.Value, Shape] = {}
        self.read = cache(self._read)

    def rotation(self, y: ir.Value) -> Rotary | None:
        try:
            formulas = self.read(y, _MAX_STEPS).ravel()
        except Unknown, ValueError, IndexError:
            return None
        half = len(formulas) // 2
        for interleaved in (False, True):
            pairs = [(2 * j, 2 * j + 1) if interleaved else (j, j + half) for j in range(half)]
            turns = [
                (first, second)
                for a, b in pairs
                if (first := _as_turn(formulas[a], a, b, -1)) and (second := _as_turn(formulas[b], b, a, 1))
            ]
            if len(turns) == len(pairs):
                cos = self._table([(first.cos, second.cos) for first, second in turns])
                sin = self._table([(first.sin, second.sin) for first, second in turns])
                return Rotary(self.x, y, cos, sin, interleaved)
        return None

    def _table(self, pairs: list[tuple[_Column, _Column]]) -> Table:
        """Each pair has the table's column for the first column of a pair of x, and that for the second."""
        value, *others = {column.table for pair in pairs for column in pair}
        if value is None or others:
            raise Refusal("its cosines or sines come from several tensors")
        first, second = np.array([(a.index, b.index) for a, b in pairs]).T
        if (first != second).any() and ((labels := equal_columns(value))[first] != labels[second]).any():
            raise Refusal("the two columns of a pair are not shown to turn by the same angle")
        return Table(value, self.tables[value], tuple(first.tolist()))

    def _read(self, value: ir.Value, budget: int) -> np.ndarray:
        """An array over the axes after the first three."""
        if value is self.x:
            return self._unknowns(None, known(value))
        node, dims = value.producer(), known(value)
        if node is None or budget == 0 or dims[:3] != self.lead or (tail := static(dims[3:])) is None:
            raise Unknown
        name, inputs = kind(node), operands(node)
        if name == "Mul":
            for data, table in (inputs, inputs[::-1]):
                try:
                    return self.read(data, budget - 1) * self._factor(table, dims)
                except Unknown:
                    continue
        elif name in ("Add", "Sub") and shape(inputs[0]) == shape(inputs[1]):
            a, b = (self.read(x, budget - 1) for x in inputs)
            return a + b if name == "Add" else a - b
        elif name == "Neg":
            return -self.read(inputs[0], budget - 1)
        elif name in FOLLOWED:
            return moved(node, value, [self.read(x, budget - 1) for x in moving(node)], tail)
        raise Unknown

    def _factor(self, table: ir.Value, dims: Shape) -> np.ndarray | float:
        if (number := scalar(table)) is not None:
            return number
        if broadcast(dims, known(table)) != dims or known(table)[3 - len(dims) :] != dims[3:] or product(dims[4:]) != 1:
            raise Unknown
        self.tables.setdefault(table, padded(known(table), len(dims))[:4])
        return self._unknowns(table, dims)

    def _unknowns(self, table: ir.Value | None, dims: Shape) -> np.ndarray:
        stem, tail = "x" if table is None else f"table{list(self.tables).index(table)}", fixed(dims[3:])
        columns = [atom(_Column(f"{stem}[{index}]", table, index)) for index in range(product(tail))]
        return np.array(columns, object).reshape(tail)


def _as_turn(formula: Poly, own: int, other: int, sign: int) -> _Turn | None:
    """Match `cos * x[own] + sign * sin * x[other]`."""
    multipliers: dict[tuple[int, float], _Column] = {}
    for monomial, factor in terms_of(formula).items():
        columns = [unknown for unknown in monomial if isinstance(unknown, _Column)]
        of_x, of_tables = ([c for c in columns if (c.table is None) == wanted] for wanted in (True, False))
        if len(of_x) != 1 or len(of_tables) != 1:
            return None
        multipliers[of_x[0].index, factor] = of_tables[0]
    if len(terms_of(formula)) != 2 or multipliers.keys() != {(own, 1), (other, sign)}:
        return None
    return _Turn(cos=multipliers[own, 1], sin=multipliers[other, sign])


def _with_rest(rotary: Rotary) -> Rotary:
    """Take in the columns that a partial rotation cuts off before and joins on again after."""
    join, cut = only_reader(rotary.y, "Concat"), made_by(rotary.x, "Slice", "Split")
    if join is None or cut is None or len(join.inputs) != 2 or join.inputs[0] is not rotary.y:
        return rotary
    whole = operands(cut)[0]
    if len(known(whole)) != 4 or attribute(join, "axis") % 4 != 3 or shape(join.outputs[0]) != shape(whole):
        return rotary
    columns = _Columns(whole)
    try:
        parts = np.concatenate([columns.read(x, 1) for x in (rotary.x, operands(join)[1])])
    except Unknown:
        return rotary
    if parts.tolist() != columns.read(whole, 0).tolist():
        return rotary
    return Rotary(whole, join.outputs[0], rotary.cos, rotary.sin, rotary.interleaved)
