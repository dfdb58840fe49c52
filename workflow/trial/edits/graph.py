"""A graph to ask about and to edit: its functions are inlined, and no two values share a name."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner

Node = onnx.NodeProto
Use = tuple[Node, int]
"""A node, and which of its inputs."""

FLOAT_TYPES = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16}
MEASURES = {"Shape", "Size", "EyeLike", "RandomNormalLike", "RandomUniformLike"}
"""Operators that read only the shape of their input."""
DECISIONS = {"Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
_GIVE_NO_FLOATS = DECISIONS | {"ArgMax", "ArgMin", "Cast", "NonMaxSuppression", "NonZero", "Shape", "Size"}
_GIVE_NO_FLOATS |= {"DynamicQuantizeLinear", "Multinomial", "QuantizeLinear", "SequenceLength"}


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.inliner.inline_local_functions(model) if model.functions else _copy(model)
        _name_uniquely(self.model.graph, {}, set())
        self.nodes = list(walk(self.model.graph))
        self.makers = {name: node for node in self.nodes for name in node.output if name}
        self.readers: dict[str, list[Use]] = defaultdict(list)
        self.constants = {tensor.name: tensor for graph in graphs(self.model.graph) for tensor in graph.initializer}
        for node in self.nodes:
            for slot, name in enumerate(sources(node)):
                self.readers[name].append((node, slot))
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t

    def value(self, name: str) -> np.ndarray | None:
        """A constant's numbers, unless it is a weight that was left on disk."""
        tensor = self.constants.get(name)
        if tensor is None or onnx.external_data_helper.uses_external_data(tensor):
            return None
        return onnx.numpy_helper.to_array(tensor)

    def downstream(self, names: Iterable[str], passes: Callable[[Node, int], bool]) -> set[str]:
        """These values, and all that is computed from them through the inputs that `passes` admits."""
        found = set(pending := list(names))
        for name in pending:
            for node, slot in self.readers[name]:
                if passes(node, slot):
                    results = [*node.output, *(value.name for body in bodies(node) for value in body.input)]
                    pending += (fresh := [result for result in results if result and result not in found])
                    found.update(fresh)
        return found

    def upstream(self, names: Iterable[str], passes: Callable[[Node, int], bool]) -> set[str]:
        """These values, and all that they are computed from through the inputs that `passes` admits."""
        found = set(pending := list(names))
        for name in pending:
            for slot, source in enumerate(sources(node) if (node := self.makers.get(name)) else ()):
                if node and source not in found and passes(node, slot):
                    found.add(source)
                    pending.append(source)
        return found

    def floats(self) -> set[str]:
        """The values that hold floating-point numbers, as far as the types of inputs and constants tell."""
        seeds = [value.name for value in self.model.graph.input if value.type.tensor_type.elem_type in FLOAT_TYPES]
        seeds += [name for name, tensor in self.constants.items() if tensor.data_type in FLOAT_TYPES]
        seeds += [node.output[0] for node in self.nodes if attribute(node, "to") in FLOAT_TYPES]
        return self.downstream(seeds, lambda node, _: node.op_type not in _GIVE_NO_FLOATS)

    def edit(self, replace: Callable[[Node, Writer], None]) -> onnx.ModelProto:
        """A copy in which each node gives way to those that `replace` writes for it, if it writes any."""
        model = _copy(self.model)
        names = (name for number in itertools.count() if (name := f"zoofuse:{number}") not in self.makers)
        for graph in reversed(list(graphs(model.graph))):  # inner ones first: a node is copied with its subgraphs
            nodes = []
            for node in graph.node:
                replace(node, writer := Writer(names))
                nodes += writer.nodes or [_copy(node)]
            del graph.node[:]
            graph.node.extend(nodes)
        return model


class Writer:
    def __init__(self, names: Iterator[str]) -> None:
        self.nodes: list[Node] = []
        self._names = names

    def name(self) -> str:
        return next(self._names)

    def op(self, operator: str, *inputs: str, named: str | None = None, **attributes: Any) -> str:
        self.nodes.append(onnx.helper.make_node(operator, inputs, [named or self.name()], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, data: Any, dtype: Any) -> str:
        return self.op("Constant", value=onnx.numpy_helper.from_array(np.asarray(data, dtype)))

    def replace_input(self, node: Node, input_index: int, name: str) -> None:
        """Keep the node, with `name` as one of its inputs."""
        self.nodes.append(_copy(node))
        self.nodes[-1].input[input_index] = name

    def intercept(self, node: Node) -> str:
        """Keep the node, but leave its first result's name free. Returns the name that the result has instead."""
        self.nodes.append(_copy(node))
        self.nodes[-1].output[0] = self.name()
        return self.nodes[-1].output[0]


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and its subgraphs, at any depth."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from graphs(body)


def walk(graph: onnx.GraphProto) -> Iterator[Node]:
    """Every node, each after those of its subgraphs."""
    for node in graph.node:
        for body in bodies(node):
            yield from walk(body)
        yield node


def bodies(node: Node) -> list[onnx.GraphProto]:
    return [given.g for given in node.attribute if given.type == onnx.AttributeProto.GRAPH]


def sources(node: Node) -> list[str]:
    """A node's inputs, and after them the results of its subgraphs."""
    return [*node.input, *(value.name for body in bodies(node) for value in body.output)]


def attribute(node: Node, name: str, default: Any = None) -> Any:
    return next((onnx.helper.get_attribute_value(given) for given in node.attribute if given.name == name), default)


def raw_bytes(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    """A constant's content, also if it is a weight that was left on disk in that folder."""
    if not onnx.external_data_helper.uses_external_data(tensor):
        return np.frombuffer(onnx.numpy_helper.to_array(tensor).tobytes(), np.uint8)
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    return np.fromfile(folder / place.location, np.uint8, place.length or -1, offset=place.offset or 0)


def reads_values(node: Node, slot: int) -> bool:
    return node.op_type not in MEASURES and (node.op_type, slot) != ("CastLike", 1)


def own_name(name: str) -> str:
    """Without the suffix that told it from a namesake in another subgraph. The rewriter uses the same."""
    return re.sub(r"(~\d+)+$", "", name)


def _name_uniquely(graph: onnx.GraphProto, outer: dict[str, str], taken: set[str]) -> None:
    declared = (*graph.input, *graph.initializer)
    renamed = dict(outer)
    for name in {value.name for value in declared} | {name for node in graph.node for name in node.output if name}:
        renamed[name] = f"{name}~{len(taken)}" if name in taken else name
        taken.add(renamed[name])
    for value in (*declared, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)
    for node in graph.node:
        if outer:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        for body in bodies(node):
            _name_uniquely(body, renamed, taken)


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
