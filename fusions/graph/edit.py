"""The few edits that every pass is made of."""

from collections import UserList, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import cast

import onnx_ir as ir

from fusions.graph.nodes import with_inner


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`. While a model is being rewritten, an Identity guards each output."""
    for reader, index in tuple(old.uses()):
        reader.replace_input_with(index, new)


def remove_unused(nodes: Iterable[ir.Node | None]) -> None:
    """Remove those of the nodes that nothing reads, and then whatever only they read."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is None or node.graph is None or any(out.uses() or out.is_graph_output() for out in node.outputs):
            continue
        for reader in with_inner(node):
            for index, value in enumerate(reader.inputs):
                if value is not None:
                    pending.append(value.producer())
                    reader.replace_input_with(index, None)
        _take_out(node, node.graph)


def _take_out(node: ir.Node, graph: ir.Graph | ir.Function) -> None:
    """onnx-ir goes through all the graph's outputs at each removal, so they are out of its sight meanwhile."""
    outputs = cast(UserList, graph.outputs)
    listed, outputs.data = outputs.data, []
    graph.remove(node)
    outputs.data = listed


def depends_on(values: Iterable[ir.Value | None], earlier: ir.Value) -> bool:
    """Whether any of the values is computed from `earlier`."""
    # What `earlier` itself is made from cannot be, and stopping there keeps the search short.
    seen = set(islice(_ancestors([earlier], set()), 1, 64))
    return earlier in _ancestors(values, seen)


def _ancestors(values: Iterable[ir.Value | None], seen: set[ir.Value]) -> Iterator[ir.Value]:
    pending = deque(values)
    while pending:
        if (value := pending.popleft()) is not None and value not in seen:
            seen.add(value)
            yield value
            if (node := value.producer()) is not None:
                pending.extend(x for reader in with_inner(node) for x in reader.inputs)


def constant_value(name: str, data: ir.TensorProtocol) -> ir.Value:
    """A constant that belongs to no graph. `finish` makes initializers of those that are still read."""
    return ir.Value(name=name, type=ir.TensorType(data.dtype), const_value=data)
