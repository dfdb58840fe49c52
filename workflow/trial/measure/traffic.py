"""Times requests as a service gets them: of varying sizes, each once, with its copies."""

import random
import statistics
from collections.abc import Sequence
from typing import Any

from workflow.spec.trial import Timing
from workflow.trial.child import ChildError
from workflow.trial.inputs.cases import InputShapes
from workflow.trial.inputs.groups import Group, largest, resized
from workflow.trial.load import Load
from workflow.trial.measure.race import summarise
from workflow.trial.verify.reference import Reference

WITHIN, BEYOND = "requests of varying size", "requests past the largest size"
REQUESTS = {WITHIN: 48, BEYOND: 12}
CLEAR_LOSS = 0.9
"""So few single calls cannot tell a smaller loss from chance."""


class Workload:
    """One seeded sequence of requests for all candidates: sizes up to the timed ones, and then larger ones.

    The original is timed on each request once, beside the first candidate that reaches it. Its session keeps a plan
    for each shape, so a second timing would leave out a cost that every candidate pays.
    """

    def __init__(self, reference: Reference, part_seconds: float) -> None:
        """Each of the two parts ends after `part_seconds`."""
        self._reference, self._part_seconds, self._rng = reference, part_seconds, random.Random(0)
        tops = largest([case.shapes for case in reference.cases.timed], reference.groups)
        self._top = tops[-1]
        self._shapes = {
            name: [_draw(self._rng.choice(tops), reference.groups, self._rng, beyond=name == BEYOND) for _ in range(n)]
            for name, n in REQUESTS.items()
            if reference.groups or name == WITHIN
        }
        self._original_seconds: dict[tuple[str, int], float | None] = {}
        """By part and index. None for a size that the original rejects."""

    def measure(self, candidate: Load) -> list[Timing]:
        """Time a candidate that has been verified, and so has loaded its kernels, but has met no other request."""
        for load in (self._reference.baseline, candidate):  # A thread's first request creates its library handles.
            self._reference.device.native.time_request(load, self._reference.cases.timed[0].request)
        pairs_by_part = {name: self._measure_part(name, candidate) for name in self._shapes}
        return [_summarise(name, self._top, pairs) for name, pairs in pairs_by_part.items() if pairs]

    def _measure_part(self, name: str, candidate: Load) -> list[tuple[float, float]]:
        reference, pairs = self._reference, list[tuple[float, float]]()
        for index, shapes in enumerate(self._shapes[name]):
            request = reference.cases.request(reference.maker.feeds(shapes))
            if (name, index) not in self._original_seconds:
                self._original_seconds[name, index] = self._time_original(shapes, request)
            if (original_seconds := self._original_seconds[name, index]) is not None:
                pairs.append((original_seconds, self._time(candidate, shapes, request)))
            if len(pairs) >= 4 and sum(map(sum, pairs)) > self._part_seconds:
                break
        return pairs

    def _time_original(self, shapes: InputShapes, request: dict[str, Any]) -> float | None:
        try:
            return self._time(self._reference.baseline, shapes, request)
        except ChildError:
            return None

    def _time(self, load: Load, shapes: InputShapes, request: dict[str, Any]) -> float:
        native = self._reference.device.native
        native.open(load)
        # Verification has warmed up the candidate at these shapes, so the original gets a warm-up too.
        if any(case.shapes == shapes for case in self._reference.cases.kept):
            native.time_request(load, request)
        return native.time_request(load, request)


def loss(traffic: Sequence[Timing]) -> str | None:
    for timing in traffic:
        if timing.high < 1 or timing.speedup < CLEAR_LOSS:
            return f"it is slower on {timing.case} ({timing.speedup:.2f}x)"
    return None


def _draw(top: InputShapes, groups: Sequence[Group], rng: random.Random, *, beyond: bool) -> InputShapes:
    steps = {group: group.size(top) // group.step for group in groups}
    sizes = {group: rng.randint(min(most, 1), most) for group, most in steps.items()}
    if beyond:
        longest = max(steps, key=steps.__getitem__)
        sizes[longest] = steps[longest] + rng.randint(1, steps[longest] // 2 + 1)
    return resized(top, {group: size * group.step for group, size in sizes.items()})


def _summarise(name: str, shapes: InputShapes, pairs: Sequence[tuple[float, float]]) -> Timing:
    """By means, not medians: a stall at each new shape is what this race is for."""
    original_ms, ms = (1000 * statistics.mean(side) for side in zip(*pairs, strict=True))
    typical, speedup = summarise(name, shapes, pairs), original_ms / ms
    figures = {"original_ms": original_ms, "ms": ms, "slowest_ms": 1000 * max(ours for _, ours in pairs)}
    bounds = {"low": min(typical.low, speedup), "speedup": speedup, "high": max(typical.high, speedup)}
    return typical.model_copy(update=figures | bounds)
