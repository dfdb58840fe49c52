"""Determines which positions of an output depend on a region of the inputs, from the original's results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workflow.trial.inputs.perturbations import Region

MAX_SCATTERED_FRACTION = 0.25
"""If more of an axis changes, and not in one interval, its other indices are taken to be unchanged by chance."""


class Dependence(NamedTuple):
    """Boolean masks in the shape of one output."""

    changes_with_mild_values: np.ndarray
    ignores_mild_values: np.ndarray
    """Not the complement of the first: a position that may be unchanged by chance is in neither."""
    is_independent: np.ndarray
    """It ignores the fill value too."""


def find_dependence(
    base: np.ndarray, mild_results: Sequence[np.ndarray], result: np.ndarray, region: Region, row_count: int
) -> Dependence:
    """`base` is an output on the base input, and the others are that output with other values in `region`."""
    changed = np.logical_or.reduce([find_changes(base, other) for other in mild_results])
    changed_to_finite = np.logical_or.reduce([find_changes(base, other) & is_finite(other) for other in mild_results])
    ignores_mild_values = _find_unaffected(base, changed, region, row_count)
    is_independent = _find_unaffected(base, changed | find_changes(base, result), region, row_count)
    return Dependence(changed_to_finite & is_finite(base), ignores_mild_values, is_independent & ignores_mild_values)


def find_changes(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return np.asarray((before != after) & ((before == before) | (after == after)))  # NaN equals NaN


def is_finite(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values)) if values.dtype.kind == "f" else np.ones(values.shape, bool)


def _find_unaffected(base: np.ndarray, changed: np.ndarray, region: Region, row_count: int) -> np.ndarray:
    """Return the unchanged positions, without those that a ReLU, a maximum or a label may leave unchanged by chance."""
    if base.dtype.kind != "f":
        may_coincide = np.ones(base.shape, bool)
    elif region.is_masked and not changed.any():
        may_coincide = np.zeros(base.shape, bool)
    else:  # an activation saturates at 0, or at an end of its range
        may_coincide = np.array(np.isin(base, (0, base.min(), base.max())))
    if base.shape[:1] == (row_count,):
        may_coincide[np.arange(row_count) != region.row] = False
    return np.asarray(~_expand_to_box(changed) & ~may_coincide & is_finite(base))


def _expand_to_box(changed: np.ndarray) -> np.ndarray:
    """Return the outer product of the indices that change along each axis."""
    box = np.full(changed.shape, changed.any())
    for axis in range(changed.ndim):
        projection = changed.any(axis=tuple(set(range(changed.ndim)) - {axis}), keepdims=True)
        indices = np.flatnonzero(projection)
        is_interval = not indices.size or indices[-1] - indices[0] < indices.size
        if is_interval or projection.mean() < MAX_SCATTERED_FRACTION:
            box &= projection
    return box
