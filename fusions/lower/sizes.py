"""Computes symbolic sizes at run time: from the model's inputs where it can, so that every layer shares them."""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby

import onnx_ir as ir

from fusions.algebra.dims import Dim, InputAxis, Size, shape
from fusions.algebra.poly import Atom, atoms_of, terms_of
from fusions.graph.nodes import INT64
from fusions.lower.emitter import Emitter
from fusions.report import Refusal


def as_vector(emit: Emitter, dims: Sequence[Dim], *like: ir.Value) -> ir.Value:
    """Sizes that do not follow from the model's inputs are measured on one of `like`."""
    pieces = []
    for known_now, run in groupby(dims, key=lambda dim: isinstance(dim, int)):
        sizes = list(run)
        pieces += [emit.constant(sizes, INT64)] if known_now else [_size(emit, dim, like) for dim in sizes]
    if not pieces:
        return emit.constant([], INT64)
    return pieces[0] if len(pieces) == 1 else emit.op("Concat", *pieces, axis=0)


def as_scalar(emit: Emitter, dim: Dim, *like: ir.Value) -> ir.Value:
    return emit.constant(dim, INT64) if isinstance(dim, int) else emit.op("Squeeze", _size(emit, dim, like))


def _size(emit: Emitter, dim: Dim, like: Sequence[ir.Value]) -> ir.Value:
    if not from_inputs(dim):
        for value in like:
            if dim in (dims := shape(value) or ()):
                return _measure(emit, value, dims.index(dim))
    total = None
    for monomial, factor in sorted(terms_of(dim).items(), key=lambda term: (term[1] < 0, term[0])):
        number = factor if total is None else abs(factor)
        factors = [_atom(emit, name, like) for name in monomial]
        factors += [emit.constant([number], INT64)] if number != 1 or not monomial else []
        term = reduce(lambda a, b: emit.op("Mul", a, b), factors)
        total = term if total is None else emit.op("Add" if factor > 0 else "Sub", total, term)
    assert total is not None
    return total


def _atom(emit: Emitter, name: Atom, like: Sequence[ir.Value]) -> ir.Value:
    assert isinstance(name, Size)
    if isinstance(name, InputAxis):
        return _measure(emit, name.value, name.index)
    if name.is_quotient:
        return emit.op("Div", *(_size(emit, part, like) for part in name.parts))
    if name.origin == "either" and all(map(from_inputs, name.parts)):
        sizes = (_size(emit, part, like) for part in name.parts)
        return reduce(lambda a, b: emit.op("Where", emit.op("Equal", a, 1), b, a), sizes)
    if name.origin == "copied" and all(map(from_inputs, name.parts)):
        asked, own = (_size(emit, part, like) for part in name.parts)
        return emit.op("Where", emit.op("Equal", asked, 0), own, asked)
    if name.origin == "capped" and all(map(from_inputs, name.parts)):
        sizes = (_size(emit, part, like) for part in name.parts)
        if emit.opset < 12:  # Min takes no integers yet
            return reduce(lambda a, b: emit.op("Where", emit.op("Less", a, b), a, b), sizes)
        return emit.op("Min", *sizes)
    for value in like:
        for axis, dim in enumerate(shape(value) or ()):
            if terms_of(dim) == {(name,): 1}:
                return _measure(emit, value, axis)
    raise Refusal("a size that it needs is known only at run time")


def _measure(emit: Emitter, value: ir.Value, axis: int) -> ir.Value:
    if emit.opset >= 15:
        return emit.op("Shape", value, start=axis, end=axis + 1)
    return emit.op("Gather", emit.op("Shape", value), emit.constant([axis], INT64))


def can_compute(dim: Dim) -> bool:
    """Like `from_inputs`, but the arithmetic may also compare them."""
    compared = (name for name in atoms_of(dim) if not _atom_from_inputs(name))
    return all(
        isinstance(x, Size) and x.origin in ("capped", "either") and all(map(from_inputs, x.parts)) for x in compared
    )


def from_inputs(dim: Dim) -> bool:
    """Whether the size can be computed from the shapes of the model's inputs."""
    return all(map(_atom_from_inputs, atoms_of(dim)))


def _atom_from_inputs(name: Atom) -> bool:
    assert isinstance(name, Size)
    return from_inputs(name.parts[0]) if name.is_quotient else isinstance(name, InputAxis)
