"""Group norm, as the operator or as PyTorch exports it: an InstanceNormalization between two Reshapes."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import padded, product, shape
from fusions.algebra.layout import scaled
from fusions.algebra.poly import terms_of
from fusions.algebra.terms import Terms, X
from fusions.graph.nodes import (
    RESHAPES,
    attribute,
    constant,
    kind,
    made_by,
    names,
    only_reader,
    operands,
    optional,
    tensor,
)
from fusions.report import Refusal

LARGEST_OFFSET = 10
"""In standard deviations. A variance taken in one pass loses two of float32's seven digits to a mean of this size."""
_KEEP_OFFSETS = RESHAPES | names("Add Cast Concat Resize Sub Sum Transpose")
_REACH = 200


@dataclass(frozen=True)
class GroupNorm:
    """x and y have their channels on axis 1; `scale` and `shift` have one number for each."""

    x: ir.Value
    y: ir.Value
    groups: int
    epsilon: float
    scale: np.ndarray
    shift: np.ndarray


def recognise_group_norm(anchor: ir.Node) -> GroupNorm | None:
    """y = reshape(instance_norm(reshape(x, [batch, groups, ...])), x's shape) * scale + shift, or the operator.

    x is [batch, channel, ...]. Any constant scales and shifts for each channel that follow are taken in.
    """
    x, y = operands(anchor)[0], anchor.outputs[0]
    groups = attribute(anchor, "num_groups")
    if kind(anchor) == "InstanceNormalization":
        before, after = made_by(x, "Reshape"), only_reader(y, "Reshape")
        if before is None or after is None:
            return None
        grouped, x, y = known(x), operands(before)[0], after.outputs[0]
        if shape(x) != shape(y) or grouped[0] != known(x)[0]:
            return None
        groups = grouped[1]
    dims, scale, shift = known(x), constant(anchor.inputs[1]), constant(anchor.inputs[2])
    if scale is None or shift is None:
        raise Refusal("its scale and shift are not constants")
    if len(dims) < 3 or not isinstance(channels := dims[1], int) or not isinstance(groups, int) or channels % groups:
        raise Refusal("the channels are not shown to divide into the groups")
    scale, shift = (np.repeat(part.astype(np.float64), channels // part.size) for part in (scale, shift))
    terms, outer = Terms(y), (1.0, 0.0)
    for value, formula in terms.downstream(y):
        added = terms_of(formula).get((), 0.0)
        factor = terms.proportional(formula - added, X, value)
        if factor is None or value.dtype != x.dtype or not all(_per_channel(c, len(dims)) for c in (factor, added)):
            break
        y, outer = value, (factor, added)
        if only_reader(value) is None:
            break
    factor, added = map(np.ravel, outer)
    return GroupNorm(x, y, groups, attribute(anchor, "epsilon", 1e-5), scale * factor, shift * factor + added)


def _per_channel(coefficient: np.ndarray | float, rank: int) -> bool:
    dims = padded(np.shape(coefficient), rank)
    return product(dims) == dims[1]


def may_share_an_offset(norm: GroupNorm) -> bool:
    """Whether all the channels of a group may lie far to one side of zero.

    They do not if x is a sum of convolutions and products whose weights and biases differ from channel to channel.
    """
    group_size, found = norm.scale.size // norm.groups, [norm.x]
    for value in found:
        node = value.producer()
        if (data := constant(value)) is not None:
            per_channel = [data.ravel()]
        elif node is None or len(found) > _REACH:
            return True
        elif kind(node) in ("Conv", "ConvTranspose", "Gemm", "MatMul") and tensor(node.inputs[1]) is not None:
            per_channel = _readable_weights(node)
        elif kind(node) in _KEEP_OFFSETS or scaled(node):
            sources = (scaled(node) or operands(node))[: None if kind(node) in ("Add", "Concat", "Sub", "Sum") else 1]
            found += [x for x in sources if isinstance(x, ir.Value) and x not in found]
            continue
        else:
            return True
        if any(_runs_alike(rows, group_size, norm.epsilon) for rows in per_channel):
            return True
    return False


def _readable_weights(node: ir.Node) -> list[np.ndarray]:
    """Each with its channels first. A matrix too large to read here is taken to have been learned."""
    matrix, bias = constant(node.inputs[1]), constant(optional(node, 2))
    if matrix is not None and kind(node) != "Conv" and not attribute(node, "transB"):
        matrix = np.moveaxis(matrix, 1 if kind(node) == "ConvTranspose" else -1, 0)
    return [data for data in (matrix, None if bias is None else bias.ravel()) if data is not None]


def _runs_alike(rows: np.ndarray, count: int, epsilon: float) -> bool:
    """Whether some `count` rows in a run have a mean that dwarfs their spread."""
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    runs = np.lib.stride_tricks.sliding_window_view(rows, min(count, len(rows)), axis=0)
    offsets = np.square(runs.mean(-1)).sum(-1)
    return bool((offsets > LARGEST_OFFSET**2 * (runs.var(-1).sum(-1) + epsilon)).any())
