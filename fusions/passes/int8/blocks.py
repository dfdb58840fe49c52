"""y = x @ W, for x [..., K] and W [K, N], with only W quantized: to 8 or 4 bits, with a scale for each block of rows.

    W[k, n] = whole[k, n] * scales[k // block, n]

A CPU rounds each block of x to 8 bits as it goes, so a loud feature spoils only its own block. Its sums are exact on
every x86 processor, with or without VNNI. A GPU multiplies in floats.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import shape
from fusions.calibration import Arrays
from fusions.graph.nodes import dtype_of, operands, weights
from fusions.lower.builder import Builder
from fusions.passes.int8.rounding import round_with_feedback

BLOCK_KERNEL = "ms::MatMulNBits"
BLOCKS = (64, 32)
"""Larger ones are faster. With more rows than this to a block, loud features cost too much, unless evened out."""
BLOCKS_OF_EVEN_FEATURES = (256, 128, *BLOCKS)
MOST_PADDING = 1 / 8
"""The share of zero rows up to which a larger block is still the faster on a CPU."""
_IN_8_BITS = 4
"""The `accuracy_level` that lets a CPU quantize the input."""


def block_size(features: int, choices: Sequence[int] = BLOCKS, most_padding: float = 0) -> int | None:
    return next((size for size in choices if -features % size <= most_padding * features), None)


def in_blocks(data: np.ndarray, block: int) -> np.ndarray:
    """[K, N] as [ceil(K / block), block, N], filled up with zeros."""
    missing = -len(data) % block
    return (np.pad(data, ((0, missing), (0, 0))) if missing else data).reshape(-1, block, data.shape[1])


def block_scales(matrix: np.ndarray, bits: int, block: int) -> np.ndarray:
    """[blocks, N]. Each takes the sign that puts its block's largest weight at the lowest whole number."""
    blocks = in_blocks(matrix, block)
    highest, lowest = blocks.max(axis=1), blocks.min(axis=1)
    return np.where(highest > -lowest, highest, lowest) / matrix.dtype.type(-(2 ** (bits - 1)))


def round_blocks(matrix: np.ndarray, bits: int, block: int, inputs: np.ndarray | None = None) -> np.ndarray:
    """The whole numbers, [K, N]. Given some inputs, each weight's rounding makes up for the others'."""
    low, high, scales = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, block_scales(matrix, bits, block)
    steps, whole = np.where(scales == 0, 1, scales).astype(np.float32), np.empty(matrix.shape, np.int8)

    def round_row(k: int, wanted: np.ndarray) -> np.ndarray:
        whole[k] = np.rint(wanted / steps[k // block]).clip(low, high)
        return whole[k] * scales[k // block]

    if inputs is not None:
        round_with_feedback(inputs, matrix, round_row)
        return whole
    for start, step in zip(range(0, len(matrix), block), steps, strict=True):
        whole[start : start + block] = np.rint(matrix[start : start + block] / step).clip(low, high)
    return whole


def multiply_by_blocks(
    x: ir.Value, product: ir.Node, bits: int, build: Builder, fitted: Arrays | None = None
) -> ir.Value:
    """`fitted` has this product's `block`, `whole` numbers and `scales`. Without it, weights go to the nearest."""
    matrix = operands(product)[1]
    features, outputs = fixed(known(matrix))
    block = int(fitted["block"]) if fitted else block_size(features)
    assert block is not None
    blocks = math.ceil(features / block)

    def packed() -> np.ndarray:
        return _packed(fitted["whole"] if fitted else round_blocks(weights(matrix), bits, block), bits, block)

    def scales() -> np.ndarray:
        return (fitted["scales"] if fitted else block_scales(weights(matrix), bits, block)).T.ravel()

    owner = product if fitted else matrix  # products with one matrix share its nearest numbers
    inputs = (
        build.weight(packed, ir.DataType.UINT8, (outputs, blocks, block * bits // 8), (owner, "blocks")),
        build.weight(scales, dtype_of(matrix), [outputs * blocks], (owner, "blocks' scales")),
    )
    sizes = {"K": features, "N": outputs, "bits": bits, "block_size": block}
    return build.op(BLOCK_KERNEL, x, *inputs, dims=shape(product.outputs[0]), accuracy_level=_IN_8_BITS, **sizes)


def _packed(whole: np.ndarray, bits: int, block: int) -> np.ndarray:
    """[N, blocks, bytes], counted from the lowest number. Of two in a byte, the first has the low bits."""
    unsigned = (in_blocks(whole, block).view(np.uint8) + np.uint8(2 ** (bits - 1))).transpose(2, 0, 1)
    return unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4
