"""Clean-up that never makes a graph worse: folds constants, drops no-ops, shares repeats, shortens shape arithmetic."""

from collections import ChainMap
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, content, known, permutation, slices
from fusions.algebra.dims import least, shape
from fusions.algebra.inference import sequence_piece, taken_branch
from fusions.algebra.ties import inherit_ties, is_alias
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import (
    FLOAT,
    FLOAT16,
    INT32,
    INT64,
    RESHAPES,
    attribute,
    bodies,
    constant,
    dtype_of,
    either_order,
    is_float,
    kind,
    made_by,
    names,
    only_reader,
    operands,
    optional,
    scalar,
    tensor,
    walk,
)
from fusions.lower.builder import Builder
from fusions.lower.sizes import from_inputs
from fusions.report import Refusal

_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0, "Pow": 1, "And": 1, "Or": 0}
_WIDENINGS = {(FLOAT16, FLOAT), (FLOAT16, ir.DataType.DOUBLE), (FLOAT, ir.DataType.DOUBLE), (INT32, INT64)}
_COMMUTATIVE = names("Mul Add And Or")
NOT_REPEATABLE = names(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike If Loop Scan"
)


def simplify(model: ir.Model, build: Builder) -> None:
    """Readers go first, so that arithmetic which they no longer need is gone before it is looked at."""
    for node in reversed(list(walk(model.graph))):
        if node.graph is None or not node.outputs or node.outputs[0].is_graph_output():
            continue
        build.begin(node, "simple")
        try:
            simpler = _simpler(node, build)
        except Refusal, Unknown:
            simpler = None
        if simpler is not None and simpler is not node.outputs[0]:
            redirect(node.outputs[0], simpler)
            remove_unused([node])
        build.end()
    for cast in [node for node in walk(model.graph) if kind(node) == "Cast"]:
        _drop_round_trip(cast)
    _share_repeats(model.graph, ChainMap())


def _drop_round_trip(cast: ir.Node) -> None:
    """onnxruntime drops a Cast to a wider type and back too, but overlooks the subgraphs that read the result."""
    if cast.graph is not None and (inner := made_by(cast.inputs[0], "Cast")):
        source, result = operands(inner)[0], cast.outputs[0]
        if source.dtype == result.dtype and (result.dtype, inner.outputs[0].dtype) in _WIDENINGS:
            redirect(result, source)
            remove_unused([cast])


def _simpler(node: ir.Node, build: Builder) -> ir.Value | None:
    name, result = kind(node), node.outputs[0]
    if _reshapes_nothing(node) and dtype_of(result) in (FLOAT, INT64):
        zero = ir.Tensor(np.zeros(1, dtype_of(result).numpy()))
        return build.op("ConstantOfShape", build.sizes(known(result)), value=zero, dims=known(result))
    if _reshapes_nothing(node) or any(map(_reshapes_nothing, result.consumers())):
        return None
    if (data := constant(result)) is not None:
        return build.constant(data, dtype_of(result))
    sizes = content(result)
    if sizes is not None and sizes.ndim < 2 and result.dtype == INT64 and all(map(from_inputs, sizes.flat)):
        return build.sizes(sizes.tolist()) if sizes.ndim else build.size(sizes.item())
    if (same := _unchanged_input(node, name)) is not None:
        return same
    source = optional(node, 0)
    if source is None or source.dtype == ir.DataType.STRING:
        return None
    own_weight = tensor(source) is not None and only_reader(source) is not None
    if name in RESHAPES and (own_weight or (name == "Reshape" and _could_be_simpler(node, build))):
        return build.reshape(source, known(result))
    if name == "Transpose" and own_weight:
        return build.transpose(source, permutation(node))
    if name == "CastLike" and result.dtype is not None:
        return build.cast(source, result.dtype)
    if name == "SequenceAt" and (piece := sequence_piece(node)):
        return build.op("Slice", piece[0], axes=[piece[1]], starts=[piece[2]], ends=[piece[3]])
    for x, factor in either_order(node) if name == "Mul" else ():
        if scalar(factor) == -1 and is_float(x) and known(x) == known(result):
            return build.op("Neg", x)
    return None


