"""Convolutions on 8-bit tensors, with ranges from the calibration.

    Conv -> [Relu or Clip]                 QLinearConv, whose output's range does the clipping
    Add of two such tensors -> [Relu]      QLinearAdd
    MaxPool of one                         MaxPool

A tensor stays in 8 bits from one of these to the next. Any other reader gets it dequantized. A convolution with a
dynamic scheme is left to `patches.py`. `chain_correction.py` handles NaNs and values far outside the ranges.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.calibration import Arrays
from fusions.graph.nodes import FLOAT, INT32, kind, only_reader, operands, optional, scalar, settings, tensor, weights
from fusions.lower.builder import Builder
from fusions.passes.int8.chain_correction import FloatFunction, StaticLayer, correct_chains
from fusions.passes.int8.layers import INT8, UINT8, Plan, Quantized, is_weight, typed
from fusions.passes.int8.patches import convolve_by_patches, is_patch_product
from fusions.passes.int8.saturation import CheckedInput, dequantize_weights
from fusions.passes.int8.schemes import CLIP, CONVOLUTION, DYNAMIC, PATCH_PRODUCT, SUM
from fusions.passes.int8.stem import in_phases, is_stem


def quantize_convolutions(plan: Plan, build: Builder) -> None:
    if build.opset < 12:  # MaxPool takes bytes from there on
        return
    chain = _Chain(plan, build)
    for node in plan.nodes("Conv", "Add", "MaxPool"):
        build.begin(node, "int8")
        {"Conv": chain.convolve, "Add": chain.add, "MaxPool": chain.pool}[kind(node)](node)
    chain.correct_outliers()


class _Chain:
    def __init__(self, plan: Plan, build: Builder) -> None:
        self._plan, self._build = plan, build
        self._layers: dict[ir.Value, StaticLayer] = {}
        """For each dequantized tensor, what it was made from."""
        self._reachable: set[ir.Value] = set()
        """The tensors that some plan could have in 8 bits, whose sums a survey must therefore watch."""

    def convolve(self, conv: ir.Node) -> None:
        (x, filters), bias = operands(conv)[:2], optional(conv, 2)
        if not any(is_weight(filters, rank) for rank in (3, 4)) or (bias is not None and tensor(bias) is None):
            return
        last = self._with_clip(conv)
        if (scheme := self._plan.scheme(PATCH_PRODUCT if is_patch_product(conv) else CONVOLUTION, conv)) is None:
            return
        build, fitted = self._build, self._plan.fitted(conv, scheme)
        if scheme in DYNAMIC:
            result = convolve_by_patches(conv, DYNAMIC[scheme], fitted, build)
            self._plan.replace(conv, result)
            return
        outputs, channels, *kernel = fixed(known(filters))
        whole = np.moveaxis(fitted["whole"].T.reshape(outputs, *kernel, channels), -1, 1)
        geometry, scales, rank = settings(conv), fitted["scales"], len(kernel) + 2

        def convolve_floats(inputs: Sequence[ir.Value], runtime_one: ir.Value) -> ir.Value:
            levels = dequantize_weights(build.constant(whole, INT8), runtime_one, build)
            float_filters = build.op("Mul", levels, build.constant(scales.reshape(-1, *[1] * (rank - 1)), FLOAT))
            return build.op("Conv", *inputs, float_filters, build.constant(fitted["bias"], FLOAT), **geometry)

        has_phases = is_stem(conv, whole)
        pixels, kernel_filters = in_phases(conv, x, whole, build) if has_phases else (x, whole)
        if source := self._layers.get(pixels):
            given = source.quantized
        else:
            given = Quantized.of(pixels, *self._grid(fitted, "input"), build)
        grid, int8_filters = self._grid(fitted, "output"), build.constant(kernel_filters, INT8)
        inputs = [*given, int8_filters, build.constant(scales, FLOAT), build.constant(0, INT8), *grid]
        inputs.append(build.constant(np.rint(fitted["bias"] / (weights(given.step) * scales)), INT32))
        output = Quantized(build.op("QLinearConv", *inputs, **({} if has_phases else geometry)), *grid)
        self._put(conv, last, output, (source or CheckedInput.from_calibration(x, fitted),), convolve_floats, rank)

    def add(self, add: ir.Node) -> None:
        if not self._reachable.issuperset(operands(add)):
            return
        build, last = self._build, self._with_clip(add)
        if (scheme := self._plan.scheme(SUM, add)) and all(x in self._layers for x in operands(add)):
            first, second = (self._layers[x] for x in operands(add))
            grid = self._grid(self._plan.fitted(add, scheme), "output")
            result = Quantized(build.op("ms::QLinearAdd", *first.quantized, *second.quantized, *grid), *grid)
            rank = max(first.rank, second.rank)
            self._put(add, last, result, (first, second), lambda inputs, _: build.op("Add", *inputs), rank)

    def pool(self, pool: ir.Node) -> None:
        build, x = self._build, operands(pool)[0]
        if x in self._reachable and len(pool.outputs) == 1:
            self._reachable.add(pool.outputs[0])
            if source := self._layers.get(x):
                result = source.quantized._replace(whole=build.copy(pool, [source.quantized.whole])[0])
                self._put(pool, pool, result, (source,), lambda inputs, _: build.copy(pool, inputs)[0], source.rank)

    def correct_outliers(self) -> None:
        if self._layers:
            correct_chains(list(self._layers.values()), self._build)

    def _with_clip(self, node: ir.Node) -> ir.Node:
        """The node, or the one after it that only cuts its range down to one that holds zero."""
        last = only_reader(node.outputs[0], "Relu", "Clip") or node
        if last.graph is not node.graph:
            last = node
        if kind(last) == "Clip":
            low, high = scalar(optional(last, 1)), scalar(optional(last, 2))
            last = last if low == 0 and high is not None and high > 0 else node
        if last is not node:
            self._plan.scheme(CLIP, last)
        self._reachable.add(last.outputs[0])
        return last

    def _grid(self, fitted: Arrays, side: str) -> tuple[ir.Value, ir.Value]:
        return self._build.constant(fitted[f"{side} step"], FLOAT), self._build.constant(fitted[f"{side} zero"], UINT8)

    def _put(
        self,
        node: ir.Node,
        last: ir.Node,
        result: Quantized,
        sources: tuple[StaticLayer | CheckedInput, ...],
        compute_unclipped: FloatFunction,
        rank: int,
    ) -> None:
        build, bounds = self._build, [scalar(bound) for bound in last.inputs[1:]]

        def compute_in_floats(inputs: Sequence[ir.Value], runtime_one: ir.Value) -> ir.Value:
            y = compute_unclipped(inputs, runtime_one)
            return y if last is node else build.op(kind(last), y, *bounds)

        typed(result.whole, UINT8)
        real = result.real(build)
        self._layers[real] = StaticLayer(sources, compute_in_floats, rank, result, real)
        self._reachable.add(real)
        self._plan.replace(node, real, last)
