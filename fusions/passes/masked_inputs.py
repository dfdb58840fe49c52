"""Finds the nodes that must stay in float32, so that a value behind a mask cannot change the other outputs.

A mask multiplies by zero, and 0 * 1e20 is 0. In fp16 that value has become infinity, and the product is NaN.
"""

import onnx_ir as ir

from fusions.algebra.contents import content
from fusions.algebra.dims import shape
from fusions.graph.nodes import (
    BOOL,
    REPEATS,
    RESHAPES,
    attribute,
    constant,
    either_order,
    is_float,
    kind,
    made_by,
    names,
    optional,
)
from fusions.lower.builder import Builder
from fusions.passes.operators import PRODUCTS
from fusions.recognise.masks import extremes
from fusions.recognise.unbounded import (
    BIAS_INPUTS,
    declare_bounded,
    find_unbounded_activations,
    find_unbounded_inputs,
    get_data_inputs,
    is_float_input,
)

_MASK_CONVERSIONS = RESHAPES | REPEATS | names("Cast Identity Slice Sub Transpose")
_KEY_LENGTH_INPUTS = {"ms::Attention": 3, "ms::MultiHeadAttention": 4}


def find_nodes_before_masks(nodes: list[ir.Node], build: Builder) -> set[ir.Node]:
    """Return the nodes that read unbounded caller data and feed a mask. `nodes` are in topological order."""
    masking_nodes = _find_masking_nodes(nodes)
    if masking_nodes and all(kind(node) == "Mul" for node in masking_nodes):
        shared_factors = set.intersection(*(set(node.inputs) for node in masking_nodes))
        for node in masking_nodes if shared_factors else ():  # one mask, whose first product removes all that it hides
            declare_bounded(node.outputs[0])
    # The attention lowering has already bounded the hidden entries of its own kernels' caches.
    lowered = {node for node in masking_nodes if kind(node) in BIAS_INPUTS and build.has_made(node)}
    groups = (lowered, find_unbounded_activations), (masking_nodes - lowered, find_unbounded_inputs)
    return {node for roots, find in groups for node in _find_ancestors(roots) if any(map(find, get_data_inputs(node)))}


def _find_masking_nodes(nodes: list[ir.Node]) -> set[ir.Node]:
    masking_nodes: set[ir.Node] = set()
    after_product: set[ir.Value] = set()
    masked_weights: set[ir.Value] = set()
    for node in nodes:
        operator = kind(node)
        if operator in PRODUCTS or not after_product.isdisjoint(node.inputs):
            after_product.update(node.outputs)
        if not masked_weights.isdisjoint(node.inputs) or (operator == "Softmax" and extremes(*get_data_inputs(node))):
            masking_nodes.add(node)
            masked_weights.update(() if operator in PRODUCTS or operator.startswith("Reduce") else node.outputs)
        elif operator in BIAS_INPUTS:
            masking_nodes.update([node] * _hides_keys(node))
        elif operator == "Mod" and is_float(node.outputs[0]):  # see lower/hidden_keys.py
            masking_nodes.add(node)
        elif operator in ("Mul", "MatMul"):
            is_masked = any(data in after_product and _is_mask(factor, data) for data, factor in either_order(node))
            masking_nodes.update([node] * is_masked)
    return masking_nodes


def _hides_keys(attention: ir.Node) -> bool:
    operator = kind(attention)
    is_causal = attribute(attention, "unidirectional") or attribute(attention, "is_causal")
    has_lengths = operator in _KEY_LENGTH_INPUTS and optional(attention, _KEY_LENGTH_INPUTS[operator]) is not None
    bias = optional(attention, BIAS_INPUTS[operator])
    has_mask = bias is not None and (not is_float(bias) or extremes(bias))
    return bool(is_causal or has_lengths or has_mask or operator == "ms::GroupQueryAttention")


def _is_mask(factor: ir.Value, data: ir.Value) -> bool:
    """Whether `factor` comes from booleans or integers, or is a float input that is broadcast against `data`."""
    source = factor
    while source.dtype != BOOL and (node := made_by(source, *_MASK_CONVERSIONS)):
        source = next((value for value in get_data_inputs(node) if constant(value) is None), get_data_inputs(node)[0])
    if is_float(source):
        return is_float_input(source) and shape(source) != shape(data)
    return content(source) is None and (source.dtype == BOOL or source.is_graph_input())


def _find_ancestors(roots: set[ir.Node]) -> set[ir.Node]:
    """An attention with no mask mixes all its keys and values into every output, so only its queries are followed."""
    ancestors, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        inputs = get_data_inputs(node)
        if kind(node) in BIAS_INPUTS and node not in roots:
            inputs = inputs[:1]
        producers = {producer for value in inputs if (producer := value.producer()) is not None}
        pending += producers - ancestors
        ancestors |= producers
    return ancestors
