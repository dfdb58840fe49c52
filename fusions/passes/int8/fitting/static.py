"""Fits and emulates the layers whose tensors stay in 8 bits, in ranges that the samples set."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fusions.calibration import Arrays, Multiply, Observed, Scheme
from fusions.passes.int8.fitting.costs import ELEMENTWISE, INT8_PRODUCT, SUM_PASSES
from fusions.passes.int8.rounding import LARGEST, column_scales, round_for, round_to_nearest
from fusions.passes.int8.schemes import LEAST_STEP, STATIC, TOP


class Grid(NamedTuple):
    """The numbers (whole - zero) * step, for the whole numbers from 0 to 255."""

    step: np.ndarray
    zero: int

    @classmethod
    def over(cls, low: float, high: float) -> Grid:
        low, high = min(low, 0), max(high, 0)
        step = np.array(max((high - low) / TOP, LEAST_STEP), np.float32)
        return cls(step, round(float(-low / step)))

    def round(self, x: np.ndarray) -> np.ndarray:
        return np.rint(x / self.step).clip(-self.zero, TOP - self.zero) * self.step

    def as_arrays(self, side: str) -> dict[str, np.ndarray]:
        return {f"{side} step": self.step, f"{side} zero": np.array(self.zero, np.uint8)}


def convolution(layer: Observed) -> Scheme:
    matrix, before, after = layer.weights, Grid.over(*layer.input_range), Grid.over(*layer.output_range)
    channels, scales = len(matrix) // layer.taps, column_scales(matrix)
    # The kernels sum over neighbouring channels. With an odd number of them, a pair may span two pixels.
    if channels % 2 and channels > 1:
        scales = np.maximum(scales, np.abs(matrix).max(axis=0) / (LARGEST // 2))
    if layer.bias is not None:  # It is added in int32, in units of the two steps' product.
        scales = np.maximum(scales, np.abs(layer.bias) / before.step / 2**24)
    if layer.rows.size:
        largest = LARGEST // 2 + 1 if channels % 2 and channels > 1 else LARGEST
        whole = round_for(layer.rows - layer.rows.mean(axis=0), matrix, scales, largest)
        bias = corrected_bias(layer.bias, layer.rows, matrix - whole * scales)
    else:
        whole, bias = round_to_nearest(matrix, scales), np.zeros_like(scales) if layer.bias is None else layer.bias
    arrays = {"whole": whole, "scales": scales, "bias": bias} | before.as_arrays("input") | after.as_arrays("output")
    saving = layer.count * ((1 - INT8_PRODUCT) * matrix.size + ELEMENTWISE * matrix.shape[1])
    return Scheme(STATIC, arrays, saving, partial(_convolve, arrays, before, after))


def residual_sum(layer: Observed) -> Scheme:
    grid = Grid.over(*layer.output_range)
    return Scheme(STATIC, grid.as_arrays("output"), SUM_PASSES * ELEMENTWISE * layer.size, partial(_round, grid))


def corrected_bias(bias: np.ndarray | None, rows: np.ndarray, lost_weights: np.ndarray) -> np.ndarray:
    """Inputs after a ReLU have a large mean, so the weights' rounding shifts every output. The bias takes that back."""
    return rows.mean(axis=0) @ lost_weights + (0 if bias is None else bias)


def _convolve(arrays: Arrays, before: Grid, after: Grid, x: np.ndarray, multiply: Multiply) -> np.ndarray:
    return after.round(multiply(before.round(x), arrays["whole"] * arrays["scales"]) + arrays["bias"])


def _round(grid: Grid, total: np.ndarray, _: Multiply) -> np.ndarray:
    return grid.round(total)
