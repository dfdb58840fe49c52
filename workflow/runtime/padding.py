"""Pads a request up to a larger shape, and trims the outputs back, along the axes where that changes no result."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

Shapes = Mapping[str, tuple[int, ...]]
Place = tuple[str, int]
"""An input or output, and one of its axes."""
MaskRule = Literal["any", "no empty row", "first visible"]


@dataclass(frozen=True)
class PaddedAxis:
    """A size that several inputs and outputs share, such as the batch. Padding repeats the element at the edge."""

    inputs: tuple[Place, ...]
    """All of these grow by as much as the first must."""
    outputs: tuple[Place, ...] = ()
    side: Literal["start", "end"] = "end"
    masks: tuple[str, ...] = ()
    """The inputs that are padded with zeros instead, so that the model ignores the new positions."""
    accepts: MaskRule = "any"
    """The masks that may be padded. A query that sees no key attends to all positions, the new ones included."""

    def region(self, added: int, *, real: bool) -> slice:
        """Where the real elements lie along a padded axis, or where the added ones do."""
        if self.side == "start":
            return slice(added, None) if real else slice(added)
        return slice(-added) if real else slice(-added, None)

    def takes(self, feeds: Mapping[str, np.ndarray]) -> bool:
        return all(follows(feeds[name], self.accepts) for name in self.masks)


Growth = tuple[tuple[PaddedAxis, int], ...]
"""How many elements to add along each axis that needs any."""


def follows(mask: np.ndarray, rule: MaskRule) -> bool:
    if not ((mask == 0) | (mask == 1)).all():
        return False
    if rule == "first visible":
        return bool(mask[..., 0].all())
    return rule == "any" or bool(mask.any(axis=-1).all())


def nearest(shapes: Shapes, targets: Sequence[Shapes], axes: Sequence[PaddedAxis]) -> tuple[int, Growth] | None:
    """The smallest of the targets that these shapes can be padded to: its place, and how."""
    reachable = {
        place: found for place, target in enumerate(targets) if (found := growth(shapes, target, axes)) is not None
    }
    if not reachable:
        return None
    place = min(reachable, key=lambda place: sum(map(math.prod, targets[place].values())))
    return place, reachable[place]


def growth(shapes: Shapes, target: Shapes, axes: Iterable[PaddedAxis]) -> Growth | None:
    """None if no padding along these axes gives the target."""
    if shapes == target:
        return ()
    if {name: len(shape) for name, shape in shapes.items()} != {name: len(shape) for name, shape in target.items()}:
        return None
    grown, steps = {name: list(shape) for name, shape in shapes.items()}, []
    for axis in axes:
        name, index = axis.inputs[0]
        if (added := target[name][index] - shapes[name][index]) <= 0:
            continue
        steps.append((axis, added))
        for name, index in axis.inputs:
            if shapes[name][index] == 0:  # it has no edge to repeat
                return None
            grown[name][index] += added
    return tuple(steps) if all(tuple(grown[name]) == target[name] for name in target) else None


def pad(feeds: Mapping[str, np.ndarray], steps: Growth) -> dict[str, np.ndarray]:
    padded = dict(feeds)
    for axis, added in steps:
        for name, index in axis.inputs:
            first = -added if axis.side == "start" else 0
            positions = np.arange(first, first + padded[name].shape[index] + added)
            padded[name] = padded[name].take(positions, index, mode="clip")
            if name in axis.masks:
                padded[name][along(index, axis.region(added, real=False))] = 0
    return padded


def trim(outputs: Mapping[str, np.ndarray], steps: Growth) -> dict[str, np.ndarray]:
    trimmed = dict(outputs)
    for axis, added in steps:
        for name, index in axis.outputs:
            trimmed[name] = trimmed[name][along(index, axis.region(added, real=True))]
    return {name: np.asarray(value, order="C") for name, value in trimmed.items()}


def along(axis: int, part: slice) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, part)
