"""Fits and emulates the layers of `../blocks.py` and `../tables.py`, which take and give floats."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fusions.calibration import Arrays, Multiply, Observed, Scheme
from fusions.passes.int8.blocks import (
    BLOCKS,
    BLOCKS_OF_EVEN_FEATURES,
    MOST_PADDING,
    block_scales,
    block_size,
    in_blocks,
    round_blocks,
)
from fusions.passes.int8.fitting.costs import TABLE_WORTH
from fusions.passes.int8.fitting.evening import by_peaks, of_one_size
from fusions.passes.int8.rounding import LARGEST
from fusions.passes.int8.schemes import LEAST_STEP, ROWS, WEIGHTS_ONLY


def weights_only(layer: Observed, bits: int, saving: float) -> Iterator[Scheme]:
    x, matrix = of_one_size(layer.rows), layer.weights
    evens_out = layer.is_real and bits == 8  # 4 bits have no room for what that moves into the weights
    if (block := block_size(len(matrix), BLOCKS_OF_EVEN_FEATURES if evens_out else BLOCKS, MOST_PADDING)) is None:
        return
    factors = by_peaks(x, matrix) if evens_out else np.ones(len(matrix), np.float32)
    moved = matrix / factors[:, None]
    factors[~matrix.any(axis=1)] = 0  # An unused feature must not set a block's scale.
    whole = round_blocks(moved, bits, block, x * factors if layer.is_real else None)
    arrays = {"factors": factors, "block": np.array(block), "whole": whole, "scales": block_scales(moved, bits, block)}
    name = next(name for name in WEIGHTS_ONLY if WEIGHTS_ONLY[name] == bits)
    yield Scheme(name, arrays, saving, partial(_multiply_by_blocks, arrays))


def in_rows(layer: Observed) -> Scheme:
    table = layer.weights
    scales = np.maximum(np.abs(table).max(axis=1, keepdims=True) / LARGEST, np.finfo(np.float32).tiny)
    arrays = {"whole": np.rint(table / scales).astype(np.int8), "scales": scales}
    return Scheme(ROWS, arrays, TABLE_WORTH * table.size, partial(_look_up, arrays))


def _multiply_by_blocks(arrays: Arrays, x: np.ndarray, multiply: Multiply) -> np.ndarray:
    block, features = int(arrays["block"]), x.shape[-1]
    blocks = in_blocks((x * arrays["factors"]).reshape(-1, features).T, block)
    step = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / LARGEST, LEAST_STEP)
    rounded = (np.rint(blocks / step) * step).reshape(-1, blocks.shape[2])[:features].T.reshape(x.shape)
    return multiply(rounded, arrays["whole"] * arrays["scales"].repeat(block, axis=0)[:features])


def _look_up(arrays: Arrays, ids: np.ndarray, _: Multiply) -> np.ndarray:
    return arrays["whole"][ids] * arrays["scales"][ids]
