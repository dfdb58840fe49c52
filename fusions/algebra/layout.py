"""Follows elements through Reshape, Transpose, Slice and their kin, as sizes and strides over the first tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, fixed, known, permutation, slices
from fusions.algebra.dims import Dim, Shape, divide, padded, product, shape, static
from fusions.graph.nodes import (
    PICKS,
    REPEATS,
    RESHAPES,
    attribute,
    constant,
    either_order,
    is_float,
    kind,
    names,
    operands,
    scalar,
)

Digit = tuple[Dim, Dim]
"""A size and a stride. An axis is a run of digits, slowest first; an axis of size 1 has none."""

REARRANGING = RESHAPES | names("Transpose")
SCALING = REARRANGING | names("Mul Div")
SELECTING = SCALING | PICKS | REPEATS


@dataclass(frozen=True)
class View:
    root: ir.Value
    axes: tuple[tuple[Digit, ...], ...]
    offset: Dim = 0
    scale: float = 1.0
    nodes: tuple[ir.Node, ...] = ()
    """The nodes that the view stands for."""

    @staticmethod
    def of(root: ir.Value) -> View:
        dims = known(root)
        digits = [((dim, product(dims[axis + 1 :])),) if dim != 1 else () for axis, dim in enumerate(dims)]
        return View(root, tuple(digits))

    @property
    def shape(self) -> Shape:
        return tuple(product([size for size, _ in axis]) for axis in self.axes)

    @property
    def digits(self) -> list[Digit]:
        return merged([digit for axis in self.axes for digit in axis])

    @property
    def is_contiguous(self) -> bool:
        """Whether the view is its root, reshaped."""
        return self.offset == 0 and self.digits in ([], [(product(known(self.root)), 1)])

    def transpose(self, perm: Sequence[int]) -> View:
        return replace(self, axes=tuple(self.axes[axis] for axis in perm))

    def reshape(self, dims: Shape) -> View:
        pending, axes = self.digits[::-1], []
        for dim in dims:
            axis: list[Digit] = []
            while dim != 1:
                if not pending:
                    raise Unknown
                size, stride = pending.pop()
                if (left := divide(dim, size)) is not None:
                    axis.append((size, stride))
                    dim = left
                elif (rest := divide(size, dim)) is not None:
                    axis.append((dim, stride * rest))
                    pending.append((rest, stride))
                    dim = 1
                else:
                    raise Unknown
            axes.append(tuple(axis))
        if pending:
            raise Unknown
        return replace(self, axes=tuple(axes))

    def cut(self, axis: int, part: slice) -> View:
        match merged(self.axes[axis]):
            case [(int(size), stride)] if static((part.start, part.stop, part.step or 1)) and (part.step or 1) > 0:
                kept = range(size)[part]
                digits = ((len(kept), stride * kept.step),) if len(kept) != 1 else ()
                axes = (*self.axes[:axis], digits, *self.axes[axis + 1 :])
                return replace(self, axes=axes, offset=self.offset + kept.start * stride)
        raise Unknown

    def repeat(self, dims: Shape) -> View:
        """Expand and Tile both put a digit with no stride in front of an axis."""
        own, axes = padded(self.shape, len(dims)), []
        for digits, size, dim in zip(((),) * (len(dims) - len(self.axes)) + self.axes, own, dims, strict=True):
            if (times := divide(dim, size)) is None:
                raise Unknown
            axes.append(digits if times == 1 else ((times, 0), *digits))
        return replace(self, axes=tuple(axes))

    def positions(self, *axes: int) -> np.ndarray:
        """Where in the root the elements lie, at index 0 of all the other axes."""
        digits = [digit for axis in axes for digit in self.axes[axis]]
        found = np.array(fixed([self.offset]))
        for size, stride in map(fixed, digits):
            found = found[..., None] + np.arange(size) * stride
        return found.reshape(fixed([self.shape[axis] for axis in axes]))


def merged(digits: Sequence[Digit]) -> list[Digit]:
    result: list[Digit] = []
    for size, stride in digits:
        if result and result[-1][1] == size * stride:
            size *= result.pop()[0]
        result.append((size, stride))
    return result


def trace(value: ir.Value, through: frozenset[str] = REARRANGING) -> View:
    """The value as a view of the earliest tensor from which those operators lead to it."""
    steps = []
    while (node := value.producer()) and kind(node) in through and shape(source := _data_input(node)) is not None:
        steps.append((node, value))
        value = source  # type: ignore[assignment]
    view = View.of(value)
    for node, result in reversed(steps):
        try:
            view = replace(_step(view, node, result), nodes=(*view.nodes, node))
        except Unknown:
            view = View.of(result)
    return view


def scaled(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The tensor and the factor, if the node multiplies or divides by one finite number."""
    name = kind(node)
    if name not in ("Mul", "Div") or not is_float(node.outputs[0]):
        return None
    for x, other in list(either_order(node))[: 1 + (name == "Mul")]:
        if (factor := scalar(other)) and np.isfinite(factor):
            return x, factor if name == "Mul" else 1 / factor
    return None


def _data_input(node: ir.Node) -> ir.Value | None:
    if node.op_type in ("Mul", "Div"):
        return found[0] if (found := scaled(node)) else None
    return node.inputs[0]


def _step(view: View, node: ir.Node, result: ir.Value) -> View:
    dims, rank = known(result), len(view.axes)
    match node.op_type:
        case "Transpose":
            return view.transpose(permutation(node))
        case "Expand" | "Tile":
            return view.repeat(dims)
        case "Slice":
            for axis, part in slices(node, rank).items():
                view = view.cut(axis, part)
        case "Split":
            axis = attribute(node, "axis", 0) % rank
            sizes = fixed([known(output)[axis] for output in node.outputs])
            start = sum(sizes[: result.index()])
            view = view.cut(axis, slice(start, start + sizes[result.index() or 0]))
        case "Gather":
            if (index := constant(operands(node)[1])) is None or index.size != 1 or index.item() < 0:
                raise Unknown
            view = view.cut(attribute(node, "axis", 0) % rank, slice(index.item(), index.item() + 1))
        case "Mul" | "Div" if found := scaled(node):
            view = replace(view, scale=view.scale * found[1])
    return view if view.shape == dims else view.reshape(dims)
