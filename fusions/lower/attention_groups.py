"""Attention over a cache with grouped heads in one kernel, with no copy of the cache for each head of a group.

The G heads that share a key become G times as many queries of one head:

    Q [B, S, N * G * D] as [B, S * G, N * D];  K, V [B, N, T, D];  bias [B, N * G or 1, S, T] as [B, N or 1, S * G, T]

One Gather puts the queries in that order, and another puts the result back. They also add and drop the query that
the kernel's alignment may need, which would otherwise take two more copies.
"""

from typing import Any

import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import Dim, product
from fusions.backends import Kernel
from fusions.lower.attention_lengths import Lengths
from fusions.lower.builder import Builder
from fusions.lower.facts import FITS_KERNEL_TYPE


def attend_in_groups(
    qkv: tuple[ir.Value, ...], bias: ir.Value | None, options: dict[str, Any], kernel: Kernel, build: Builder
) -> ir.Value:
    """`options` are those for all N * G heads. The result has the shape of Q."""
    q, k, v = qkv
    (batch, length, _), (shared_heads, size) = known(q), fixed(known(k)[1::2])
    group = options["num_heads"] // shared_heads
    lengths = Lengths(length * group, known(k)[2], qkv, bias is not None, kernel, build)
    bias = bias and _by_group(bias, group, build)
    order = _swapped((length, shared_heads, group), q, build)
    if lengths.pads_queries:
        assert bias is not None
        order, bias = lengths.with_added_query(order, shared_heads), lengths.padded_bias(bias)
    rows = build.op("Gather", build.reshape(q, (batch, length * shared_heads * group, size)), order, axis=1)
    queries = build.reshape(rows, (batch, lengths.padded_queries, shared_heads * size), q, bias or q)
    *inputs, bias = lengths.padded(queries, k, v, bias) if lengths.pads_keys else (queries, k, v, bias)
    (result,) = build.node("ms::MultiHeadAttention", [*inputs, None, None, bias], options | {"num_heads": shared_heads})
    rows = build.reshape(result, known(rows), rows)
    return build.reshape(build.op("Gather", rows, _swapped((length, group, shared_heads), q, build), axis=1), known(q))


def _swapped(dims: tuple[Dim, int, int], like: ir.Value, build: Builder) -> ir.Value:
    """The indices that read rows which lie as [S, A, B] in the order [S, B, A]."""
    count = product(dims)
    places = build.op("Range", 0, build.size(count, like), 1, dims=[count])
    return build.reshape(build.transpose(build.reshape(places, dims, like), (0, 2, 1)), [count], like)


def _by_group(bias: ir.Value, group: int, build: Builder) -> ir.Value:
    batch, heads, queries, keys = known(bias)
    if heads == 1:
        apart = build.expand(build.reshape(bias, (batch, 1, queries, 1, keys)), (1, 1, 1, group, 1))
    else:
        apart = build.reshape(bias, (batch, fixed([heads])[0] // group, group, queries, keys))
        apart = build.transpose(apart, (0, 1, 3, 2, 4))
    result = build.reshape(apart, (*known(apart)[:2], queries * group, keys), bias)
    FITS_KERNEL_TYPE.set(result, bool(FITS_KERNEL_TYPE.of(bias)))
    return result
