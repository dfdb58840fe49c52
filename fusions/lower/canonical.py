"""Rewrites roundabout spellings of Softmax and MatMul as those operators, which attention then looks for."""

import onnx_ir as ir

from fusions.algebra.contents import known, reduced_axes, uniform
from fusions.algebra.dims import product, shape, without_ones
from fusions.algebra.ties import einsum_labels
from fusions.catalog import Fusion
from fusions.graph.nodes import RESHAPES, attribute, is_float, kind, made_by, only_reader, operands
from fusions.lower.builder import Builder
from fusions.report import Refusal


def fuse_softmax(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """Either of these becomes Softmax(x, axis):

    exp(x - max(x, axis)) / sum(exp(x - max(x, axis)), axis)
    reshape(softmax(reshape(x, [rows, width])), x's shape), where x is [..., width]
    """
    found = _flattened(anchor) if kind(anchor) == "Softmax" else _spelled_out(anchor)
    if found is None:
        return None
    x, y, axis = found
    if build.opset < 13 and axis != len(known(x)) - 1:
        raise Refusal(f"in opset {build.opset}, Softmax cannot run over one inner axis")
    return {y: build.op("Softmax", x, axis=axis)}


def _flattened(softmax: ir.Node) -> tuple[ir.Value, ir.Value, int] | None:
    before, after = made_by(softmax.inputs[0], *RESHAPES), only_reader(softmax.outputs[0], "Reshape")
    if before is None or after is None or len(flat := shape(softmax.inputs[0]) or ()) != 2:
        return None
    x, y = operands(before)[0], after.outputs[0]
    if attribute(softmax, "axis", 1) not in (1, -1) or shape(x) != shape(y) or known(x)[-1:] != flat[1:]:
        return None
    return x, y, len(known(x)) - 1


def _spelled_out(exp: ir.Node) -> tuple[ir.Value, ir.Value, int] | None:
    """exp(x - max(x)) / sum(exp(x - max(x))), with or without the maximum."""
    x, powers = operands(exp)[0], exp.outputs[0]
    for division in powers.consumers():
        if kind(division) != "Div" or division.inputs[0] is not powers:
            continue
        if (axis := _reduction_axis(operands(division)[1], "ReduceSum", powers)) is None:
            continue
        if shift := made_by(x, "Sub"):
            unshifted, peak = operands(shift)
            x = unshifted if _reduction_axis(peak, "ReduceMax", unshifted) == axis else x
        return x, division.outputs[0], axis
    return None


def _reduction_axis(value: ir.Value, reduction: str, source: ir.Value) -> int | None:
    """The one axis over which `value` reduces `source`, if it broadcasts back along that axis."""
    if node := made_by(value, "Expand"):
        value = operands(node)[0] if shape(value) == shape(source) else value
    aligned = shape(value)
    while node := made_by(value, *RESHAPES, "Max"):
        rest = [x for x in operands(node)[: None if kind(node) == "Max" else 1] if uniform(x) != -float("inf")]
        if len(rest) != 1 or without_ones(known(rest[0])) != without_ones(known(value)):
            return None
        (value,) = rest
    if (node := made_by(value, reduction)) is None or node.inputs[0] is not source:
        return None
    dims = known(source)
    match reduced_axes(node, len(dims)):
        case [axis] if aligned == (*dims[:axis], 1, *dims[axis + 1 :]):
            return axis
    return None


def einsum_to_matmul(node: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """einsum(a, b) becomes [*batch, rows, summed] @ [*batch, summed, columns], between Transposes and Reshapes.

    `batch` are the labels of a, b and the result, `summed` those of a and b alone, `rows` a's others, `columns` b's.
    """
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    if len(node.inputs) != 2 or not arrow or not is_float(node.outputs[0]):
        return None
    a, b = operands(node)
    texts = zip((*given.split(","), result), (a, b, node.outputs[0]), strict=True)
    left, right, out = (einsum_labels(text, len(known(value))) for text, value in texts)
    sizes = dict(zip(left, known(a), strict=True))
    if any(sizes.setdefault(label, size) != size for label, size in zip(right, known(b), strict=True)):
        raise Refusal("its operands are not shown to agree on their shared axes")
    summed = [label for label in left if label not in out]
    if not summed or set(summed) != set(right) - set(out) or any(len(set(x)) < len(x) for x in (left, right)):
        return None
    if out and out[-1] not in right:
        a, b, left, right = b, a, right, left
    batch = [label for label in out if label in left and label in right]
    rows, columns = ([label for label in out if label not in other] for other in (right, left))

    def grouped(value: ir.Value, labels: list[str], *groups: list[str]) -> ir.Value:
        moved = build.transpose(value, [labels.index(label) for group in groups for label in group])
        return build.reshape(moved, [product([sizes[label] for label in group]) for group in groups])

    lead = [[label] for label in batch]
    row_groups = [rows] if batch or not rows else [[label] for label in rows]
    found = build.op("MatMul", grouped(a, left, *lead, *row_groups, summed), grouped(b, right, *lead, summed, columns))
    order = batch + rows + columns
    whole = build.reshape(found, [sizes[label] for label in order], a, b)
    return {node.outputs[0]: build.transpose(whole, [order.index(label) for label in out])}


SOFTMAX = Fusion("A Softmax that is spelled out, or wrapped in Reshapes.", ("Exp", "Softmax"), fuse_softmax)
EINSUM = Fusion("An Einsum of two tensors, as a MatMul.", ("Einsum",), einsum_to_matmul)
