"""Works out the type, the symbolic shape and, for small tensors, the content of every value."""

from collections.abc import Sequence
from itertools import count, pairwise

import numpy as np
import onnx
import onnx_ir as ir

from fusions.algebra.contents import CONTENT, Unknown, content, evaluate, known
from fusions.algebra.dims import SHAPE, Dim, InputAxis, Shape, input_axes, require_positive, shape, short_name, size
from fusions.algebra.lengths import never_empty
from fusions.algebra.poly import atom
from fusions.algebra.shape_rules import FUSED, RULES, Partial
from fusions.algebra.ties import add_aliases, is_alias, namesakes, restate, substituted, tie, ties_of
from fusions.graph.facts import Fact, forget_facts
from fusions.graph.files import axis_name
from fusions.graph.nodes import (
    BOOL,
    COMPARISONS,
    CONSTANT,
    FLOAT,
    INT64,
    attribute,
    bodies,
    constant,
    kind,
    made_by,
    operands,
    optional,
    scalar,
    schema,
    with_inner,
)

_VARYING = Fact[ir.Node, set[ir.Value]]("varying")
"""The values that a Loop carries, and whose shapes change. Without it, nested Loops would take exponential time."""
_EARLY_RESTARTS, _MOST_ATTEMPTS = 8, 14
"""Most is learned in a model's first layer. After that many restarts, an attempt goes on to the end."""


def infer_model(model: ir.Model) -> None:
    """What a node shows about the inputs' axes holds before it too, so the graph is then gone over again."""
    declared = _input_shapes(model.graph)
    labels = [axis.label for dims in declared.values() for dim in dims for axis in input_axes(dim) if axis.label]
    names_repeat = len(set(labels)) < len(labels)
    for attempt in range(_MOST_ATTEMPTS):
        for value, dims in declared.items():
            SHAPE.set(value, tuple(substituted(dim, ties_of(model.graph)) for dim in dims))
        learned = False
        for node in model.graph:
            for inner in with_inner(node) if attempt else ():
                _VARYING.drop(inner)
            infer(node, model.opset_imports)
            learned |= sum(map(require_positive, never_empty(node))) > 0
            if names_repeat and attempt < _MOST_ATTEMPTS - 1:
                learned |= _tie_namesakes(node)
            if learned and attempt < _EARLY_RESTARTS:
                break
        if not learned:
            return


def _input_shapes(graph: ir.Graph) -> dict[ir.Value, Shape]:
    """Each axis that is not fixed gets a size of its own, whatever it is called."""
    order = count()

    def length(value: ir.Value, declared: ir.Shape, index: int) -> Dim:
        given = declared[index]
        axis = InputAxis(
            short_name(f"{value.name}[{index}]"),
            "input",
            value=value,
            index=index,
            label=axis_name(given.value) if isinstance(given, ir.SymbolicDim) else None,
            order=next(order),
            is_stretched=len(declared) == 1 and [(kind(x), place) for x, place in value.uses()] == [("Expand", 0)],
        )
        return atom(axis)

    return {
        value: tuple(length(value, value.shape, index) if dim is None else dim for index, dim in enumerate(dims))
        for value in graph.inputs
        if value.shape is not None and (dims := _declared(value)) is not None
    }


def _tie_namesakes(node: ir.Node) -> bool:
    found = [(inner.graph, pair) for inner in with_inner(node) for pair in namesakes(inner)]
    return sum(tie(graph, *pair) for graph, pair in found if isinstance(graph, ir.Graph)) > 0


def infer(node: ir.Node, opsets: dict[str, int]) -> None:
    name = kind(node)
    if inner := bodies(node):
        shapes = _infer_bodies(node, inner, opsets)
        if any(map(ties_of, inner)) and not (name == "If" and taken_branch(node)):
            shapes = [dims and [None] * len(dims) for dims in shapes]  # they hold only if the subgraph's check is run
    else:
        shapes = _by_rule(node, name) or _by_onnx(node, opsets)
    for index, output in enumerate(node.outputs):
        found = shapes[index] if index < len(shapes) else None
        _record(output, _declared(output) if found is None and node.domain else found)
    if name == "If" and (taken := taken_branch(node)) is not None:
        for output, result in zip(node.outputs, taken.outputs, strict=True):
            CONSTANT.set(output, constant(result))
            CONTENT.set(output, content(result))
    elif node.outputs:
        evaluate(node)
    if is_alias(node):
        restate(node)


def _record(value: ir.Value, dims: Partial | None) -> None:
    forget_facts(value)  # a Loop body may be inferred twice
    if dims is not None:
        SHAPE.set(value, tuple(size(f"{value.name}[{axis}]") if dim is None else dim for axis, dim in enumerate(dims)))


