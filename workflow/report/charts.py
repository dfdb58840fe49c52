"""Where things go in the report's charts. The page's template draws them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workflow.records.verdict import Verdict
from workflow.report.story import attempt_name
from workflow.report.text import small, times

ROUND_SPEEDUPS = (1, 2, 4, 8, 16, 32, 64, 128, 1024, 0.5, 0.25, 1.5, 3, 6, 12, 1.25, 0.8)
"""The roundest first."""
TICK_ROOM = 22
"""The least distance between two labels, in percent of the axis."""
LEFT, RIGHT, TOP, BOTTOM = 72, 330, 14, 140
"""The scatter plot's frame. An error of 0 has a column to its left, and what was never timed a row below it."""
NO_ERROR, UNTIMED, LABEL_SIZE = 54, 162, 11


@dataclass(frozen=True)
class Axis:
    """Of speed-ups. Logarithmic, so that equal ratios take equal room."""

    first: float
    last: float

    @classmethod
    def around(cls, speedups: Iterable[float]) -> "Axis":
        values = [1, 1.25, *speedups]
        low, high = min(values), max(values)
        first = max((tick for tick in ROUND_SPEEDUPS if tick <= low), default=min(ROUND_SPEEDUPS))
        last = min((tick for tick in ROUND_SPEEDUPS if tick >= high), default=max(ROUND_SPEEDUPS))
        return cls(first, last)

    @property
    def ticks(self) -> list[float]:
        chosen: list[float] = []
        for tick in (1, self.last, self.first, *ROUND_SPEEDUPS):
            if self.first <= tick <= self.last and all(abs(self(tick) - self(other)) >= TICK_ROOM for other in chosen):
                chosen.append(tick)
        return sorted(chosen)

    def __call__(self, speedup: float) -> float:
        """The position, in percent of the length."""
        first, last = self.first, self.last
        return round(100 * math.log(min(max(speedup, first), last) / first, last / first), 1)


class Point(NamedTuple):
    x: int
    y: int
    number: int
    """Its row in the table of candidates."""
    label_x: int | None
    """None where it is too crowded for a label."""
    outcome: str
    title: str


class Scatter(NamedTuple):
    points: list[Point]
    errors: list[tuple[int, str]]
    speedups: list[tuple[int, str]]
    """The ticks of each axis: their places and labels."""


def scatter(verdict: Verdict) -> Scatter | None:
    """Each candidate's speed against its error."""
    shown = [
        (number, entry, entry.error)
        for number, entry in enumerate(verdict.entries, 1)
        if entry.error is not None and math.isfinite(entry.error)
    ]
    if not shown:
        return None
    exponents = [math.log10(error) for *_, error in shown if error > 0] or [-6.5]
    least, most = math.floor(min(exponents)), math.floor(max(exponents)) + 1
    axis = Axis.around(entry.speedup for _, entry, _ in shown if entry.speedup)

    def across(exponent: float) -> int:
        return round(LEFT + 12 + (RIGHT - LEFT - 12) * (exponent - least) / (most - least))

    def up(speedup: float) -> int:
        return round(BOTTOM - (BOTTOM - TOP) * axis(speedup) / 100)

    points: list[Point] = []
    places = [
        (across(math.log10(error)) if error > 0 else NO_ERROR, up(entry.speedup) if entry.speedup else UNTIMED)
        for _, entry, error in shown
    ]
    taken = list(places)
    for (number, entry, error), (x, y) in zip(shown, places, strict=True):
        label_x = _free_place(x, y, taken)
        taken += [(label_x, y)] if label_x else []
        title = f"{attempt_name(entry)}: {entry.outcome}, {times(entry.speedup)}, error {small(error)}"
        points.append(Point(x, y, number, label_x, entry.outcome, title))
    points.sort(key=lambda point: point.outcome == "won")  # Drawn last, so that no other hides it.
    decades = range(least, most + 1, math.ceil((most - least) / 5))
    return Scatter(
        points,
        errors=[(NO_ERROR, "0"), *((across(power), f"1e{power}" if power else "1") for power in decades)],
        speedups=[(up(tick), f"{tick:g}x") for tick in axis.ticks],
    )


def _free_place(x: int, y: int, taken: Sequence[tuple[int, int]]) -> int | None:
    near = [other_x for other_x, other_y in taken if abs(other_y - y) < LABEL_SIZE - 1]
    beside = (x + steps * LABEL_SIZE for steps in (1, -1, 2, -2, 3, -3))
    free = (place for place in beside if all(abs(place - other) >= LABEL_SIZE for other in near))
    return next((place for place in free if NO_ERROR <= place <= RIGHT + LABEL_SIZE), None)
