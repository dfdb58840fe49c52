"""softmax(scale * Q K' + bias) V, in any layout."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from fusions.algebra.contents import known, reduced_axes, uniform
from fusions.algebra.dims import Dim, Shape, floor_divide, product, shape
from fusions.algebra.layout import scaled
from fusions.algebra.poly import terms_of
from fusions.graph.floats import safe_limit
from fusions.graph.nodes import (
    RESHAPES,
    attribute,
    dtype_of,
    either_order,
    is_float,
    kind,
    made_by,
    operands,
    scalar,
    tensor,
)
from fusions.recognise.masks import ABSORBS, HIDES, OVERWRITES, Step
from fusions.report import Refusal

_MAX_STEPS = 10


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    """The product of Q and K transposed."""
    context: ir.Node
    """The product of the weights and V."""
    factor: ir.Value | None
    """A tensor that scales the scores before the steps, and may as well scale Q."""
    steps: tuple[Step, ...]
    batch: Dim
    heads: Dim
    dtype: ir.DataType
    """That of the Softmax, which may be wider than Q's."""
    zeroes_nan: bool
    """Whether a row whose keys are all at minus infinity yields zeros, rather than NaN."""


def recognise_attention(softmax: ir.Node, opset: int) -> Attention | None:
    """softmax(steps(Q @ K')) @ V, where the steps scale, bias and mask the scores.

    Q is [*lead, query, size], K' is [*lead, size, key], and V is [*lead, key, its own size]. The leading axes may be
    regrouped on the way, and hold batch * heads in all.
    """
    logits = operands(softmax)[0]
    if (found := _back_to_product(logits, _MAX_STEPS)) is None:
        if any(kind(reader) == "MatMul" for reader in softmax.outputs[0].consumers()):
            raise Refusal("its scores are not a product that is only scaled, biased and masked")
        return None
    scores, path, steps = found
    rank = len(known(logits))
    if attribute(softmax, "axis", -1 if opset >= 13 else 1) % rank != rank - 1:
        raise Refusal("the Softmax does not run over the keys")
    context, later, zeroes_nan = _on_to_product(softmax.outputs[0])
    path += later
    if any(dtype_of(value).bitwidth < dtype_of(scores.outputs[0]).bitwidth for value in path):
        raise Refusal("its scores or weights are rounded to a narrower type")
    queries = known(scores.outputs[0])[-2]
    one_key = known(scores.outputs[0])[-1] == 1
    if any(known(value)[-2] != queries or (one_key and known(value)[-1] != 1) for value in path):
        raise Refusal("a mask may stretch the scores along the queries or keys")
    leads = [known(value)[:-2] for value in (*path, context.outputs[0])]
    reshaped = any(made_by(value, *RESHAPES) for value in path)
    if (reshaped or {len(lead) for lead in leads} != {2}) and len({product(lead) for lead in leads}) > 1:
        raise Refusal("a mask may stretch the scores along the batch or the heads")
    _refuse_weak_overwrites(steps, dtype_of(scores.outputs[0]))
    factor = next((step.operand for step in steps if step.operator == "Scale"), None)
    others = tuple(step for step in steps if step.operator != "Scale")
    return Attention(scores, context, factor, others, *_batch_and_heads(leads), dtype_of(logits), zeroes_nan)


def _refuse_weak_overwrites(steps: list[Step], dtype: ir.DataType) -> None:
    """The kernels can only add. That does for overwriting if no score can rival the fill, nor show through it."""
    for step in steps:
        lowest = max(ABSORBS, -safe_limit(dtype)) if step is steps[-1] else OVERWRITES
        if step.operator == "Where" and step.number > lowest:
            raise Refusal("it overwrites scores with a moderate number, which a score could rival")


def _back_to_product(value: ir.Value, budget: int) -> tuple[ir.Node, list[ir.Value], list[Step]] | None:
    """The MatMul behind the scores, the values from there on, and what is done to them."""
    node = value.producer()
    if node is None or budget == 0 or not is_float(value):
        return None
    if kind(node) == "MatMul":
        usable = all(tensor(x) is None and len(known(x)) >= 3 for x in operands(node))
        return (node, [value], []) if usable else None
    for earlier, step in _ways_back(node):
        if found := _back_to_product(earlier, budget - 1):
            return found[0], [*found[1], value], found[2] + ([step] if step else [])
    return None


