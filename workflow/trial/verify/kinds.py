"""Reads from the graph, and from its values on the samples, what each output is for."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from workflow.trial.edits.graph import Graph, Node, reads_values
from workflow.trial.inputs.cases import Case
from workflow.trial.inputs.maker import Maker

OutputKind = Literal["embedding", "logits", "probabilities", "tokens", "cache", "other"]
"""`tokens` are logits over the model's own vocabulary, and a `cache` is what a model with those keeps for later."""

MOVES = {"Cast", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "If", "Reshape", "Slice", "Squeeze"}
MOVES |= {"Transpose", "Unsqueeze"}
SCALINGS = {"Add", "Div", "Mul"}
POOLINGS = {"ReduceMax", "ReduceMean", "ReduceSum"}
NORMS = {"GlobalAveragePool", "ReduceL2", "Sqrt"}
"""Beside those with `Normalization` in their names. A norm that is spelled out takes a root."""
PRODUCTS = {"DynamicQuantizeMatMul", "FusedMatMul", "Gemm", "MatMul", "MatMulInteger", "MatMulNBits"}
LAST_STEPS = 8
"""How far behind an output its norm or its product may lie."""
NARROWEST_EMBEDDING = 32
SPREADS = (1, 200)
"""Between a row's largest and smallest logit. Outside this range a softmax is flat, or blind to all but the winner."""


def read_kinds(graph: Graph, maker: Maker, samples: Sequence[Case]) -> dict[str, OutputKind]:
    if not samples:
        return {}
    vocabulary = max((role.limit for role in maker.roles.values()), default=0)
    varying = graph.downstream(maker.roles, reads_values)
    outputs = {
        name: value
        for name, value in samples[-1].reference.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.ndim > 1 and value.size
    }
    kinds: dict[str, OutputKind] = {}
    for name, value in outputs.items():
        has_one_width = len({case.outputs[name].shape[-1:] for case in samples if name in case.outputs}) == 1
        kinds[name] = _kind(_last_steps(graph, name, varying), value, vocabulary) if has_one_width else "other"
    if "tokens" in kinds.values():
        ranks = {4, 5} | {len(samples[-1].shapes[name]) for name in maker.having("cache")}
        kinds |= {name: "cache" for name, value in outputs.items() if value.ndim in ranks and kinds[name] != "tokens"}
    return kinds


def is_concatenation(graph: Graph, output_name: str) -> bool:
    """Whether the output is joined from several values, which are then only moved or scaled."""
    steps = _last_steps(graph, output_name, set(graph.makers))
    return any(node.op_type == "Concat" for node in steps)


def _kind(steps: list[Node], value: np.ndarray, vocabulary: int) -> OutputKind:
    operators, width = {node.op_type for node in steps}, value.shape[-1]
    if value.ndim > 3 or width < 2:
        return "other"
    if value.min() >= 0 and np.allclose(value.sum(-1, dtype=np.float64), 1, atol=1e-2):
        return "probabilities"
    if any(operator in NORMS or "Normalization" in operator for operator in operators) and not operators & PRODUCTS:
        return "embedding" if width >= NARROWEST_EMBEDDING else "other"
    if operators & {"ReduceL2", "LpNormalization"} and width >= NARROWEST_EMBEDDING:
        return "embedding"
    if value.ndim == 3 and abs(width - vocabulary) <= vocabulary / 100:  # a table may be padded to a round size
        return "tokens"
    spread = np.median(np.ptp(value, axis=-1))
    return "logits" if operators & {*PRODUCTS, "LogSoftmax"} and SPREADS[0] <= spread <= SPREADS[1] else "other"


def _last_steps(graph: Graph, output: str, varying: set[str]) -> list[Node]:
    """The nodes that move, scale or pool an output, and those whose results they take. It stops at a norm."""
    steps: list[Node] = []
    names = [output]
    for _ in range(LAST_STEPS):
        nodes = [graph.makers[name] for name in dict.fromkeys(names) if name in graph.makers and name in varying]
        steps += nodes
        if any(node.op_type in NORMS for node in nodes):
            break
        names = [name for node in nodes for name in _passed_on(node, varying)]
    return steps


def _passed_on(node: Node, varying: set[str]) -> Sequence[str]:
    if node.op_type == "If":
        return [value.name for branch in node.attribute for value in branch.g.output[:1]]
    if node.op_type == "Add" and varying.issuperset(node.input):  # a residual stream, and no head with its bias
        return ()
    if node.op_type in SCALINGS:
        return node.input
    return node.input[:1] if node.op_type in MOVES | POOLINGS | {"Clip", "Expand", "Reciprocal"} else ()
