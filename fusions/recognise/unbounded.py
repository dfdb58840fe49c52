"""Finds the values whose magnitude the caller controls.

A float input may hold a no-data fill such as 65535 or 1e20. That magnitude passes through products and sums, until a
norm or a saturating function bounds it.
"""

from collections.abc import Iterator

import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.graph.facts import Fact
from fusions.graph.nodes import bodies, is_float, kind, names

NORMS = names(
    "BatchNormalization InstanceNormalization LayerNormalization RMSNormalization SimplifiedLayerNormalization "
    "ms::GroupNorm ms::SkipGroupNorm ms::SkipLayerNormalization ms::SkipSimplifiedLayerNormalization"
)
BOUNDED = names("Cos Erf HardSigmoid Sigmoid Sin Softmax Tanh")
BIAS_INPUTS = {"Attention": 3, "ms::Attention": 5, "ms::GroupQueryAttention": 10, "ms::MultiHeadAttention": 5}
"""Where each attention operator takes what it adds to its scores."""

_BOUNDING_OPERATORS = (BOUNDED | NORMS | {"GroupNormalization"}) - {"BatchNormalization"}
_UNBOUNDED_INPUTS = Fact[ir.Value, frozenset[ir.Value]]("unbounded inputs")


def find_unbounded_inputs(value: ir.Value) -> frozenset[ir.Value]:
    """Return the float graph inputs that reach `value` with no bounding operator in between."""
    pending = [value]
    while pending:
        sources = list(_iterate_magnitude_sources(current := pending[-1]))
        if unresolved := [source for source in sources if not _UNBOUNDED_INPUTS.is_set(source)]:
            pending += unresolved
            continue
        inherited = (_UNBOUNDED_INPUTS.of(source) or () for source in sources)
        _UNBOUNDED_INPUTS.setdefault(pending.pop(), frozenset([current] * is_float_input(current)).union(*inherited))
    return _UNBOUNDED_INPUTS.of(value) or frozenset()


def find_unbounded_activations(value: ir.Value) -> frozenset[ir.Value]:
    """Return `find_unbounded_inputs(value)` without KV caches, whose entries only a padding mask can hide."""
    return frozenset(source for source in find_unbounded_inputs(value) if not _is_cache(source))


def declare_bounded(value: ir.Value) -> None:
    _UNBOUNDED_INPUTS.set(value, frozenset())


def is_float_input(value: ir.Value) -> bool:
    """Weights that are listed as inputs do not count."""
    return value.is_graph_input() and not value.is_initializer() and is_float(value)


def get_data_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` without an attention bias, and the outputs of its subgraphs."""
    bias_index = BIAS_INPUTS.get(kind(node))
    inputs = [value for index, value in enumerate(node.inputs) if value is not None and index != bias_index]
    return [*inputs, *(output for body in bodies(node) for output in body.outputs)]


def _iterate_magnitude_sources(value: ir.Value) -> Iterator[ir.Value]:
    node = value.producer()
    if node is None or _UNBOUNDED_INPUTS.is_set(value) or not (value.dtype is None or is_float(value)):
        return
    if kind(node) not in _BOUNDING_OPERATORS or value is not node.outputs[0]:  # a skip norm also returns its sum
        yield from get_data_inputs(node)


def _is_cache(value: ir.Value) -> bool:
    """Whether `value` is [batch, head, past, size], and is only concatenated with new keys or values."""
    readers = list(value.consumers())
    for node in readers:
        if kind(node) == "Identity":
            readers += node.outputs[0].consumers()
    operators = {kind(node) for node in readers} - {"Identity", "Shape"}
    return len(shape(value) or ()) == 4 and operators <= {"Concat", "Mod", "Cast", *BIAS_INPUTS}
