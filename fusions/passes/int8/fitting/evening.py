"""What to multiply each feature by before it is rounded. Its weights are divided by the same."""

import numpy as np

from fusions.passes.int8.rounding import column_scales
from fusions.passes.int8.schemes import LEAST_STEP, TOP

STRENGTHS = (0.0, 0.25, 0.5, 0.75)
"""How much of the unevenness of the features to move into the weights."""
UNSEEN_ENERGY = 0.3
"""The share of a usual feature's energy that each is taken to have beyond what the samples show."""


def of_one_size(x: np.ndarray) -> np.ndarray:
    """A token's scale does not matter to the schemes that rescale it, and a few are a thousand times the rest."""
    return x / np.maximum(np.sqrt(np.mean(x**2, axis=1, keepdims=True)), LEAST_STEP)


def by_peaks(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As in SmoothQuant, at the strength with the least expected error."""
    # A feature that is silent in the samples may not be so later, so none is taken for less than a usual one.
    peaks, rows = (np.abs(data).max(axis=axis) for data, axis in ((x, 0), (matrix, 1)))
    peaks, rows = (np.maximum(sizes / _usual(sizes), 1) for sizes in (peaks, rows))
    choices = [rows ** (1 - strength) / peaks**strength if strength else np.ones_like(rows) for strength in STRENGTHS]
    return min(choices, key=lambda choice: _expected_error(x * choice, matrix / choice[:, None]))


def by_energy(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """After a rotation, the steps of each side follow its energy. Their errors are least where the two are alike."""
    energies = (np.mean(x**2, axis=0), np.mean(matrix**2, axis=1))
    of_inputs, of_weights = (energy / _usual(energy) + UNSEEN_ENERGY for energy in energies)
    return (of_weights / of_inputs) ** 0.25


def _usual(sizes: np.ndarray) -> float:
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0


def _expected_error(x: np.ndarray, matrix: np.ndarray) -> float:
    """Up to a factor: each side's steps, squared, times the other side's energy."""
    of_inputs = np.mean((np.ptp(x, axis=1) / TOP) ** 2) * np.sum(matrix**2)
    return float(of_inputs + np.sum(column_scales(matrix) ** 2) * np.sum(x**2) / len(x))
