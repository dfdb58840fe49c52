"""Reads elementwise arithmetic as a sum of products, so that order, grouping and spelling stop mattering."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, reduced_axes, uniform
from fusions.algebra.dims import Shape, product, shape, static, without_ones
from fusions.algebra.poly import Atom, Poly, atom, atoms_of, terms_of
from fusions.graph.nodes import RESHAPES, constant, dtype_of, is_float, kind, made_by, names, operands, scalar

ARITHMETIC = names("Add Sum Sub Mul Div Neg Pow Reciprocal Cast")
REDUCTIONS = names("GlobalAveragePool ReduceMean ReduceSum ReduceSumSquare")
STATISTICS = ARITHMETIC | REDUCTIONS | RESHAPES | names("Expand Max Relu")
REACH = 24
"""How many values a search looks at. The longest formula has about half as many."""

_X = Atom("x")
X = atom(_X)
MEAN, MEAN_SQUARE = atom("mean"), atom("mean_square")
ROOT, INVERSE_ROOT = atom("root"), atom("1/root")


def upstream(value: ir.Value, through: frozenset[str] = ARITHMETIC) -> Iterator[ir.Value]:
    """The value and the computed tensors behind it, nearest first."""
    found = [value]
    for current in found:
        yield current
        if len(found) < REACH and (node := current.producer()) is not None and kind(node) in through:
            found += [v for v in dict.fromkeys(operands(node)) if v and v not in found and constant(v) is None]


def before_widening(value: ir.Value) -> ir.Value:
    """The value before any Casts that only add precision."""
    while (cast := made_by(value, "Cast")) and is_float(source := operands(cast)[0]) and _bits(source) < _bits(value):
        value = source
    return value


def _bits(value: ir.Value) -> int:
    return dtype_of(value).bitwidth if is_float(value) else 0


class Terms:
    """Formulas over `x` and other given values. A constant is a coefficient: a number, or an array."""

    through = ARITHMETIC

    def __init__(self, x: ir.Value) -> None:
        self.x = x
        self._formulas: dict[ir.Value, Any] = {x: X}
        self._precision: dict[ir.Value, int] = {x: _bits(x)}

    def give(self, value: ir.Value, formula: Poly) -> None:
        self._formulas[value] = formula
        self._precision.setdefault(value, _bits(value))

    def read(self, value: ir.Value, depth: int = REACH) -> Any:
        """The value's formula, or None if it depends on anything else."""
        if value not in self._formulas:
            self._precision[value] = _bits(value)
            try:
                self._formulas[value] = self._formula(value, depth)
            except Unknown, ZeroDivisionError:
                self._formulas[value] = None
        return self._formulas[value]

    def downstream(self, start: ir.Value) -> Iterator[tuple[ir.Value, Any]]:
        """Each value after `start` that has a formula and x's shape, and lost no precision that x and it both have."""
        found = [start]
        for value in found:
            if shape(value) == shape(self.x) and self._precision[value] >= min(_bits(self.x), _bits(value)):
                yield value, self._formulas[value]
            for reader in value.consumers():
                result = reader.outputs[0]
                if len(found) < REACH and result not in found and self.read(result) is not None:
                    found.append(result)

    def proportional(self, formula: Any, pattern: Poly, at: ir.Value) -> Any:
        """The coefficient c with formula = c * pattern, at the precision of the constants; else None."""
        terms = terms_of(formula)
        if terms.keys() != pattern.terms.keys():
            return None
        first, *others = (terms[monomial] / factor for monomial, factor in pattern.terms.items())
        return first if all(self.close(other, first, at) for other in others) else None

    def close(self, found: Any, wanted: Any, at: ir.Value) -> bool:
        tolerance = 3e-5 if self._precision[at] >= 32 else 2e-3
        return bool(np.all(abs(found - wanted) <= tolerance * abs(wanted)))

    def _formula(self, value: ir.Value, depth: int) -> Any:
        if not is_float(value):
            raise Unknown
        number, data = uniform(value), constant(value)
        if number is not None or data is not None:
            found = np.asarray(data, np.float64) if number is None else number
            # Beside a tensor of unknown rank, only a scalar is sure to add no axes.
            if not (np.size(found) and np.isfinite(found).all()) or (shape(self.x) is None and shape(value) != ()):
                raise Unknown
            return found
        node = value.producer()
        if depth == 0 or node is None or kind(node) not in self.through:
            raise Unknown
        inputs = operands(node) if kind(node) in ARITHMETIC - {"Pow"} or kind(node) == "Max" else operands(node)[:1]
        formulas = [self.read(operand, depth - 1) for operand in inputs]
        if any(formula is None for formula in formulas):
            raise Unknown
        self._precision[value] = min(self._precision[operand] for operand in (value, *inputs))
        return self._apply(node, formulas)

    def _apply(self, node: ir.Node, formulas: list[Any]) -> Any:
        first, last = formulas[0], formulas[-1]
        match kind(node):
            case "Add" | "Sum":
                return sum(formulas)
            case "Sub":
                return first - last
            case "Mul" if len(terms_of(first)) * len(terms_of(last)) <= REACH:
                return first * last
            case "Div":
                return first * _inverse(last)
            case "Reciprocal":
                return _inverse(first)
            case "Neg":
                return -first
            case "Cast":
                return first
            case "Pow" if (power := scalar(node.inputs[1])) in (-1, 1, 2, 3) and len(terms_of(first)) <= 3:
                return _inverse(first) if power == -1 else product([first] * int(power or 0))
        raise Unknown


