"""Polynomials over named atoms. Dimensions, indices and elementwise arithmetic are all read into these."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Atom:
    """An unknown. Its name alone says which it is, and where it sorts. A subclass adds what it stands for."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __lt__(self, other: Atom) -> bool:
        return self.name < other.name

    def __repr__(self) -> str:
        return self.name


Monomial = tuple[Atom, ...]
"""Atoms in sorted order; a power repeats its atom."""


class Poly:
    """A sum of products with at least one atom in it: arithmetic that cancels them all gives a plain number."""

    __slots__ = ("terms",)
    __array_ufunc__ = None  # an array times a polynomial is a polynomial with arrays for coefficients

    def __init__(self, terms: dict[Monomial, Any]) -> None:
        self.terms = terms

    def __add__(self, other: Any) -> Any:
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Any) -> Any:
        pairs = terms_of(other).items()
        return _collect((tuple(sorted(m + n)), c * d) for m, c in self.terms.items() for n, d in pairs)

    def __neg__(self) -> Poly:
        return Poly({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __repr__(self) -> str:
        parts = (m if m and np.all(c == 1) else (str(c), *m) for m, c in sorted(self.terms.items(), reverse=True))
        return " + ".join("*".join(map(str, part)) for part in parts)


def atom(unknown: Atom | str) -> Poly:
    """The polynomial that is just this unknown."""
    return Poly({(Atom(unknown) if isinstance(unknown, str) else unknown,): 1})


def terms_of(value: Any) -> dict[Monomial, Any]:
    return value.terms if isinstance(value, Poly) else {(): value}


def atoms_of(value: Any) -> set[Atom]:
    return {name for monomial in terms_of(value) for name in monomial}


def _collect(pairs: Iterable[tuple[Monomial, Any]]) -> Any:
    terms: dict[Monomial, Any] = {}
    for monomial, factor in pairs:
        terms[monomial] = terms[monomial] + factor if monomial in terms else factor
    terms = {m: c for m, c in terms.items() if (c.any() if isinstance(c, np.ndarray) else c)}
    return Poly(terms) if any(terms) else terms.get((), 0)
