"""Layer norm and RMS norm, spelled out or as operators."""

from dataclasses import dataclass
from itertools import islice
from math import sqrt

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import broadcast, shape
from fusions.algebra.poly import terms_of
from fusions.algebra.terms import (
    INVERSE_ROOT,
    MEAN,
    MEAN_SQUARE,
    REDUCTIONS,
    ROOT,
    STATISTICS,
    Moments,
    X,
    before_widening,
    upstream,
)
from fusions.graph.nodes import attribute, kind, made_by, only_reader, operands, optional, scalar
from fusions.report import Refusal

NORM_OPERATORS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
ROOTS = ("Sqrt", "Pow")

# centred or not: (the statistic under the root, what the root divides)
FORMS = {True: (MEAN_SQUARE - MEAN * MEAN, X - MEAN), False: (MEAN_SQUARE, X)}


@dataclass(frozen=True)
class Norm:
    """y = (x - mean) / sqrt(variance + epsilon) * scale + shift, without the mean unless `centred`."""

    x: ir.Value
    y: ir.Value
    centred: bool
    axes: tuple[int, ...]
    """Counted from the end."""
    epsilon: float
    scale: ir.Value | np.ndarray
    shift: ir.Value | np.ndarray | None


def recognise_norm(anchor: ir.Node) -> Norm | None:
    """y = (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + shift, or x / sqrt(mean(x²) + epsilon) * scale.

    The anchor is the root, or a norm operator. The means run over any fixed axes of x, and y has x's shape.
    """
    if kind(anchor) in NORM_OPERATORS:
        return _from_operator(anchor)
    power = 0.5 if kind(anchor) == "Sqrt" else scalar(anchor.inputs[1])
    if power not in (0.5, -0.5):
        return None
    argument, inverted = operands(anchor)[0], power == -0.5
    inverse = made_by(argument, "Reciprocal", "Div")
    if inverse and (kind(inverse) == "Reciprocal" or scalar(inverse.inputs[0]) == 1):
        argument, inverted = operands(inverse)[-1], not inverted
    reductions = [node for value in upstream(argument, STATISTICS) if (node := made_by(value, *REDUCTIONS))]
    if not reductions:
        return None
    reduced = [before_widening(x) for node in reductions for x in islice(upstream(operands(node)[0]), 4)]
    reason = "what is under the root is not a variance or a mean square, plus a constant"
    # `x - mean` over its own RMS is a layer norm of x, so that reading goes first.
    for centred in (True, False)[len(reductions) == 1 :]:
        for x in dict.fromkeys(reduced):
            try:
                if found := _around(x, centred, argument, anchor.outputs[0], inverted):
                    return found
            except Refusal as refusal:
                reason = str(refusal)
    raise Refusal(reason)


def _around(x: ir.Value, centred: bool, argument: ir.Value, root: ir.Value, inverted: bool) -> Norm | None:
    statistic, numerator = FORMS[centred]
    terms = Moments(x, dims := shape(x) or ())
    if (formula := terms.read(argument)) is None:
        return None
    epsilon = terms_of(formula).get((), 0.0)
    factor = terms.proportional(formula - epsilon, statistic, argument)
    if not isinstance(factor, float) or not isinstance(epsilon, float) or factor <= 0 or epsilon < 0:
        return None
    axes = tuple(axis - len(dims) for axis in terms.axes)
    terms.give(root, INVERSE_ROOT * (1 / sqrt(factor)) if inverted else ROOT * sqrt(factor))
    best, sizes = None, fixed([dim if axis in terms.axes else 1 for axis, dim in enumerate(dims)])
    for y, result in terms.downstream(root):
        shift = terms_of(result).get((), 0.0)
        scale = terms.proportional(result - shift, numerator * INVERSE_ROOT, y)
        if scale is None or (not centred and np.any(shift)) or not all(_fits(part, sizes) for part in (scale, shift)):
            continue
        if not made_by(y, "Cast") or y.dtype == x.dtype:
            scale, shift = (np.broadcast_to(c, sizes).reshape([sizes[axis] for axis in axes]) for c in (scale, shift))
            best = Norm(x, y, centred, axes, epsilon / factor, scale, shift if shift.any() else None)
        if only_reader(y) is None:  # going further would compute the norm twice
            break
    if best is None:
        raise Refusal("nothing after the root divides x by it")
    return best


def _fits(coefficient: np.ndarray | float, sizes: tuple[int, ...]) -> bool:
    return broadcast(sizes, np.shape(coefficient)) == sizes


def _from_operator(node: ir.Node) -> Norm | None:
    if any(output.uses() for output in node.outputs[1:]):
        return None
    x, scale = operands(node)[:2]
    axis = attribute(node, "axis", -1)
    axis -= len(known(x)) if axis >= 0 else 0
    centred = node.op_type == "LayerNormalization"
    return Norm(
        x, node.outputs[0], centred, tuple(range(axis, 0)), attribute(node, "epsilon", 1e-5), scale, optional(node, 2)
    )
