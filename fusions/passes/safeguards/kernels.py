"""Which kernels may meet an empty tensor, and would fail on it."""

from collections.abc import Iterable

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Dim, InputAxis, least, product, shape
from fusions.graph.nodes import kind, operands, optional, walk
from fusions.lower.builder import Builder

_PAST_KEYS = {"ms::GroupQueryAttention": 3, "ms::MultiHeadAttention": 6}
"""The input at which each kernel takes them. The past values come next."""


def kernels_at_risk(model: ir.Model, build: Builder) -> list[ir.Node]:
    """Those that came with the model are left to fail as they did."""
    failing = {name for name, kernel in build.backend.kernels.items() if not kernel.takes_empty(build.runtime)}
    return [node for node in walk(model.graph) if kind(node) in failing and build.has_made(node) and may_be_empty(node)]


def tokens_of(kernel: ir.Node) -> ir.Value:
    """The input that decides whether it has work. With a cache that is the new keys, as the queries may be padded."""
    has_cache = kind(kernel) == "ms::MultiHeadAttention" and optional(kernel, _PAST_KEYS[kind(kernel)]) is not None
    return operands(kernel)[1 if has_cache else 0]


def past_of(value: ir.Value) -> ir.Value | None:
    """For the present keys or values that attention returns, the past ones that they begin with."""
    kernel, place = value.producer(), value.index()
    if kernel is None or kind(kernel) not in _PAST_KEYS or not place:
        return None
    return operands(kernel)[_PAST_KEYS[kind(kernel)] + place - 1]


def extent(kernel: ir.Node) -> Dim:
    return product(known(tokens_of(kernel)))


def may_be_empty(kernel: ir.Node, lengthened: Iterable[InputAxis] = ()) -> bool:
    return shape(tokens_of(kernel)) is not None and least(extent(kernel), dict.fromkeys(lengthened, 1)) < 1
