"""Checks at run time that a mask keeps the promise of `padding: right`.

A violation becomes an out-of-range index of a Gather. onnxruntime's error has that node's name, which names the mask.
"""

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.graph.facts import Fact
from fusions.graph.nodes import BOOL, FLOAT, INT64, operands
from fusions.lower.builder import Builder

CHECK_SUFFIX = "_must_be_right_padded_with_ones_then_zeros"
_REQUIRES_BINARY = Fact[ir.Value, bool]("requires binary")


def require_binary_values(mask: ir.Value) -> None:
    """Make later checks of `mask` also fail on values other than 0 and 1."""
    _REQUIRES_BINARY.set(mask, True)


def find_mask_input(mask: ir.Value) -> ir.Value | None:
    """Return the graph input from which `mask` is computed, following first operands."""
    while (node := mask.producer()) is not None and node.inputs:
        mask = operands(node)[0]
    return mask if mask.is_graph_input() else None


def check_right_padding(is_real: ir.Value, mask: ir.Value, build: Builder) -> ir.Value:
    """Return `is_real` [batch, key] through a node that fails unless each row is true at least once, and then false.

    `is_real` is computed from `mask`.
    """
    length = known(is_real)[1]
    counts = build.op("Max", build.op("ReduceSum", build.cast(is_real, FLOAT), axes=[1]), 1)
    positions = build.op("Range", 0, build.size(length, is_real), 1, dims=[length])
    expected = build.op("Less", build.cast(positions, FLOAT), counts, dims=known(is_real))
    violations = build.op("ReduceSum", build.cast(build.op("Xor", is_real, expected), FLOAT), axes=[0, 1], keepdims=0)
    if _REQUIRES_BINARY.of(mask) and mask.dtype != BOOL:
        deviations = build.op("Sub", build.cast(mask, FLOAT), build.cast(build.cast(mask, BOOL), FLOAT))
        violations = build.op("Add", violations, build.op("ReduceL1", deviations, axes=[0, 1], keepdims=0))
    is_valid = build.op("Gather", build.constant([True], BOOL), build.cast(build.cast(violations, BOOL), INT64))
    is_valid.name = f"{(find_mask_input(mask) or mask).name}{CHECK_SUFFIX}"
    return build.op("And", is_real, is_valid, dims=known(is_real))
