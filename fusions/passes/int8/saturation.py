"""Corrects the layers whose tensors stay in 8 bits, where an input is NaN or far outside its calibrated range.

    y = quantized layers(x) + If(x has an outlier) {f(x) - f(x with its outliers saturated)} else {0}

f computes the same layers in floats, from the same int8 weights. The correction is exactly 0 for each output that
depends on no outlier, so an outlier changes no bit of another row or of a pixel outside its receptive field.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import onnx_ir as ir

from fusions.calibration import Arrays
from fusions.graph.nodes import BOOL, FLOAT, INT64
from fusions.lower.builder import Builder
from fusions.passes.int8.layers import typed
from fusions.passes.int8.schemes import get_input_range

OUTLIER_MARGIN = 0.5
"""An element is an outlier if it exceeds the range by more than this fraction of the range's width.

Inputs like the samples exceed a range slightly in a few elements, which must not select the float path.
"""


@dataclass(frozen=True)
class CheckedInput:
    """A float tensor that is quantized to the constant range from `low` to `high`."""

    x: ir.Value
    low: float
    high: float

    @classmethod
    def from_calibration(cls, x: ir.Value, fitted: Arrays) -> CheckedInput:
        return cls(x, *get_input_range(fitted))

    @property
    def limits(self) -> tuple[float, float]:
        margin = OUTLIER_MARGIN * (self.high - self.low)
        return self.low - margin, self.high + margin

    def detect_outliers(self, build: Builder, *, is_nonnegative: bool) -> ir.Value:
        """Return one bool. ReduceMax and ReduceMin skip NaNs, so a sum detects those."""
        low_limit, high_limit = self.limits
        maximum = build.op("Add", build.op("ReduceMax", self.x), build.op("Mul", build.op("ReduceSum", self.x), 0))
        is_in_range = build.op("Less", maximum, high_limit)
        if not is_nonnegative:
            is_in_range = build.op("And", is_in_range, build.op("Greater", build.op("ReduceMin", self.x), low_limit))
        return build.op("Not", build.op("Reshape", is_in_range, build.constant([1], INT64)))

    def saturate_outliers(self, build: Builder) -> ir.Value:
        """Return `x` with each outlier at the end of the range that QuantizeLinear gives it. For NaN that is `low`."""
        low_limit, high_limit = self.limits
        above_low = build.op("Where", build.op("Greater", self.x, low_limit), self.x, self.low)
        return build.op("Where", build.op("Less", above_low, high_limit), above_low, self.high)


def build_corrections(
    anchor: ir.Node,
    conditions: Sequence[ir.Value],
    ranks: Sequence[int],
    compute_corrections: Callable[[ir.Value], Sequence[ir.Value]],
    build: Builder,
) -> tuple[ir.Value, Sequence[ir.Value]]:
    """Return whether any of `conditions` holds, and float tensors of `ranks` that are each a single 0 if none does.

    `compute_corrections` adds its nodes to the branch. Its argument is a scalar 1 that is only known at run time, for
    `dequantize_weights`.
    """
    build.begin(anchor, "outliers")
    condition = typed(reduce(lambda left, right: build.op("Or", left, right), conditions), BOOL)
    stem, branches = f"{anchor.outputs[0].name}/outliers", {}
    for name in ("then_branch", "else_branch"):
        graph = branches[name] = ir.Graph([], [], nodes=[], name=name)
        first = ir.node("Cast", [condition], {"to": int(FLOAT)}, outputs=[ir.Value(name=f"{stem}/{name}")], graph=graph)
        build.begin(first, "float")
        if name == "then_branch":
            results = compute_corrections(build.op("Squeeze", typed(first.outputs[0], FLOAT)))
        else:
            graph.remove(first, safe=True)
            results = [build.constant(np.zeros([1] * rank), FLOAT) for rank in ranks]
        for index, (result, rank) in enumerate(zip(results, ranks, strict=True)):
            output = typed(ir.Value(name=f"{stem}/{name}{index}", shape=ir.Shape([None] * rank)), FLOAT)
            graph.outputs.append(ir.node("Identity", [result], outputs=[output], graph=graph).outputs[0])
    corrections = [typed(ir.Value(name=f"{stem}/correction{index}"), FLOAT) for index in range(len(ranks))]
    ir.node("If", [condition], branches, outputs=corrections, graph=anchor.graph)
    build.begin(anchor, "corrected")
    return condition, corrections


def dequantize_weights(weights: ir.Value, runtime_one: ir.Value, build: Builder) -> ir.Value:
    """Return int8 `weights` as floats. With a constant scale, onnxruntime could fold them and keep a float copy."""
    return typed(build.op("DequantizeLinear", weights, runtime_one), FLOAT)
