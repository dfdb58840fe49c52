"""Moves a model to fp16 or bf16, except for the stretches that need float32's range or precision.

A node moves if it is heavy (a matrix product, a convolution, a table look-up) or follows one that moved.
So positions, masks and time steps are worked out in float32 and cast once. Squares, exponentials and constants
that fp16 cannot hold begin a *wide* stretch, which stays in float32 until something brings its range back down.
Masked attention scores stay too: a fill such as -10,000 fits fp16, but leaves no digits for the score beside it.
So do whole numbers, which `whole_numbers.py` finds, and a caller's data before a mask: see `masked_inputs.py`.

bf16 has the range, but fewer digits still, so the same stretches stay. So does any node that has no kernel for it.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial

import numpy as np
import onnx_ir as ir

from fusions.graph.edit import constant_value, remove_unused
from fusions.graph.nodes import (
    COMPARISONS,
    ELEMENTWISE,
    FLOAT,
    MOVES,
    RESHAPES,
    constant,
    kind,
    made_by,
    names,
    operands,
    optional,
    schema,
    tensor,
    walk,
    with_inner,
)
from fusions.graph.weights import RowByRow
from fusions.lower.builder import Builder
from fusions.lower.facts import FITS_KERNEL_TYPE
from fusions.passes.masked_inputs import find_nodes_before_masks
from fusions.passes.operators import PRODUCTS
from fusions.passes.whole_numbers import handling_whole_numbers
from fusions.recognise.masks import extremes
from fusions.recognise.unbounded import BIAS_INPUTS, BOUNDED, NORMS
from fusions.report import Report

LARGEST = float(np.finfo(np.float16).max)
SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)

_FOLLOWERS = (NORMS | MOVES | BOUNDED | COMPARISONS) | names(
    "Abs Add AveragePool Clip Div Elu GatherElements GatherND Gelu GlobalAveragePool GlobalMaxPool HardSwish IsNaN "
    "LeakyRelu Max MaxPool Min Mul Neg PRelu ReduceMax ReduceMean ReduceMin Relu Resize RotaryEmbedding Sub Sum "
    "ms::BiasAdd ms::BiasGelu ms::BiasSplitGelu ms::FastGelu ms::Gelu ms::QuickGelu ms::RotaryEmbedding ms::SwiGLU"
)
_WIDENING = names("CumSum Exp Pow Reciprocal ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare")
_ANY_TYPE = names("Cast Shape Size")
_MASK_ARITHMETIC = ELEMENTWISE | RESHAPES | names("Expand ReduceMax")


class _Origin(IntEnum):
    """Where a value's numbers come from. Of a node's inputs, the latest in this list counts."""

    POSITIONS = auto()
    """Integers, sizes and constants, as in masks and rotary angles."""
    CALLER = auto()
    HEAVY_NODE = auto()


@dataclass(frozen=True)
class _State:
    origin: _Origin = _Origin.POSITIONS
    wide: bool = False
    """Its range may be more than fp16 holds."""

    @property
    def fits(self) -> bool:
        return self.origin == _Origin.HEAVY_NODE and not self.wide


def to_halves(model: ir.Model, build: Builder, report: Report) -> None:
    model.graph.sort()
    nodes, half = list(walk(model.graph)), ir.DataType[build.precision.computes_in]
    named = set(build.recipe.keep_fp32)
    kept = {node for node in nodes if node.outputs[0].name in named} | _masking(nodes) | _mapped(nodes)
    kept |= _without_kernels(nodes, half, build) | find_nodes_before_masks(nodes, build)
    moved = _choose(nodes, kept, handling_whole_numbers(model.graph), build.opset)
    report.lowered = [str(node.outputs[0].name) for node in nodes if node in moved]
    halved: set[ir.Value] = set()
    constants: dict[ir.Value, ir.Value] = {}
    sources = [value.producer() for node in moved for value in node.inputs if value is not None]
    for node in nodes:
        if kind(node) in _ANY_TYPE:
            continue
        build.begin(node, "cast")
        for index, value in enumerate(operands(node)):
            wanted = node in moved and value is not None and _takes_fp16(node, index, build.opset)
            if value in halved and not wanted:
                node.replace_input_with(index, build.cast(value, FLOAT))
            elif wanted and value.dtype == FLOAT and (data := tensor(value)) is not None:
                node.replace_input_with(index, constants.setdefault(value, _halved(value, data, half, report)))
            elif wanted and value.dtype == FLOAT:
                node.replace_input_with(index, build.cast(_before_cast(value), half))
        for output in _results(node) if node in moved else ():
            output.type = ir.TensorType(half)
            halved.add(output)
    remove_unused(sources)


def _without_kernels(nodes: list[ir.Node], half: ir.DataType, build: Builder) -> set[ir.Node]:
    if (described := build.backend.partial_types.get(half.name)) is None:
        return set()
    has_kernel = partial(described.has, opset=build.opset, runtime=build.runtime)
    return {node for node in nodes if not (has_kernel("Cast") and has_kernel(kind(node)))}


def _masking(nodes: list[ir.Node]) -> set[ir.Node]:
    """The nodes in which a mask's fill meets attention scores, or a bias for them."""
    pending = [node for node in nodes if kind(node) in ("Softmax", "LogSoftmax") and extremes(operands(node)[0])]
    biases = {node: optional(node, BIAS_INPUTS[kind(node)]) for node in nodes if kind(node) in BIAS_INPUTS}
    masks = {bias for bias in set(biases.values()) if bias is not None and extremes(bias)}  # the layers share theirs
    pending += [node for mask in masks for node in _last_arithmetic(mask)]
    too_wide = {mask for mask in masks if not FITS_KERNEL_TYPE.of(mask)}
    found = {node for node, bias in biases.items() if bias in too_wide}
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += filter(None, (made_by(value, *_MASK_ARITHMETIC) for value in node.inputs))
    return found


