"""Chooses regions of the inputs to overwrite with values that callers really send, such as NaN and no-data fills."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from workflow.trial.inputs.cases import InputShapes
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.maker import Maker

ELEMENT_FILLS = (999.0, 65535.0, -1e20, math.inf, math.nan)
SHORT_ELEMENT_FILLS = (999.0, -1e20, math.nan)
"""For the second base input of an image model, which is large."""
ROW_FILLS = (-9999.0,)
MASKED_FILLS = (65535.0, 1e20, math.nan)
MAX_PERTURBED_INPUTS = 3
"""Of the float inputs, how many regions they get. All caches count as one input, and the smallest inputs share one."""
MILD_AMPLITUDE = 4
"""A mild value is up to this many times the largest in its input."""

Index = tuple[int | slice | np.ndarray, ...]


@dataclass(frozen=True)
class Region:
    description: str
    indices: Mapping[str, Index]
    """For each input that is overwritten, an index expression."""
    row: int
    """The row of the batch that the region lies in."""
    fill_values: tuple[float, ...] = ()
    """Empty for integer inputs, which get other valid values."""
    is_masked: bool = False


def create_base_feeds(maker: Maker, shapes: InputShapes, *, pads_right: bool) -> Feeds:
    """Return typical feeds in which the last row of each mask hides some positions."""
    feeds = maker.feeds(shapes, replace(maker.style, mask="batched"))
    for mask in (feeds[name] for name in maker.having("mask") if feeds[name].ndim > 1 and feeds[name].size):
        length = mask.shape[-1]
        mask[-1, ..., length - length // 3 :] = 0
        if not pads_right:
            mask[-1, ..., : maker.axes.past_length(shapes) // 2] = 0
    return feeds


def find_element_regions(maker: Maker, feeds: Feeds, fill_values: tuple[float, ...]) -> Iterator[Region]:
    """Yield one element of row 0 in each float input. It lies off-center, so that some positions are far from it."""
    caches = [name for name in maker.having("cache") if name in _get_float_inputs(maker, feeds)]
    data = sorted(set(_get_float_inputs(maker, feeds)) - set(caches), key=lambda name: (-feeds[name].size, name))
    groups = [*filter(None, [caches]), *([name] for name in data)]
    remaining_names = [name for group in groups[MAX_PERTURBED_INPUTS - 1 :] for name in group]
    for names in filter(None, [*groups[: MAX_PERTURBED_INPUTS - 1], remaining_names]):
        indices: dict[str, Index] = {}
        for name in names:
            batch_axis = _get_batch_axis(maker, name)
            indices[name] = tuple(0 if axis == batch_axis else 2 * n // 3 for axis, n in enumerate(feeds[name].shape))
        yield Region(f"one element of {names[0]}", indices, 0, fill_values)


def find_row_regions(maker: Maker, feeds: Feeds, fill_values: tuple[float, ...]) -> Iterator[Region]:
    for names, values in _group_inputs_by_type(maker, feeds, fill_values):
        axes = {name: _get_batch_axis(maker, name) for name in names}
        indices: dict[str, Index] = {
            name: (slice(None),) * axis + (0,) for name, axis in axes.items() if feeds[name].shape[axis] > 1
        }
        if indices:
            yield Region(f"row 0 of {next(iter(indices))}", indices, 0, values)


def find_masked_regions(maker: Maker, feeds: Feeds) -> Iterator[Region]:
    """Yield the positions that the last row of each [batch, length] mask hides."""
    for mask_name in maker.having("mask"):
        mask = feeds[mask_name]
        if mask.ndim < 2 or not mask.size or mask.size != len(mask) * mask.shape[-1]:
            continue
        is_zero = mask[-1].ravel() == 0
        # A boolean mask may be true at the hidden positions, as PyTorch's key_padding_mask is.
        for hidden, label in [(is_zero, "0"), (~is_zero, "true")][: 2 if mask.dtype.kind == "b" else 1]:
            for names, values in _group_inputs_by_type(maker, feeds, MASKED_FILLS):
                indices = {name: _index_positions(maker, feeds, name, len(mask), hidden) for name in names}
                if selected := {name: index for name, index in indices.items() if index}:
                    description = f"{next(iter(selected))} where {mask_name} is {label}"
                    yield Region(description, selected, len(mask) - 1, values, is_masked=True)


def fill_region(feeds: Feeds, region: Region, value: float) -> Feeds:
    """Return a copy of `feeds` with `value` in the region. A finite value is clipped to each input's type."""
    filled = {name: np.array(feeds[name]) for name in region.indices}
    for name, index in region.indices.items():
        limit = float(np.finfo(filled[name].dtype).max) if math.isfinite(value) else math.inf
        filled[name][index] = np.clip(value, -limit, limit)
    return feeds | filled


