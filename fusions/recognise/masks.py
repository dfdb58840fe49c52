"""What happens to attention scores between their product and the Softmax."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, fill_of, known, uniform
from fusions.algebra.dims import Dim, Shape, nonnegative, padded, shape
from fusions.algebra.indices import AtLeastZero, Indices, Lookup, Position
from fusions.algebra.layout import scaled
from fusions.algebra.poly import atoms_of
from fusions.graph.nodes import BOOL, constant, is_float, kind, made_by, names, operands, scalar, tensor

HIDES = -1e4
"""From here on, a number that meets the scores is read as a mask's fill."""
ABSORBS = -1e8
"""Adding this much in float32 also rounds the score away, so a row with no visible key attends evenly."""
OVERWRITES = -1e20
"""Adding this much does what overwriting does, to any score of bounded queries and keys."""
LOWEST_FLOAT = float(np.finfo(np.float32).min)
COARSE = 1e3
"""From here on, a 16-bit float is too coarse to hold a score and this number together."""
_MAX_CONE = 400
_ORDINARY = names("Conv Cos Gemm MatMul Sigmoid Sin Softmax Tanh")


@dataclass(frozen=True)
class Step:
    """One thing done to the scores: `Add`, `Sub` or `Max` with a tensor, `Mul` by `number`, or `Where`.

    A Where keeps the scores where `operand` equals `truth`, and puts `number` elsewhere.
    """

    operator: str
    lead: Shape
    """The axes before query and key, at this step."""
    operand: ir.Value | None = None
    number: float = 0.0
    truth: bool = True


@dataclass(frozen=True)
class Visibility:
    """A query sees the keys that are not padding and lie in `query + earliest <= key <= query + latest`."""

    dims: Shape
    padding: Lookup | None = None
    earliest: Dim | None = None
    latest: Dim | None = None

    @property
    def by_key_alone(self) -> bool:
        return self.earliest is None and self.latest is None

    @property
    def always_shows_a_key(self) -> bool:
        if self.padding is not None or self.by_key_alone:
            return self.padding is None
        if self.earliest is None or self.latest is None:
            return self.earliest is None and nonnegative(self.latest or 0)
        queries, keys = self.dims[2:]
        return all(map(nonnegative, (self.latest, self.latest - self.earliest, keys - queries - self.latest)))


@dataclass(frozen=True)
class Mask:
    """Scores get `bias` where `condition` equals `truth`, and `fill` elsewhere."""

    condition: ir.Value
    truth: bool
    fill: float
    bias: ir.Value | None = None
    visibility: Visibility | None = None
    """What the condition means, if that is understood."""


def read_mask(steps: tuple[Step, ...], only_zeros_and_ones: bool) -> Mask | None:
    """where(condition, scores, fill), or scores + where(condition, bias, fill), or scores + hidden * fill.

    Each tensor broadcasts to [batch, head, query, key]. None if the steps are anything else. `only_zeros_and_ones` is
    the caller's promise about its padding mask.
    """
    while steps and steps[0].operator == "Mul":
        steps = steps[1:]
    match steps:
        case [Step("Where", _, ir.Value() as condition, fill, truth)]:
            mask = Mask(condition, truth, fill)
        case [Step("Add", _, ir.Value() as addend)] if found := _additive(addend, only_zeros_and_ones):
            mask = found
        case _:
            return None
    return replace(mask, visibility=_visibility(mask))


def _additive(addend: ir.Value, only_zeros_and_ones: bool) -> Mask | None:
    while (node := made_by(addend, "Expand")) is not None:
        addend = operands(node)[0]
    if node := made_by(addend, "Where"):
        condition, *choices = operands(node)
        for truth, (kept, other) in ((True, choices), (False, choices[::-1])):
            if (fill := uniform(other)) is not None and fill <= HIDES:
                # `x.masked_fill(x.bool(), lowest)` keeps x only where it is zero.
                cast = made_by(condition, "Cast")
                if uniform(kept) == 0 or (not truth and cast is not None and cast.inputs[0] is kept):
                    return Mask(condition, truth, fill)
                return Mask(condition, truth, fill, kept) if extremes(kept) == set() else None
    if (node := made_by(addend, "Mul")) and (found := scaled(node)) and found[1] <= HIDES:
        hidden, fill = found
        cast = made_by(hidden, "Cast")
        if only_zeros_and_ones or (cast is not None and operands(cast)[0].dtype == BOOL):
            mask = Mask(hidden, False, fill)
            return mask if _visibility(mask) else None
    return None


def _visibility(mask: Mask) -> Visibility | None:
    try:
        own = known(mask.condition)
        if len(own) > 4:
            return None
        indices = Indices(dims := padded(own, 4))
        conditions = indices.conditions(mask.condition, indices.index[4 - len(own) :], mask.truth)
    except Unknown:
        return None
    batch, _, query, key = indices.index
    found = Visibility(dims)
    for condition in dict.fromkeys(conditions):
        match condition:
            case Lookup(source, index) if found.padding is None and index == (batch, key) and key != 0:
                if shape(source) != (dims[0], dims[3]) and not source.is_graph_input():
                    return None
                found = replace(found, padding=replace(condition, dims=(dims[0], dims[3])))
            case AtLeastZero(formula) if found.latest is None and _is_fixed(formula - query + key):
                found = replace(found, latest=formula - query + key)
            case AtLeastZero(formula) if found.earliest is None and _is_fixed(formula + query - key):
                found = replace(found, earliest=key - query - formula)
            case _:
                return None
    return found if found.by_key_alone or 0 not in (query, key) else None


def _is_fixed(offset: Dim) -> bool:
    return not any(isinstance(unknown, Position) for unknown in atoms_of(offset))


def extremes(*values: ir.Value) -> set[float]:
    """The large numbers that may reach these tensors. A caller's own bias may hold any."""
    found: set[float] = set()
    pending = list(values)
    for value in pending:
        node, data = value.producer(), constant(value)
        if node is not None and kind(node) == "ConstantOfShape":
            data = np.array(fill_of(node))
        if not is_float(value) or (node is not None and kind(node) in _ORDINARY):
            continue
        if data is not None:
            found |= set(np.unique(data[np.abs(data) > COARSE]).tolist())
        elif node is not None and kind(node) == "Gather" and tensor(node.inputs[0]) and scalar(node.inputs[0]) is None:
            pending += [table for table in operands(node)[:1] if constant(table) is not None]  # else a learned table
        elif node is None or kind(node) in ("Log", "If", "Loop") or len(pending) > _MAX_CONE:
            return {-math.inf, LOWEST_FLOAT}
        else:
            pending += [operand for operand in node.inputs if operand is not None and operand not in pending]
    return found