def _mapped(nodes: list[ir.Node]) -> set[ir.Node]:
    """onnxruntime cannot load a SequenceMap that holds an operator which it has to spell out for lack of a kernel."""
    return {inner for node in nodes if kind(node) == "SequenceMap" for inner in with_inner(node)[1:]}


def _last_arithmetic(value: ir.Value | None) -> list[ir.Node]:
    """The nodes that compute a mask's numbers. Those after them only move it, which fp16 does as well."""
    if value is None or (node := value.producer()) is None or not extremes(value):
        return []
    return [found for x in node.inputs for found in _last_arithmetic(x)] if kind(node) in MOVES else [node]


def _choose(nodes: list[ir.Node], kept: set[ir.Node], exact: set[ir.Node], opset: int) -> set[ir.Node]:
    """`kept` never move. `exact` move only if all that they do is hand their numbers to nodes that did."""
    states: dict[ir.Value, _State] = {}
    moved: set[ir.Node] = set()
    for node in nodes:
        inputs = {x: states.get(x) or _first_state(x) for x in node.inputs if x is not None and x.dtype == FLOAT}
        origin, widens = _origin(node, inputs), _widens(node, inputs)
        state = _State(origin, wide=widens and not _narrows(node, inputs))
        states.update(dict.fromkeys(node.outputs, state))
        has_kernel = kind(node) in PRODUCTS or kind(node) in _FOLLOWERS
        if state.fits and not widens and has_kernel and node not in exact and _can_move(node, kept, opset):
            moved.add(node)
    # Moving data is exact, so where only fp16 nodes read the result it can start from fp16 and save a Cast.
    for node in reversed(nodes):
        if kind(node) in MOVES and not states[node.outputs[0]].wide and _can_move(node, kept, opset):
            readers = [use for output in node.outputs for use in output.uses() if kind(use.node) not in _ANY_TYPE]
            is_cast = any(kind(reader) == "Cast" for output in node.outputs for reader in output.consumers())
            if readers and not is_cast and all(use.node in moved and _takes_fp16(*use, opset) for use in readers):
                moved.add(node)
    return moved


def _first_state(value: ir.Value) -> _State:
    return _State(_Origin.CALLER if value.is_graph_input() else _Origin.POSITIONS)


