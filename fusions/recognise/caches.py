"""The keys and values that a decoder keeps from one token to the next."""

from dataclasses import replace

import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.algebra.layout import REARRANGING, SCALING, View, merged, trace
from fusions.graph.nodes import is_float, kind, made_by, names

_REPEATING = REARRANGING | names("Expand Tile")
_JOINING = names("Concat Attention ms::Attention ms::GroupQueryAttention ms::MultiHeadAttention")


def continues_a_cache(graph: ir.Graph) -> bool:
    """Whether an input past [B, N, P, D] comes back with more joined to it, as present [B, N, P + S, D]."""
    pasts = (value for value in graph.inputs if is_float(value) and len(shape(value) or ()) >= 4)
    joins = (node for past in pasts for node in past.consumers() if kind(node) in _JOINING)
    guards = (reader for join in joins for present in join.outputs for reader in present.consumers())
    return any(kind(guard) == "Identity" and guard.outputs[0].is_graph_output() for guard in guards)


def recognise_repeated_cache(value: ir.Value) -> View | None:
    """The cache [B, N, T, D], if value [B, N * G, T, D] is that with each head G > 1 times in a row:

        value[b, n * G + g] = cache[b, n]

    A cache is what the caller gives, or what is joined to that, perhaps scaled.
    """
    if len(shape(value) or ()) != 4:
        return None
    view = trace(value, _REPEATING)
    origin = trace(view.root, SCALING).root
    if not (origin.is_graph_input() or made_by(origin, "Concat")):
        return None
    batch, heads, keys, features = view.axes
    match merged(heads):
        case [*distinct, (int(), 0)] if all(stride != 0 for _, stride in (*batch, *distinct, *keys, *features)):
            return replace(view, axes=(batch, tuple(distinct), keys, features))
    return None
