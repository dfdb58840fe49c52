"""Rounds a matrix to 8 bits, with a scale for each column, so that no processor's sums saturate.

Without VNNI, x86 adds the products of each two neighbouring rows in 16 bits. With inputs of up to 255 that is exact if
two weights of one sign sum to at most 128. Few large weights are neighbours, so this costs less than dropping a bit.
"""

import math
from collections.abc import Callable

import numpy as np

LARGEST, LARGEST_PAIR = 127, 128
BLOCK = 64
MOST_TOGETHER = 1024
"""The rows that make up for one another. The time grows with the cube of this, and few samples show no more."""
DAMPING = 0.1
"""Samples hold few tokens for so many features. This share of their energy keeps the fit from learning them."""


def column_scales(matrix: np.ndarray) -> np.ndarray:
    pairs = matrix[: len(matrix) // 2 * 2].reshape(-1, 2, matrix.shape[1]).sum(axis=1)
    scales = np.maximum(np.abs(matrix).max(axis=0) / LARGEST, np.abs(pairs).max(axis=0, initial=0) / LARGEST_PAIR)
    return np.maximum(scales, np.finfo(np.float32).tiny)


def round_to_nearest(matrix: np.ndarray, scales: np.ndarray) -> np.ndarray:
    whole = np.rint(matrix / scales).clip(-LARGEST, LARGEST)
    whole[1::2] = _fit_beside(whole[1::2], whole[: len(whole) - 1 : 2])
    return whole.astype(np.int8)


def round_for(inputs: np.ndarray, matrix: np.ndarray, scales: np.ndarray, largest: int = LARGEST) -> np.ndarray:
    """The whole numbers that give the least error on these inputs."""
    steps = matrix / scales
    whole = np.empty_like(steps)

    def round_row(k: int, wanted: np.ndarray) -> np.ndarray:
        whole[k] = np.rint(wanted).clip(-largest, largest)
        if k % 2:
            whole[k] = _fit_beside(whole[k], whole[k - 1])
        return whole[k]

    round_with_feedback(inputs, steps, round_row)
    return whole.astype(np.int8)


def round_with_feedback(
    inputs: np.ndarray, matrix: np.ndarray, round_row: Callable[[int, np.ndarray], np.ndarray]
) -> None:
    """Round row by row, each making up for the errors of those before it, as far as their inputs go together.

    This is GPTQ's result, by the shorter way of QuIP's LDLQ: with inputsᵀ inputs = (1 + U) D (1 + U)ᵀ and U strictly
    upper, row k is round_row(k, matrix[k] + U[:k, k] · errors[:k]).
    """
    together = math.ceil(len(matrix) / math.ceil(len(matrix) / MOST_TOGETHER))
    for first in range(0, len(matrix), together):
        rows, feedback = matrix[first : first + together], _feedback(inputs[:, first : first + together])
        errors = np.zeros_like(rows)
        for start in range(0, len(rows), BLOCK):
            wanted = rows[start : start + BLOCK] + feedback[start : start + BLOCK, :start] @ errors[:start]
            for k, row in enumerate(wanted, start):
                compensated = row + feedback[k, start:k] @ errors[start:k]
                # A weight of 0 stays 0, so that an output gains no dependency on an input.
                errors[k] = rows[k] - round_row(first + k, np.where(rows[k] == 0, 0, compensated))


def _feedback(inputs: np.ndarray) -> np.ndarray:
    moments = inputs.T @ inputs
    moments[np.diag_indices_from(moments)] += DAMPING * moments.diagonal().mean() + np.finfo(np.float32).tiny
    upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T)


def _fit_beside(second: np.ndarray, first: np.ndarray) -> np.ndarray:
    return second.clip(-LARGEST_PAIR - first, LARGEST_PAIR - first)