def _origin(node: ir.Node, inputs: dict[ir.Value, _State]) -> _Origin:
    name = kind(node)
    if name in ("Gather", "ms::EmbedLayerNormalization") and any(map(_is_table, inputs)):
        return _Origin.HEAVY_NODE
    earliest = _Origin.CALLER if name in ("If", "Loop") else _Origin.POSITIONS
    latest = max([earliest, *(state.origin for state in inputs.values())])
    return _Origin.HEAVY_NODE if name in PRODUCTS and latest != _Origin.POSITIONS else latest


def _widens(node: ir.Node, inputs: dict[ir.Value, _State]) -> bool:
    """Whether the node meets or makes numbers that fp16 may not hold."""
    name = kind(node)
    if name in _WIDENING or (name == "Mul" and node.inputs[0] is node.inputs[1]) or any(map(_too_large, inputs)):
        return True
    if name in PRODUCTS:
        return False
    # A weight may hold a few tiny numbers harmlessly; a number that is added or multiplied by may not.
    return any(state.wide for state in inputs.values()) or (name not in NORMS and any(map(_too_small, inputs)))


def _narrows(node: ir.Node, inputs: dict[ir.Value, _State]) -> bool:
    """Whether the node ends a wide stretch: by bounding it, or by scaling ordinary data with a statistic."""
    name, fitting = kind(node), [x in inputs and inputs[x].fits for x in operands(node)]
    if name == "Mul":
        return sum(fitting) == 1 and not any(map(_too_large, operands(node)))
    return name in BOUNDED or name in NORMS or (name == "Div" and fitting[0] and tensor(node.inputs[1]) is None)


def _can_move(node: ir.Node, kept: set[ir.Node], opset: int) -> bool:
    if any(value is not None and value.uses() and value.dtype is None for value in (*node.inputs, *node.outputs)):
        return False
    floats = [index for index, value in enumerate(node.inputs) if value is not None and value.dtype == FLOAT]
    return bool(floats) and _takes_fp16(node, floats[0], opset) and node not in kept


def _is_table(value: ir.Value) -> bool:
    return (data := tensor(value)) is not None and len(data.shape) > 1


def _too_large(value: ir.Value) -> bool:
    data = constant(value)
    return data is not None and bool((np.abs(data) > LARGEST).any())


def _too_small(value: ir.Value) -> bool:
    data = constant(value)
    return data is not None and 0 < np.abs(data).max(initial=0) < SMALLEST_NORMAL


def _takes_fp16(node: ir.Node, index: int, opset: int) -> bool:
    if node.op_type in ("GroupNorm", "SkipGroupNorm"):
        return index not in (1, 2)
    if node.op_type == "GroupQueryAttention":
        return index not in (12, 13)  # the scales of a quantized cache
    if node.op_type == "Resize":
        return index == 0
    if node.op_type == "Clip" and opset < 12:  # CUDA has no such kernel, and the data would go to the CPU and back
        return False
    if node.domain or (definition := schema(node.op_type, opset)) is None:
        return True
    return "tensor(float16)" in definition.inputs[min(index, len(definition.inputs) - 1)].types


def _results(node: ir.Node) -> list[ir.Value]:
    """The outputs that follow the inputs' type. A norm's mean and deviation stay in float32."""
    statistics = (1, 2) if kind(node).endswith("Normalization") and "Embed" not in node.op_type else ()
    return [out for index, out in enumerate(node.outputs) if out.dtype == FLOAT and index not in statistics]


def _before_cast(value: ir.Value) -> ir.Value:
    cast = made_by(value, "Cast")
    return operands(cast)[0] if cast and operands(cast)[0].dtype not in (None, ir.DataType.STRING) else value


def _halved(value: ir.Value, data: ir.TensorProtocol, half: ir.DataType, report: Report) -> ir.Value:
    name, largest = str(value.name), half.max

    def convert(block: np.ndarray) -> np.ndarray:
        if max(block.max(initial=0), -block.min(initial=0)) > largest:
            block = block.clip(-largest, largest)
            if name not in report.clamped:
                report.clamped.append(name)
        return block

    return constant_value(name, RowByRow(convert, [data], half, data.shape.numpy()))
