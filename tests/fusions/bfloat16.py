"""The CPU provider has no bf16 kernels. This computes as a GPU does: in float32, with each result rounded."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.fusions.graphs import all_nodes

BFLOAT16, FLOAT = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
_OF_ANOTHER_TYPE = ("Cast", "IsNaN", "Shape", "Size", "If", "Loop")


def is_used(model):
    nodes = list(all_nodes(model.graph))
    graphs = [model.graph, *(given.g for node in nodes for given in node.attribute)]
    return any(map(_casts_to_it, nodes)) or any(x.data_type == BFLOAT16 for graph in graphs for x in graph.initializer)


def in_float32(model):
    _widen(model.graph, set())
    return model


def _casts_to_it(node):
    return node.op_type == "Cast" and helper.get_node_attr_value(node, "to") == BFLOAT16


def _widen(graph, outer):
    short, nodes = set(outer), []
    for tensor in graph.initializer:
        if tensor.data_type == BFLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
            short.add(tensor.name)
    for node in graph.node:
        for body in (given.g for given in node.attribute if given.type == given.GRAPH):
            _widen(body, short)
        nodes.append(node)
        if _casts_to_it(node) or (node.op_type not in _OF_ANOTHER_TYPE and short.intersection(node.input)):
            for index, name in ((index, name) for index, name in enumerate(node.output) if name):
                node.output[index] = f"{name}:wide"
                nodes.append(helper.make_node("Cast", [f"{name}:wide"], [f"{name}:short"], to=BFLOAT16))
                nodes.append(helper.make_node("Cast", [f"{name}:short"], [name], to=FLOAT))
                short.add(name)
    for output in graph.output:
        if output.type.tensor_type.elem_type == BFLOAT16:
            output.type.tensor_type.elem_type = FLOAT
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
