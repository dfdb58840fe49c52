"""Runs the first part of a model on inputs whose empty axes are 1 long, and cuts that place off again after it.

    inputs -> lengthen -> head -> trim -> the rest

The *head* is all that the kernels at risk depend on, and its *exits* are the values that the rest reads. An exit that
is empty whenever the axis is comes out right whatever the added place held. Any other is computed again, from the
true inputs.
"""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known, uniform
from fusions.algebra.dims import SHAPE, Dim, InputAxis, Size, divide, input_axes, least, parts_of, product, shape
from fusions.algebra.poly import atom, atoms_of, terms_of
from fusions.graph.edit import remove_unused
from fusions.graph.nodes import INT64, dtype_of, is_float, kind, made_by
from fusions.lower.builder import Builder
from fusions.lower.facts import KEYS_READ
from fusions.lower.sizes import can_compute, from_inputs
from fusions.passes.safeguards.kernels import past_of
from fusions.passes.simplify import NOT_REPEATABLE

_LONGEST_REMAKE = 100


@dataclass(frozen=True)
class Lengthening:
    """What it takes to lengthen one axis."""

    axis: InputAxis
    companions: set[InputAxis]
    """The axes that are lengthened with it, itself among them."""
    totals: set[InputAxis]
    """Those that count it and more, as the mask over a cache and the new tokens does. They grow by one."""
    changed: set[ir.Value]
    lost: set[ir.Value]
    """The changed values that no trimming brings back."""


class Head:
    def __init__(self, graph: ir.Graph, kernels: list[ir.Node]) -> None:
        graph.sort()
        self.graph, self.nodes = graph, {*kernels, *_unpadding(kernels)}
        for node in reversed(graph):
            if node in self.nodes:
                self.nodes.update(filter(None, (value.producer() for value in node.inputs if value is not None)))
        reads = ((node, *read) for node in graph if node not in self.nodes for read in enumerate(node.inputs))
        self.exits = [(node, index, x) for node, index, x in reads if x is not None and x.producer() in self.nodes]
        self.axes = {axis for value in graph.inputs for dim in shape(value) or () for axis in input_axes(dim)}
        self.chosen: list[Lengthening] = []

    def choose_if_possible(self, axis: InputAxis) -> None:
        """With its namesakes first: a mask that is only looked up is not tied to its tokens, yet must be as long."""
        namesakes = {other for other in self.axes if axis.label and other.label == axis.label}
        totals = self._totals(axis)
        for companions in (namesakes | {axis}, {axis}):
            changed = self._changed_by(companions | totals)
            lost = {value for value in changed if not _can_trim(value, axis, changed)}
            plan = Lengthening(axis, companions, totals, changed, lost)
            if _allows_a_length_of_one(plan) and self._can_restore_exits([*self.chosen, plan]):
                self.chosen.append(plan)
                return

    def _totals(self, axis: InputAxis) -> set[InputAxis]:
        """The axes that are broadcast against `axis + something`, or looked up that far."""
        dims = {dim for node in self.nodes for value in node.outputs for dim in shape(value) or ()}
        looked_up = [(known(x)[1], keys) for x in self.graph.inputs if (keys := KEYS_READ.of(x)) is not None]
        found = set()
        for parts in (*(parts_of(dim, "either") for dim in dims), *looked_up):
            if any(terms_of(part).get((axis,)) == 1 and part != atom(axis) for part in parts):
                found |= {other for other in self.axes if other != axis and atom(other) in parts}
        return found

    def _changed_by(self, axes: set[InputAxis]) -> set[ir.Value]:
        found = {x for x in self.graph.inputs if any(axes & atoms_of(dim) for dim in shape(x) or ())}
        for node in self.graph:
            if node in self.nodes and not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return found

    def _can_restore_exits(self, plans: list[Lengthening]) -> bool:
        """Whether the lost ones can be computed again with a few plain operators."""
        pending = list(dict.fromkeys(value for _, _, value in self.exits))
        limit = len(pending) + _LONGEST_REMAKE
        for value in pending:
            if (node := value.producer()) and any(value in plan.lost for plan in plans):
                if node.domain or node.op_type in NOT_REPEATABLE or len(pending) > limit:
                    return False
                pending += [x for x in node.inputs if x is not None and x not in pending]
        return True

    def lengthen(self, build: Builder) -> None:
        build.forget_nodes()
        build.begin(next(node for node in self.graph if node in self.nodes), "lengthen")
        true_values: dict[ir.Value, ir.Value] = {}
        for value in self.graph.inputs:
            readers = [(node, index) for node, index in value.uses() if node in self.nodes]
            if readers and any(value in plan.changed for plan in self.chosen):
                may_stay_empty = least(product(known(value)), {plan.axis: 1 for plan in self.chosen}) < 1
                longer = _resized(value, self._lengthened_shape(value, build), build, may_stay_empty=may_stay_empty)
                true_values[longer] = value
                for node, index in readers:
                    node.replace_input_with(index, longer)
        for node, index, value in self.exits:
            node.replace_input_with(index, self._restored(value, true_values, build))
        remove_unused([value.producer() for _, _, value in self.exits])
        build.end()

    def _lengthened_shape(self, value: ir.Value, build: Builder) -> ir.Value:
        """where(shape == 0, floors, shape) + growth. A companion or a total gets 1 only if its axis is empty."""
        dims, sizes, one = known(value), build.measure(value), build.constant([1], INT64)

        def one_if_empty(axes: list[InputAxis]) -> ir.Value:
            lengths = [build.op("Gather", build.measure(x.value), build.constant([x.index], INT64)) for x in axes]
            return build.indicator("Less", reduce(partial(build.op, "Mul"), lengths or [one]), 1)

        def floor(dim: Dim) -> ir.Value:
            if any(plan.axis in atoms_of(dim) for plan in self.chosen):
                return one
            return one_if_empty([plan.axis for plan in self.chosen if plan.companions & atoms_of(dim)])

        def growth_of(dim: Dim) -> ir.Value:
            return one_if_empty([plan.axis for plan in self.chosen if plan.totals & atoms_of(dim)])

        floors = list(map(floor, dims))
        target = build.op("Where", build.op("Equal", sizes, 0), build.op("Concat", *floors, axis=0), sizes)
        growth = build.op("Concat", *map(growth_of, dims), axis=0)
        return target if uniform(growth) == 0 else build.op("Add", target, growth)

    def _restored(self, value: ir.Value, true_values: dict[ir.Value, ir.Value], build: Builder) -> ir.Value:
        """The value as it would be with nothing lengthened. `true_values` gathers those found so far."""
        node = value.producer()
        if value in true_values or node is None or not any(value in plan.changed for plan in self.chosen):
            return true_values.get(value, value)
        if any(value in plan.lost for plan in self.chosen):
            inputs = [x and self._restored(x, true_values, build) for x in node.inputs]
            true_values.update(zip(node.outputs, build.copy(node, inputs), strict=True))
        else:
            true_values[value] = _resized(value, build.sizes(known(value)), build, shortens=True)
            SHAPE.set(true_values[value], known(value))
        return true_values[value]


