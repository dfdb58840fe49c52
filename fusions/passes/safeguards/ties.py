"""Has the result check, as it runs, that the axes which were taken for equal are. See `algebra/ties.py`.

The check is arithmetic on the host, and a Reshape that moves nothing. Where it holds, the Reshape's target is all
zeros, which keep the shape. Otherwise the target is negative, and onnxruntime's error names the node.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, cycle, islice

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import InputAxis, shape
from fusions.algebra.ties import is_alias, ties_to_check
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import INT64, graphs, kind, made_by, operands, walk
from fusions.lower.builder import Builder

CHECK = "axes_that_share_a_name_must_be_equal"
_KEEP, _FAIL = 0, -2
"""In a Reshape's target."""

Pair = tuple[InputAxis, InputAxis]


def remove_aliases(model: ir.Model) -> None:
    for alias in [node for node in walk(model.graph) if is_alias(node)]:
        redirect(alias.outputs[0], operands(alias)[0])
        remove_unused([alias])


def check_ties(model: ir.Model, build: Builder) -> None:
    for graph in graphs(model.graph):
        if pairs := ties_to_check(graph):
            _check(graph, pairs, build)
            build.end()


def _check(graph: ir.Graph, pairs: list[Pair], build: Builder) -> None:
    """Have one tensor x be read through Reshape(x, where(lengths == their stand-ins' lengths, 0, -2))."""
    inputs = list(dict.fromkeys(axis.value for pair in pairs for axis in pair))
    build.begin(graph[-1], "check")
    stretched = {
        axis.value: _stretched_again(axis.value, stand_in, build)
        for axis, stand_in in pairs
        if axis.is_stretched and graph is axis.value.graph
    }
    carrier, readers = _carrier(graph, [stretched.get(x, x) for x in inputs])
    shapes = {x: build.measure(stretched.get(x, x)) for x in inputs}
    dims = known(carrier)
    checked = build.op("Reshape", carrier, _target(pairs, shapes, len(dims), build), dims=dims)
    checked.name = CHECK
    for node, index in readers:
        node.replace_input_with(index, checked)


def _target(pairs: list[Pair], shapes: dict[ir.Value, ir.Value], rank: int, build: Builder) -> ir.Value:
    """`rank` numbers, all `_KEEP` if each pair is equal. The pairs fill rows of that length, some of them twice."""
    rows = math.ceil(len(pairs) / rank)
    tied, stand_ins = zip(*islice(cycle(pairs), rows * rank), strict=True)
    are_equal = build.op("Equal", _lengths(tied, shapes, build), _lengths(stand_ins, shapes, build))
    if build.opset >= 9:
        target = build.op("Where", are_equal, build.constant(_KEEP, INT64), _FAIL)
    else:
        target = build.op("Gather", build.constant([_FAIL, _KEEP], INT64), build.cast(are_equal, INT64))
    return target if rows == 1 else build.op("ReduceMin", build.reshape(target, (rows, rank)), axes=[0], keepdims=0)


def _carrier(graph: ir.Graph, inputs: list[ir.Value]) -> tuple[ir.Value, list[tuple[ir.Node, int]]]:
    """A tensor to pass through the check, and its readers. onnxruntime learns no shapes from that Reshape."""
    others = [value for node in graph for value in node.inputs if value is not None and value.is_graph_input()]
    for value in (*inputs, *others):
        readers = [(node, index) for node, index in value.uses() if node.graph is graph and kind(node) != "Shape"]
        if readers and shape(value):
            return value, readers
    # Only the inputs' sizes are read, so an output has to carry it.
    for guard in filter(None, (made_by(output, "Identity") for output in graph.outputs)):
        if shape(guard.inputs[0]):
            return operands(guard)[0], [(guard, 0)]
    return inputs[0], []


def _stretched_again(value: ir.Value, to: InputAxis, build: Builder) -> ir.Value:
    """Put back the Expand that the tie removed. Callers do give one time step for a whole batch."""
    readers = list(value.uses())
    length = build.op("Gather", build.measure(to.value), build.constant([to.index], INT64))
    stretched = build.op("Expand", value, length, dims=known(value))
    for node, index in readers:
        node.replace_input_with(index, stretched)
    return stretched


def _lengths(axes: Sequence[InputAxis], shapes: dict[ir.Value, ir.Value], build: Builder) -> ir.Value:
    """The axes' lengths as one vector, picked from all the inputs' shapes laid end to end."""
    first = axes[0].value
    if [(axis.value, axis.index) for axis in axes] == [(first, index) for index in range(len(known(first)))]:
        return shapes[first]
    starts = dict(zip(shapes, accumulate((len(known(value)) for value in shapes), initial=0), strict=False))
    places = [starts[axis.value] + axis.index for axis in axes]
    return build.op("Gather", build.op("Concat", *shapes.values(), axis=0), build.constant(places, INT64))
