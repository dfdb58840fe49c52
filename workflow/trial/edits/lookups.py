"""Cuts a graph down to its look-ups. A CPU then says cheaply whether an input's indices are within their tables."""

import onnx

from workflow.trial.edits.graph import Graph, Node, sources, walk

INDICES = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "RoiAlign": 2, "EmbedLayerNormalization": 0}
INDICES |= {"ScatterElements": 1, "ScatterND": 1}
"""The input of each operator that holds its indices."""


def only_lookups(graph: Graph) -> onnx.ModelProto | None:
    """None if every index is a constant."""

    def looks_up(node: Node) -> bool:
        inner = walk(onnx.GraphProto(node=[node]))
        return any(n.op_type in INDICES and n.input[INDICES[n.op_type]] not in graph.constants for n in inner)

    wanted = [node.output[0] for node in graph.model.graph.node if looks_up(node)]
    if not wanted:
        return None
    needed = set(wanted)
    for node in reversed(graph.model.graph.node):
        if needed.intersection(node.output):
            needed.update(name for inner in walk(onnx.GraphProto(node=[node])) for name in sources(inner))
    whole = graph.model.graph
    needed.update(value.name for value in whole.input)
    nodes = [node for node in whole.node if needed.intersection(node.output) - {""}]
    outputs = [onnx.ValueInfoProto(name=name) for name in wanted]
    weights = [tensor for tensor in whole.initializer if tensor.name in needed]
    part = onnx.helper.make_graph(nodes, "lookups", whole.input, outputs, weights)
    return onnx.helper.make_model(part, ir_version=graph.model.ir_version, opset_imports=graph.model.opset_import)
