"""Q, K and V of a decoder with a cache as one product and one rotation, since it takes one token at a time.

The rotary kernel has a row of its tables for each token, and none for a head. So each head of each token goes in as a
token of its own, and those of V get the rows of an angle of zero.
"""

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known, permutation
from fusions.algebra.dims import shape
from fusions.catalog import Fusion
from fusions.graph.nodes import BOOL, attribute, kind, only_reader, operands
from fusions.lower.builder import Builder
from fusions.lower.facts import ROTATION_TABLES
from fusions.lower.linear import SHARED_WEIGHT_ELEMENTS, project
from fusions.lower.rotary import SWAP, rotate
from fusions.recognise.caches import continues_a_cache
from fusions.recognise.linear import Linear, recognise_linear


def share_rotation(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """rotate(x @ Wq), rotate(x @ Wk), x @ Wv become split(rotate(x @ [Wq Wk Wv])). x is [batch, length, rows]."""
    tables, first = ROTATION_TABLES.of(anchor.outputs[0]), recognise_linear(operands(anchor)[0])
    if tables is None or first is None or not continues_a_cache(build.model.graph):
        return None
    rotated, plain = _products_of(first.x, anchor)
    widths = [linear.dims[1] for linear in rotated.values()]
    if anchor.outputs[0] not in rotated or len(rotated) < 2:
        return None
    parts = dict(sorted(rotated.items(), key=lambda item: -item[1].dims[1]))
    parts |= {y: linear for y, linear in plain.items() if linear.dims[1] == min(widths)}
    widths = [linear.dims[1] for linear in parts.values()]
    if sum(widths) * first.dims[0] > SHARED_WEIGHT_ELEMENTS:
        return None

    (batch, length, _), size = known(first.x), _head_size(anchor)
    turns = np.repeat([y in rotated for y in parts], [width // size for width in widths])
    cos, sin = (_for_each_head(table, turns, still, build) for table, still in zip(tables, (1, 0), strict=True))
    joined = project(first.x, [(linear, np.arange(linear.dims[1])) for linear in parts.values()], build)
    heads = build.reshape(joined, (batch, length * len(turns), size))
    joined = build.reshape(rotate(heads, cos, sin, 1, attribute(anchor, "interleaved"), build), known(joined))
    if (whole := _side_by_side(list(parts))) is not None:
        return {whole: joined}
    by_head = [x for y in parts if (x := _heads_first(y, size)) is not None]
    if len(by_head) == len(parts):  # one Transpose then does for all
        stacked = build.transpose(build.reshape(joined, (batch, length, len(turns), size)), SWAP)
        pieces = build.node("Split", [stacked], {"axis": 1, "split": [width // size for width in widths]}, len(parts))
        return dict(zip(by_head, pieces, strict=True))
    return dict(zip(parts, build.node("Split", [joined], {"axis": 2, "split": widths}, len(parts)), strict=True))


def _side_by_side(parts: list[ir.Value]) -> ir.Value | None:
    """Their Concat along the last axis, if that is all that reads them."""
    join = only_reader(parts[0], "Concat")
    if join is None or list(join.inputs) != parts or not all(map(only_reader, parts)):
        return None
    return join.outputs[0] if attribute(join, "axis") % 3 == 2 else None


def _heads_first(y: ir.Value, size: int) -> ir.Value | None:
    """y [batch, length, head * size] as [batch, head, length, size], if it is read in no other form."""
    reshape = only_reader(y, "Reshape")
    if reshape is None or shape(reshape.outputs[0]) != (*known(y)[:2], fixed(known(y)[2:])[0] // size, size):
        return None
    transpose = only_reader(reshape.outputs[0], "Transpose")
    return transpose.outputs[0] if transpose and permutation(transpose) == SWAP else None


def _products_of(x: ir.Value, rotation: ir.Node) -> tuple[dict[ir.Value, Linear], dict[ir.Value, Linear]]:
    """By their results: the products that are only rotated, in the same way, and the others."""
    rotated, plain = {}, {}
    for node in (node for node in x.consumers() if kind(node) == "MatMul" and node.graph is rotation.graph):
        add = only_reader(node.outputs[0], "Add")
        y = add.outputs[0] if add and recognise_linear(add.outputs[0]) else node.outputs[0]
        if (linear := recognise_linear(y)) is None or linear.x is not x:
            continue
        if (reader := only_reader(y, "ms::RotaryEmbedding")) and _rotate_alike(reader, rotation):
            rotated[reader.outputs[0]] = linear
        else:
            plain[y] = linear
    return rotated, plain


def _rotate_alike(a: ir.Node, b: ir.Node) -> bool:
    if ROTATION_TABLES.of(a.outputs[0]) != ROTATION_TABLES.of(b.outputs[0]) or a.graph is not b.graph:
        return False
    return attribute(a, "interleaved") == attribute(b, "interleaved") and _head_size(a) == _head_size(b)


def _head_size(rotation: ir.Node) -> int:
    return fixed(known(rotation.outputs[0])[2:])[0] // attribute(rotation, "num_heads")


def _for_each_head(table: ir.Value, turns: np.ndarray, still: int, build: Builder) -> ir.Value:
    """[rows, length, pairs] as [rows, length * heads, pairs], with `still` for the heads that do not turn."""
    rows, length, pairs = known(table)
    by_head = build.op(
        "Where", build.constant(turns[:, None], BOOL), build.reshape(table, (rows, length, 1, pairs)), still
    )
    return build.reshape(by_head, (rows, length * len(turns), pairs), table)


SHARED_ROTARY = Fusion(
    "Q, K and V of a decoder with a cache, as one product and one rotation.",
    ("ms::RotaryEmbedding",),
    share_rotation,
    after=("attention",),
)
