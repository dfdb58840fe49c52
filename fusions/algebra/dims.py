"""Dimensions as expressions, so that `(batch * length) // batch` is known to be `length`."""

from __future__ import annotations

import hashlib
import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

import onnx_ir as ir

from fusions.algebra.poly import Atom, Monomial, Poly, atom, atoms_of, terms_of
from fusions.graph.facts import Fact
from fusions.graph.nodes import tensor

Dim = int | Poly
Shape = tuple[Dim, ...]
MAX_MEMBERS = MAX_DEPTH = 8
"""Past these, a size forgets how it came about: following its parts could take exponential time."""
OPEN_END = 10**9
"""Exporters write "to the end" as this or any larger number."""


SHAPE = Fact[ir.Value, Shape | None]("shape")
"""Read it with `shape`."""

Origin = Literal["input", "floor", "either", "capped", "copied", "opaque"]


@dataclass
class LowerBound:
    """What a size must measure for the model to run at all. Only `require_positive` raises it, during inference."""

    length: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Size(Atom):
    """A size that is no polynomial in other sizes, with how it came about.

    | origin | parts          | It is                                                       |
    | input  |                | an `InputAxis`                                              |
    | floor  | a, b           | a // b                                                      |
    | either | a, b, ...      | what those give when they are broadcast together            |
    | capped | length, room   | min(length, room), as when a slice may run off a table's end |
    | copied | asked, own     | asked, or own if that is 0, as Reshape reads its target     |
    | opaque |                | known only at run time                                      |
    """

    origin: Origin
    parts: tuple[Dim, ...] = ()
    depth: int = 1
    shortest: LowerBound = field(default_factory=LowerBound)

    @property
    def is_quotient(self) -> bool:
        """Whether it divides by a number. A divisor that varies may be zero."""
        return self.origin == "floor" and isinstance(self.parts[1], int)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InputAxis(Size):
    """The length of axis `index` of the model's input `value`."""

    value: ir.Value
    index: int
    label: str | None
    """The name that the model gives it."""
    order: int
    """Where it comes among the axes of all the inputs."""
    is_stretched: bool
    """Whether the input is a vector which only an Expand reads."""


def size(name: str, origin: Origin = "opaque", *parts: Dim) -> Poly:
    inner = (unknown for part in parts for unknown in atoms_of(part) if isinstance(unknown, Size))
    depth = 1 + max((unknown.depth for unknown in inner), default=0)
    if depth > MAX_DEPTH:
        origin, parts = "opaque", ()
    return atom(Size(short_name(name), origin, parts, depth))


def short_name(name: str) -> str:
    """Sizes nest, and their names would otherwise grow with the depth of the graph."""
    return name if len(name) < 200 else hashlib.sha256(name.encode()).hexdigest()[:24]


def parts_of(dim: Dim, origin: Origin) -> tuple[Dim, ...]:
    """What a dimension was made from, if it is a single atom of that origin."""
    match list(terms_of(dim).items()):
        case [((Size() as found,), 1)] if found.origin == origin:
            return found.parts
    return ()


def shape(value: ir.Value | None) -> Shape | None:
    """The inferred shape; None where not even the rank is known."""
    if value is None:
        return None
    found = SHAPE.of(value)
    if found is None and (data := tensor(value)) is not None:
        SHAPE.set(value, found := tuple(data.shape.numpy()))
    return found


def static(dims: Sequence[Dim] | None) -> tuple[int, ...] | None:
    numbers = tuple(dim for dim in dims or () if isinstance(dim, int))
    return numbers if dims is not None and len(numbers) == len(dims) else None


def product(dims: Sequence[Any]) -> Any:
    return math.prod(dims)


def nonnegative(dim: Dim) -> bool:
    return all(factor >= 0 for factor in terms_of(dim).values()) or least(dim) >= 0


def least(dim: Dim, floors: dict[Atom, int] | None = None) -> float:
    """A number that the dimension is never below. `floors` gives that number for some atoms, and learns the others'."""
    floors, terms = {} if floors is None else floors, terms_of(dim).items()
    for monomial, factor in terms:
        if monomial and factor < 0:  # what is taken away needs an upper bound, which only a capped size has
            bounds = filter(nonnegative, parts_of(term := Poly({monomial: 1}), "capped"))
            return max((least(dim + factor * (bound - term), floors) for bound in bounds), default=-math.inf)
    return sum(factor * math.prod(_floor_of(name, floors) for name in monomial) for monomial, factor in terms)


def _floor_of(unknown: Atom, floors: dict[Atom, int]) -> int:
    if isinstance(unknown, Size) and unknown not in floors:
        match unknown.origin, unknown.parts:
            case "floor", (dividend, int(divisor)):
                from_parts = int(max(least(dividend, floors), 0)) // divisor
            case "capped" | "either", parts:
                from_parts = int(max(min(least(part, floors) for part in parts), 0))
            case _:
                from_parts = 0
        floors[unknown] = max(from_parts, unknown.shortest.length)
    return floors.get(unknown, 0)


def sources(dim: Dim) -> list[Size]:
    """The atoms of a dimension, looking inside those that divide by a number."""
    found = [name for name in atoms_of(dim) if isinstance(name, Size)]
    for name in found:
        inner = atoms_of(name.parts[0]) if name.is_quotient else ()
        found += [other for other in inner if isinstance(other, Size) and other not in found]
    return [name for name in found if not name.is_quotient]


def input_axes(dim: Dim) -> list[InputAxis]:
    return sorted(source for source in sources(dim) if isinstance(source, InputAxis))


