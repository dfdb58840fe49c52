"""Replaces random operators with fixed draws, so that two models can be compared. Only the check sees these."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx.version_converter

from workflow.trial.edits.graph import Graph, Node, Writer, attribute, graphs, own_name

RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
DRAWS = 8191
"""How many numbers a node draws before they repeat. A prime, so that no row or channel repeats another."""
OPSET = 11
FLOAT, INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT32


def random_names(graph: Graph) -> list[str]:
    """The result of each random node, in order."""
    return [own_name(node.output[0]) for node in graph.nodes if _is_random(node, graph)]


def with_fixed_draws(graph: Graph, original: Sequence[str]) -> onnx.ModelProto:
    """Each node draws what its counterpart among the `original` names does: by name if all match, else by order."""
    version = next(entry.version for entry in graph.model.opset_import if entry.domain in ("", "ai.onnx"))
    if version < OPSET:
        graph = Graph(onnx.version_converter.convert_version(graph.model, OPSET))
    names, types = random_names(graph), _types(graph.model)
    order = list(original) if set(names) == set(original) else names

    def replace(node: Node, writer: Writer) -> None:
        if _is_random(node, graph):
            seed = int(np.float32(attribute(node, "seed", 0)).view(np.uint32))
            rng = np.random.default_rng([order.index(own_name(node.output[0])), seed])
            _write(node, writer, rng, types.get(node.input[0], FLOAT) if node.input else FLOAT)

    return graph.edit(replace)


def _is_random(node: Node, graph: Graph) -> bool:
    if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
        training = graph.value(node.input[2])
        return training is None or bool(training)
    return node.op_type in RANDOM and node.domain in ("", "ai.onnx")


def _write(node: Node, writer: Writer, rng: np.random.Generator, input_type: int) -> None:
    op, result_type = writer.op, attribute(node, "dtype", INT32 if node.op_type == "Multinomial" else input_type)
    if node.input:
        like = op("Cast", node.input[0], to=FLOAT)
    else:
        like = op("ConstantOfShape", writer.constant(attribute(node, "shape"), np.int64))
    if node.op_type.startswith("RandomNormal"):
        result = _spread(rng.normal(attribute(node, "mean", 0), attribute(node, "scale", 1), DRAWS), like, writer)
    elif node.op_type.startswith("RandomUniform"):
        result = _spread(rng.uniform(attribute(node, "low", 0), attribute(node, "high", 1), DRAWS), like, writer)
    elif node.op_type == "Bernoulli":
        result = op("Less", _spread(rng.random(DRAWS), like, writer), like)
    elif node.op_type == "Multinomial":  # the largest of the log-probabilities plus Gumbel noise is a fair draw
        rows = op("Reshape", like, writer.constant([0, 1, -1], np.int64))
        rows = op("Expand", rows, writer.constant([1, attribute(node, "sample_size", 1), 1], np.int64))
        result = op("ArgMax", op("Add", rows, _spread(rng.gumbel(size=DRAWS), rows, writer)), axis=2, keepdims=0)
    else:  # Dropout
        ratio = op("Cast", node.input[1], to=FLOAT) if node.input[1] else writer.constant(0.5, np.float32)
        ratio = op("Mul", ratio, op("Cast", node.input[2], to=FLOAT))
        dropped = op("Less", _spread(rng.random(DRAWS), like, writer), ratio)
        kept = op("Not", dropped, named=node.output[1] if len(node.output) > 1 else None)
        scaled = op("Div", like, op("Sub", writer.constant(1, np.float32), ratio))
        result = op("Mul", scaled, op("Cast", kept, to=FLOAT))
    op("Cast", result, to=result_type, named=node.output[0])


def _spread(draws: np.ndarray, like: str, writer: Writer) -> str:
    """The draws, repeated to fill the shape of `like`."""
    zero, one, count = (writer.constant(number, np.int64) for number in (0, 1, DRAWS))
    places = writer.op("Mod", writer.op("Range", zero, writer.op("Size", like), one), count)
    return writer.op(
        "Reshape", writer.op("Gather", writer.constant(draws, np.float32), places), writer.op("Shape", like)
    )


def _types(model: onnx.ModelProto) -> dict[str, int]:
    inferred = graphs(onnx.shape_inference.infer_shapes(model).graph)
    values = (value for graph in inferred for value in (*graph.input, *graph.value_info, *graph.output))
    return {value.name: kind for value in values if (kind := value.type.tensor_type.elem_type)}
