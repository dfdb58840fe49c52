"""Times, as multiples of one float32 multiplication and addition in a matrix product.

They were measured on one core with AVX-512 VNNI. They are fixed, so that a busy machine chooses as an idle one does.
"""

from fusions.calibration import Observed
from fusions.passes.int8.schemes import CLIPPED_FRACTION, PATCH_PRODUCT, Dynamic

INT8_PRODUCT, BLOCK_PRODUCT = 0.27, 0.6
ELEMENTWISE, ROTATED, GATHERED = 10, 20, 400
"""For each number."""
COPIED_BYTE, COPIED_RUN = 4, 600
"""Patches are copied in runs of one pixel's channels."""
CLIPPED_PASSES = 8
"""To gather a clipped patch, subtract its clipped values, and quantize the rest."""
SUM_PASSES = 6
"""What a sum in floats takes between 8-bit convolutions, with its changes of type and layout."""
TABLE_WORTH = 4
"""What one element less in the file is taken to be worth."""


def dynamic_saving(layer: Observed, scheme: Dynamic, loud: int) -> float:
    features, outputs = layer.weights.shape
    channels = features // layer.taps
    product = INT8_PRODUCT * features * outputs
    has_float_patches = scheme.per_token and layer.taps > 1
    if layer.taps > 1:
        product += COPIED_BYTE * features + COPIED_RUN * layer.taps**0.5
    # Either scale takes reductions: a token's for its range and its NaN check, a constant one to find what it clips.
    over_inputs = 4.5 + (3.5 if scheme.per_token else 3) * scheme.twice
    over_outputs = (0.7 if scheme.per_token else 1) + 1.8 * scheme.twice + 2 * bool(loud)
    if layer.role == PATCH_PRODUCT:  # In floats, its bias, its ReLU and a residual sum are all part of the kernel.
        over_outputs += 2 + scheme.per_token
    for_inputs = channels * ROTATED * scheme.rotates + GATHERED * loud
    for_outputs = (1 + scheme.twice) * product + outputs * (ELEMENTWISE * over_outputs + loud)
    if has_float_patches:  # A pixel is copied as 4 bytes, and quantized, once for each patch that holds it.
        for_outputs += features * (3 * COPIED_BYTE + ELEMENTWISE * over_inputs)
    else:
        for_inputs += channels * ELEMENTWISE * over_inputs
    if not scheme.per_token:  # Other inputs than the samples have more clipped patches, which take a product each.
        for_outputs += 2 * CLIPPED_FRACTION * (product + features * ELEMENTWISE * CLIPPED_PASSES)
    return (
        layer.count * (features * outputs - for_outputs) - min(layer.input_count, layer.count * layer.taps) * for_inputs
    )
