"""Times a contestant against the original in alternating rounds, and says whether it is faster by enough."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from workflow.spec.trial import Timing, TrialSettings
from workflow.trial.device import Device
from workflow.trial.inputs.cases import Case, InputShapes
from workflow.trial.load import Load

NOISE = 1.02
"""Two sessions of one file differ by up to this much, however long they are timed: their memory lies differently."""
RISK = 0.01
FEWEST_ROUNDS = 8
"""The fewest that bound a median with a risk of 1%."""
FUTILE_AFTER = 0.3
"""A contestant that is still short of `min_speedup` after this share of the time is unlikely to be proven past it."""
FIRST_ROUNDS, MOST_ROUNDS = 12, 192
HEAT_ROUNDS = 3
"""What a shape gets at first, if FIRST_ROUNDS would take more than its part of HEAT_SHARE."""
HEAT_SHARE, STEP_SHARE = 0.1, 0.25
"""Of a race's time: for its first rounds, and at most between two looks at the result."""


class Speedup(NamedTuple):
    low: float
    middle: float
    high: float


class Race:
    """It starts with a heat, which decides a clear case, and is finished only if its result may still matter."""

    def __init__(
        self, device: Device, original: Load, contestant: Load, cases: Sequence[Case], settings: TrialSettings
    ) -> None:
        self._device, self._loads, self._cases, self._settings = device, (original, contestant), cases, settings
        self._rounds: list[list[tuple[float, float]]] = [[] for _ in cases]
        self._spent = 0.0
        """The share of its time."""

    def heat(self) -> tuple[Timing, ...]:
        self._warm_up()
        for shape in range(len(self._cases)):
            self._time(shape, FIRST_ROUNDS, HEAT_SHARE)
        while min(map(len, self._rounds)) < HEAT_ROUNDS and not self._is_slower_somewhere():
            self._one_more_round()
        return self._timings()

    def finish(self, to_beat: float = 0.0) -> tuple[Timing, ...]:
        """`to_beat` is a speed-up below which the contestant is of no use. It never makes a win come sooner."""
        self._warm_up()
        while not self.is_over(to_beat):
            counts = list(map(len, self._rounds))
            if min(counts) < FEWEST_ROUNDS:
                self._one_more_round()
            elif (count := counts[shape := self._most_telling()]) < FIRST_ROUNDS:
                self._time(shape, FIRST_ROUNDS - count, math.inf)  # no fewer let its interval leave out an extreme
            else:  # The rounds double between looks: looking after each one would give chance too many tries.
                self._time(shape, min(count, MOST_ROUNDS - count), STEP_SHARE)
        return self._timings()

    def is_over(self, to_beat: float = 0.0) -> bool:
        timings, min_speedup = self._timings(), self._settings.min_speedup
        fewest = min(timing.rounds for timing in timings)
        low, speedup, high = overall(timings)
        if min_speedup == 0:
            return fewest >= FEWEST_ROUNDS or self._spent >= 1
        if self._is_slower_somewhere():
            return True
        bar = max(min_speedup, NOISE)
        is_futile = speedup < max(bar, to_beat) and self._spent >= FUTILE_AFTER
        if fewest < FEWEST_ROUNDS:  # only a likely winner gets the rounds that could prove it
            return is_futile
        may_yet_lead = low <= to_beat / NOISE and to_beat < speedup and self._spent < FUTILE_AFTER
        won = low > bar and all(timing.low > 1 / NOISE for timing in timings) and not may_yet_lead
        lost = high < max(bar, to_beat)
        return won or lost or is_futile or self._spent >= 1 or fewest >= MOST_ROUNDS

    def _is_slower_somewhere(self) -> bool:
        """Surely so, which no gain at another shape makes up for."""
        proven = (timing for timing in self._timings() if timing.rounds >= FEWEST_ROUNDS)
        return self._settings.min_speedup > 0 and any(timing.high < 1 for timing in proven)

    def _one_more_round(self) -> None:
        """At a shape that has too few to prove anything. The quick ones come first, since they may end the race."""
        short = [shape for shape, rounds in enumerate(self._rounds) if len(rounds) < FEWEST_ROUNDS]
        self._time(min(short, key=self._seconds), 1, math.inf)

    def _seconds(self, shape: int) -> float:
        return sum(map(sum, self._rounds[shape]))

    def _most_telling(self) -> int:
        """The shape whose interval is the widest for the time that its rounds have taken."""
        worth = {
            shape: math.log(timing.high / timing.low) / self._seconds(shape)
            for shape, timing in enumerate(self._timings())
            if timing.rounds < MOST_ROUNDS
        }
        return max(worth, key=worth.__getitem__)

    def _warm_up(self) -> None:
        for case in self._cases:
            for load in self._loads:
                self._device.native.prepare_timing(load, case.name, case.request)

    def _time(self, shape: int, rounds: int, share: float) -> None:
        start, budget = time.monotonic(), self._settings.race_seconds
        limit = share * budget / len(self._cases)
        self._rounds[shape] += self._device.native.time_rounds(self._loads, self._cases[shape].name, rounds, limit)
        self._spent += (time.monotonic() - start) / budget

    def _timings(self) -> tuple[Timing, ...]:
        pairs = zip(self._cases, self._rounds, strict=True)
        return tuple(summarise(case.name, case.shapes, rounds) for case, rounds in pairs)


def summarise(name: str, shapes: InputShapes, rounds: Sequence[tuple[float, float]]) -> Timing:
    ratios = sorted(original / contestant for original, contestant in rounds)
    outside = _outside(len(ratios))
    original_ms, ms = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    return Timing(
        case=name,
        shapes=shapes,
        original_ms=original_ms,
        ms=ms,
        speedup=statistics.median(ratios),
        low=ratios[outside],
        high=ratios[-1 - outside],
        rounds=len(ratios),
    )


def overall(timings: Sequence[Timing]) -> Speedup:
    """The speed-up over all shapes, as geometric means."""
    return Speedup(*map(statistics.geometric_mean, zip(*((t.low, t.speedup, t.high) for t in timings), strict=True)))


def objection(timings: Sequence[Timing], min_speedup: float) -> str | None:
    """Why these timings are not faster by enough."""
    if min_speedup == 0:
        return None
    low, speedup, high = overall(timings)
    if speedup < min_speedup:
        return f"{math.floor(1000 * speedup) / 1000:.3f}x is below min_speedup {min_speedup:g}"
    if slower := [timing for timing in timings if timing.high < 1 or timing.speedup < 1 / NOISE]:
        return f"it is slower on `{slower[0].case}` ({slower[0].speedup:.2f}x)"
    if low <= NOISE or any(timing.rounds < FEWEST_ROUNDS for timing in timings):
        return f"{speedup:.2f}x is within the noise ({low:.2f}x to {high:.2f}x)"
    return None


def _outside(count: int) -> int:
    """How many of the sorted ratios may lie beyond each end of the median's interval, by the sign test.

    It assumes nothing about the distribution, and timings have long tails.
    """
    tail, outside = 1, 0
    while (tail := tail + math.comb(count, outside + 1)) / 2**count <= RISK / 2:
        outside += 1
    return outside