def _inverse(formula: Any) -> Any:
    match list(terms_of(formula).items()):
        case [(_, factor)] if not np.all(factor):
            raise Unknown
        case [((), factor)]:
            return 1 / factor
        case [((Atom("root"),), factor)]:
            return INVERSE_ROOT * (1 / factor)
        case [((Atom("1/root"),), factor)]:
            return ROOT * (1 / factor)
    raise Unknown


class Moments(Terms):
    """Also reads means over one set of axes. They are linear, so every way to write a variance comes out the same."""

    through = STATISTICS

    def __init__(self, x: ir.Value, dims: Shape) -> None:
        super().__init__(x)
        self.dims = dims
        self.axes: list[int] = []

    def _apply(self, node: ir.Node, formulas: list[Any]) -> Any:
        name, first = kind(node), formulas[0]
        before, after = shape(node.inputs[0]), shape(node.outputs[0])
        if before is None or after is None:
            raise Unknown
        if name in REDUCTIONS:
            return self._mean(node, first * first if name == "ReduceSumSquare" else first)
        if name in RESHAPES:
            if without_ones(before) != without_ones(after) or _X in atoms_of(first) or _has_arrays(first):
                raise Unknown
            return first
        kept = tuple(1 if axis in self.axes else dim for axis, dim in enumerate(self.dims))
        for operand, formula in zip(node.inputs, formulas, strict=False):
            if isinstance(formula, Poly) and shape(operand) not in (after, kept, self.dims):
                raise Unknown  # a statistic that has lost its axes would broadcast along the wrong ones
        if name in ("Max", "Relu"):  # guards a variance against rounding below zero
            (variance, *others) = sorted(formulas, key=lambda formula: not isinstance(formula, Poly))
            factor = self.proportional(variance, MEAN_SQUARE - MEAN * MEAN, node.outputs[0])
            if not isinstance(factor, float) or factor < 0 or any(not isinstance(x, float) or x for x in others):
                raise Unknown
            return variance
        return first if name == "Expand" else super()._apply(node, formulas)

    def _mean(self, node: ir.Node, formula: Any) -> Any:
        rank = len(self.dims)
        axes = list(range(2, rank)) if node.op_type == "GlobalAveragePool" else reduced_axes(node, rank)
        sizes = static([self.dims[axis] for axis in axes])
        if shape(node.inputs[0]) != self.dims or not sizes or self.axes not in ([], axes) or _has_arrays(formula):
            raise Unknown
        self.axes, result = axes, 0
        for monomial, factor in terms_of(formula).items():
            if (power := monomial.count(_X)) > 2:
                raise Unknown
            others = product([atom(name) for name in monomial if name != _X])
            result = result + (1, MEAN, MEAN_SQUARE)[power] * others * factor
        return result * product(sizes) if "Sum" in node.op_type else result


def _has_arrays(formula: Any) -> bool:
    return any(isinstance(factor, np.ndarray) for factor in terms_of(formula).values())
