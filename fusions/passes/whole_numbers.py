"""Finds the nodes that handle whole numbers in floats: indices, counts, and coordinates with offsets.

fp16 makes 8400 of 8399, and int8 keeps seven bits. That is a small error in an activation, and a wrong answer in an
index. A float may hold such numbers if it comes from an integer, a count or a large constant; if it becomes an
integer or a box; or if the caller gave it and no weights lie between it and an output.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fill_of
from fusions.graph.nodes import (
    BOOL,
    COMPARISONS,
    bodies,
    constant,
    is_float,
    kind,
    names,
    operands,
    optional,
    tensor,
    walk,
)
from fusions.graph.weights import row_blocks
from fusions.lower.facts import BOUNDS_HIDDEN_KEYS
from fusions.passes.operators import PRODUCTS
from fusions.recognise.unbounded import BIAS_INPUTS, BOUNDED, NORMS

LARGE = 256
"""Beside a larger number, fp16 holds nothing finer than quarters."""
FEW_COLUMNS = 4

_ROUNDING = names("Ceil Floor Mod Range Round")
_TAKES_COORDINATES = {"NonMaxSuppression": 0, "RoiAlign": 1, "MaxRoiPool": 1, "Resize": 2, "OneHot": 0}
_BIASES = {(name, 2) for name in ("Conv", "ConvTranspose", "Gemm", "ms::NhwcConv")}
"""An offset may have been folded into one."""
_SUMMING = names("CumSum ReduceL1 ReduceSum ReduceSumSquare")
_LIMITING = COMPARISONS | names("Clip Max Min")
_RESCALING = BOUNDED | NORMS | names("Exp Log LogSoftmax Sqrt")
"""What comes out of these is of another order than what went in, and not whole."""


def handling_whole_numbers(root: ir.Graph) -> set[ir.Node]:
    """The nodes that must keep the model's own precision."""
    flow = _Flow(root)
    carried = flow.forward(flow.origins(), flow.stays_whole)
    readers = {use.node for value in carried for use in value.uses() if flow.takes_as_number(*use)}
    makers = (value.producer() for value in carried | flow.backward(flow.destinations(), flow.keeps_digits))
    return readers | {node for node in makers if node is not None and flow.keeps_digits(node)}


def _is_rounding(node: ir.Node) -> bool:
    return kind(node) in _ROUNDING and not BOUNDS_HIDDEN_KEYS.of(node)


