"""Attention over a cache with grouped heads, with no copy of the cache for each head of a group.

GroupQueryAttention would do that too, but on a CPU it is no faster, and it takes only some masks and runtimes.
Plain products take any, and share their work among threads however few the cache's heads are.
"""

import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.layout import View, trace
from fusions.catalog import Fusion
from fusions.graph.nodes import INT64, attribute, made_by, operands, optional
from fusions.lower.builder import Builder
from fusions.lower.hidden_keys import HiddenKeys
from fusions.lower.transpose import arrange
from fusions.recognise.caches import recognise_repeated_cache
from fusions.report import Refusal

_HEADS_AND_TOKENS = (0, 2, 1, 3)
_PROJECTION_BIASES, _KEY_LENGTHS, _SCORE_BIAS = 3, 4, 5


def fold_grouped_heads(kernel: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """The G heads that share a key become G times as many queries of one head:

    Q [B, S, N * G * D] as [B, N, G * S, D];  K, V [B, N, T, D];  bias [B, N * G or 1, S, T] as [B, N or 1, G * S, T]
    softmax(scale * Q K' + bias) V, as [B, S, N * G * D]
    """
    if not build.has_made(kernel) or optional(kernel, 2) is None:
        return None
    query, repeated_keys, repeated_values = operands(kernel)[:3]
    zeroing = made_by(repeated_keys, "Where")  # see hidden_keys.py
    if zeroing is not None and build.has_made(zeroing):
        is_visible, repeated_keys = operands(zeroing)[:2]
    else:
        is_visible = None
    keys, values = recognise_repeated_cache(repeated_keys), recognise_repeated_cache(repeated_values)
    if keys is None or values is None or keys.shape != values.shape:
        return None
    if not build.variant.avoids_slow_kernels:
        raise Refusal("this recipe keeps attention in one kernel")
    if optional(kernel, _PROJECTION_BIASES) or optional(kernel, _KEY_LENGTHS) or attribute(kernel, "unidirectional"):
        raise Refusal("its mask is not a bias")

    batch, length, _ = known(query)
    heads, (shared_heads, size) = attribute(kernel, "num_heads"), fixed(keys.shape[1::2])
    group = heads // shared_heads
    by_head = trace(query).reshape((batch, length, heads, size)).transpose(_HEADS_AND_TOKENS)
    rows = build.reshape(_made(by_head, build), (batch, shared_heads, group * length, size), query)
    of_scores = (batch, shared_heads, group * length, keys.shape[2])
    scale = attribute(kernel, "scale")
    cached_keys, cached_values = HiddenKeys(is_visible).protect(_made(keys, build), _made(values, build), build)
    scores = build.op("ms::FusedMatMul", rows, cached_keys, alpha=scale, transB=1, dims=of_scores)
    if (bias := optional(kernel, _SCORE_BIAS)) is not None:
        scores = build.op("Add", scores, _for_groups(bias, group, build), dims=of_scores)
    weights = build.op("Softmax", scores, axis=3)
    context = build.op("MatMul", weights, cached_values, dims=known(rows))
    by_token = build.transpose(build.reshape(context, by_head.shape, query), _HEADS_AND_TOKENS)
    return {kernel.outputs[0]: build.reshape(by_token, known(query), query)}


def _made(view: View, build: Builder) -> ir.Value:
    return arrange(view, view.shape, build)


def _for_groups(bias: ir.Value, group: int, build: Builder) -> ir.Value:
    batch, heads, queries, keys = known(bias)
    if heads == 1:
        repeats = build.constant([1, 1, group, 1], INT64)
        return build.op("Tile", bias, repeats, dims=(batch, 1, group * queries, keys))
    return build.reshape(bias, (batch, fixed([heads])[0] // group, group * queries, keys))


GROUPED_HEADS = Fusion(
    "Attention reads a cache with grouped heads once, with no copy for each head. In the CPU's `lean`, int8 and int4.",
    ("ms::MultiHeadAttention",),
    fold_grouped_heads,
    after=("attention",),
)
