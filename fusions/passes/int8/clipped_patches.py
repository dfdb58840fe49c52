"""Adds back what a constant input scale clips, for a convolution that is one product of its patches.

    y[p] += per-token product of (patch[p] - clip(patch[p], low, high)),  for each patch p with a pixel out of range

The range leaves about 2% of the patches out, so it is tighter than an image's maximum, and the second product is small.
A NaN counts as out of range. The result of a patch depends on no pixel outside it.
"""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.calibration import Arrays
from fusions.graph.nodes import FLOAT, INT64
from fusions.lower.builder import Builder
from fusions.passes.int8.dynamic import InputTraits, per_token, product
from fusions.passes.int8.layers import INT8, typed
from fusions.passes.int8.nonfinite import add_nan_to_nonfinite_rows
from fusions.passes.int8.schemes import LEAST_STEP, RESERVED_LEVELS, Dynamic, get_input_range


@dataclass(frozen=True)
class Geometry:
    """The attributes of a Conv."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]

    def pad_pixels(self, x: ir.Value, fill: ir.Value | None, build: Builder) -> ir.Value:
        """`x` is channels-last."""
        if not any(self.pads):
            return x
        half = len(self.pads) // 2
        return build.op("Pad", x, build.constant([0, *self.pads[:half], 0, 0, *self.pads[half:], 0], INT64), fill)


def add_clipped_excess(
    y: ir.Value, x: ir.Value, geometry: Geometry, fitted: Arrays, traits: InputTraits, build: Builder
) -> ir.Value:
    """`x` is the channels-last float input, and `y` the channels-last result for its clipped values."""
    low, high = get_input_range(fitted)
    output_indices = _find_clipped_patches(x, geometry, fitted, traits, build)  # [patches, 1 + spatial rank]
    tap_offsets = [(0, *np.multiply(tap, geometry.dilations)) for tap in np.ndindex(geometry.kernel_shape)]
    origins = build.op("Mul", output_indices, build.constant([1, *geometry.strides], INT64))
    pixel_indices = build.op("Add", build.op("Unsqueeze", origins, axes=[1]), build.constant(tap_offsets, INT64))
    pixels = typed(build.op("GatherND", geometry.pad_pixels(x, None, build), pixel_indices), FLOAT)
    patches = build.op("Flatten", pixels, axis=1)
    excess = build.op("Sub", patches, build.op("Clip", patches, low, high))
    if not (is_used := fitted["whole"].any(axis=1)).all():  # A masked kernel position must not set a patch's scale.
        excess = build.op("Mul", excess, build.constant(is_used, FLOAT))
    tokens = per_token(excess, Dynamic(), 1 + RESERVED_LEVELS if traits.is_nonnegative else 128, traits, build)
    weights = build.constant(fitted["whole"], INT8), build.constant(fitted["scales"], FLOAT)
    # The kernel rounds differently if it gets one row's step, which would depend on the other patches of the batch.
    correction = build.op("Mul", product(replace(tokens, token_step=None), [weights], build), tokens.token_step)
    corrected = build.op("Add", build.op("GatherND", y, output_indices), correction)
    return build.op("ScatterND", y, output_indices, corrected, dims=shape(y))


def _find_clipped_patches(
    x: ir.Value, geometry: Geometry, fitted: Arrays, traits: InputTraits, build: Builder
) -> ir.Value:
    low, high = get_input_range(fitted)
    channel_axis, tap_count = len(geometry.kernel_shape) + 1, int(np.prod(geometry.kernel_shape))
    excess = build.op("Sub", build.op("ReduceMax", x, axes=[channel_axis]), high)
    if not traits.is_nonnegative:
        excess = build.op("Max", excess, build.op("Sub", low, build.op("ReduceMin", x, axes=[channel_axis])))
    excess = add_nan_to_nonfinite_rows(excess, x, traits.feature_count // tap_count, build)
    is_clipped = build.op("Squeeze", build.op("Not", build.op("Less", excess, LEAST_STEP)), axes=[channel_axis])
    if tap_count > 1:
        flags = build.op("Unsqueeze", build.cast(is_clipped, FLOAT), axes=[1])
        ones = build.constant(np.ones((1, 1, *geometry.kernel_shape)), FLOAT)
        attributes = {name: list(sizes) for name, sizes in vars(geometry).items()}
        is_clipped = build.op("Squeeze", build.op("Conv", flags, ones, **attributes), axes=[1])
    return build.op("Transpose", typed(build.op("NonZero", is_clipped), INT64), perm=[1, 0])