class _Flow:
    """Follows floats through nodes, and into and out of subgraphs."""

    def __init__(self, root: ir.Graph) -> None:
        self.root, self.nodes = root, list(walk(root))
        self.next: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self.previous: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for source, target in (pair for node in self.nodes for pair in _handed_over(node)):
            self.next[source].append(target)
            self.previous[target].append(source)
        self.weighted = {node for node in self.nodes if _is_weighted(node)}
        self.before_weights = self.backward((x for node in self.weighted for x in _floats(node)), lambda node: True)
        self.zeros_and_ones = self.forward(self._flags(), self._only_reads_whole)

    def forward(self, starts: Iterable[ir.Value], passes: Callable[[ir.Node, set[ir.Value]], bool]) -> set[ir.Value]:
        """The values that `starts` reach. `passes` sees a node and the values reached so far."""
        pending = list(starts)
        reached, crossed = set(pending), set[ir.Node]()
        while pending:
            value = pending.pop()
            found = list(self.next.get(value, ()))
            for node, index in value.uses():
                if node not in crossed and self.takes_as_number(node, index) and passes(node, reached):
                    crossed.add(node)
                    found += () if bodies(node) else filter(_may_be_float, node.outputs)
            pending += [value for value in found if value not in reached]
            reached.update(found)
        return reached

    def backward(self, starts: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> set[ir.Value]:
        pending = list(starts)
        reached, crossed = set(pending), set[ir.Node]()
        while pending:
            value = pending.pop()
            found = list(self.previous.get(value, ()))
            if (node := value.producer()) is not None and node not in crossed and passes(node) and not bodies(node):
                crossed.add(node)
                found += _floats(node)
            pending += [value for value in found if value not in reached]
            reached.update(found)
        return reached

    def keeps_digits(self, node: ir.Node) -> bool:
        return node not in self.weighted and (kind(node) not in _RESCALING or _adds_an_offset(node))

    def is_final(self, node: ir.Node) -> bool:
        """Whether no weights lie between it and the outputs."""
        return node not in self.weighted and self.before_weights.isdisjoint(node.outputs)

    def takes_as_number(self, node: ir.Node, index: int) -> bool:
        """Weights, masks and limits may be large without being anybody's index."""
        if tensor(node.inputs[index]) is not None:
            is_weight = node in self.weighted and (kind(node), index) not in _BIASES
            return not is_weight and (kind(node) not in _LIMITING or self.is_final(node))
        if BOUNDS_HIDDEN_KEYS.of(node):
            return index == 0
        return kind(node) not in BIAS_INPUTS or index < 3

    def stays_whole(self, node: ir.Node, whole: set[ir.Value]) -> bool:
        """Activations times a mask, or over a count, are activations again if weights come after them."""
        if kind(node) in PRODUCTS or kind(node) in ("Mul", "Div"):
            factors = (x for x in _floats(node) if x not in self.zeros_and_ones and tensor(x) is None)
            is_last = self.before_weights.isdisjoint(node.outputs)
            return is_last or (node not in self.weighted and all(x in whole for x in factors))
        return self.keeps_digits(node)

    def origins(self) -> Iterator[ir.Value]:
        given = self.forward(filter(_may_be_float, self.root.inputs), lambda node, _: self.keeps_digits(node))
        is_large = cache(_is_large)
        for node in self.nodes:
            final = self.is_final(node)
            if self._makes_whole_numbers(node) or (final and not given.isdisjoint(node.inputs)):
                yield from filter(_may_be_float, node.outputs if self.keeps_digits(node) else ())
            # Weights are read only where they go straight to an output.
            yield from (x for x in _floats(node) if (final or constant(x) is not None) and is_large(x))

    def destinations(self) -> Iterator[ir.Value]:
        for node in self.nodes:
            name = kind(node)
            if _is_rounding(node) or (name in ("Cast", "CastLike") and _is_integer(node.outputs[0])):
                yield from _floats(node)
            elif (index := _TAKES_COORDINATES.get(name)) is not None:
                yield from filter(None, node.inputs[index : index + 1])

    def _makes_whole_numbers(self, node: ir.Node) -> bool:
        name = kind(node)
        if name in ("Cast", "CastLike"):
            return operands(node)[0].dtype is None or _is_integer(operands(node)[0])
        if name == "ConstantOfShape":
            return _has_large(np.array(fill_of(node)))
        if name in _SUMMING or name in PRODUCTS:
            return not self.zeros_and_ones.isdisjoint(node.inputs)
        return _is_rounding(node)

    def _flags(self) -> Iterator[ir.Value]:
        for node in self.nodes:
            from_bool = kind(node) in ("Cast", "CastLike") and operands(node)[0].dtype == BOOL
            chosen = kind(node) in ("ConstantOfShape", "OneHot", "Where") and all(
                tensor(x) is not None for x in _floats(node)
            )
            if from_bool or chosen:
                yield from filter(is_float, node.outputs)

    def _only_reads_whole(self, node: ir.Node, whole: set[ir.Value]) -> bool:
        return self.keeps_digits(node) and all(x in whole or tensor(x) is not None for x in _floats(node))


def _handed_over(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Each value that enters or leaves a subgraph, and the one that it becomes."""
    skipped = int(node.op_type == "Loop")  # its body takes a count first, and gives a condition first
    for body in bodies(node):
        yield from zip(operands(node), body.inputs, strict=False)
        yield from zip(body.outputs[skipped:], node.outputs, strict=False)
        yield from zip(body.outputs, body.inputs[skipped:], strict=False)


def _is_weighted(node: ir.Node) -> bool:
    """Whether it is a layer of the network. A product with a matrix of whole numbers only picks, sums or counts."""
    if kind(node) not in ("MatMul", "Gemm", "Einsum"):
        return kind(node) in PRODUCTS or (kind(node) in NORMS and not _adds_an_offset(node))
    matrices = [value for value in node.inputs[:2] if tensor(value) is not None]
    return not matrices or not all(map(_holds_only_halves, filter(None, matrices)))


def _adds_an_offset(node: ir.Node) -> bool:
    """Whether it is a norm with a large shift, into which an offset after it may have been folded."""
    place = 3 if kind(node) == "ms::SkipLayerNormalization" else 2
    shift = optional(node, place) if kind(node) in NORMS and "Simplified" not in node.op_type else None
    return shift is not None and constant(shift) is not None and _is_large(shift)


def _holds_only_halves(value: ir.Value) -> bool:
    """Halves, because a box's corners are its centre plus and minus half its size."""
    data = tensor(value)
    if data is None or not is_float(value):
        return False
    if constant(value) is None and data.size > FEW_COLUMNS * max(data.shape.numpy()):
        return False
    return all((np.isfinite(part) & (part == np.round(part * 2) / 2)).all() for part in _numbers(value))


def _is_large(value: ir.Value) -> bool:
    return tensor(value) is not None and is_float(value) and any(map(_has_large, _numbers(value)))


def _has_large(numbers: np.ndarray) -> bool:
    return bool((np.isfinite(numbers) & (np.abs(numbers) > LARGE)).any())


def _numbers(value: ir.Value) -> Iterator[np.ndarray]:
    data = value.const_value
    if (small := constant(value)) is not None:
        yield small.astype(np.float64)
    elif data is not None and data.dtype.bitwidth >= 16:
        yield from row_blocks(data)


def _floats(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and _may_be_float(value)]


def _may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or is_float(value)


def _is_integer(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_integer()