def create_mild_variants(maker: Maker, feeds: Feeds, region: Region) -> tuple[Feeds, Feeds]:
    """Return two copies of `feeds` with other in-range values in the region, of opposite signs if they are floats."""
    rng = np.random.default_rng(0)
    first, second = ({name: np.array(feeds[name]) for name in region.indices} for _ in range(2))
    for name, index in region.indices.items():
        shape, dtype = np.shape(feeds[name][index]), feeds[name].dtype
        if dtype.kind == "f":
            amplitude = MILD_AMPLITUDE * (float(np.abs(feeds[name][np.isfinite(feeds[name])]).max(initial=0)) or 1)
            values = (
                min(amplitude, float(np.finfo(dtype).max)) * rng.uniform(0.5, 1, shape) * rng.choice((-1, 1), shape)
            )
            first[name][index], second[name][index] = values, -values
        elif not maker.roles[name].limit and dtype.itemsize > 2:  # only the values that it holds are known to be valid
            first[name][index], second[name][index] = rng.choice(feeds[name].ravel(), (2, *shape))
        else:
            limit = min(maker.roles[name].limit or math.inf, np.iinfo(dtype).max)
            first[name][index], second[name][index] = rng.integers(int(limit), size=(2, *shape))
    return feeds | first, feeds | second


def _get_float_inputs(maker: Maker, feeds: Feeds) -> list[str]:
    """An input with one element is a parameter, such as a threshold."""
    return [name for name in maker.having("data", "cache") if feeds[name].dtype.kind == "f" and feeds[name].size > 1]


def _group_inputs_by_type(
    maker: Maker, feeds: Feeds, fill_values: tuple[float, ...]
) -> Iterator[tuple[list[str], tuple[float, ...]]]:
    """Yield the float inputs with `fill_values`, then the integer inputs that carry data with none."""
    if fill_values:
        yield _get_float_inputs(maker, feeds), fill_values
    vocabulary_size = max((role.limit for role in maker.roles.values()), default=0)
    tokens = [name for name in maker.having("ids") if maker.roles[name].limit == vocabulary_size]
    signals = [name for name in maker.having("data") if feeds[name].dtype.kind in "iu" and feeds[name].itemsize <= 2]
    names = tokens + signals
    if not names and not _get_float_inputs(maker, feeds):
        others = maker.having("data", "choice", "category")
        names = [name for name in others if feeds[name].dtype.kind in "iu" and feeds[name].ndim > 1]
    yield [name for name in names if feeds[name].size > 1], ()


def _get_batch_axis(maker: Maker, name: str) -> int:
    return next((axis for (port, axis), kind in maker.axes.kinds.items() if (port, kind) == (name, "batch")), 0)


def _index_positions(maker: Maker, feeds: Feeds, name: str, row_count: int, hidden: np.ndarray) -> Index:
    """Return the index of the `hidden` positions in the last row of an input, or () if it has no such axes."""
    shape = feeds[name].shape
    past_length = maker.axes.past_length({key: value.shape for key, value in feeds.items()})
    if len(hidden) not in shape[1:] and past_length:
        hidden = hidden[:past_length] if maker.roles[name].kind == "cache" else hidden[past_length:]
    batch_axis = shape.index(row_count) if row_count in shape else None
    length_axes = [axis for axis, size in enumerate(shape) if size == len(hidden) and axis != batch_axis]
    if batch_axis is None or not length_axes or not hidden.any():
        return ()
    dynamic_axes = [axis for axis in length_axes if (name, axis) in maker.axes.kinds]
    selected: dict[int, int | np.ndarray] = {batch_axis: row_count - 1, (dynamic_axes or length_axes)[0]: hidden}
    return tuple(selected.get(axis, slice(None)) for axis in range(len(shape)))
