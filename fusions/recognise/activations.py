"""GELU in both its forms, SiLU, QuickGelu and hard swish: x times a gate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, pi, sqrt

import onnx_ir as ir

from fusions.algebra.poly import Poly, atom, terms_of
from fusions.algebra.terms import Terms, X, before_widening, upstream
from fusions.graph.nodes import attribute, kind, only_reader, operands, optional, scalar
from fusions.report import Refusal

Partners = Callable[[ir.Value], Iterable[ir.Value]]
"""For the argument of a GELU, the tensors that it may gate."""

GATE, PARTNER = atom("gate"), atom("partner")
CUBIC = sqrt(2 / pi) * (X + 0.044715 * X * X * X)

# anchor: (the form of GELU, what the anchor's argument must equal, what the result must equal)
GELUS = {
    "Erf": ("none", X * sqrt(0.5), 0.5 * X * (1 + GATE)),
    "Tanh": ("tanh", CUBIC, 0.5 * X * (1 + GATE)),
    "Sigmoid": ("tanh", 2 * CUBIC, X * GATE),
}
GELU_OPERATORS = ("Gelu", "ms::Gelu")


@dataclass(frozen=True)
class Gelu:
    """y = factor * gelu(x), times the partner if there is one."""

    x: ir.Value
    y: ir.Value
    approximate: str
    factor: float = 1.0
    partner: ir.Value | None = None


@dataclass(frozen=True)
class Swish:
    """y = x * sigmoid(alpha * x)"""

    x: ir.Value
    y: ir.Value
    alpha: float


@dataclass(frozen=True)
class HardSigmoid:
    """y = clip(alpha * x + beta, 0, 1), times x if `gates_x`."""

    x: ir.Value
    y: ir.Value
    alpha: float
    beta: float
    gates_x: bool


def recognise_gelu(anchor: ir.Node, partners: Partners | None = None) -> Gelu | None:
    """y = factor * x * 0.5 * (1 + erf(x / sqrt(2))), or a tanh form from `GELUS`. y has x's shape.

    Given `partners`, only a GELU that one of them multiplies, at any step of its own product.
    """
    argument, gate = operands(anchor)[0], anchor.outputs[0]
    if kind(anchor) in GELU_OPERATORS:
        approximate = attribute(anchor, "approximate", "none")
        if partners:
            return _with_partner(argument, gate, GATE, GATE, approximate, partners)
        return Gelu(argument, gate, approximate)
    approximate, wanted, result = GELUS[anchor.op_type]
    near_miss = None
    for x in map(before_widening, upstream(argument)):
        terms = Terms(x)
        formula = terms.read(argument)
        if formula is None or terms_of(formula).keys() != wanted.terms.keys():
            continue
        sign = terms.proportional(formula, wanted, argument)
        is_odd = anchor.op_type != "Sigmoid"  # so JAX's `1 - erf(-z)` is `1 + erf(z)`
        if not isinstance(sign, float) or not terms.close(abs(sign) if is_odd else sign, 1, argument):
            near_miss = near_miss or "its coefficients are not those of GELU"
            continue
        signed = GATE if sign > 0 else -GATE
        terms.give(gate, signed)
        if partners and (gating := _with_partner(x, gate, signed, result, approximate, partners)):
            return gating
        if not partners and (found := _gated(terms, gate, result)):
            return Gelu(x, found[0], approximate, found[1])
        near_miss = "nothing after it multiplies x by the gate"
    if near_miss:
        raise Refusal(near_miss)
    return None


def _with_partner(
    x: ir.Value, gate: ir.Value, formula: Poly, gelu: Poly, approximate: str, partners: Partners
) -> Gelu | None:
    for partner in partners(x):
        terms = Terms(x)
        terms.give(gate, formula)
        terms.give(partner, PARTNER)
        if found := _gated(terms, gate, PARTNER * gelu):
            return Gelu(x, found[0], approximate, found[1], partner)
    return None


def recognise_swish(sigmoid: ir.Node) -> Swish | None:
    """y = x * sigmoid(alpha * x), for a number alpha. y has x's shape."""
    argument, gate = operands(sigmoid)[0], sigmoid.outputs[0]
    if kind(sigmoid) == "ms::QuickGelu":
        return Swish(argument, gate, attribute(sigmoid, "alpha", 1.702))
    for x in upstream(argument):
        terms = Terms(x)
        alpha = terms.proportional(terms.read(argument), X, argument)
        terms.give(gate, GATE)
        if isinstance(alpha, float) and (found := _gated(terms, gate, X * GATE)) and found[1] == 1:
            return Swish(x, found[0], alpha) if found[0].dtype == x.dtype else None
    return None


def recognise_hard_sigmoid(clip: ir.Node) -> HardSigmoid | None:
    """y = clip(a * x + b, 0, top) / top, or x times that, for numbers with 0 < b < top. y has x's shape.

    Any other b is a shift of the data, whose digits would be lost if it were rescaled.
    """
    argument, gate = operands(clip)[0], clip.outputs[0]
    bottom = attribute(clip, "min", scalar(optional(clip, 1)))
    top = attribute(clip, "max", scalar(optional(clip, 2)))
    if bottom != 0 or top is None or not 0 < top < inf or only_reader(gate) is None:
        return None
    for x in reversed(list(upstream(argument))):  # the farthest takes in the most
        terms = Terms(x)
        if (line := terms.read(argument)) is None:
            continue
        offset = terms_of(line).get((), 0.0)
        slope = terms.proportional(line - offset, X, argument)
        if not (isinstance(slope, float) and isinstance(offset, float) and 0 < offset < top):
            continue
        terms.give(gate, top * GATE)
        for pattern, gates_x in ((GATE, False), (X * GATE, True)):
            if (found := _gated(terms, gate, pattern)) and found[1] == 1 and found[0].dtype == x.dtype:
                return HardSigmoid(x, found[0], slope / top, offset / top, gates_x)
    return None


def _gated(terms: Terms, gate: ir.Value, pattern: Poly) -> tuple[ir.Value, float] | None:
    """The value that equals the pattern; failing that, one that is a multiple of it."""
    multiples = []
    for y, formula in terms.downstream(gate):
        if isinstance(factor := terms.proportional(formula, pattern, y), float):
            multiples.append((y, 1.0 if terms.close(factor, 1, y) else factor))
    return min(multiples, key=lambda found: (found[1] != 1, found[0].dtype != terms.x.dtype), default=None)