def _reshapes_nothing(node: ir.Node) -> bool:
    """A Reshape of a tensor that is always empty. onnxruntime refuses some targets for it once it can read them."""
    return node.op_type == "Reshape" and 0 in (shape(node.inputs[0]) or ())


def _could_be_simpler(reshape: ir.Node, build: Builder) -> bool:
    if build.opset < 14 and sum(least(dim) < 1 for dim in known(reshape.outputs[0])) > 1:
        return False  # no target says that two sizes are 0
    return constant(optional(reshape, 1)) is None or made_by(reshape.inputs[0], *RESHAPES) is not None


def inline_settled_branches(model: ir.Model) -> None:
    """Replace each If whose condition follows from fixed sizes with the branch that it takes."""
    for node in reversed(list(walk(model.graph))):  # inner ones first
        if kind(node) == "If" and node.graph is not None and (branch := taken_branch(node)) is not None:
            _inline_branch(node, branch)


def _inline_branch(node: ir.Node, branch: ir.Graph) -> None:
    assert node.graph is not None
    inherit_ties(node.graph, branch)
    results = list(branch.outputs)
    branch.outputs.clear()
    moved = list(branch)
    branch.remove(moved)
    node.graph.insert_before(node, moved)
    for old, new in zip(node.outputs, results, strict=True):
        redirect(old, new)
    remove_unused([node])


def _unchanged_input(node: ir.Node, name: str) -> ir.Value | None:
    inputs, result = operands(node), node.outputs[0]
    if name == "Identity":
        return None if is_alias(node) else inputs[0]
    if name == "Concat":
        filled = [value for value in inputs if 0 not in (shape(value) or ())]
        return filled[0] if len(filled) == 1 and shape(filled[0]) == shape(result) is not None else None
    if name == "Cast" and inputs[0].dtype == attribute(node, "to"):
        return inputs[0]
    if name == "Dropout" and not any(output.uses() for output in node.outputs[1:]):
        return inputs[0] if optional(node, 2) is None or scalar(inputs[2]) == 0 else None
    if (dims := shape(result)) is None:
        return None
    if name in _NEUTRAL:
        for x, other in (inputs, inputs[::-1])[: 1 + (name in _COMMUTATIVE)]:
            if scalar(other) == _NEUTRAL[name] and shape(x) == dims:
                return x
    if name == "Slice" and shape(inputs[0]) == dims:
        return inputs[0] if all(cut.step == 1 for cut in slices(node, len(dims)).values()) else None
    return inputs[0] if name in ("Expand", "Tile", "Reshape") and shape(inputs[0]) == dims else None


def _share_repeats(graph: ir.Graph, seen: ChainMap[Hashable, ir.Node]) -> None:
    graph.sort()
    repeats = []
    for node in graph:
        for body in bodies(node):
            _share_repeats(body, seen.new_child())
        if node.domain or node.op_type in NOT_REPEATABLE or node.outputs[0].is_graph_output():
            continue
        settings = sorted((name, _comparable(given)) for name, given in node.attributes.items())
        wanted = (bool(output.name) for output in node.outputs)
        # onnxruntime would take a size from an outer graph to the GPU, and wait for it to come back.
        scope = graph if content(node.outputs[0]) is not None else None
        first = seen.setdefault((node.op_type, scope, node.inputs, *settings, *wanted), node)
        if first is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                redirect(old, new)
            repeats.append(node)
    remove_unused(repeats)


def _comparable(given: ir.Attr) -> Hashable:
    if given.type == ir.AttributeType.TENSOR:
        return given.value.dtype, given.value.shape.numpy(), given.value.tobytes()
    return id(given) if given.type == ir.AttributeType.GRAPH else repr(given.value)
