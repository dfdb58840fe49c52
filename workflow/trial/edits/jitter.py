"""Adds rounding errors to a graph. What they do to its outputs, any right rewrite may do too."""

import onnx

from workflow.trial.edits.graph import Graph, Node, Writer

SUMS = {"Attention", "Conv", "ConvTranspose", "Einsum", "FusedMatMul", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
SUMS |= {"AveragePool", "GlobalAveragePool", "MultiHeadAttention", "ReduceMean", "Softmax"}
"""With the norms, the operators whose result depends on the order in which they add."""
QUANTIZERS = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QuantizeLinear"}
"""These round their first input to whole steps, so that the least error in it can move a result by a step."""


def with_jitter(graph: Graph, size: float) -> onnx.ModelProto:
    """Each sum, and each input of a quantizer, is multiplied, element by element, by a number within `size` of 1."""
    floats = graph.floats()

    def replace(node: Node, writer: Writer) -> None:
        if (node.op_type in SUMS or node.op_type.endswith("Normalization")) and node.output[0] in floats:
            exact = writer.intercept(node)
            seed = float(exact.rpartition(":")[2])
            factor = writer.op("RandomUniformLike", exact, low=1 - size, high=1 + size, seed=seed)
            writer.op("Mul", exact, factor, named=node.output[0])
        elif node.op_type in QUANTIZERS and node.input[0] in floats and node.input[0] not in graph.constants:
            seed = float(writer.name().rpartition(":")[2])
            factor = writer.op("RandomUniformLike", node.input[0], low=1 - size, high=1 + size, seed=seed)
            writer.replace_input(node, 0, writer.op("Mul", node.input[0], factor))

    return graph.edit(replace)
