"""Removes Transposes: along a chain of layout operators, and across a region that does not care about layout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, known, permutation
from fusions.algebra.dims import Dim, padded, product, shape, without_ones
from fusions.algebra.layout import REARRANGING, Digit, View, merged, trace
from fusions.catalog import Fusion
from fusions.graph.facts import Fact
from fusions.graph.nodes import (
    ELEMENTWISE,
    RESHAPES,
    attribute,
    constant,
    kind,
    made_by,
    only_reader,
    operands,
    optional,
    tensor,
)
from fusions.lower.builder import Builder
from fusions.recognise.norms import NORM_OPERATORS

Perm = tuple[int, ...]

_KEPT = Fact[ir.Node, Perm]("kept")
"""On a Transpose: flipping its region by this would gain nothing."""
_WITH_PARAMETERS = ("Resize", "MatMul", *NORM_OPERATORS)


def arrange(view: View, dims: Sequence[Dim], build: Builder) -> ir.Value:
    """Make a view that holds each element of its root once, with at most one Transpose. Its scale is left out."""
    if view.is_contiguous:
        return build.reshape(view.root, dims)
    own = View.of(view.root).axes
    flat = [digit for axis in view.axes for digit in axis]
    if view.offset == 0 and len(flat) == len(without_ones(known(view.root))) and all((d,) in own for d in flat):
        ones = (axis for axis, digits in enumerate(own) if not digits)
        moving = iter(own.index((digit,)) for digit in flat)
        fits = without_ones(tuple(dims)) == tuple(size for size, _ in flat) and len(dims) == len(own)
        perm = [next(ones if dim == 1 else moving) for dim in dims] if fits else [*ones, *moving]
        return build.reshape(build.transpose(view.root, perm), dims)
    digits = merged(flat)
    stored: list[Digit] = []
    stride: Dim = 1
    for _ in digits:
        stored.insert(0, next((digit for digit in digits if digit[1] == stride), (0, 0)))
        stride *= stored[0][0]
    if view.offset != 0 or stride != product(known(view.root)):
        raise Unknown
    source = build.reshape(view.root, [size for size, _ in stored])
    return build.reshape(build.transpose(source, [stored.index(digit) for digit in digits]), dims)


def remove_transposes(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """The first of three rewrites that applies."""
    return _shorten_chain(anchor, build) or _flip_region(anchor, build) or _move_past_products(anchor, build)


def _move_past_products(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """transpose(x) @ W becomes transpose(x @ W), if the last axis stays last. W is a constant matrix.

    onnxruntime crashes as it loads a Transpose of the leading axes that a Cast separates from such a MatMul.
    """
    perm, moved = permutation(anchor), {}
    for node in anchor.outputs[0].consumers() if perm[-1:] == (len(perm) - 1,) else ():
        matrix = optional(node, 1)
        if kind(node) == "MatMul" and tensor(matrix) is not None and len(known(matrix)) == 2:
            moved[node.outputs[0]] = build.transpose(build.op("MatMul", anchor.inputs[0], matrix), perm)
    return moved


def _shorten_chain(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """A run of Transposes and Reshapes becomes reshape(transpose(reshape(x))), or less."""
    end = anchor.outputs[0]
    while reader := only_reader(end, *RESHAPES):
        end = reader.outputs[0]
    try:
        view = trace(end, REARRANGING)
    except Unknown:
        return None
    transposes = [node for node in view.nodes if kind(node) == "Transpose"]
    if anchor in transposes and (view.is_contiguous or len(transposes) > 1):
        return {end: arrange(view, known(end), build)}
    return None


@dataclass
class Region:
    """Values that could all be held in the layout that they have before a Transpose by `perm`."""

    perm: Perm
    values: dict[ir.Value, None] = field(default_factory=dict)
    nodes: dict[ir.Node, None] = field(default_factory=dict)

    @property
    def undo(self) -> Perm:
        return tuple(np.argsort(self.perm).tolist())

    def grow(self, start: ir.Value) -> None:
        pending = [start]
        while pending:
            if (value := pending.pop()) in self.values:
                continue
            self.values[value] = None
            for node in (value.producer(), *value.consumers()):
                if node is not None and node not in self.nodes and self._ignores_layout(node, start):
                    self.nodes[node] = None
                    pending += [node.outputs[0], *(x for x in self.data_inputs(node) if not self.is_thin(x))]

    def data_inputs(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs[: 1 if kind(node) in _WITH_PARAMETERS else None] if value is not None]

    def is_thin(self, value: ir.Value) -> bool:
        """Whether its layout changes for nothing, as that of a constant or of one row per image does."""
        if (dims := shape(value)) is None or value in self.values:
            return False
        moving = [axis for axis in self.undo if padded(dims, len(self.perm))[axis] != 1]
        return constant(value) is not None or moving == sorted(moving)

    def _ignores_layout(self, node: ir.Node, start: ir.Value) -> bool:
        name, result = kind(node), node.outputs[0]
        if result.is_graph_output() or node.graph is not getattr(start.producer(), "graph", None):
            return False
        if name == "Resize":
            scales = constant(optional(node, 2))
            plain = attribute(node, "mode", "nearest") == "nearest" and not attribute(node, "axes")
            cropped = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
            return plain and not cropped and scales is not None and scales.size == len(self.perm)
        if name in _WITH_PARAMETERS:  # these work on each row, so the other axes may be in any order
            rank, parameters = len(self.perm), [shape(x) if tensor(x) else None for x in node.inputs[1:] if x]
            per_row = all(dims is not None and len(dims) == 1 + (name == "MatMul") for dims in parameters)
            last = self.perm[-1] == rank - 1 and attribute(node, "axis", -1) in (-1, rank - 1)
            return per_row and last and len(node.outputs) == 1 and len(shape(result) or ()) == rank
        if name not in ELEMENTWISE and name != "Concat":
            return False
        if len(node.inputs) == 1:
            return True
        full = (value for value in (result, *self.data_inputs(node)) if value is result or not self.is_thin(value))
        return all(len(shape(value) or ()) == len(self.perm) for value in full)

    def gain(self) -> int:
        """How many fewer Transposes the graph would have."""
        gain = 0
        for value in self.values:
            outside = [node for node in value.consumers() if node not in self.nodes]
            transposes = [node for node in outside if kind(node) == "Transpose"]
            gain += sum(permutation(node) == self.undo for node in transposes)
            source = made_by(value, "Transpose")
            if value.producer() in self.nodes:
                gain -= len(outside) > len(transposes)
            else:
                gain += source is not None and len(outside) == len(transposes)
                gain -= source is None or permutation(source) != self.perm
        return gain


def _flip_region(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """f(transpose(x), ...) becomes transpose(f(x, ...)), for a whole region f, if more Transposes go than come."""
    region = Region(permutation(anchor))
    if _KEPT.of(anchor) == region.perm:
        return None
    region.grow(anchor.outputs[0])
    # A Transpose inside the region would need both layouts of it at once.
    looped = any(node.inputs[0] in region.values for value in region.values if (node := made_by(value, "Transpose")))
    if looped or region.gain() <= 0:
        for value in region.values:  # saves growing the same region from each of its Transposes
            if source := made_by(value, "Transpose"):
                _KEPT.set(source, region.perm)
        return None
    flipped: dict[ir.Value, ir.Value] = {}
    for node in _in_order(region):
        inputs = [_flip_input(node, value, region, flipped, build) for value in node.inputs]
        changes = {"axis": region.perm[attribute(node, "axis")]} if kind(node) == "Concat" else {}
        (flipped[node.outputs[0]],) = build.copy(node, inputs, **changes)
    replacements = {}
    for value in region.values:
        new = flipped.get(value) or _transposed(value, region.undo, build)
        for reader in value.consumers():
            if kind(reader) == "Transpose":
                replacements[reader.outputs[0]] = build.transpose(new, _compose(region.perm, permutation(reader)))
        if value.producer() in region.nodes:
            replacements[value] = build.transpose(new, region.perm)
    return replacements


def _flip_input(
    node: ir.Node, value: ir.Value | None, region: Region, flipped: dict[ir.Value, ir.Value], build: Builder
) -> ir.Value | None:
    if value is None or value in flipped:
        return value and flipped[value]
    if value in region.values:
        return _transposed(value, region.undo, build)
    if kind(node) in _WITH_PARAMETERS and value is not node.inputs[0]:
        scales = constant(value) if kind(node) == "Resize" and value is node.inputs[2] else None
        return value if scales is None else build.constant(scales[list(region.undo)], ir.DataType.FLOAT)
    if product(dims := known(value)) == 1 and kind(node) != "Concat":
        return value
    dims = padded(dims, len(region.perm))
    if constant(value) is not None:
        return build.transpose(build.reshape(value, dims), region.undo)
    return build.reshape(value, [dims[axis] for axis in region.undo])


def _transposed(value: ir.Value, perm: Perm, build: Builder) -> ir.Value:
    if source := made_by(value, "Transpose"):
        return build.transpose(operands(source)[0], _compose(permutation(source), perm))
    return build.transpose(value, perm)


def _compose(first: Perm, second: Perm) -> Perm:
    return tuple(first[axis] for axis in second)


def _in_order(region: Region) -> list[ir.Node]:
    sources = {node: [x.producer() for x in region.data_inputs(node)] for node in region.nodes}
    return [node for node in TopologicalSorter(sources).static_order() if node in region.nodes]


TRANSPOSE = Fusion(
    "Transposes that merge or cancel, also through Reshapes, Casts and other operators that ignore the layout.",
    ("Transpose",),
    remove_transposes,
    rounds=3,
    after=("attention", "group_norm", "channels_last"),
)
