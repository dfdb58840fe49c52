"""Tells whether a run of a source leans on one of onnxruntime's ways with empty tensors.

Each adds nodes to a copy of the model that fail in just that case.
"""

import copy

import numpy as np
from onnx import helper, numpy_helper

from tests.fusions.graphs import all_nodes
from tests.fusions.running import runner

_CONSTANTS = {"probe:one": np.array(1), "probe:zero": np.array(0), "probe:one item": np.zeros(1)}


def joins_tensors_that_do_not_fit(model, feed):
    """ONNX forbids it. onnxruntime lets an empty one pass, and may leave a part of the result unwritten."""

    def repeat_one_larger(node, add):
        larger = [add("ConstantOfShape", add("Add", add("Shape", part), "probe:one")) for part in node.input]
        add("Concat", *larger, axis=node.attribute[0].i)

    return _fails_with_probes(model, feed, "Concat", repeat_one_larger)


def keeps_an_axis_in_place_of_a_computed_zero(model, feed):
    """A Reshape reads a 0 as "keep this axis", even where it is the length of an empty one."""
    constants = {tensor.name for tensor in model.graph.initializer}
    constants |= {node.output[0] for node in all_nodes(model.graph) if node.op_type == "Constant"}

    def require_the_zeros(node, add):
        if node.input[1] not in constants:
            is_zero = add("Cast", add("Equal", node.input[1], "probe:zero"), to=7)
            add("Gather", "probe:one item", add("Mul", is_zero, add("Shape", node.output[0])))

    return _fails_with_probes(model, feed, "Reshape", require_the_zeros)


def _fails_with_probes(model, feed, operator, probe):
    model = copy.deepcopy(model)
    model.graph.initializer.extend(numpy_helper.from_array(data, name) for name, data in _CONSTANTS.items())
    _add_probes(model.graph, operator, probe)
    run = runner(model)
    try:
        run(feed)
    except Exception:  # onnxruntime's errors share no other base
        return True
    return False


def _add_probes(graph, operator, probe):
    for node in list(graph.node):

        def add(op_type, *inputs, stem=node.output[0], **attributes):
            graph.node.append(helper.make_node(op_type, inputs, [f"{stem}:{len(graph.node)}"], **attributes))
            return graph.node[-1].output[0]

        for body in (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH):
            _add_probes(body, operator, probe)
        if node.op_type == operator:
            probe(node, add)
