"""Finds the float inputs that are added to attention scores, and fills them as callers' masks are filled."""

import math

import numpy as np

from workflow.trial.edits.graph import Graph, Node
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.roles import MOVES

MASK_FILLS = (-1e4, -1e9, float(np.finfo(np.float32).min), -math.inf)
COMBINING_OPS = {"Add", "Clip", "Concat", "Max", "Min", "Sum"}
BIAS_INPUTS = {("Attention", 3), ("Attention", 5), ("MultiHeadAttention", 5), ("GroupQueryAttention", 10)}


def find_additive_masks(graph: Graph, float_input_names: list[str]) -> list[str]:
    return [name for name in float_input_names if _is_added_to_scores(graph, name)]


def fill_additive_masks(feeds: Feeds, names: list[str], fill_value: float) -> Feeds:
    """Return `feeds` with `fill_value` at the hidden keys of each mask in `names`, and 0 elsewhere.

    A mask over queries and keys is strictly causal, so that its first query has no visible key. A mask over keys alone
    hides their last third, and all of them in the last row of a batch.
    """
    masks = {}
    for name in names:
        shape, dtype = feeds[name].shape, feeds[name].dtype
        key_count, query_count = shape[-1], shape[-2] if len(shape) > 1 else 1
        hidden = np.zeros(shape, bool)
        if query_count > 1 and (len(shape) > 2 or query_count == key_count):
            hidden[...] = np.triu(np.ones((query_count, key_count), bool), max(key_count - query_count, 0))
        else:
            hidden[..., key_count - key_count // 3 :] = True
            if len(shape) > 1 and shape[0] > 1:
                hidden[-1] = True
        lowest = float(np.finfo(dtype).min) if math.isfinite(fill_value) else -math.inf
        masks[name] = np.where(hidden, max(fill_value, lowest), 0).astype(dtype)
    return feeds | masks


def _is_added_to_scores(graph: Graph, name: str) -> bool:
    values = graph.downstream([name], _preserves_mask)
    uses = {(node.op_type, input_index) for value in values for node, input_index in graph.readers[value]}
    return not uses.isdisjoint(BIAS_INPUTS) or (
        ("Softmax", 0) in uses and not uses.isdisjoint({("Add", 0), ("Add", 1)})
    )


def _preserves_mask(node: Node, input_index: int) -> bool:
    if node.op_type == "Where":
        return input_index > 0
    return node.op_type in COMBINING_OPS or (node.op_type in MOVES and input_index == 0)
