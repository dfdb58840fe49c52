"""Fills inputs with values that are valid for their roles, taken from a sample where there is one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from workflow.trial.inputs.roles import Role

Pattern = Literal["full", "batched", "right", "left", "holed", "empty", "mixed"]


@dataclass(frozen=True)
class Style:
    mask: Pattern = "batched"
    amplitude: float = 1.0
    offset: float = 0.0
    """Floats are normal, with this mean and with `amplitude` as their deviation."""
    flipped: bool = False
    """Take the other branch at every switch."""
    tame: bool = False
    """Floats between 0 and 1, for a graph that takes logarithms."""
    integers: int | None = None
    """What every integer of no known role holds, for a graph that computes indices from them."""
    from_sample: bool = True


def make_up(role: Role, shape: tuple[int, ...], dtype: np.dtype, style: Style, rng: np.random.Generator) -> np.ndarray:
    if role.kind == "category":
        return np.resize(rng.permutation(np.array(role.choices, dtype)), shape)
    if role.kind == "rate":  # one near zero, or a large one, can ask for hours of work
        return rng.uniform(0.8, 1.2, shape)
    if dtype.kind == "O":
        return np.array([f"word {n}" for n in rng.integers(10, size=shape).flat], object).reshape(shape)
    if role.kind == "ids":
        return np.resize(rng.permutation(min(role.limit, np.iinfo(dtype).max)), shape)  # as many rows as will fit
    if role.kind == "choice":
        return rng.choice(np.array(role.choices), shape)
    if role.kind == "switch":
        return np.ones(shape)
    if dtype.kind in "iub" and style.integers is not None:
        return np.full(shape, style.integers)
    if dtype.kind in "iub":
        return (
            rng.integers(128 if dtype.kind == "i" else 256, size=shape) if dtype.itemsize == 1 else _counts(shape, rng)
        )
    return rng.uniform(0.1, 0.9, shape) if style.tame else style.offset + style.amplitude * rng.standard_normal(shape)


def resize(sample: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Crop or repeat a sample along each axis."""
    return sample[np.ix_(*(np.arange(new) % old for new, old in zip(shape, sample.shape, strict=True)))]


def make_mask(shape: tuple[int, ...], pattern: Pattern, rng: np.random.Generator) -> np.ndarray:
    """A mask over the last axis, with another count of hidden positions in each row of the batch."""
    rows, length = shape[0] if len(shape) > 1 else 1, shape[-1]
    mask = np.ones((rows, length), bool)
    for row in range(rows if length else 0):
        kind = ("left", "empty", "holed", "right")[row % 4] if pattern == "mixed" else pattern
        hidden = int(rng.integers(1, length)) if length > 1 else 0
        if kind == "right":
            mask[row, length - hidden :] = False
        elif kind == "batched":  # as from a tokenizer: the first row is the longest, and the last is half as long
            mask[row, length - length * row // (2 * max(rows - 1, 1)) :] = False
        elif kind == "left":
            mask[row, :hidden] = False
        elif kind == "holed":
            mask[row, 1 + row % 2 :: 2 + row] = False
        elif kind == "empty" and (pattern == "mixed" or row == rows - 1):
            mask[row] = False
    return np.broadcast_to(mask.reshape(rows, *(1,) * (len(shape) - 2), length) if len(shape) > 1 else mask[0], shape)


def vary(value: np.ndarray, role: Role) -> np.ndarray:
    """Other values of the same shape, as close to valid as can be told."""
    if role.kind == "rate":
        return value * 0.9
    mirrored = np.flip(value, axis=(0, -1)[: value.ndim])
    if role.kind != "positions" and not np.array_equal(mirrored, value):
        return mirrored
    if value.dtype.kind == "b":
        return ~value
    if value.dtype.kind == "f":
        return np.where(value == 0, 0.5, value / 2)
    return value if value.dtype.kind == "O" else np.where(value > 0, value - 1, 1)


def _counts(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Small enough for a loop count, a length or an index into something that the graph does not show."""
    return rng.integers(2 if len(shape) < 2 else 0, 7, shape)
