"""Small questions about nodes and values, with the differences between opsets hidden."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir

from fusions.graph.facts import Fact

MS = "com.microsoft"
SMALL = 1 << 16
"""Constants with at most this many elements may be read while matching. Larger ones are weights."""

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_FLOATS = frozenset(dtype for dtype in ir.DataType if dtype.is_floating_point())


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = names("Reshape Flatten Squeeze Unsqueeze")
PICKS = names("Slice Split Gather")
REPEATS = names("Expand Tile")
MOVES = RESHAPES | PICKS | REPEATS | names("Concat DepthToSpace Pad SpaceToDepth Transpose Where")
"""Each element of their results is an element of an input."""
CONTROL_FLOW = names("If Loop Scan SequenceMap")
COMPARISONS = names("Equal Less LessOrEqual Greater GreaterOrEqual")
UNARY = names(
    "Abs Cast Ceil Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Neg Not "
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh ms::Gelu ms::QuickGelu"
)
ELEMENTWISE = UNARY | COMPARISONS | names("Add And Div Max Min Mod Mul Or Pow PRelu Sub Sum Where Xor")

CONSTANT = Fact[ir.Value, np.ndarray | None]("constant")
"""Read it with `constant`."""


def kind(node: ir.Node) -> str:
    """The operator's name, with its domain in front unless that is the standard one."""
    domain = node.domain
    return f"{'ms' if domain == MS else domain}::{node.op_type}" if domain else node.op_type


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if node is not None and kind(node) in kinds else None


def operands(node: ir.Node) -> Sequence[ir.Value]:
    """The inputs, typed for callers that read only those which the operator requires."""
    return cast(Sequence[ir.Value], node.inputs)


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def either_order(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    left, right = operands(node)
    yield from ((left, right), (right, left))


def only_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    """The one node that reads the value, if there is just one and, given kinds, it is of one of them."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and (not kinds or kind(readers[0]) in kinds) else None


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node, each before those of its subgraphs. onnx-ir's own walk opens every attribute, and is slower."""
    for node in graph:
        yield node
        for body in bodies(node):
            yield from walk(body)


def with_inner(node: ir.Node) -> list[ir.Node]:
    """The node, and all those of its subgraphs."""
    return [node, *(inner for body in bodies(node) for inner in walk(body))]


def graphs(root: ir.Graph) -> list[ir.Graph]:
    return [root, *(body for node in walk(root) for body in bodies(node))]


def bodies(node: ir.Node) -> list[ir.Graph]:
    if not node.domain and node.op_type not in CONTROL_FLOW:
        return []
    return [attribute.value for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH]


def tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's data, unless it is computed or the caller may override it."""
    return None if value is None or value.is_graph_input() else value.const_value


def weights(value: ir.Value) -> np.ndarray:
    """Read a constant of any size."""
    assert value.const_value is not None
    return value.const_value.numpy()


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The numbers in a small constant, or in a value that inference has worked out."""
    if value is None:
        return None
    if not CONSTANT.is_set(value):
        data = tensor(value)
        readable = data is not None and data.size <= SMALL and data.dtype != ir.DataType.STRING
        CONSTANT.set(value, weights(value) if readable else None)
    return CONSTANT.of(value)


def scalar(value: ir.Value | None) -> float | None:
    data = constant(value)
    return float(data.item()) if data is not None and data.size == 1 else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def settings(node: ir.Node) -> dict[str, Any]:
    return {name: given.value for name, given in node.attributes.items()}


@cache
def schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


def is_float(value: ir.Value) -> bool:
    return value.dtype in _FLOATS


def dtype_of(value: ir.Value) -> ir.DataType:
    return value.dtype or ir.DataType.UNDEFINED
