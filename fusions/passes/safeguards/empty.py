"""Keeps empty tensors from the kernels that fail on them, where the operators that they replace do not.

The first choice is to lengthen an empty axis of the model's inputs to 1, and to cut that place off again after the last
such kernel. That takes a few copies in all, and the model can still be replayed. It needs each value that goes on from
there to be empty whenever the axis is. Any other kernel goes into an If, which copies nothing but rules out replay.
"""

from itertools import chain

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import SHAPE, input_axes, shape
from fusions.graph.edit import redirect
from fusions.graph.nodes import BOOL, INT64, bodies, dtype_of, operands
from fusions.lower.builder import Builder
from fusions.passes.safeguards.kernels import extent, kernels_at_risk, may_be_empty, past_of, tokens_of
from fusions.passes.safeguards.lengthening import Head


def avoid_empty_launches(model: ir.Model, build: Builder) -> None:
    kernels = kernels_at_risk(model, build)
    if kernels and build.opset >= 11 and not any(map(bodies, model.graph)):  # a subgraph has ruled out replay already
        kernels = _lengthen_inputs(model.graph, kernels, build)
    for kernel in kernels:
        _skip_when_empty(kernel, build)
        build.end()


def _lengthen_inputs(graph: ir.Graph, kernels: list[ir.Node], build: Builder) -> list[ir.Node]:
    """Returns the kernels that are still at risk."""
    head = Head(graph, kernels)
    for axis in dict.fromkeys(axis for kernel in kernels for axis in input_axes(extent(kernel))):
        if axis.shortest.length == 0:
            head.choose_if_possible(axis)
    left = [kernel for kernel in kernels if may_be_empty(kernel, (plan.axis for plan in head.chosen))]
    if len(left) < len(kernels):
        head.lengthen(build)
    return left


def _skip_when_empty(kernel: ir.Node, build: Builder) -> None:
    """y = kernel(x) becomes y = If(x has elements, kernel(x), a stand-in of y's shape)."""
    graph = kernel.graph
    assert isinstance(graph, ir.Graph)
    build.begin(kernel, "unless_empty")
    results = [value for value in kernel.outputs if value.uses()]
    stand_ins = [_stand_in(value, kernel, build) for value in results]
    has_work = build.cast(build.op("ReduceProd", build.measure(tokens_of(kernel))), BOOL)
    outputs = [ir.Value(name=f"{value.name}/unless_empty", type=value.type) for value in results]
    for value, output, stand_in in zip(results, outputs, stand_ins, strict=True):
        for node in stand_in:
            node.outputs[0].name, node.outputs[0].type = f"{value.name}/empty", value.type
        SHAPE.set(output, shape(value))
        redirect(value, output)
    graph.remove(kernel)
    branches = {
        "then_branch": ir.Graph([], results, nodes=[kernel], name="not_empty"),
        "else_branch": ir.Graph([], [x[-1].outputs[0] for x in stand_ins], nodes=chain(*stand_ins), name="empty"),
    }
    ir.node("If", [has_work], branches, outputs=outputs, graph=graph)


def _stand_in(result: ir.Value, kernel: ir.Node, build: Builder) -> list[ir.Node]:
    """The nodes that make it where the kernel has no work: an empty tensor or, for a cache, the past joined to one."""
    dims, past = known(result), past_of(result)
    measured = build.measure(tokens_of(kernel) if past else operands(kernel)[0])
    # For an axis of the result, that of the measured input. A cache is [batch, head, length, size].
    places = {0: 0, 2: 1} if past else {axis: axis for axis in range(len(dims) - 1)}
    sizes = [
        build.op("Gather", measured, build.constant([places[axis]], INT64)) if axis in places else build.sizes([dim])
        for axis, dim in enumerate(dims)
    ]
    zero = build.constant(np.zeros([1] * len(dims)), dtype_of(result))
    empty = ir.node("Tile", [zero, build.op("Concat", *sizes, axis=0)])
    if past is None:
        return [empty]
    return [empty, ir.node("Concat", [past, empty.outputs[0]], {"axis": 2})]
