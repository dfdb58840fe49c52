"""The layers that a survey build has labelled, each seen as a matrix that multiplies its input's last axis."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from fusions.calibration import read_label
from workflow.trial.edits.graph import Graph, Node

CLIPS = ("Relu", "Clip")


@dataclass(frozen=True)
class Layer:
    id: str
    role: str
    nodes: tuple[Node, ...]
    clip: Node | None
    """The node after it that may be merged into it."""
    kernel: tuple[int, ...]
    """A convolution's sizes."""

    @property
    def result(self) -> str:
        return (self.clip or self.nodes[0]).output[0]

    @property
    def watched(self) -> list[str]:
        return [name for node in self.nodes for name in (data_of(node), node.output[0])] + [self.result]


def layers_of(graph: Graph) -> list[Layer]:
    members, clips = defaultdict[tuple[str, str], dict[int, Node]](dict), {}
    for node in graph.model.graph.node:
        if (found := read_label(node.doc_string)) and node.op_type in CLIPS:
            clips[node.input[0]] = node
        elif found:
            role, id_, place = found
            members[role, id_][place] = node
    layers = []
    for (role, id_), by_place in members.items():
        first, *_ = nodes = tuple(by_place[place] for place in sorted(by_place))
        kernel = tuple(graph.constants[first.input[1]].dims[2:]) if first.op_type == "Conv" else ()
        layers.append(Layer(id_, role, nodes, clips.get(first.output[0]), kernel))
    return layers


def data_of(node: Node) -> str:
    """What a scheme's emulation starts from."""
    return node.output[0] if node.op_type == "Add" else node.input[node.op_type == "Gather"]


def features_last(node: Node, value: np.ndarray) -> np.ndarray:
    return np.moveaxis(value, 1, -1) if node.op_type == "Conv" else value


def taps_of(layer: Layer) -> int:
    return math.prod(layer.kernel)


def rows_of(layer: Layer, x: np.ndarray, most: int) -> np.ndarray:
    """Some of the vectors that its matrix multiplies, from an input with its features last."""
    node, rank = layer.nodes[0], len(layer.kernel)
    settings: dict[str, Any] = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
    is_plain = settings.get("group", 1) == 1 and not settings.get("auto_pad", b"").startswith(b"SAME")
    if node.op_type not in ("MatMul", "Conv") or not is_plain:
        return np.empty(0, np.float32)
    if not rank:
        rows = x.reshape(-1, x.shape[-1])
        return np.ascontiguousarray(rows[:: math.ceil(len(rows) / most)])
    pads = np.reshape(settings.get("pads", [0] * 2 * rank), (2, rank)).T
    strides, dilations = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(layer.kernel, dilations, strict=True)]
    padded = np.pad(x, [(0, 0), *pads, (0, 0)])
    windows = np.moveaxis(sliding_window_view(padded, spans, tuple(range(1, rank + 1))), rank + 1, -1)
    patches = windows[:, *(slice(None, None, step) for step in (*strides, *dilations))]
    places = patches.shape[: rank + 1]
    # Every so-manyth would fall in step with the image's width.
    chosen = np.random.default_rng(0).permutation(math.prod(places))[:most]
    return patches[np.unravel_index(chosen, places)].reshape(len(chosen), -1)
