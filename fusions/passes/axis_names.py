"""Keeps onnxruntime from taking axes for equal because they share a name.

It runs a model whose namesakes differ, until it reuses one's buffer for another and fails. Which buffers it reuses
changes with every rewrite. So what is computed from such inputs is declared with names that do tell sizes apart.
"""

from collections import defaultdict

import onnx_ir as ir

from fusions.algebra.dims import Dim, shape
from fusions.graph.nodes import made_by, operands


def tell_namesakes_apart(graph: ir.Graph) -> dict[ir.Value, ir.Shape]:
    """The shapes to declare. onnxruntime's own inference carries their names on."""
    sizes: dict[str | None, set[Dim]] = defaultdict(set)
    for value in graph.inputs:
        for name, dim in zip(_names(value), shape(value) or (), strict=False):
            sizes[name].add(dim)
    ambiguous = {name for name, meanings in sizes.items() if name and len(meanings) > 1}
    # The tensors in a sequence need not agree even with each other.
    inputs = [x for x in graph.inputs if ambiguous.intersection(_names(x)) or (any(_names(x)) and shape(x) is None)]
    readers = dict.fromkeys(node for value in inputs for node in value.consumers())
    outputs = (output for node in readers for output in node.outputs if not output.is_graph_output())
    return {output: ir.Shape(names) for output in outputs if (names := _own_names(output))}


def _own_names(value: ir.Value) -> list[str | None]:
    if not isinstance(value.type, ir.TensorType):
        return []
    if (node := made_by(value, "SequenceAt", "OptionalGetElement")) and (declared := operands(node)[0].shape):
        return [None if isinstance(dim, int) else f"zoofuse:{value.name}[{axis}]" for axis, dim in enumerate(declared)]
    return [None if isinstance(dim, int) else f"zoofuse:{dim!r}" for dim in shape(value) or ()]


def _names(value: ir.Value) -> list[str | None]:
    return [dim.value if isinstance(dim, ir.SymbolicDim) else None for dim in value.shape or ()]
