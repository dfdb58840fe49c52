"""Finds the parts of a graph that an input may keep from every output, and gives each a switch that zeroes it.

A part lies behind a gate: a branch, a Where, a selection by computed indices, a ReLU, or a factor that can be zero.
If zeroing it changes no output, that input says nothing about it.
"""

from collections.abc import Iterable

import onnx

from workflow.trial.edits.graph import DECISIONS, Graph, Node, Writer, reads_values
from workflow.trial.edits.jitter import SUMS

ARITHMETIC = SUMS | {"Abs", "Add", "Cos", "Div", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"}
ARITHMETIC |= {"Log", "LogSoftmax", "Mul", "Neg", "Pow", "PRelu", "Reciprocal", "ReduceSum", "Relu", "Resize", "Selu"}
ARITHMETIC |= {"Sigmoid", "Sin", "Softplus", "Sqrt", "Sub", "Sum", "Tanh"}
CLAMPS = {"Clip", "Max", "Min", "Relu", "Shrink", "ThresholdedRelu"}
SELECTIONS = {"Compress", "Gather", "GatherElements", "GatherND", "Slice"}
GIVES_ZEROS = CLAMPS | {"Cast", "Floor", "OneHot", "Round", "ScatterElements", "ScatterND", "Sign", "Where"}
RESHAPES = {"Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}


def gated_parts(graph: Graph, data_inputs: Iterable[str]) -> dict[str, set[str]]:
    """For the last value of each part, the results of its arithmetic. Work on masks and positions does not count."""
    varying = graph.downstream((value.name for value in graph.model.graph.input), reads_values)
    data = graph.downstream(data_inputs, lambda node, slot: reads_values(node, slot) and node.op_type not in DECISIONS)

    floats = graph.floats()

    def is_open(node: Node, slot: int) -> bool:
        return reads_values(node, slot) and not _is_gate(node, slot, graph, varying, floats)

    outputs = [value.name for value in graph.model.graph.output]
    gated = (graph.upstream(outputs, reads_values) - graph.upstream(outputs, is_open)) & data & floats
    doubtful = {name for name in gated if name in graph.makers and _is_arithmetic(graph.makers[name], name)}
    parts: dict[str, set[str]] = {}
    covered: set[str] = set()
    for last in (node.output[0] for node in reversed(graph.nodes) if node.output[0] in doubtful):
        if last not in covered:
            parts[last] = graph.upstream([last], is_open) & doubtful
            covered |= parts[last]
    return parts


def switch_of(value: str) -> str:
    """The input that zeroes a value while it is true."""
    return f"zoofuse:zero:{value}"


def with_switches(graph: Graph, values: Iterable[str]) -> onnx.ModelProto:
    switched = dict.fromkeys(values)

    def branch(operator: str, *inputs: str, result: str) -> onnx.GraphProto:
        node = onnx.helper.make_node(operator, inputs, [result])
        return onnx.helper.make_graph([node], result, [], [onnx.ValueInfoProto(name=result)])

    def replace(node: Node, writer: Writer) -> None:
        if (name := node.output[0]) in switched:
            x = writer.intercept(node)
            zeros, same = branch("Sub", x, x, result=writer.name()), branch("Identity", x, result=writer.name())
            writer.op("If", switch_of(name), named=name, then_branch=zeros, else_branch=same)

    model = graph.edit(replace)
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(switch_of(name), onnx.TensorProto.BOOL, []) for name in switched
    )
    return model


def _is_arithmetic(node: Node, result: str) -> bool:
    return result == node.output[0] and (node.op_type in ARITHMETIC or node.op_type.endswith("Normalization"))


def _is_gate(node: Node, slot: int, graph: Graph, varying: set[str], floats: set[str]) -> bool:
    if slot >= len(node.input) or node.op_type in CLAMPS:  # past the inputs come the results of subgraphs
        return True
    if node.op_type == "Where":
        return slot > 0
    if node.op_type in SELECTIONS:
        return slot == 0 and not varying.isdisjoint(node.input[1:])
    if node.op_type in ("ScatterElements", "ScatterND"):
        return slot == 2 and node.input[1] in varying
    return (
        node.op_type == "Mul" and node.input[1 - slot] in varying and _may_be_zero(node.input[1 - slot], graph, floats)
    )


def _may_be_zero(name: str, graph: Graph, floats: set[str]) -> bool:
    def keeps_values(node: Node) -> bool:
        return node.op_type in RESHAPES or (node.op_type == "Cast" and floats.issuperset([*node.input, *node.output]))

    while (node := graph.makers.get(name)) and keeps_values(node):
        name = node.input[0]
    return node is None or node.op_type in GIVES_ZEROS
