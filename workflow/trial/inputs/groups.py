"""Which of the inputs' dynamic axes change together, read from the shapes on which the original has run."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workflow.runtime.padding import Place
from workflow.trial.inputs.cases import InputShapes
from workflow.trial.inputs.sizes import Kind


@dataclass(frozen=True)
class Group:
    """One size that a caller can choose: the batch, a length, or the length of a cache."""

    kind: Kind
    places: tuple[Place, ...]
    """The axes that have this size."""
    sums: tuple[Place, ...]
    """Those that have it plus another, as a mask over the past and the new tokens does."""
    step: int
    """Every size that has run is a multiple of this, which a model's strides may require."""

    def size(self, shapes: InputShapes) -> int:
        name, axis = self.places[0]
        return shapes[name][axis]


def find_groups(kinds: Mapping[Place, Kind], shapes: Sequence[InputShapes]) -> list[Group]:
    sizes = {(name, axis): tuple(one[name][axis] for one in shapes) for name, axis in kinds}
    members: dict[tuple[Kind, tuple[int, ...]], list[Place]] = defaultdict(list)
    for place, kind in kinds.items():
        members[kind, sizes[place]].append(place)
    sums: dict[tuple[Kind, tuple[int, ...]], list[Place]] = defaultdict(list)
    for whole in [key for key in members if key[0] == "total"]:
        pairs = ((a, b) for a in members for b in members if (a[0], b[0]) == ("past", "length"))
        if parts := next(((a, b) for a, b in pairs if tuple(map(sum, zip(a[1], b[1], strict=True))) == whole[1]), None):
            for part in parts:
                sums[part] += members[whole]
            del members[whole]
    return [Group(key[0], tuple(places), tuple(sums[key]), math.gcd(*key[1]) or 1) for key, places in members.items()]


def resized(shapes: InputShapes, sizes: Mapping[Group, int]) -> InputShapes:
    changed = {name: list(shape) for name, shape in shapes.items()}
    for group, size in sizes.items():
        for name, axis in group.places + group.sums:
            changed[name][axis] += size - group.size(shapes)
    return {name: tuple(shape) for name, shape in changed.items()}


def largest(shapes: Sequence[InputShapes], groups: Sequence[Group]) -> list[InputShapes]:
    """Those that no other exceeds along every axis."""
    distinct = list({str(one): one for one in shapes}.values())

    def exceeds(a: InputShapes, b: InputShapes) -> bool:
        return a != b and resized(b, {group: max(group.size(a), group.size(b)) for group in groups}) == a

    return [one for one in distinct if not any(exceeds(other, one) for other in distinct)]
