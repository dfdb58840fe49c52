"""Picks what to publish from what has been measured. It runs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from workflow.spec.trial import Candidate, TrialSettings
from workflow.trial.measure.race import NOISE, objection, overall
from workflow.trial.measure.traffic import loss
from workflow.trial.search.evaluate import Measurement


@dataclass(frozen=True)
class Selection:
    status: Literal["optimized", "original", "failed"]
    reason: str
    best: Measurement
    """The winner, or else what came closest."""
    lasting: bool = True


def select(history: Sequence[Measurement], settings: TrialSettings, *, original_loads: bool) -> Selection:
    """If users cannot load the original, it is no fallback, and anything right beats it."""
    right = [tried for tried in history if tried.finding.right]
    eligible = [tried for tried in right if not unmet(tried.candidate, settings)]
    if passing := [tried for tried in eligible if not (original_loads and too_slow(tried, settings))]:
        return _announce(get_fastest(passing))
    if cramped := next(
        (tried for tried in history if tried.finding.lacked_memory and not tried.proposal.options), None
    ):
        return Selection("failed", f"{cramped.candidate.name}: {cramped.finding.reason}", cramped, lasting=False)
    if eligible:
        best = _most_promising(eligible)
        reason = f"the best right candidate, {best.candidate.name}, is no faster: {too_slow(best, settings)}"
        return Selection("original", reason, best)
    if right:
        return Selection("failed", unmet((best := get_fastest(right)).candidate, settings), best)
    best = next((tried for tried in history if tried.finding.outcome == "not shown"), history[0])
    claim = "no candidate is shown to be right" if best.finding.outcome == "not shown" else "no candidate is right"
    can_fall_back = original_loads and not any(settings.require.values())
    return Selection(
        "original" if can_fall_back else "failed", f"{claim} ({best.candidate.name}: {best.finding.reason})", best
    )


def next_to_finish(history: Sequence[Measurement], settings: TrialSettings) -> tuple[int, float] | None:
    """The place of the most promising unfinished race that may change the winner, and the speed-up that it needs."""
    eligible = [tried for tried in history if tried.finding.right and not unmet(tried.candidate, settings)]
    passing = [tried for tried in eligible if not too_slow(tried, settings)]
    leader = get_fastest(passing) if passing else None
    if leader and leader.unfinished:  # what is published is never cut short
        return history.index(leader), 0.0
    to_beat = NOISE * _score(leader, "middle") if leader else 0.0
    unfinished = [tried for tried in eligible if tried.unfinished]
    for tried in unfinished:
        if leader and _goes_before(tried, leader) and _score(tried, "high") > _score(leader, "low"):
            return history.index(tried), 0.0
    if not (waiting := [tried for tried in unfinished if _score(tried, "high") > to_beat]):
        return None
    chosen = _most_promising(waiting)
    return history.index(chosen), 0.0 if chosen.traffic else to_beat  # warm runs are only half of such a score


def beaten(tried: Measurement, settings: TrialSettings) -> str:
    """Why a right candidate did not win."""
    too_little = None if tried.unfinished else too_slow(tried, settings)
    return unmet(tried.candidate, settings) or too_little or "it is not clearly faster than the winner"


def unmet(candidate: Candidate, settings: TrialSettings) -> str:
    counts = candidate.report.counts
    short = [(name, least) for name, least in settings.require.items() if counts.get(name, 0) < least]
    return "; ".join(f"`require` asks for {least} {name}, but {counts.get(name, 0)} fused" for name, least in short)


def too_slow(tried: Measurement, settings: TrialSettings) -> str | None:
    return objection(tried.timings, settings.min_speedup) or (loss(tried.traffic) if settings.min_speedup else None)


def _announce(winner: Measurement) -> Selection:
    reason = f"{winner.proposal} is right, and runs at {overall(winner.timings).middle:.2f}x"
    return Selection("optimized", "; ".join([reason, *winner.finding.allowances]), winner)


def get_fastest(history: Sequence[Measurement]) -> Measurement:
    """An earlier entry is a first choice or has fewer options, so it keeps its place unless clearly beaten."""
    if all(loss(tried.traffic) for tried in history):  # no warm speed makes up for that
        return max(history, key=lambda tried: overall(tried.traffic).middle)
    best, *others = [tried for tried in history if not loss(tried.traffic)]
    for tried in others:
        if _goes_before(tried, best):
            best = best if _score(best, "low") > _score(tried, "middle") else tried
        elif _score(tried, "low") > _score(best, "middle"):
            best = tried
    return best


def _goes_before(tried: Measurement, other: Measurement) -> bool:
    """A calibrated mix comes late, but is its precision's first choice: it is smaller, and leaves a margin."""
    own, others = tried.candidate.recipe, other.candidate.recipe
    return own.precision == others.precision and own.schemes is not None and others.schemes is None


def _most_promising(history: Sequence[Measurement]) -> Measurement:
    return max(history, key=lambda tried: _score(tried, "middle"))


def _score(tried: Measurement, which: str) -> float:
    """Warm runs and varied traffic count alike."""
    return geometric_mean(getattr(overall(timings), which) for timings in (tried.timings, tried.traffic[:1]) if timings)
