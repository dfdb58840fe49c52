"""Rotary embeddings as one kernel, reading the model's own tables of cosines and sines."""

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Dim, broadcast, least, product
from fusions.algebra.layout import trace
from fusions.catalog import Fusion
from fusions.graph.nodes import INT64
from fusions.lower.builder import Builder
from fusions.lower.facts import ROTATION_TABLES, RotationTables
from fusions.lower.transpose import arrange
from fusions.recognise.rotary import Table, recognise_rotary
from fusions.report import Refusal

SWAP = (0, 2, 1, 3)


def fuse_rotary(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """Each pair of columns (a, b) -> (a cos - b sin, b cos + a sin) becomes RotaryEmbedding(x, positions, cos, sin).

    x is [batch, head, length, size] or [batch, length, head, size]. The kernel gets it as [batch, length, head * size],
    and each table as [length or batch * length, pairs].
    """
    if (rotary := recognise_rotary(anchor)) is None:
        return None
    build.require_float(rotary.x)
    dims = (*known(rotary.x)[:3], product(known(rotary.x)[3:]))
    lead = broadcast(rotary.cos.dims[:3], rotary.sin.dims[:3])
    heads_axis = next((axis for axis in (1, 2) if lead[axis] == 1 and isinstance(dims[axis], int)), None)
    if heads_axis is None:
        raise Refusal("its tables differ between the heads, or the number of heads is not fixed")
    perm = SWAP if heads_axis == 1 else (0, 1, 2, 3)
    batch, length, heads, size = (dims[axis] for axis in perm)
    largest = build.require("ms::RotaryEmbedding").largest_head
    if isinstance(size, int) and size > largest:
        raise Refusal(f"the kernel takes head sizes up to {largest}")
    rows = (1 if lead[0] == 1 else batch, length)
    cos, sin = (_cache(table, perm, rows, rotary.x, build) for table in (rotary.cos, rotary.sin))
    x = arrange(trace(rotary.x).reshape(dims).transpose(perm), (batch, length, heads * size), build)
    result = rotate(x, cos, sin, heads, rotary.interleaved, build)
    per_head = build.transpose(build.reshape(result, (batch, length, heads, size)), perm)
    return {rotary.y: build.reshape(per_head, known(rotary.y))}


def _cache(table: Table, perm: tuple[int, ...], rows: tuple[Dim, Dim], x: ir.Value, build: Builder) -> ir.Value:
    """The table as [1 or batch, length, pairs]."""
    dims = table.dims
    value = build.reshape(table.value, (dims[0], dims[perm[1]], dims[3]))
    if len(table.columns) != dims[3] or list(table.columns) != sorted(table.columns):
        value = build.op("Gather", value, build.constant(np.array(table.columns), INT64), axis=2)
    return build.expand(value, (*rows, 1), x)


def rotate(x: ir.Value, cos: ir.Value, sin: ir.Value, heads: Dim, interleaved: bool, build: Builder) -> ir.Value:
    """Rotate [batch, length, heads * size] by tables that have a row for each position, or for each token."""
    *rows, pairs = known(cos)
    positions = build.constant([0], INT64)  # an offset, from which the kernel counts
    if rows[0] != 1:
        counted = build.op("Range", 0, build.size(product(known(x)[:2]), x), 1)
        positions = build.reshape(counted, known(x)[:2], x)
    caches = [build.reshape(table, (product(rows), pairs)) for table in (cos, sin)]
    if rows[0] != 1 and least(rows[0]) < 1 and not build.require("ms::RotaryEmbedding").takes_short_tables:
        # The kernel wants a row for each position, even of an empty batch.
        extra = build.sizes([rows[1]], x)
        caches = [build.pad(cache, {0: extra}, {0: product(rows) + rows[1]}) for cache in caches]
    options = {"num_heads": heads, "rotary_embedding_dim": 2 * pairs, "interleaved": int(interleaved)}
    (result,) = build.node("ms::RotaryEmbedding", [x, positions, *caches], options)
    ROTATION_TABLES.set(result, RotationTables(cos, sin))
    return result


ROTARY = Fusion("Rotary position embeddings: in halves or interleaved, whole or partial.", ("Neg", "Sub"), fuse_rotary)
