"""Where attention's heads come from: which columns of which product, and whether they were rotated on the way."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, known
from fusions.algebra.dims import divide
from fusions.algebra.layout import SELECTING, View, trace
from fusions.graph.nodes import made_by, operands
from fusions.recognise.linear import Linear, recognise_linear


@dataclass(frozen=True)
class Projection:
    linear: Linear
    tokens: View
    """The product's input as [batch, length, features]."""
    columns: np.ndarray
    """The product's column for each [head, feature]. Grouped heads repeat theirs."""
    scale: float
    rotation: ir.Node | None
    nodes: tuple[ir.Node, ...]


def recognise_projection(view: View) -> Projection | None:
    """view[batch, head, place] = scale * rotate(tokens[batch, place] @ W + bias)[columns[head]]

    The view is [batch, head, length, feature]. The rotation may be missing. It is known only as the RotaryEmbedding
    kernel, so `rotary` must have run.
    """
    try:
        return _projection(view)
    except Unknown:
        return None


def _projection(view: View) -> Projection | None:
    columns, width = view.positions(1, 3), known(view.root)[-1]
    if not isinstance(width, int) or columns.max() >= width:
        return None
    if rotation := made_by(view.root, "ms::RotaryEmbedding"):
        own, (heads, size) = View.of(view.root), columns.shape
        whole_heads = (columns == columns[:, :1] + np.arange(size)).all() and not (columns[:, 0] % size).any()
        if len(own.axes) != 3 or (view.axes[0], view.axes[2]) != own.axes[:2] or not whole_heads:
            return None
        batch, length, _ = own.shape
        before = trace(operands(rotation)[0], SELECTING).reshape((batch, 1, length, width))
        if (inner := _projection(before)) is None or inner.rotation:
            return None
        nodes, picked = (*inner.nodes, rotation, *view.nodes), inner.columns[0][columns].reshape(heads, size)
        return replace(inner, columns=picked, scale=inner.scale * view.scale, rotation=rotation, nodes=nodes)
    if (linear := recognise_linear(view.root)) is None:
        return None
    features, rows = linear.dims[0], []
    for axis in (view.axes[0], view.axes[2]):
        steps = [divide(stride, width) for _, stride in axis]
        if not all(steps):
            return None
        rows.append(tuple((size, step * features) for (size, _), step in zip(axis, steps, strict=True) if step))
    tokens = View(linear.x, (*rows, ((features, 1),)))
    return Projection(linear, tokens, columns, view.scale, None, (*linear.nodes, *view.nodes))
