"""layer_norm(words[ids] + positions[places] + segments[kinds]), as one kernel.

Gather counts a negative id from the end of its table. For an id outside it, it fails or, on a backend that checks no
indices, gives zeros. The kernel does none of this. So each id is first looked up, by a Gather, in a list of its
table's row numbers. Where indices are not checked those start at 1, and row 0 of the table holds zeros.
"""

from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, fixed, known
from fusions.algebra.dims import Dim, Shape, matches, minimum, nonnegative, padded, shape, static
from fusions.algebra.indices import Indices
from fusions.catalog import Fusion
from fusions.graph.nodes import (
    INT32,
    attribute,
    constant,
    dtype_of,
    is_float,
    made_by,
    only_reader,
    operands,
    tensor,
    weights,
)
from fusions.graph.weights import AfterZeros
from fusions.lower.builder import Builder
from fusions.lower.norms import affine
from fusions.lower.sizes import from_inputs
from fusions.recognise.norms import Norm, recognise_norm
from fusions.report import Refusal


class Embedding(NamedTuple):
    table: ir.Value
    ids: ir.Value
    rows: int
    formula: Any
    """The id at each place, where the graph decides it: a number, or the position itself."""


class Roles(NamedTuple):
    word: Embedding
    position: Embedding
    segment: Embedding | None
    uniform: list[Embedding]
    """Those that read the same row everywhere, which is added to the table of positions."""


