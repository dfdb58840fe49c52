"""A convolution as one product of its patches, with channels last. Its result is in floats, so no range can clip it.

onnxruntime cancels the Transposes between one of these and the next.
"""

import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import OPEN_END
from fusions.calibration import Arrays
from fusions.graph.nodes import FLOAT, attribute, operands
from fusions.lower.builder import Builder
from fusions.passes.int8.clipped_patches import Geometry, add_clipped_excess
from fusions.passes.int8.dynamic import InputTraits, multiply, per_token, quantize_with_constant_scale, rotate_features
from fusions.passes.int8.layers import typed
from fusions.passes.int8.nonfinite import is_nonnegative
from fusions.passes.int8.schemes import Dynamic


def is_patch_product(conv: ir.Node) -> bool:
    return attribute(conv, "group", 1) == 1 and attribute(conv, "auto_pad", "NOTSET") in ("NOTSET", "VALID")


def convolve_by_patches(conv: ir.Node, scheme: Dynamic, fitted: Arrays, build: Builder) -> ir.Value:
    """Under a per-token scheme a token is one patch, so no scale depends on a pixel outside the receptive field."""
    source, filters = operands(conv)[:2]
    _, channel_count, *kernel = fixed(known(filters))
    rank, ones, zeros = len(kernel) + 2, (1,) * len(kernel), (0,) * 2 * len(kernel)
    defaults = {"strides": ones, "dilations": ones, "pads": zeros}
    geometry = Geometry(
        tuple(kernel), **{name: tuple(attribute(conv, name, sizes)) for name, sizes in defaults.items()}
    )
    x = move_channels_last(typed(source, FLOAT), rank, build)
    if geometry.kernel_shape == ones:  # A stride drops pixels before any work is done on them.
        x, geometry = _patches(x, None, geometry, build), Geometry(ones, **defaults)
    if (fitted["factors"] != 1).any():
        x = build.op("Mul", x, build.constant(fitted["factors"], FLOAT))
    if scheme.rotates:
        x = rotate_features(x, channel_count, build)
    traits = InputTraits(len(fitted["whole"]), is_nonnegative(source) and not scheme.rotates)
    if scheme.per_token:
        patches = per_token(_patches(x, None, geometry, build), scheme, int(fitted["zero"]), traits, build)
        y = multiply(patches, fitted, slice(None), build)
    else:
        pixels = quantize_with_constant_scale(x, scheme, fitted, build)
        patches = pixels.arranged(lambda term: _patches(term.whole, term.zero, geometry, build))
        y = add_clipped_excess(multiply(patches, fitted, slice(None), build), x, geometry, fitted, traits, build)
    return move_channels_first(y, rank, build)


def move_channels_last(x: ir.Value, rank: int, build: Builder) -> ir.Value:
    return build.transpose(x, (0, *range(2, rank), 1))


def move_channels_first(x: ir.Value, rank: int, build: Builder) -> ir.Value:
    return build.transpose(x, (0, rank - 1, *range(1, rank - 1)))


def _patches(x: ir.Value, zero: ir.Value | None, geometry: Geometry, build: Builder) -> ir.Value:
    """[batch, *pixels, channels] as [batch, *outputs, taps * channels], with the taps in the filters' order."""
    x = geometry.pad_pixels(x, zero, build)
    for axis in reversed(range(len(geometry.kernel_shape))):
        size, stride, dilation = geometry.kernel_shape[axis], geometry.strides[axis], geometry.dilations[axis]
        if (size, stride) == (1, 1):
            continue
        bounds = [(tap * dilation, (tap + 1 - size) * dilation or 2 * OPEN_END) for tap in range(size)]
        taps = [build.op("Slice", x, starts=[a], ends=[b], axes=[axis + 1], steps=[stride]) for a, b in bounds]
        x = build.op("Concat", *taps, axis=-1) if size > 1 else taps[0]
    return x