def require_positive(dim: Dim) -> bool:
    """Learn from a dimension that cannot be zero. Returns whether an input's axis is newly known not to be empty."""
    if not -math.inf < least(dim) < 1:
        return False
    found = sources(dim)
    shortest = {name: 1 for name in found if divide(dim, atom(name)) is not None}
    if len(found) == 1:  # the dimension only grows with it
        length = bisect_left(range(OPEN_END), True, key=lambda length: least(dim, {found[0]: length}) >= 1)
        shortest = {found[0]: length} if length < OPEN_END else {}
    is_news = any(isinstance(name, InputAxis) and not name.shortest.length for name in shortest)
    for name, length in shortest.items():
        name.shortest.length = max(name.shortest.length, length)
    return is_news


def least_unless_empty(dim: Dim, other: Dim) -> float:
    """A number that the dimension is never below, as long as the other is not zero."""
    factors = (name for name in atoms_of(other) if divide(other, atom(name)) is not None)
    return max(least(dim, {name: max(_floor_of(name, {}), 1) for name in factors}), dim == other)


def clamped(dim: Dim) -> Dim:
    """The larger of the dimension and zero."""
    return dim if nonnegative(dim) else 0 if isinstance(dim, int) else size(f"max({dim}, 0)")


def unless_zero(asked: Dim, own: Dim) -> Dim:
    return asked if asked == own else size(f"({asked} or {own})", "copied", asked, own)


def as_asked(dim: Dim) -> Dim:
    while parts := parts_of(dim, "copied"):
        dim = parts[0]
    return dim


def uncapped(dim: Dim) -> Dim:
    return (*parts_of(dim, "capped"), dim)[0]


def minimum(a: Dim, b: Dim) -> Dim | None:
    """None unless one is sure to be the smaller, or they differ by a size less a number."""
    if nonnegative(a - b):
        return b
    if nonnegative(b - a):
        return a
    for first, second in ((a, b), (b, a)):
        room = -terms_of(first - second).get((), 0)
        if room > 1 and nonnegative(length := first - second + room):
            return second - room + size(f"min({length}, {room})", "capped", length, room)
    return None


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The exact quotient, by long division, or None if there may be a remainder."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if divisor and dividend % divisor == 0 else None
    quotient: Dim = 0
    lead, lead_factor = _leading(divisor)
    while dividend != 0:
        monomial, factor = _leading(dividend)
        if not lead_factor or factor % lead_factor or any(monomial.count(a) < lead.count(a) for a in lead):
            return None
        rest = list(monomial)
        for name in lead:
            rest.remove(name)
        step = Poly({tuple(rest): factor // lead_factor}) if rest else factor // lead_factor
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def vanishes_with(dim: Dim, other: Dim) -> bool:
    """Whether it is zero whenever the other is."""
    return divide(dim * math.gcd(*terms_of(other).values()), other) is not None


def _leading(dim: Dim) -> tuple[Monomial, int]:
    return max(terms_of(dim).items(), key=lambda term: (len(term[0]), term[0]))


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Whole multiples move outside the floor, so that `(n - 1) // 2 + 1` and `(n + 1) // 2` come out the same."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    if (exact := divide(dividend, divisor)) is not None:
        return exact
    whole: Dim = 0
    if isinstance(divisor, int):
        whole = sum(Poly({m: c // divisor}) * 1 for m, c in terms_of(dividend).items())
    rest = dividend - whole * divisor
    if isinstance(rest, int) and isinstance(divisor, int):
        return whole
    # A floor of a floor is one floor, which keeps a long run of strides from nesting ever deeper.
    added = terms_of(rest).get((), 0)
    match parts_of(rest - added, "floor"):
        case (inner, int(step)) if isinstance(divisor, int):
            rest, divisor = inner + added * step, step * divisor
    if isinstance(divisor, int) and divisor >= 2**31:
        return whole + size(f"(({rest})//({divisor}))")
    return whole + size(f"(({rest})//({divisor}))", "floor", rest, divisor)


def matches(dim: Dim, whole: Dim) -> bool:
    """Whether the two are equal in every run in which they can be broadcast together at all."""
    return whole in (dim, uncapped(dim))


def may_stretch(dim: Dim, whole: Dim) -> bool:
    """Whether `whole` came from broadcasting `dim` with another size that is most likely the same."""
    return set(parts_of(dim, "either") or [dim]) < set(parts_of(whole, "either"))


def broadcast_dim(a: Dim, b: Dim) -> Dim:
    if b == 1 or matches(b, a) or as_asked(b) == a:
        return a
    if a == 1 or matches(a, b) or as_asked(a) == b:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    members = sorted({member for dim in (a, b) for member in parts_of(dim, "either") or (dim,)}, key=repr)
    name = f"either{members}"
    return size(name, "either", *members) if len(members) <= MAX_MEMBERS else size(name)


def broadcast(*shapes: Shape) -> Shape:
    result = shapes[0]
    for other in shapes[1:]:
        if other and other != result:
            pairs = zip_longest(reversed(result), reversed(other), fillvalue=1)
            result = tuple(broadcast_dim(a, b) for a, b in pairs)[::-1]
    return result


def padded(dims: Shape, rank: int) -> Shape:
    """The shape with ones in front, as broadcasting sees it."""
    return (1,) * (rank - len(dims)) + dims


def without_ones(dims: Shape) -> Shape:
    return tuple(dim for dim in dims if dim != 1)
