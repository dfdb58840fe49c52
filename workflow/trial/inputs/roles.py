"""Reads from the graph what each input is for, and so which values are valid for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx

from workflow.trial.edits.graph import Graph, Use, attribute, graphs, reads_values
from workflow.trial.inputs.signature import Port

MOVES = {"Cast", "Expand", "Flatten", "Gather", "GatherND", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
MOVES |= {"CastLike", "DequantizeLinear", "Pad", "Tile", "Transpose", "Unsqueeze"}
"""Operators whose result holds the values of their first input."""
INDEX_ARITHMETIC = {"Add", "Clip", "Concat", "Where"}
ANGLE_ARITHMETIC = {"Concat", "Einsum", "MatMul", "Mul"}
MASK_READERS = {"And", "Attention", "CumSum", "EmbedLayerNormalization", "Equal", "Greater", "Mul"}
MASK_READERS |= {"MultiHeadAttention", "Not", "Or", "QAttention", "ReduceSum", "Sub", "Where"}
TABLES = {  # (operator, the input that holds ids) -> the input that holds their table
    ("Gather", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}
CACHE_SLOTS = {("Attention", 4), ("Attention", 5), ("QAttention", 8), ("MultiHeadAttention", 6)}
CACHE_SLOTS |= {("MultiHeadAttention", 7), ("GroupQueryAttention", 3), ("GroupQueryAttention", 4)}

SIZE_SLOTS = {("ConstantOfShape", 0), ("Expand", 1), ("Range", 1), ("Tile", 1)}
CATEGORIES = ("keys_", "cats_", "pool_", "classes_")
"""How the attributes begin in which an operator lists the values that it knows."""
TEXT_STEPS = {"ArrayFeatureExtractor", "Concat", "StringNormalizer", "Tokenizer"}


@dataclass(frozen=True)
class Role:
    kind: Literal["data", "ids", "positions", "mask", "cache", "switch", "choice", "category", "rate"] = "data"
    """A `rate` is a float that scales a size, as a speaking rate does the length of a sound."""
    limit: int = 0
    """Ids are below this."""
    choices: tuple[int | str, ...] = ()
    """The constants that the graph compares a `choice` with, or the values that it knows of a `category`."""


def read_roles(graph: Graph, inputs: tuple[Port, ...]) -> dict[str, Role]:
    flow = _Flow(graph)
    return {port.name: flow.role(port) for port in inputs}


class _Flow:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = {value.name for inner in graphs(graph.model.graph) for value in inner.output}

    def role(self, port: Port) -> Role:
        if port.dtype is None or "map" in port.containers:
            return Role()
        if port.dtype.kind != "f" and (known := self._categories(port.name, port.dtype.kind == "O")):
            return Role("category", choices=known)
        if port.dtype.kind == "O":
            return Role()
        rank = 2 if port.axes is None else len(port.axes)
        uses = list(self._uses(port.name))
        if port.dtype.kind == "b" and rank < 2:
            return Role("switch")
        if port.dtype.kind in "iu" and (role := self._integer_role(port.name, rank, uses)):
            return role
        if rank >= 3 and any(self._extends_cache(node, slot) for node, slot in uses):
            return Role("cache")
        if port.dtype.kind == "f" and rank < 2 and self._scales_a_size(port):
            return Role("rate")
        if port.dtype.kind == "f":
            return Role("mask" if rank == 2 and any(self._inverts(node, slot) for node, slot in uses) else "data")
        pixels = port.dtype == np.uint8 and rank > 2
        read_as_mask = any(node.op_type in MASK_READERS for node, _ in uses)
        return Role("mask" if port.dtype.kind == "b" or (rank >= 2 and read_as_mask and not pixels) else "data")

    def _integer_role(self, name: str, rank: int, uses: list[Use]) -> Role | None:
        if limits := [rows for use in self._uses(name, INDEX_ARITHMETIC) if (rows := self._table_rows(*use))]:
            return Role("ids", limit=min(limits))
        if any(node.op_type in ("Cos", "RotaryEmbedding") for node, _ in self._uses(name, ANGLE_ARITHMETIC, depth=12)):
            return Role("positions")
        compared = [self._value(node.input[1 - slot]) for node, slot in uses if node.op_type == "Equal"]
        choices = sorted({int(choice) for values in compared if values is not None for choice in values.flat})
        if choices and (rank < 2 or len(choices) > 2):
            return Role("choice", choices=tuple(choices))
        return None

    def _categories(self, name: str, are_strings: bool) -> tuple[int | str, ...]:
        known: list[int | bytes | str] = []
        for node, slot in self._uses(name, TEXT_STEPS):
            for given in (given for given in node.attribute if given.name.startswith(CATEGORIES)):
                known += given.strings if are_strings else given.ints
            if are_strings and node.op_type == "Equal" and (words := self._value(node.input[1 - slot])) is not None:
                known += words.flat
        return tuple(dict.fromkeys(value.decode() if isinstance(value, bytes) else value for value in known))

    def _scales_a_size(self, port: Port) -> bool:
        if not all(isinstance(axis, int) and axis <= 4 for axis in port.axes or ()):
            return False
        reached = self._graph.downstream([port.name], reads_values)
        return any((node.op_type, slot) in SIZE_SLOTS for name in reached for node, slot in self._graph.readers[name])

    def _uses(self, name: str, through: frozenset[str] | set[str] = frozenset(), depth: int = 8) -> Iterator[Use]:
        """The nodes that read a value, looking past those that only move it and the operators in `through`."""
        names = [name]
        for _ in range(depth):
            following = []
            for node, slot in (use for name in names for use in self._graph.readers[name]):
                if slot >= len(node.input):  # it is the result of a subgraph
                    continue
                yield node, slot
                as_condition = node.op_type == "Where" and slot == 0
                if (node.op_type in MOVES and slot == 0) or (node.op_type in through and not as_condition):
                    following += node.output
            names = list(dict.fromkeys(following))

    def _table_rows(self, node: onnx.NodeProto, slot: int) -> int | None:
        if node.op_type == "OneHot" and slot == 0 and (depth := self._value(node.input[1])) is not None:
            return int(depth.item())
        if (node.op_type, slot) not in TABLES:
            return None
        table = self._graph.constants.get(self._before_casts(node.input[TABLES[node.op_type, slot]]))
        axis = attribute(node, "axis", attribute(node, "gather_axis", 0))
        return table.dims[axis] if table is not None and table.dims else None

    def _extends_cache(self, node: onnx.NodeProto, slot: int) -> bool:
        if node.op_type == "Concat" and slot == 0:
            moved = (reader.output[0] for reader, _ in self._uses(node.output[0], {"Concat"}, depth=3))
            return node.output[0] in self._outputs or not self._outputs.isdisjoint(moved)
        return (node.op_type, slot) in CACHE_SLOTS

    def _inverts(self, node: onnx.NodeProto, slot: int) -> bool:
        """Whether the node computes `1 - x`, or turns x into truth values."""
        if node.op_type == "Sub" and slot == 1:
            minuend = self._value(node.input[0])
            return minuend is not None and bool((minuend == 1).all())
        return attribute(node, "to") == onnx.TensorProto.BOOL or node.op_type == "Equal"

    def _value(self, name: str) -> np.ndarray | None:
        return self._graph.value(self._before_casts(name))

    def _before_casts(self, name: str) -> str:
        while (node := self._graph.makers.get(name)) and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
            name = node.input[0]
        return name
