"""A survey build, run so that its layers can be watched and disturbed one at a time."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fusions.graph.files import read_skeleton
from workflow.trial.calibrate.layers import Layer, layers_of
from workflow.trial.edits.graph import Graph, Node, Writer, raw_bytes
from workflow.trial.inputs.cases import Case
from workflow.trial.verify.reference import Reference, graph_of

FLOAT = onnx.TensorProto.FLOAT


class Survey:
    def __init__(self, path: Path, reference: Reference) -> None:
        self._device, self._folder = reference.device, path.parent
        graph = Graph(read_skeleton(path))
        self._plain = reference.with_same_draws(self._device.load(path), graph)
        self._graph = graph_of(self._plain, graph)
        self.layers = layers_of(self._graph)
        self._watched = list(dict.fromkeys(name for layer in self.layers for name in layer.watched))
        self._watching = self._device.edited(self._plain, self._with_outputs())
        self._nudges = {node.output[0]: f"zoofuse:nudge:{node.output[0]}" for one in self.layers for node in one.nodes}
        self._nudged = self._device.edited(self._plain, self._with_nudges())

    def watch(self, case: Case) -> dict[str, np.ndarray]:
        """The layers' inputs and outputs, on a case."""
        return case.request | self._device.native.run(self._watching, case.request)

    def nudge(self, case: Case, changes: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """The model's outputs, with something added to the outputs of some of the layers' nodes."""
        nothing = np.zeros((), np.float32)
        added = {nudge: changes.get(name, nothing) for name, nudge in self._nudges.items()}
        return self._device.native.run(self._nudged, case.request | added)

    def check_time(self) -> None:
        """Raises OutOfTimeError once the trial's time is up, as any call to the child does."""
        self._device.native.runtime_version()

    def multiply(self, layer: Layer, x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """What a layer gives with no bias, for an input with its features last, and a matrix like `weights`."""
        x, matrix, node = np.asarray(x, np.float32), np.asarray(matrix, np.float32), layer.nodes[0]
        if not layer.kernel:
            return (x.reshape(-1, x.shape[-1]) @ matrix).reshape(*x.shape[:-1], -1)
        alone = Node(op_type="Conv", input=["x", "w"], output=["y"], attribute=node.attribute)
        x_port, w_port, y_port = (onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in "xwy")
        model = self._graph.model
        graph = onnx.helper.make_graph([alone], "layer", [x_port, w_port], [y_port])
        alone_model = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
        filters = matrix.T.reshape(matrix.shape[1], *layer.kernel, -1)
        feeds = {name: np.ascontiguousarray(np.moveaxis(data, -1, 1)) for name, data in (("x", x), ("w", filters))}
        return np.moveaxis(self._device.native.run(self._device.edited(self._plain, alone_model), feeds)["y"], 1, -1)

    def weights(self, layer: Layer) -> np.ndarray:
        """As one matrix. A sum has none."""
        first = layer.nodes[0]
        if first.op_type == "MatMul":
            return np.concatenate([self._constant(node.input[1]) for node in layer.nodes], axis=1)
        if first.op_type == "Conv":
            filters = np.moveaxis(self._constant(first.input[1]), 1, -1)
            return np.ascontiguousarray(filters.reshape(len(filters), -1).T)
        return self._constant(first.input[0]) if first.op_type == "Gather" else np.empty(0)

    def bias(self, layer: Layer) -> np.ndarray | None:
        return self._constant(names[0]) if any(names := layer.nodes[0].input[2:]) else None

    def bounds(self, layer: Layer) -> tuple[float, float]:
        """Where its clip cuts it off."""
        if layer.clip is None:
            return -math.inf, math.inf
        return 0.0, self._constant(layer.clip.input[2]).item() if layer.clip.input[2:] else math.inf

    def _constant(self, name: str) -> np.ndarray:
        stored = self._graph.constants[name]
        return raw_bytes(stored, self._folder).view(np.float32)[: math.prod(stored.dims)].reshape(stored.dims)

    def _with_outputs(self) -> onnx.ModelProto:
        model = self._graph.edit(lambda node, writer: None)
        given = {value.name for value in model.graph.output}
        required = {value.name for value in model.graph.input} - self._graph.constants.keys()
        wanted = (name for name in self._watched if name not in given and name not in required)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
        return model

    def _with_nudges(self) -> onnx.ModelProto:
        def replace(node: Node, writer: Writer) -> None:
            if nudge := self._nudges.get(node.output[0]):
                writer.op("Sum", writer.intercept(node), nudge, named=node.output[0])

        model = self._graph.edit(replace)
        model.graph.input.extend(
            onnx.helper.make_tensor_value_info(name, FLOAT, None) for name in self._nudges.values()
        )
        return model