def _ways_back(node: ir.Node) -> list[tuple[ir.Value, Step | None]]:
    name, inputs, lead = kind(node), operands(node), (shape(node.outputs[0]) or ())[:-2]
    if found := scaled(node):
        return [(found[0], Step("Mul", lead, number=found[1]))]
    if name == "Cast" or _keeps_rows(node) or _subtracts_row_maximum(node):
        return [(inputs[0], None)]
    if name == "Mul":  # by a tensor that is the same for all queries and keys, such as one scale for each head
        whole = shape(node.outputs[0])
        pairs = [(x, other) for x, other in either_order(node) if _is_scaled_product(x) and shape(x) == whole]
        return [(x, Step("Scale", lead, other)) for x, other in pairs if product(known(other)[-2:]) == 1]
    if name == "Add":
        return [(x, Step(name, lead, other)) for x, other in either_order(node)]
    if name == "Sub":
        return [(inputs[0], Step(name, lead, inputs[1]))]
    if name == "Max" and len(inputs) == 2:
        return [(x, Step(name, lead, other)) for x, other in either_order(node) if (scalar(other) or 0) <= ABSORBS]
    if name == "Where":
        choices = ((inputs[1], uniform(inputs[2]) or 0, True), (inputs[2], uniform(inputs[1]) or 0, False))
        return [(x, Step(name, lead, inputs[0], fill, truth)) for x, fill, truth in choices if fill <= HIDES]
    return []


def _is_scaled_product(value: ir.Value) -> bool:
    node = value.producer()
    found = scaled(node) if node else None
    return made_by(found[0] if found else value, "MatMul") is not None


def _keeps_rows(node: ir.Node) -> bool:
    if kind(node) not in RESHAPES:
        return False
    before, after = shape(node.inputs[0]) or (), shape(node.outputs[0]) or ()
    if min(len(before), len(after)) < 3 or before[-2] != after[-2]:
        return False
    return before[-1] == after[-1] or product(before[:-2]) == product(after[:-2])  # either implies the other


def _subtracts_row_maximum(node: ir.Node) -> bool:
    peak = made_by(node.inputs[1], "ReduceMax") if kind(node) == "Sub" else None
    if peak is None or peak.inputs[0] is not node.inputs[0] or not attribute(peak, "keepdims", 1):
        return False
    rank = len(known(node.inputs[0]))
    return reduced_axes(peak, rank) == [rank - 1]


def _on_to_product(weights: ir.Value) -> tuple[ir.Node, list[ir.Value], bool]:
    path, zeroes_nan = [weights], False
    while True:
        readers = sorted((node for node in path[-1].consumers() if kind(node) != "Shape"), key=kind)
        match [kind(node) for node in readers]:
            case ["MatMul"] if readers[0].inputs[0] is path[-1] and len(known(readers[0].inputs[1])) >= 3:
                return readers[0], path, zeroes_nan
            case ["IsNaN", "Where"] if _replaces_nan(*readers):
                zeroes_nan = True
            case [name] if name == "Cast" or _keeps_rows(readers[0]):
                pass
            case [_]:
                raise Refusal("its weights do not go straight into a product with the values")
            case _:
                raise Refusal("its weights are also read elsewhere, and the fused kernels do not keep them")
        path.append(readers[-1].outputs[0])


def _replaces_nan(is_nan: ir.Node, where: ir.Node) -> bool:
    condition, then, otherwise = operands(where)
    return condition is is_nan.outputs[0] and uniform(then) == 0 and otherwise is is_nan.inputs[0]


def _batch_and_heads(leads: list[Shape]) -> tuple[Dim, Dim]:
    """Any split of the leading axes is valid. The model's own lets the reshapes around it cancel."""
    for lead in reversed(leads):
        if len(lead) == 2:
            return lead[0], lead[1]
    if len(lead := leads[-1]) > 2:
        return product(lead[:-1]), lead[-1]
    heads = math.gcd(*terms_of(lead[0]).values())  # exporters fold the heads into the batch as `batch * 12`
    return floor_divide(lead[0], heads), heads
