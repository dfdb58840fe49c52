"""Splits an output into parts with scales of their own, such as boxes in pixels and scores between 0 and 1."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workflow.trial.inputs.cases import Case, tensors
from workflow.trial.verify.difference import MASK_FILL

SCALE_RATIO = 10
"""A channel this many times smaller than its neighbor in order of scale begins a new part."""
MAX_RECORD_WIDTH = 16
"""Along a shorter axis, each channel may be a field of its own, and is compared with the largest of its part."""
MIN_PART_FRACTION = 1 / 16
"""Of a longer axis. Fewer small channels are a feature map's inactive ones, unless the output is a concatenation."""
MIN_VALUES_PER_CHANNEL = 2
MIN_SCALE = 1e-3
"""A part that is smaller than this, and than this fraction of the largest part, is held to that scale."""
MAX_OFFSET_RATIO = 30
"""Of the largest channel's root mean square to its standard deviation."""
MAX_CASES = 16


@dataclass(frozen=True, eq=False)
class Part:
    axis: int
    """Counted from the end."""
    axis_size: int
    indices: np.ndarray
    scale: float
    """Its root mean square on typical inputs. On an input with no detections, scores are held to that."""

    def select(self, values: np.ndarray) -> np.ndarray:
        return values.take(self.indices, self.axis)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= -self.axis and shape[self.axis] == self.axis_size


def select_non_empty(cases: Sequence[Case], output_name: str) -> list[Case]:
    return [case for case in cases if output_name in case.outputs and case.outputs[output_name].glimpse.size]


def find_parts(cases: Sequence[Case], output_name: str, *, is_joined: bool) -> list[Part]:
    """Return the parts of an output that are smaller than its largest, from the original's results on `cases`.

    `is_joined` says that the graph concatenates the output from several values.
    """
    results = [tensors(case.reference)[output_name] for case in cases[:: math.ceil(len(cases) / MAX_CASES) or 1]]
    parts: list[Part] = []
    for axis in range(-min((result.ndim for result in results), default=0), 0):
        is_fixed = len({result.shape[axis] for result in results}) == 1
        if is_fixed and results[0].shape[axis] > 1 and results[0].dtype.kind == "f":
            sums = np.sum([_sum_channels(result, axis) for result in results], axis=0)
            parts += _split_axis(sums, axis, is_joined=is_joined)
    return parts


def _sum_channels(values: np.ndarray, axis: int) -> np.ndarray:
    """Return [5, channels]: two sums, then the counts of nonzero values, of those outside 0 to 1, and of all."""
    channels = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    is_ordinary = np.isfinite(channels) & (channels > MASK_FILL)
    channels = np.where(is_ordinary, channels, 0)
    counted = channels != 0, (channels < 0) | (channels > 1), is_ordinary
    squares, totals = np.einsum("ij,ij->i", channels, channels, dtype=np.float64), channels.sum(1, np.float64)
    return np.array([squares, totals, *(matches.sum(1) for matches in counted)])


def _split_axis(sums: np.ndarray, axis: int, *, is_joined: bool) -> Iterator[Part]:
    squares, totals, nonzero_counts, outside_counts, counts = sums
    mean_squares, axis_size = squares / np.maximum(counts, 1), len(counts)
    scales = _estimate_scales(mean_squares, totals / np.maximum(counts, 1))
    # A channel that a ReLU mostly zeroes is small by its bias: its errors have the scale of its neighbors.
    has_own_scale = (nonzero_counts > (0 if is_joined else counts / 2)) & (counts >= MIN_VALUES_PER_CHANNEL)
    order = np.flatnonzero(has_own_scale)
    order = order[np.argsort(-scales[order], kind="stable")]
    is_record = axis_size <= MAX_RECORD_WIDTH
    min_part_size = 1 if is_record or is_joined else MIN_PART_FRACTION * axis_size
    starts = [0]
    for position in range(1, len(order)):
        larger_scale = scales[order[starts[-1] if is_record else position - 1]]
        if scales[order[position]] * SCALE_RATIO < larger_scale and len(order) - position >= min_part_size:
            starts.append(position)
            if not outside_counts[order[position:]].any():  # the scores of rare classes share one scale with the others
                break
    min_scale = MIN_SCALE * min(1.0, math.sqrt(mean_squares.max()))
    for indices in np.split(order, starts[1:])[1:]:
        scale = math.sqrt(mean_squares[indices].mean())
        yield Part(axis, axis_size, np.sort(indices), max(scale, min_scale))


def _estimate_scales(mean_squares: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return each channel's scale. A logit whose mean is near 0 by chance varies as much as the large ones do."""
    magnitudes, deviations = np.sqrt(mean_squares), np.sqrt(np.maximum(mean_squares - means**2, 0))
    largest = magnitudes.argmax()
    is_offset = magnitudes[largest] >= MAX_OFFSET_RATIO * deviations[largest]
    offset_ratio = MAX_OFFSET_RATIO if is_offset else magnitudes[largest] / deviations[largest]
    return np.maximum(magnitudes, offset_ratio * deviations)
