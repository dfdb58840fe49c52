"""Measures how far one output is from its reference, and says how far it may be."""

import math
from dataclasses import astuple

import numpy as np

from fusions.precisions import Precision, Tolerance

MASK_FILL = -9e3
"""Values below this are masked logits. They are compared one by one: in a norm they would drown their neighbours."""
FEWEST_FOR_A_NORM = 32


Difference = Tolerance
"""What is found has the same three parts as what is allowed."""


class MismatchError(Exception):
    """The outputs differ in a way that no tolerance covers."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


def tolerance_for(precision: Precision, overall: float | None = None) -> Difference:
    """The default for a precision, or the user's figure with the same allowance for rows."""
    default = precision.tolerance
    if overall is None:
        return default
    return Difference(overall, overall * default.local / default.overall, overall)


def widest(a: Difference, b: Difference) -> Difference:
    return Difference(*map(max, astuple(a), astuple(b), strict=False))


def narrowest(a: Difference, b: Difference) -> Difference:
    return Difference(*map(min, astuple(a), astuple(b), strict=False))


def excess(found: Difference, allowed: Difference) -> str | None:
    if not found.overall <= allowed.overall:
        return f"has a relative error of {found.overall:.2g} (allowed: {allowed.overall:.2g})"
    if not found.local <= allowed.local:
        return f"has a relative error of {found.local:.2g} in one row or column (allowed: {allowed.local:.2g})"
    if found.unequal > allowed.unequal:
        return f"differs in {100 * found.unequal:.2g}% of its values (allowed: {100 * allowed.unequal:.2g}%)"
    return None


def magnitude(value: np.ndarray) -> float:
    """The root mean square of an output's ordinary values."""
    ordinary = value[np.isfinite(value) & (value > MASK_FILL)].astype(np.float64)
    return math.sqrt(np.mean(ordinary**2)) if ordinary.size else 0.0


def measure(
    reference: np.ndarray,
    actual: np.ndarray,
    usual: float = 0.0,
    read: np.ndarray | None = None,
    min_scale: float = 0.0,
) -> Difference:
    """Compare where `read` is true. `usual` is the output's magnitude on other inputs: a few values can cancel to
    nearly zero by chance, and are then no scale for an error. No error is relative to less than `min_scale`."""
    if (reference.dtype, reference.shape) != (actual.dtype, actual.shape):
        raise MismatchError(f"is {actual.dtype}{list(actual.shape)}, not {reference.dtype}{list(reference.shape)}")
    if read is not None:
        actual = np.where(read, actual, reference)
    if np.array_equal(reference, actual):
        return Difference()
    if reference.dtype.kind != "f":
        return Difference(unequal=float(np.mean(reference != actual)))
    wide = np.promote_types(reference.dtype, np.float32)
    reference, actual, fill_error = _set_aside_extremes(np.asarray(reference, wide), np.asarray(actual, wide))
    if read is not None:
        reference, actual = reference * read, actual * read
    shape = [size for size in reference.shape if size > 1] or [1]
    reference = reference.reshape(-1, shape[-1])
    with np.errstate(over="ignore"):
        error = actual.reshape(reference.shape) - reference
    floor = max(usual if reference.size < FEWEST_FOR_A_NORM else 0.0, min_scale) ** 2
    row_errors, rows = _mean_squares(error, "i"), _mean_squares(reference, "i")
    overall = _worst(row_errors.mean(keepdims=True), rows.mean(keepdims=True), floor)
    # Most rows of a feature map are nearly zero after a ReLU, and take their errors from the few that are not.
    worst_row = _worst(row_errors, rows, max(floor, _typical(rows, 0.9)))
    # Columns are features, which may each have a scale of their own, but a short one does not show it.
    columns = _mean_squares(reference, "j")
    scale = columns.mean() if len(reference) < FEWEST_FOR_A_NORM else _typical(columns, 0.5)
    worst_column = _worst(_mean_squares(error, "j"), columns, max(floor, scale))
    return Difference(overall, max(worst_row, worst_column, fill_error))


def _set_aside_extremes(reference: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Check NaNs, infinities and mask fills one by one, and zero them for the norms."""
    finite = np.isfinite(reference)
    if not np.array_equal(finite, np.isfinite(actual)):
        count = int(np.sum(finite != np.isfinite(actual)))
        raise MismatchError(f"differs at {count} of {finite.size} places in being NaN or infinite")
    if not np.array_equal(reference[~finite], actual[~finite], equal_nan=True):
        raise MismatchError("has another NaN or infinity than the original")
    fills = finite & (reference < MASK_FILL)
    if not (extreme := fills | ~finite).any():
        return reference, actual, 0.0
    fill_error = np.abs(actual[fills].astype(np.float64) / reference[fills] - 1).max(initial=0)
    return np.where(extreme, 0, reference), np.where(extreme, 0, actual), float(fill_error)


def _mean_squares(matrix: np.ndarray, axis: str) -> np.ndarray:
    sums = np.einsum(f"ij,ij->{axis}", matrix, matrix, dtype=np.float64)
    return sums * (len(sums) / matrix.size)


def _typical(sizes: np.ndarray, quantile: float) -> float:
    """A size that a few huge parts do not decide."""
    return max(np.quantile(sizes[sizes > 0], quantile, method="lower"), sizes.mean() / 100) if sizes.any() else 0.0


def _worst(errors: np.ndarray, sizes: np.ndarray, floor: float) -> float:
    """The largest relative error, from mean squares. A part smaller than `floor` is held to that."""
    return math.sqrt(np.max(errors / np.maximum(sizes, max(floor, 1e-60))))