def fuse_embed_layer_norm(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """layer_norm(words[ids] + positions[places] + segments[kinds]) becomes EmbedLayerNormalization.

    Each table is [its own rows, width], and each tensor of ids broadcasts to [batch, length]. The segments may be
    missing. The kernel can also return the sum.
    """
    if build.recipe.schemes is not None:  # the kernel takes no quantized table
        return None
    norm = recognise_norm(anchor)
    if norm is None or norm.axes != (-1,) or len(dims := shape(norm.x) or ()) != 3:
        return None
    place = Indices(dims[:2])
    addends = _addends(norm.x)
    if folded := [value for value in addends if constant(value) is not None]:
        addends = [value for value in addends if value not in folded] + [reduce(partial(build.op, "Add"), folded)]
    found = [_embedding(value, dims, place, build) for value in addends]
    lookups = [lookup for lookup in found if lookup]
    if len(lookups) < max(2, len(found)):
        return None
    build.require_float(norm.x)
    return _lower(norm, _roles(lookups, place), place, build)


def _roles(lookups: list[Embedding], place: Indices) -> Roles:
    """The words have the largest table. The positions are those whose ids count the places, or the next largest."""
    uniform = [lookup for lookup in lookups if isinstance(lookup.formula, int) and 0 <= lookup.formula < lookup.rows]
    varying = [lookup for lookup in lookups if lookup not in uniform]
    varying.sort(key=lambda lookup: (lookup.formula == place.index[1], -lookup.rows))
    if len(varying) not in (2, 3) or varying[0].formula is not None:
        raise Refusal("the kernel adds a word, a position and at most one segment embedding")
    word, *others = varying
    position = next((x for x in others if x.formula == place.index[1]), others[0])
    segment = next((x for x in others if x is not position), None)
    if segment and is_float(segment.ids):
        raise Refusal("the kernel adds one table of positions")
    return Roles(word, position, segment, uniform)


def _lower(norm: Norm, roles: Roles, place: Indices, build: Builder) -> dict[ir.Value, ir.Value]:
    word, position, segment, uniform = roles
    dtype, (batch, length, width) = dtype_of(norm.x), known(norm.x)
    counted = _counts_within_table(position, place, length, build)
    positions = position.table if counted else _table(position, build)
    if uniform:
        positions = build.weight(partial(_with_fixed_rows, positions, uniform), dtype, fixed(known(positions)))
    scale, shift = affine(norm, dtype, build)
    if shape(scale) != (width,) or (shift and shape(shift) != (width,)):
        raise Refusal("the kernel takes one scale and shift for each column")
    if counted and not build.backend.checks_indices:
        word = word._replace(ids=_no_longer_than(word.ids, length, position.rows, build))
    position_dims = (1 if position.formula == place.index[1] else batch, length)
    inputs = [
        _row_numbers(word, (batch, length), build),
        segment and _row_numbers(segment, (batch, length), build),
        _table(word, build),
        positions,
        segment and _table(segment, build),
        scale,
        shift or build.constant(np.zeros(fixed([width])), dtype),
        None,  # a mask
        None if counted else _row_numbers(position, position_dims, build),
    ]
    outputs = 2 if only_reader(norm.x) else 3
    result, unread_count, *total = build.node("ms::EmbedLayerNormalization", inputs, {"epsilon": norm.epsilon}, outputs)
    unread_count.type = ir.TensorType(INT32)
    return {norm.y: result, norm.x: total[0]} if total else {norm.y: result}


def _with_fixed_rows(table: ir.Value, uniform: list[Embedding]) -> np.ndarray:
    return weights(table) + sum(weights(lookup.table)[lookup.formula] for lookup in uniform)


def _addends(total: ir.Value, depth: int = 3) -> list[ir.Value]:
    if depth == 0 or (node := made_by(total, "Add")) is None:
        return [total]
    return [part for x in operands(node) for part in (_addends(x, depth - 1) if only_reader(x) else [x])]


def _embedding(value: ir.Value, dims: Shape, place: Indices, build: Builder) -> Embedding | None:
    if (data := constant(value)) is not None and data.ndim == 3 and (data == data[:1]).all():
        value = build.constant(data[0], dtype_of(value))
    if tensor(value) is not None and len(own := known(value)) <= 3 and padded(own, 3) == (1, *dims[1:]):
        # Where the length is fixed, the position embeddings have been folded into a constant.
        return Embedding(build.reshape(value, dims[1:]), value, fixed(dims[1:])[0], place.index[1])
    gather = made_by(value, "Gather")
    if gather is None or attribute(gather, "axis", 0) != 0 or tensor(gather.inputs[0]) is None:
        return None
    table, ids = operands(gather)
    sizes, own = static(shape(table)) or (), known(ids)
    if sizes[1:] != dims[2:] or len(own) not in (1, 2):
        return None
    batch, length = padded(own, 2)
    formula = None
    if batch in (1, dims[0]) and matches(length, dims[1]):
        with suppress(Unknown):
            formula = place.number(ids, (place.index[0] if batch != 1 else 0, place.index[1])[2 - len(own) :])
    return Embedding(table, ids, sizes[0], formula)


def _counts_within_table(position: Embedding, place: Indices, length: Dim, build: Builder) -> bool:
    """Whether the kernel may count the positions itself: the original fails too where they would run off the table."""
    if position.formula != place.index[1]:
        return False
    if build.backend.checks_indices or nonnegative(position.rows - length):
        return True
    return nonnegative(position.rows - known(position.ids)[-1]) and build.opset >= 12 and from_inputs(length)


def _no_longer_than(ids: ir.Value, length: Dim, rows: int, build: Builder) -> ir.Value:
    """The same ids, through a Reshape that fails if they outnumber the positions. It takes no kernel."""
    if nonnegative(rows - length):
        return ids
    dims = known(ids)
    if dims[-1] != length:
        raise Refusal("its words are broadcast along the positions")
    target = build.sizes([*[0] * (len(dims) - 1), minimum(length, rows) or rows])
    return build.op("Reshape", ids, target, dims=dims)


def _table(lookup: Embedding, build: Builder) -> ir.Value:
    if build.backend.checks_indices or (table := lookup.table.const_value) is None:
        return lookup.table
    return build.lazy(AfterZeros(table), (lookup.table, AfterZeros))


def _row_numbers(lookup: Embedding, dims: Shape, build: Builder) -> ir.Value:
    first = 0 if build.backend.checks_indices else 1
    numbers = build.constant(np.arange(first, first + lookup.rows), INT32)
    found = build.op("Gather", numbers, lookup.ids)
    return build.expand(build.reshape(found, padded(known(lookup.ids), 2)), dims)


EMBED_LAYER_NORM = Fusion(
    "Word, position and segment look-ups, their sum and the layer norm after it.",
    ("LayerNormalization",),
    fuse_embed_layer_norm,
    after=("layer_norm",),
)
