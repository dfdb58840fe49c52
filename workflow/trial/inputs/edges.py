"""Cases at the sizes where kernels and rewrites go wrong: aligned or not, long, empty, and unequal under one name."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workflow.runtime.padding import Place
from workflow.trial.inputs.cases import Case, Cases, InputShapes, Kind, elements
from workflow.trial.inputs.finder import LARGEST_MADE_UP_INPUT
from workflow.trial.inputs.groups import Group, resized
from workflow.trial.inputs.maker import Maker

ALIGNMENT = 16
LENGTHS = (256, 259, 512, 515, 1024, 1027)
"""Attention and Softmax change their kernels at 256, 384, 512 and 1,024, and each kernel has its own alignment."""
SIDES = (32, 64, 67)
"""For an image, whose pixels are its tokens."""
BATCHES = (8, 17)
LONGEST_ON_A_CPU = 0.25
"""Seconds. A CPU's kernels have no thresholds, so a case that would take longer is not worth its time."""
MOST_GROUPS, MOST_SUBSETS = 4, 24


class Edges:
    def __init__(self, cases: Cases, maker: Maker, groups: Sequence[Group], small: Case) -> None:
        self._cases, self._maker, self._small = cases, maker, small.shapes
        self._batches = [group for group in groups if group.kind == "batch"][:MOST_GROUPS]
        self._lengths = [group for group in groups if group.kind != "batch"][:MOST_GROUPS]
        # With nothing hidden, no output has positions that `padding: right` would let a candidate ignore.
        self._unmasked = replace(maker.style, mask="full")

    def add_lengths(self, *, on_gpu: bool) -> None:
        """Each length in turn is aligned or not, short or long, while the others are aligned or not."""
        small, is_image = self._small, self._maker.axes.is_image
        aligned = {group: ALIGNMENT * math.ceil(max(group.size(small), 1) / ALIGNMENT) for group in self._lengths}
        one_row = dict.fromkeys(self._batches, 1)
        long = SIDES if is_image else LENGTHS
        wanted = [aligned, dict.fromkeys(self._lengths, long[0]) | one_row]
        for group in self._lengths:
            wanted += [{group: aligned[group]}, aligned | {group: group.size(small)}]
            wanted += [{group: length} | one_row for length in long]
            wanted += [aligned | {group: long[1]} | one_row]
        wanted += [{group: batch} for group in self._batches for batch in BATCHES]
        timed = max(self._cases.timed, key=lambda case: elements(case.shapes))
        for shapes in {str(shapes): shapes for shapes in (resized(small, sizes) for sizes in wanted)}.values():
            seconds = timed.seconds * _growth(timed.shapes, shapes, self._batches + self._lengths)
            if (on_gpu or seconds <= LONGEST_ON_A_CPU) and not self._cases.at(shapes):
                self._add(f"sizes {self._describe(shapes)}", shapes, "ordinary")

    def add_empty_axes(self) -> None:
        for group in self._batches + self._lengths:
            shapes = resized(self._small, {group: 0})
            if not self._cases.at(shapes):
                self._add(f"empty {self._label(group.places)}", shapes, "irregular")

    def add_unequal_axes(self) -> None:
        """onnxruntime does not hold axes that share a name to one size, and neither do exporters."""
        for group in self._batches + self._lengths:
            size, independent = group.size(self._small), list[set[Place]]()
            for places in itertools.islice(self._subsets(group), MOST_SUBSETS):
                if any(known <= set(places) for known in independent):
                    continue
                label = self._label(places)
                if self._add(f"longer {label}", self._with(places, size + 2 * group.step), "irregular"):
                    independent.append(set(places))
                if size != 1 and (case := self._add(f"{label} of 1", self._with(places, 1), "irregular")):
                    case.may_refuse = set(places) not in independent

    def _subsets(self, group: Group) -> Iterator[list[Place]]:
        """Some but not all of the group's axes, fewest first. A decoder's caches count as one."""
        units: dict[Place | None, list[Place]] = defaultdict(list)
        for place in group.places:
            units[None if self._maker.roles[place[0]].kind == "cache" else place].append(place)
        for count in range(1, len(units)):
            for chosen in itertools.combinations(units.values(), count):
                yield [place for unit in chosen for place in unit]

    def _with(self, places: Sequence[Place], size: int) -> InputShapes:
        return resized(self._small, {Group("length", tuple(places), (), 1): size})

    def _add(self, name: str, shapes: InputShapes, kind: Kind) -> Case | None:
        if elements(shapes) > LARGEST_MADE_UP_INPUT:
            return None
        return self._cases.add(name, self._maker.feeds(shapes, self._unmasked if kind == "irregular" else None), kind)

    def _describe(self, shapes: InputShapes) -> str:
        return " x ".join(str(group.size(shapes)) for group in self._batches + self._lengths)

    def _label(self, places: Sequence[Place]) -> str:
        return ", ".join(f"{name}[{axis}]" for name, axis in places[:2]) + (", ..." if places[2:] else "")


def _growth(before: InputShapes, after: InputShapes, groups: Sequence[Group]) -> float:
    """Roughly how much more work the second is."""
    return math.prod(max(group.size(after), 1) / max(group.size(before), 1) for group in groups)
