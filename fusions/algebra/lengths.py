"""Which sizes cannot be zero. Any axis may be empty, unless an operator that always runs would fail on that."""

import onnx_ir as ir

from fusions.algebra.contents import content
from fusions.algebra.dims import Dim, shape
from fusions.graph.nodes import attribute, bodies, constant, kind, optional


def never_empty(node: ir.Node) -> list[Dim]:
    name = kind(node)
    if name == "Conv":  # onnxruntime refuses an image that is smaller than the kernel
        return list((shape(node.outputs[0]) or ())[2:])
    if name == "If":
        first, second = ([dim for inner in branch for dim in never_empty(inner)] for branch in bodies(node))
        return [dim for dim in dict.fromkeys(first) if dim in second]
    if name not in ("Gather", "Reshape") or not (dims := shape(node.inputs[0])):
        return []
    if name == "Gather":
        indices, axis = constant(node.inputs[1]), attribute(node, "axis", 0)
        return [dims[axis]] if indices is not None and indices.size and -len(dims) <= axis < len(dims) else []
    if attribute(node, "allowzero") or (target := content(optional(node, 1))) is None or -1 not in target.flat:
        return []
    # -1 cannot be worked out beside a size of zero.
    return [dim for dim, asked in zip(dims, target.flat, strict=False) if asked in (0, dim)]
