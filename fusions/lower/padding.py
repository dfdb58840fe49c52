"""Runs the layers on the real tokens alone, where the caller promises that padding does not matter.

`attention` leaves no `PADDING` where launches cost most: counting the tokens makes the host wait, and rules out replay.
"""

from collections.abc import Container

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Shape, product, shape
from fusions.algebra.indices import Lookup
from fusions.catalog import Fusion
from fusions.graph.nodes import (
    ELEMENTWISE,
    INT64,
    attribute,
    kind,
    made_by,
    names,
    only_reader,
    operands,
    optional,
    tensor,
)
from fusions.lower.attention_by_row import Rows, attend_by_row, can_attend_by_row
from fusions.lower.builder import Builder
from fusions.lower.facts import PADDING
from fusions.lower.masks import holds
from fusions.lower.right_padding import check_right_padding
from fusions.recognise.norms import NORM_OPERATORS

_PER_TOKEN = ELEMENTWISE | names(
    "MatMul ms::BiasGelu ms::FastGelu ms::SkipLayerNormalization ms::SkipSimplifiedLayerNormalization"
)


def remove_padding(attention: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """f(x) becomes f(x[real])[places], for all the work f on single tokens that follows the attentions with one mask.

    x is [batch, length, features], and x[real] is [1, real tokens, features].
    """
    padding, graph = PADDING.of(attention.outputs[0]), attention.graph
    if padding is None or not _is_given(padding.source) or not isinstance(graph, ir.Graph):
        return None
    region = _per_token_region(graph, padding, build)
    if not any(kind(node) == "MatMul" for node in region):
        return None
    kept = _kept(padding, build)
    real, counts = build.op("NonZero", kept), build.op("CumSum", build.cast(kept, INT64), 0)
    places = build.reshape(build.op("Sub", counts, 1), padding.dims)  # of the real token at or before each
    rows = _rows(kept, real, padding.dims, build)

    def pick(value: ir.Value, indices: ir.Value) -> ir.Value:
        dims = known(value)
        return build.op("Gather", build.reshape(value, (product(dims[:2]), dims[2])), indices)

    packed: dict[ir.Value, ir.Value] = {}
    for node in region:
        if kind(node) == "ms::MultiHeadAttention":
            given = [packed.get(x) or pick(x, real) for x in operands(node)[:3]]
            packed[node.outputs[0]] = attend_by_row(node, given, rows, build)
        else:
            inputs = [x if x is None or tensor(x) else packed.get(x) or pick(x, real) for x in node.inputs]
            packed.update(zip(node.outputs, build.copy(node, inputs), strict=True))
    return {old: pick(new, places) for old, new in packed.items() if not region.keys() >= set(old.consumers())}


def _is_given(mask: ir.Value) -> bool:
    """The promise is about what the caller passes, which a model may first bring to the shape of its tokens."""
    reshape = made_by(mask, "Reshape")
    return (operands(reshape)[0] if reshape else mask).is_graph_input()


def _per_token_region(graph: ir.Graph, padding: Lookup, build: Builder) -> dict[ir.Node, None]:
    """The nodes after the attentions with this padding that treat each token alone, in running order."""
    graph.sort()
    region: dict[ir.Node, None] = {}
    reached: set[ir.Value] = set()
    for node in graph:
        if PADDING.of(node.outputs[0]) == padding:
            PADDING.drop(node.outputs[0])  # one rewrite covers all the layers
            reached.add(node.outputs[0])
            if build.variant.avoids_slow_kernels and can_attend_by_row(node, padding.dims, build):
                region |= dict.fromkeys([*_projections(node, region, padding.dims), node])
        elif not reached.isdisjoint(node.inputs) and _is_per_token(node, padding.dims):
            if kind(node) == "Mul" and not all(x in reached or tensor(x) for x in node.inputs):
                continue  # this may be the mask, whose zeros the model relies on
            region[node] = None
            reached.update(node.outputs)
    return region


def _projections(attention: ir.Node, region: Container[ir.Node], tokens: Shape) -> list[ir.Node]:
    """The products that make the first layer's Q, K and V, for it alone."""
    makers = (made_by(x, "MatMul") for x in operands(attention)[:3] if only_reader(x) is attention)
    return [node for node in makers if node and node not in region and _is_per_token(node, tokens)]


def _is_per_token(node: ir.Node, tokens: Shape) -> bool:
    """Whether it reads only [*tokens, features] and weights, and each token's result depends on that token alone."""
    normalises_token = kind(node) in NORM_OPERATORS and attribute(node, "axis", -1) in (-1, 2)
    if not (normalises_token or kind(node) in _PER_TOKEN) or any(output.uses() for output in node.outputs[1:3]):
        return False
    if node.outputs[0].is_graph_output() or (kind(node) == "MatMul" and tensor(optional(node, 1)) is None):
        return False
    for value in filter(None, (*node.inputs, node.outputs[0])):
        dims = shape(value) or ()
        if tensor(value) is None:
            fits = len(dims) == 3 and dims[:2] == tokens and isinstance(dims[2], int)
        else:
            fits = len(dims) == 2 and value is node.inputs[1] if kind(node) == "MatMul" else set(dims[:-1]) <= {1}
        if not fits:
            return False
    return True


def _kept(padding: Lookup, build: Builder) -> ir.Value:
    """Over all tokens in one row. The check ensures that each row starts with a real token."""
    return build.reshape(check_right_padding(holds(padding, build), padding.source, build), [product(padding.dims)])


def _rows(kept: ir.Value, real: ir.Value, tokens: Shape, build: Builder) -> Rows:
    lengths = build.op("ReduceSum", build.cast(build.reshape(kept, tokens), INT64), axes=[1])
    ends, batch = build.op("CumSum", lengths, 0), build.size(tokens[0], kept)
    turns = build.op("Mul", batch, build.indicator("Greater", build.size(tokens[1], kept), 0))
    return Rows(build.op("Sub", ends, lengths), ends, turns, build.sizes(tokens[1:], kept), real)


REMOVE_PADDING = Fusion(
    "With `padding: right`, the layers skip the padded tokens. CPU only.",
    ("ms::MultiHeadAttention",),
    remove_padding,
    after=("attention", "gelu", "fast_gelu", "skip_layer_norm"),
)