def _unpadding(kernels: list[ir.Node]) -> list[ir.Node]:
    """The nodes after them that drop a query which was added for the kernel's sake."""
    found = list(kernels)
    for node in found:
        if not all(map(can_compute, shape(node.outputs[0]) or ())):
            readers = node.outputs[0].consumers()
            found += [x for x in readers if kind(x) in ("Cast", "Gather", "Pad", "Reshape") and x not in found]
    return found[len(kernels) :]


def _allows_a_length_of_one(plan: Lengthening) -> bool:
    """Not if the axis is divided up, or is broadcast against a size that does not grow with it."""
    sizes = {unknown for value in plan.changed for dim in shape(value) or () for unknown in atoms_of(dim)}
    for unknown in sizes:
        parts = filter(from_inputs, parts_of(atom(unknown), "either"))
        growing = [bool((plan.companions | plan.totals) & _axes_in(part)) for part in parts]
        is_divided = isinstance(unknown, Size) and unknown.is_quotient and plan.axis in _axes_in(atom(unknown))
        if is_divided or (any(growing) and not all(growing)):
            return False
    return True


def _can_trim(value: ir.Value, axis: InputAxis, changed: set[ir.Value]) -> bool:
    """Whether its true shape is all that it takes: it is empty with the axis, or a cache that only grew by it."""
    if (dims := shape(value)) is None or not all(map(can_compute, dims)):
        return False
    if divide(product(dims), atom(axis)) is not None:
        return True
    past = past_of(value)
    while conversion := made_by(past, "Cast", "Mod"):  # the Mod of lower/hidden_keys.py changes no ordinary value
        past = conversion.inputs[0]
    return past is not None and past not in changed and dims[2] - known(past)[2] == atom(axis)


def _axes_in(dim: Dim) -> set[InputAxis]:
    """The inputs' axes that it is worked out from, in any way."""
    sizes = [unknown for unknown in atoms_of(dim) if isinstance(unknown, Size)]
    inner = (axis for size in sizes for part in size.parts for axis in _axes_in(part))
    return {*(size for size in sizes if isinstance(size, InputAxis)), *inner}


def _resized(
    value: ir.Value, target: ir.Value, build: Builder, shortens: bool = False, may_stay_empty: bool = False
) -> ir.Value:
    """One copy. Where it lengthens anything, no result depends on the elements or their order."""
    zeros = build.constant([0] * len(known(value)), INT64)
    if is_float(value):  # not every provider pads other types
        return build.op("Pad", value, build.op("Concat", zeros, build.op("Sub", target, build.measure(value)), axis=0))
    if shortens:
        return build.op("Slice", value, zeros, target)
    if may_stay_empty and build.opset < 14:  # without allowzero, a Reshape reads a 0 as "copy the input's size"
        nonempty_target = build.op("Where", build.op("Equal", target, 0), 1, target)
        return build.op("Slice", _resized(value, nonempty_target, build), zeros, target)
    missing = build.op("Sub", *(build.op("ReduceProd", dims) for dims in (target, build.measure(value))))
    filler = build.op("ConstantOfShape", missing, value=ir.Tensor(np.zeros(1, dtype_of(value).numpy())))
    flat = build.op("Concat", build.op("Reshape", value, build.constant([-1], INT64)), filler, axis=0)
    return build.op("Reshape", flat, target, allowzero=1 if build.opset >= 14 else None)