def _declared(value: ir.Value) -> Partial | None:
    """The rank and the fixed sizes. Exporters invent names for inner sizes, so those prove nothing."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def _by_rule(node: ir.Node, name: str) -> list[Partial | None]:
    if name == "SequenceAt" and (piece := sequence_piece(node)):
        whole, axis, start, stop = piece
        node.outputs[0].type = whole.type
        return [[stop - start if index == axis else dim for index, dim in enumerate(known(whole))]]
    if name in FUSED:
        return _of_fused(node, name)
    if name not in RULES or any(output.uses() for output in node.outputs[1:]):
        return []
    if (dtype := _result_type(node, name)) is not None:
        node.outputs[0].type = ir.TensorType(dtype)
    try:
        return [RULES[name](node, known(node.inputs[0]))]
    except Unknown, ArithmeticError, IndexError, TypeError, ValueError:
        return []  # onnx may know more, and if the node is malformed onnxruntime will say so


def sequence_piece(node: ir.Node) -> tuple[ir.Value, int, int, int] | None:
    """A SequenceAt of a SplitToSequence, as a slice: the tensor, the axis, the start and the stop."""
    split, position = made_by(node.inputs[0], "SplitToSequence"), scalar(node.inputs[1])
    if split is None or position is None or (sizes := constant(optional(split, 1))) is None or not sizes.all():
        return None
    if not (dims := shape(whole := operands(split)[0])):
        return None
    axis = attribute(split, "axis", 0) % len(dims)
    if not isinstance(length := dims[axis], int):
        return None
    ends = [*range(sizes.item(), length, sizes.item()), length] if sizes.ndim == 0 else np.cumsum(sizes).tolist()
    return whole, axis, *list(pairwise([0, *ends]))[int(position)]


def _of_fused(node: ir.Node, name: str) -> list[Partial | None]:
    typed_by, alike, rule = FUSED[name]
    results = [output for output in node.outputs if output.index() in alike]
    for output in results:
        output.type = operands(node)[typed_by].type
    try:
        dims = rule(node, known(node.inputs[0]))
    except Unknown, IndexError, TypeError:
        return []
    shapes = [dims if output in results else None for output in node.outputs]
    past, key = shape(optional(node, 6)), shape(optional(node, 1)) or ()
    if name == "ms::MultiHeadAttention" and past and len(key) == 3:
        shapes[1:3] = [(*past[:2], past[2] + key[1], past[3])] * 2
    return shapes


def _result_type(node: ir.Node, name: str) -> ir.DataType | None:
    if name in COMPARISONS or name in ("IsNaN", "IsInf"):
        return BOOL
    match name:
        case "Cast":
            return ir.DataType(attribute(node, "to"))
        case "Shape":
            return INT64
        case "ConstantOfShape":
            return attribute(node, "value").dtype if "value" in node.attributes else FLOAT
    source = node.inputs[1 if name in ("Where", "CastLike", "SimplifiedLayerNormalization", "RMSNormalization") else 0]
    return source.dtype if source is not None and isinstance(source.type, ir.TensorType) else None


def _by_onnx(node: ir.Node, opsets: dict[str, int]) -> list[Partial | None]:
    """Ask onnx about this one node, lending it our expressions as dimension names."""
    definition = None if node.domain else schema(node.op_type, opsets[""])
    given = [value for value in node.inputs if value is not None]
    if definition is None or any(value.type is None for value in given):
        return []
    lent = {repr(dim): dim for value in given for dim in shape(value) or ()}
    types = {str(value.name): _type_proto(value) for value in given}
    data = {
        str(value.name): onnx.numpy_helper.from_array(np.asarray(array))
        for value in given
        if (array := constant(value)) is not None and array.size <= 1024
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(definition, ir.serde.serialize_node(node), types, data)
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        return []
    shapes: list[Partial | None] = []
    for output in node.outputs:
        proto = found.get(str(output.name), onnx.TypeProto())
        output.type = ir.serde.deserialize_type_proto_for_type(proto) or output.type
        dims = [d.dim_value if d.HasField("dim_value") else lent.get(d.dim_param) for d in proto.tensor_type.shape.dim]
        shapes.append(dims if proto.tensor_type.HasField("shape") else None)
    return shapes


def _type_proto(value: ir.Value) -> onnx.TypeProto:
    proto, dims = onnx.TypeProto(), shape(value)
    if dims is not None and value.dtype is not None:
        return onnx.helper.make_tensor_type_proto(value.dtype, [d if isinstance(d, int) else repr(d) for d in dims])
    assert value.type is not None
    ir.serde.serialize_type_into(proto, value.type)
    return proto


def _infer_bodies(node: ir.Node, graphs: list[ir.Graph], opsets: dict[str, int]) -> list[Partial | None]:
    def run(body: ir.Graph, assumed: dict[ir.Value, Shape | None]) -> None:
        if ties_of(body):
            add_aliases(body)
        for value in body.inputs:
            _record(value, assumed.get(value, _declared(value) if kind(node) != "Loop" else None))
        for inner in body:
            infer(inner, opsets)

    if kind(node) == "Loop":
        # By induction: a carried value keeps its first shape if one pass through the body preserves it.
        (body,), starts = graphs, node.inputs[2:]
        carried = list(zip(body.inputs[2:], body.outputs[1:], strict=False))
        varying = _VARYING.setdefault(node, set())
        assumed = {
            value: shape(start) for (value, _), start in zip(carried, starts, strict=False) if value not in varying
        }
        run(body, assumed)
        while changed := [value for value, result in carried if value in assumed and shape(result) != assumed[value]]:
            for value in changed:
                varying.add(value)
                del assumed[value]
            run(body, assumed)
        _copy_types(node, body.outputs[1:])
        return [assumed.get(value) for value, _ in carried]
    for body in graphs:
        run(body, {})
    if kind(node) != "If":
        return []
    if (taken := taken_branch(node)) is not None:
        graphs = [taken, taken]
    _copy_types(node, graphs[0].outputs)
    return [_common(*map(shape, pair)) for pair in zip(*(body.outputs for body in graphs), strict=False)]


def taken_branch(node: ir.Node) -> ir.Graph | None:
    """The branch of an If whose condition is a constant."""
    condition = scalar(node.inputs[0])
    return None if condition is None else attribute(node, "then_branch" if condition else "else_branch")


def _copy_types(node: ir.Node, results: Sequence[ir.Value]) -> None:
    for output, result in zip(node.outputs, results, strict=False):
        output.type = result.type or output.type


def _common(a: Shape | None, b: Shape | None) -> Partial | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return [x if x == y else None for x, y in zip(a, b, strict=True)]
