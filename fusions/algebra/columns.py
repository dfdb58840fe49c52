"""Follows the places on a tensor's last axes through the operators that move or repeat them."""

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, known, slices, take_slice
from fusions.algebra.dims import shape, static
from fusions.algebra.layout import scaled
from fusions.graph.nodes import (
    PICKS,
    REPEATS,
    RESHAPES,
    UNARY,
    attribute,
    constant,
    either_order,
    kind,
    names,
    operands,
    tensor,
    weights,
)

FOLLOWED = RESHAPES | PICKS | REPEATS | names("Concat")
"""The moves that `moved` can apply."""
_MAX_STEPS = 16


def moving(node: ir.Node) -> list[ir.Value]:
    return list(operands(node)[: None if kind(node) == "Concat" else 1])


def moved(node: ir.Node, result: ir.Value, arrays: list[np.ndarray], tail: tuple[int, ...]) -> np.ndarray:
    """Apply an operator that moves data to arrays of its inputs' last axes."""
    first, rank = arrays[0], len(known(node.inputs[0]))
    axis = attribute(node, "axis", 0) % rank - rank
    if kind(node) in ("Concat", "Split", "Gather") and -axis > first.ndim:
        raise Unknown
    match kind(node):
        case "Concat":
            return np.concatenate(arrays, axis)
        case "Slice":
            return take_slice(node, first, rank)
        case "Split":
            ends = np.cumsum(static([known(output)[axis] for output in node.outputs]) or ())
            return np.split(first, ends[:-1], axis)[result.index() or 0]
        case "Gather" if (indices := constant(node.inputs[1])) is not None:
            return first.take(indices, axis)
        case "Expand" | "Tile" if first.ndim == len(tail):
            return np.tile(first, np.array(tail) // first.shape)
        case name if name in RESHAPES:
            return first.reshape(tail)
    raise Unknown


def equal_columns(value: ir.Value, axes: int = 1, budget: int = _MAX_STEPS) -> np.ndarray:
    """A label for each place on the last axes. Places with the same label hold the same numbers."""
    tail = static(known(value)[-axes:]) or ()
    node, distinct = value.producer(), np.arange(np.prod(tail)).reshape(tail)
    if tensor(value) is not None:
        labels: dict[bytes, int] = {}
        columns = weights(value).reshape(-1, distinct.size).T
        return np.array([labels.setdefault(column.tobytes(), len(labels)) for column in columns]).reshape(tail)
    if node is None or not node.inputs or budget == 0 or not tail:
        return distinct
    source = operands(node)[0]
    if found := scaled(node):
        return equal_columns(found[0], axes, budget - 1)
    if kind(node) in ("Mul", "MatMul") and axes == 1:  # positions times frequencies
        for other, frequencies in list(either_order(node))[: 1 + (kind(node) == "Mul")]:
            if known(frequencies)[-1:] == tail and (kind(node) == "MatMul" or known(other)[-1:] == (1,)):
                return equal_columns(frequencies, axes, budget - 1)
    if kind(node) in UNARY or _moves_rows(node, axes):
        return equal_columns(source, axes, budget - 1)
    own_axes = axes + len(known(source)) - len(known(value))
    if kind(node) not in FOLLOWED or own_axes < 1 or len(set(moving(node))) > 1:
        return distinct
    if known(source)[:-own_axes] != known(value)[:-axes] or not static(known(source)[-own_axes:]):
        return distinct
    try:
        return moved(node, value, [equal_columns(source, own_axes, budget - 1)] * len(moving(node)), tail)
    except Unknown:
        return distinct


def _moves_rows(node: ir.Node, axes: int) -> bool:
    """Whether the node leaves the last axes of its first input as they are."""
    name, before = kind(node), shape(node.inputs[0]) or ()
    if len(before) < axes or before[-axes:] != known(node.outputs[0])[-axes:]:
        return False
    if name == "Gather":
        return attribute(node, "axis", 0) % len(before) < len(before) - axes
    if name == "Slice":
        return max(slices(node, len(before))) < len(before) - axes
    return name in RESHAPES or name == "Expand"
