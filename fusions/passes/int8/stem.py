"""A first convolution of stride 2, as one of stride 1 on the image's four phases.

The quick 8-bit kernel takes channels in fours, and an image has three. Its phases have twelve.
"""

import numpy as np
import onnx_ir as ir

from fusions.graph.nodes import INT64, attribute
from fusions.lower.builder import Builder
from fusions.passes.int8.patches import is_patch_product

LEAST_KERNEL = 5
"""A smaller one would gain too many taps, which are zeros."""


def is_stem(conv: ir.Node, filters: np.ndarray) -> bool:
    """With three channels the weights have 7 bits, so they cannot saturate beside any new neighbour."""
    _, channels, *kernel = filters.shape
    has_odd_kernel = all(size % 2 and size >= LEAST_KERNEL for size in kernel)
    is_plain = is_patch_product(conv) and set(attribute(conv, "dilations", [1])) == {1}
    return is_plain and channels == 3 and has_odd_kernel and list(attribute(conv, "strides", ())) == [2, 2]


def in_phases(conv: ir.Node, x: ir.Value, filters: np.ndarray, build: Builder) -> tuple[ir.Value, np.ndarray]:
    """The input and the filters of the new convolution, which needs no settings."""
    top, left, bottom, right = attribute(conv, "pads", [0] * 4)
    sizes = build.op("Slice", build.op("Shape", x), starts=[2], ends=[4])
    to_even = build.op("Mod", build.op("Add", sizes, build.constant([top + bottom, left + right], INT64)), 2)
    ends = build.op("Add", to_even, build.constant([bottom, right], INT64))
    pads = build.op("Concat", build.constant([0, 0, top, left, 0, 0], INT64), ends, axis=0)
    phases = build.op("SpaceToDepth", build.op("Pad", x, pads), blocksize=2)

    outputs, channels, height, width = (even := np.pad(filters, ((0, 0), (0, 0), (0, 1), (0, 1)))).shape
    by_phase = even.reshape(outputs, channels, height // 2, 2, width // 2, 2).transpose(0, 3, 5, 1, 2, 4)
    return phases, by_phase.reshape(outputs, 4 * channels, height // 2, width // 2)
