"""Keeps the values behind an attention mask from reaching the result.

| The source model              | The fused kernel           | Protection                                        |
| overwrites scores with Where  | adds a bias to the scores  | K is 0 at the keys that are hidden from all queries |
| computes in float32           | computes in 16 bits        | K and V are fmod(x, 1024) at those keys           |

The remainder leaves ordinary values unchanged, brings a no-data fill into range, and keeps non-finite values
non-finite, in one launch. At the other keys the modulus is infinity, which changes no finite value.
"""

import math
from dataclasses import dataclass

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.graph.nodes import BOOL, FLOAT, INT64
from fusions.lower.builder import Builder
from fusions.lower.facts import BOUNDS_HIDDEN_KEYS
from fusions.recognise.masks import HIDES
from fusions.recognise.unbounded import declare_bounded

HIDDEN_VALUE_LIMIT = 1024
"""Above any ordinary key or value, and small enough that its score cannot outweigh a 16-bit fill."""


@dataclass(frozen=True)
class HiddenKeys:
    """Both tensors are [batch or 1, 1, key or 1, 1]."""

    is_visible: ir.Value | None = None
    """False at the keys to zero."""
    modulus: ir.Value | None = None

    def __bool__(self) -> bool:
        return self.is_visible is not None or self.modulus is not None

    def protect(self, key: ir.Value, value: ir.Value, build: Builder) -> tuple[ir.Value, ir.Value]:
        """`key` and `value` are [batch, key, features] or [batch, head, key, size]."""
        if self.is_visible is not None:
            key = build.op("Where", _match_rank(self.is_visible, key, build), key, 0, dims=known(key))
        if self.modulus is None:
            return key, value
        modulus = _match_rank(self.modulus, key, build)
        return _bound_values(key, modulus, build), _bound_values(value, modulus, build)

    def bound_past(self, past: ir.Value, build: Builder) -> ir.Value:
        """For a kernel that concatenates the cache `past` [batch, head, past, size] with the new tokens itself."""
        if self.modulus is None:
            return past
        length, (zero, key_axis) = known(past)[2], (build.constant([number], INT64) for number in (0, 2))
        dims = (known(self.modulus)[0], 1, length, 1)
        modulus = build.op("Slice", self.modulus, zero, build.sizes([length], past), key_axis, dims=dims)
        return _bound_values(past, modulus, build)


def find_visible_keys(visible: ir.Value, build: Builder) -> ir.Value:
    """Reduce `visible` [batch, head, query, key] to [batch, 1, key, 1]: whether any query attends to the key."""
    batch, heads, queries, keys = known(visible)
    if (heads, queries) != (1, 1):
        visible = build.op("ReduceMax", build.cast(visible, FLOAT), axes=[1, 2])
    return build.reshape(build.cast(visible, BOOL), (batch, 1, keys, 1))


def compute_modulus(bias: ir.Value, row_factors: list[ir.Value], build: Builder) -> ir.Value:
    """A row whose factor is 0 has no visible key, whatever `bias` [batch, head, query, key] holds there."""
    visible = build.op("Greater", bias, HIDES / 2)
    for factor in row_factors:
        visible = build.op("And", visible, build.op("Greater", build.cast(factor, FLOAT), 0))
    return build.op("Where", find_visible_keys(visible, build), build.constant(math.inf, FLOAT), HIDDEN_VALUE_LIMIT)


def _match_rank(per_key: ir.Value, tokens: ir.Value, build: Builder) -> ir.Value:
    batch, _, keys, _ = known(per_key)
    return per_key if len(known(tokens)) == 4 else build.reshape(per_key, (batch, keys, 1))


def _bound_values(tokens: ir.Value, modulus: ir.Value, build: Builder) -> ir.Value:
    bounded = build.op("Mod", tokens, modulus, fmod=1, dims=known(tokens))
    if node := bounded.producer():
        BOUNDS_HIDDEN_KEYS.set(node, True)
    declare_bounded(bounded)
    return bounded
