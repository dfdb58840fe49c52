"""Fits and emulates the products whose input is quantized as the model runs. `../dynamic.py` has the formulas."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusions.calibration import Arrays, Multiply, Observed, Scheme
from fusions.passes.int8.fitting.costs import dynamic_saving
from fusions.passes.int8.fitting.evening import by_energy, by_peaks, of_one_size
from fusions.passes.int8.fitting.static import Grid, corrected_bias
from fusions.passes.int8.rounding import column_scales, round_for, round_to_nearest
from fusions.passes.int8.schemes import (
    CLIPPED_FRACTION,
    DYNAMIC,
    FIRST_SHARE,
    GROUP,
    LEAST_STEP,
    PATCH_PRODUCT,
    RESERVED_LEVELS,
    ROOM,
    ROTATION,
    TOP,
    Dynamic,
    get_input_range,
)

LOUD_SHARE = 0.02
MUTED = 2.0**-20
"""The factor of a loud feature. It rounds to nothing, and in floats it is still all there."""


def dynamic_schemes(layer: Observed) -> Iterator[Scheme]:
    channels, fitted = len(layer.weights) // layer.taps, cache(partial(_fit, layer))
    for name, scheme in DYNAMIC.items():
        loud = int(LOUD_SHARE * channels) if scheme.keeps_loud else 0
        if _suits(scheme, layer, channels, loud) and (saving := dynamic_saving(layer, scheme, loud)) > 0:
            arrays = fitted(loud, rotates=scheme.rotates, twice=scheme.twice)
            if not scheme.per_token:
                arrays = {**arrays, **_fit_input_grid(layer, scheme, arrays["factors"]).as_arrays("input")}
            yield Scheme(name, arrays, saving, partial(_emulate, scheme, arrays, layer.taps))


def _suits(scheme: Dynamic, layer: Observed, channels: int, loud: int) -> bool:
    is_convolution = layer.role == PATCH_PRODUCT
    if scheme.rotates and channels % GROUP:
        return False
    # A masked convolution, such as a causal one, must not take its scale from the kernel positions that it ignores.
    if scheme.per_token and not layer.weights.reshape(layer.taps, -1).any(axis=1).all():
        return False
    if not layer.is_real:  # Made-up inputs lack the loud tokens and features of real ones, which only these withstand.
        return scheme.twice and scheme.per_token and scheme.rotates == (channels % GROUP == 0)
    if scheme.keeps_loud:
        return loud > 0 and not is_convolution
    return scheme.per_token or is_convolution


def _fit_input_grid(layer: Observed, scheme: Dynamic, factors: np.ndarray) -> Grid:
    pixels = layer.rows.reshape(-1, len(factors)) * factors
    patches = (_rotated(pixels) if scheme.rotates else pixels).reshape(layer.rows.shape)
    low = min(np.quantile(patches.min(axis=1), CLIPPED_FRACTION), 0)
    high = max(np.quantile(patches.max(axis=1), 1 - CLIPPED_FRACTION), 0)
    margin = (high - low) * ROOM / (TOP - 2 * ROOM) if scheme.twice else 0
    return Grid.over(low - margin, high + margin)


def _fit(layer: Observed, loud_count: int, *, rotates: bool, twice: bool) -> Arrays:
    """Made-up inputs say nothing of real features, so they only place the zero point."""
    is_convolution = layer.role == PATCH_PRODUCT
    x = layer.rows if is_convolution else of_one_size(layer.rows)
    by_tap = layer.weights.reshape(layer.taps, -1, layer.weights.shape[1])
    pixels, by_channel = x.reshape(-1, by_tap.shape[1]), np.concatenate(by_tap, axis=1)

    harm = np.abs(pixels).max(axis=0) * np.linalg.norm(by_channel, axis=1)
    loud = np.sort(np.argsort(-harm, kind="stable")[:loud_count])
    quiet = np.delete(np.arange(len(harm)), loud)
    factors, inverse = np.full(len(harm), MUTED, np.float32), np.zeros(len(harm), np.float32)
    factors[quiet] = (by_energy if rotates else by_peaks)(pixels[:, quiet], by_channel[quiet]) if layer.is_real else 1
    inverse[quiet] = 1 / factors[quiet]
    factors[~by_channel.any(axis=1)] = 0  # An unused feature must not set a token's scale.

    evened, moved = pixels * factors, (layer.weights.T * np.tile(inverse, layer.taps)).T
    if rotates:
        evened, moved = _rotated(evened), _rotated(moved.T).T
    arrays = {"factors": factors, "zero": np.array(_zero_point(evened, ROOM if twice else 0))}
    arrays |= {"loud": loud, "loud weights": layer.weights[loud] / np.float32(MUTED)}
    evened, moved, scales = evened.reshape(x.shape), np.ascontiguousarray(moved), column_scales(moved)
    if twice:
        whole = round_to_nearest(moved, scales)
        rest = (moved - np.float32(FIRST_SHARE) * whole * scales) / np.float32(1 - FIRST_SHARE)
        second_scales = column_scales(rest)
        arrays |= {"second whole": round_to_nearest(rest, second_scales), "second scales": second_scales}
    else:
        whole = round_for(evened - evened.mean(axis=0) if is_convolution else evened, moved, scales)
    if is_convolution and not twice:
        arrays["bias"] = corrected_bias(layer.bias, evened, moved - whole * scales)
    elif layer.bias is not None:
        arrays["bias"] = layer.bias
    return arrays | {"whole": whole, "scales": scales}


def _zero_point(x: np.ndarray, room: int) -> int:
    above, below = np.maximum(x.max(axis=1), 0).mean(), np.maximum(-x.min(axis=1), 0).mean()
    steps = TOP - 2 * room
    return room + int(np.clip(np.rint(steps * below / max(above + below, LEAST_STEP)), 1 + RESERVED_LEVELS, steps - 1))


def _rotated(x: np.ndarray) -> np.ndarray:
    return (x.reshape(-1, GROUP) @ ROTATION).reshape(x.shape)


def _emulate(scheme: Dynamic, arrays: Arrays, taps: int, x: np.ndarray, multiply: Multiply) -> np.ndarray:
    x = x * arrays["factors"]
    beside = x[..., arrays["loud"]] @ arrays["loud weights"] if scheme.keeps_loud else 0
    x = _rotated(x) if scheme.rotates else x
    if scheme.per_token:
        grid = _grid_by_token(x, scheme, int(arrays["zero"]), taps)
    else:
        grid = Grid(arrays["input step"], int(arrays["input zero"]))
        clipped = x.clip(*get_input_range(arrays))
        beside, x = multiply(x - clipped, arrays["whole"] * arrays["scales"]), clipped
    rounded = grid.round(x)
    y = multiply(rounded, arrays["whole"] * arrays["scales"])
    if scheme.twice:
        rest = x - FIRST_SHARE * rounded
        grid = Grid(grid.step * (1 - FIRST_SHARE), grid.zero)
        y = FIRST_SHARE * y + multiply(grid.round(rest), arrays["second whole"] * arrays["second scales"])
    return y + (beside + arrays.get("bias", 0))


def _grid_by_token(x: np.ndarray, scheme: Dynamic, zero: int, taps: int) -> Grid:
    """A build rounds a pixel once in each patch. Here it takes the step of a cubic patch that is centered on it."""
    below, above = scheme.reach(zero)
    step = np.maximum(x.max(axis=-1, keepdims=True) / above, -x.min(axis=-1, keepdims=True) / below)
    for axis in range(1, x.ndim - 1) if taps > 1 else ():
        size = round(taps ** (1 / (x.ndim - 2)))
        padding = [(size // 2, (size - 1) // 2) if index == axis else (0, 0) for index in range(x.ndim)]
        step = sliding_window_view(np.pad(step, padding), size, axis).max(axis=-1)
    return Grid(np.maximum(step, LEAST_STEP), zero)
