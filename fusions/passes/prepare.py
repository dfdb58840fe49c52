"""Brings a model into the form that the fusions expect, and `finish` back into a valid file.

In between, functions are inlined, constants are free-standing values, every name is unique, and each graph
output comes from an Identity of its own, so that no rewrite has to care about the model's interface.
"""

from collections import Counter
from collections.abc import Container, Iterable

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.graph.edit import constant_value, redirect, remove_unused
from fusions.graph.nodes import (
    FLOAT,
    INT64,
    MS,
    attribute,
    bodies,
    constant,
    graphs,
    kind,
    made_by,
    operands,
    optional,
    tensor,
    walk,
    with_inner,
)
from fusions.passes.axis_names import tell_namesakes_apart
from fusions.passes.safeguards.ties import CHECK
from fusions.report import ModelError

_CONSTANT_TYPES = {"value_float": FLOAT, "value_floats": FLOAT, "value_int": INT64, "value_ints": INT64}
_SHARED_UP_TO = 64
"""Equal constants of up to this many elements become one value, which lets equal nodes be found."""


class _Names:
    def __init__(self, graph: ir.Graph) -> None:
        self._taken = {value.name for value in (*graph.inputs, *graph.outputs)}
        self._clashes: Counter[str] = Counter()

    def claim(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            name = stem = value.name or ""
            while name in self._taken:
                self._clashes[stem] += 1
                name = f"{stem}~{self._clashes[stem]}"
            if name:  # an empty name marks an optional output that is not wanted
                self._taken.add(name)
                value.name = name


def prepare(model: ir.Model) -> None:
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", 13)
    if model.functions:
        from onnx_ir.passes.common import InlinePass  # slow to import, and few models need it

        try:
            InlinePass()(model)
        except (ValueError, ir.passes.PassError) as error:
            raise ModelError(f"the model's functions cannot be inlined: {error}") from error
    _sort(model.graph)
    shared: dict[tuple[object, ...], ir.Value] = {}
    for graph in graphs(model.graph):
        if model.ir_version < 4:  # there, an initializer has to be listed as an input but cannot be overridden
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
        _guard_outputs(graph)
        _free_constants(graph, shared)
    model.ir_version = max(model.ir_version, 4)
    _raise_opset(model)
    remove_unused(walk(model.graph))
    _name_uniquely(model.graph)


def _sort(graph: ir.Graph) -> None:
    seen: set[ir.Node | None] = {None}
    in_order = True
    for node in walk(graph):
        for value in node.inputs:
            if value is None:
                continue
            if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
                raise ModelError(f"the model is not valid: nothing produces {value.name!r}")
            in_order &= value.producer() in seen
        seen.add(node)
    try:
        if not in_order:
            graph.sort()
    except ValueError as error:
        raise ModelError("the model is not valid: its graph has a cycle") from error


def _guard_outputs(graph: ir.Graph) -> None:
    guards: dict[ir.Value, ir.Value] = {}
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input():
            continue
        if value.producer() is None and not value.is_initializer():
            raise ModelError(f"the model is not valid: nothing produces its output {value.name!r}")
        if value not in guards:
            guards[value] = ir.Value(name=value.name, type=value.type, shape=value.shape, doc_string=value.doc_string)
            guards[value].metadata_props.update(value.metadata_props)
            graph.append(ir.Node("", "Identity", [value], outputs=[guards[value]]))
        graph.outputs[index] = guards[value]


def _free_constants(graph: ir.Graph, shared: dict[tuple[object, ...], ir.Value]) -> None:
    def share(value: ir.Value, free: ir.Value, data: ir.TensorProtocol) -> None:
        if data.size <= _SHARED_UP_TO and (array := constant(free)) is not None:
            free = shared.setdefault((data.dtype, array.shape, array.tobytes()), free)
        if free is not value:
            redirect(value, free)

    for name, value in list(graph.initializers.items()):
        if (data := tensor(value)) is not None:
            del graph.initializers[name]
            value.type, value.shape, value.doc_string = ir.TensorType(data.dtype), None, None
            value.metadata_props.clear()
            share(value, value, data)
    for node in [node for node in graph if kind(node) == "Constant"]:
        if (data := _data_of(node)) is not None:
            share(node.outputs[0], constant_value(str(node.outputs[0].name), data), data)


def _data_of(constant_node: ir.Node) -> ir.TensorProtocol | None:
    for name, given in constant_node.attributes.items():
        if name in _CONSTANT_TYPES:
            return ir.Tensor(np.array(given.value, _CONSTANT_TYPES[name].numpy()))
    return attribute(constant_node, "value")


def _raise_opset(model: ir.Model) -> None:
    """LayerNormalization is standard from opset 17. From 13 to 17 only two operators changed their meaning."""
    changed = (
        node.op_type == "RoiAlign" or (node.op_type == "BatchNormalization" and len(node.outputs) > 1)
        for node in walk(model.graph)
    )
    if 13 <= model.opset_imports[""] < 17 and not any(changed):
        model.opset_imports[""], model.ir_version = 17, max(model.ir_version, 8)


def _name_uniquely(root: ir.Graph) -> list[ir.Value]:
    """Give every inner value a name of its own, and return the free-standing constants."""
    names, interface = _Names(root), {*root.inputs, *root.outputs}
    constants: dict[ir.Value, None] = {}
    for graph in graphs(root):
        names.claim(value for value in graph.inputs if value not in interface)
        for node in graph:
            names.claim(value for value in node.outputs if value not in interface)
            constants.update((value, None) for value in operands(node) if tensor(value) is not None)
    names.claim(constants)
    return list(constants)


def finish(model: ir.Model) -> None:
    model.graph.sort()
    scanned = _read_by_scans(model.graph)
    for graph in graphs(model.graph):
        _drop_guards(graph, model.opset_imports[""], scanned)
    declared = scanned | tell_namesakes_apart(model.graph)
    for value in _name_uniquely(model.graph):
        model.graph.register_initializer(value)
    for node in walk(model.graph):
        node.name = next((output.name for output in node.outputs if output.name), None)
        node.metadata_props.clear()  # exporters' stack traces
        if node.domain == MS:
            model.opset_imports.setdefault(MS, 1)
        while node.inputs and node.inputs[-1] is None:  # onnxruntime can crash on a trailing empty input
            node.resize_inputs(len(node.inputs) - 1)
        for output in node.outputs:
            if not output.is_graph_output():
                output.metadata_props.clear()
                output.shape = declared.get(output)
                if not node.domain and output not in declared:  # onnx cannot infer it for other domains
                    output.type = None
    for value in model.graph.initializers.values():
        value.type = value.type if value.is_graph_input() else None


def _read_by_scans(graph: ir.Graph) -> dict[ir.Value, ir.Shape]:
    """A Scan fails unless onnxruntime can infer its body's ranks, which it cannot through every node that is added."""
    readers = (inner for node in walk(graph) if kind(node) == "Scan" for inner in with_inner(node))
    values = (value for node in readers for value in node.inputs if value is not None and value.dtype is not None)
    return {
        value: ir.Shape([dim if isinstance(dim, int) else None for dim in dims])
        for value in values
        if (dims := shape(value)) is not None
    }


def _drop_guards(graph: ir.Graph, opset: int, needs_rank: Container[ir.Value]) -> None:
    """A value that takes its guard's place also takes its declared shape, which may be none."""
    results: dict[ir.Value, ir.Value] = {}
    for index, guard in enumerate(graph.outputs):
        if guard not in results:
            hides_rank = guard.shape is None and (node := guard.producer()) and optional(node, 0) in needs_rank
            results[guard] = guard if hides_rank else _unguarded(guard, graph, opset)
        graph.outputs[index] = results[guard]
    remove_unused(guard.producer() for guard in results)


def _unguarded(guard: ir.Value, graph: ir.Graph, opset: int) -> ir.Value:
    """The value that takes the guard's place and name, or the guard if it has to stay."""
    if (node := made_by(guard, "Identity")) is None or (maker := (value := operands(node)[0]).producer()) is None:
        return guard
    if str(value.name).startswith(CHECK):  # the error of a failed check must name it
        return guard
    if maker.graph is not graph or value.is_graph_output():
        if opset >= 14 or not isinstance(guard.type, ir.SequenceType) or bodies(maker):
            return guard
        # Identity takes no sequence yet, so the node is repeated. Those that make one have no other output.
        value = ir.Value()
        graph.insert_before(node, ir.Node(maker.domain, maker.op_type, maker.inputs, maker.attributes, outputs=[value]))
    value.name, value.doc_string = guard.name, guard.doc_string
    value.type, value.shape = guard.type, guard.shape
    value.metadata_props.clear()
    value.metadata_props.update(guard.metadata_props)
    return value
