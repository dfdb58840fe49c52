"""Decides whether a new entry is worse than the published one, which then stays."""

from fusions.precisions import FULL
from workflow.planning.interface import find_breaking_changes
from workflow.records.manifest import Entry, Result
from workflow.records.verdict import Attempt, Verdict
from workflow.report.standing import gain
from workflow.report.text import some, times
from workflow.spec.job import Job
from workflow.spec.trial import TrialSettings

PREVIOUS_STAYS = "the previous version stays published"
MIN_SLOWDOWN_RATIO = 1.02
"""Two speedups that differ by less than this ratio count as equal."""
DESCRIPTIONS = {
    "non-finite": "NaN or infinite on every typical input",
    "partly non-finite": "NaN or infinite on some typical inputs",
    "constant": "constant on every typical input",
}


def have_same_source(first: Result, second: Result) -> bool:
    """Whether the graph and weights are the same, by their versions in the store or by their content."""
    if first.source_digest and second.source_digest:
        return first.source_digest == second.source_digest
    versions = [[file.identity for file in (one.source.graph, *one.source.weights)] for one in (first, second)]
    return versions[0] == versions[1]


def find_source_regression(previous: Entry, new: Entry, allow_interface_change: bool) -> str | None:
    """Return why the source of `new` must not replace that of `previous`, or None if it may."""
    if have_same_source(previous, new):
        return None
    if outputs := _find_new_degenerate_outputs(previous.verdict, new.verdict):
        is_recorded = previous.verdict.degenerate_outputs is not None
        return (
            f"in the new source, {some(outputs)}, which "
            f"{'was not so' if is_recorded else 'is not recorded'} before, so {PREVIOUS_STAYS}; repair the source, "
            "or if that is intended, publish it with `rollback --original --force` and then `release` it"
        )
    if not allow_interface_change and (changes := find_breaking_changes(previous, new)):
        return (
            f"the new source would break the model's callers: {some(changes)}; {PREVIOUS_STAYS} until "
            "`run --allow-interface-change`"
        )
    return None


def find_speed_regression(previous: Entry, new: Entry, job: Job) -> str | None:
    """Return why `new`, from an incomplete search, must not replace the faster `previous`, or None if it may."""
    old_verdict, verdict = previous.verdict, new.verdict
    if verdict.is_complete or not old_verdict.winner or not have_same_source(previous, new):
        return None
    if not _satisfies_settings(old_verdict, job.trial) or _was_rejected(old_verdict, verdict):
        return None
    # A file from weaker verification may be wrong. It outlasts one failed run, and never a verified candidate.
    if previous.verification < new.verification and (verdict.winner or job.failed_before):
        return None
    if verdict.winner:
        is_slower = gain(old_verdict).speedup > MIN_SLOWDOWN_RATIO * gain(verdict).speedup
        if not is_slower or _was_timed(old_verdict, verdict):
            return None
    elif not verdict.interrupted and _was_timed(old_verdict, verdict):
        return None  # The previous winner has lost its speedup, on a machine that was not disturbed.
    cause = "a subprocess was killed or reached `timeout`"
    return (
        f"{cause if verdict.interrupted else 'the search reached `time_limit` or `limits.deadline`'}, and the best "
        f"result has a speedup of {times(gain(verdict).speedup)}; the published entry, with "
        f"{times(old_verdict.speedup)} for the same source, stays, and the next run tries again"
    )


def _find_new_degenerate_outputs(previous: Verdict, new: Verdict) -> list[str]:
    """An entry with no record of its degenerate outputs counts as having none."""
    before = previous.degenerate_outputs or {}
    old_names, new_names = ({port.name for port in verdict.gives} for verdict in (previous, new))
    removed_kinds = {before.get(name) for name in old_names - new_names}

    def is_regression(name: str, kind: str) -> bool:
        if name in new_names - old_names:  # Added, or else one of the removed outputs under a new name.
            return kind not in (removed_kinds or {"constant"})
        return before.get(name) not in (kind, "non-finite")

    outputs = (new.degenerate_outputs or {}).items()
    return [f"output `{name}` is {DESCRIPTIONS.get(kind, kind)}" for name, kind in outputs if is_regression(name, kind)]


def _satisfies_settings(verdict: Verdict, settings: TrialSettings) -> bool:
    """Whether `settings` allow the published winner of `verdict`, as far as its record shows."""
    assert verdict.winner
    recipe = verdict.winner.recipe
    fused = {name for name, count in verdict.counts.items() if count}
    tolerance = settings.tolerance.get(recipe.precision)
    return (
        (recipe.provider, recipe.runtime) == (settings.provider, settings.runtime)
        and recipe.precision in (FULL, *settings.precisions)
        and recipe.padding in ("any", settings.padding)
        and any(names is None or fused <= set(names) for names in settings.fusion_sets)
        and (tolerance is None or (verdict.error or 0) <= tolerance)
        and gain(verdict).speedup >= settings.min_speedup
    )


def _was_rejected(previous: Verdict, new: Verdict) -> bool:
    """Whether the new search built the previous winner again, and it failed verification."""
    return any(attempt.outcome in ("wrong", "not shown") for attempt in _get_winner_attempts(previous, new))


def _was_timed(previous: Verdict, new: Verdict) -> bool:
    """Whether the new search timed the previous winner's recipe, so that the old speedup is out of date."""
    assert previous.winner
    if new.winner and new.winner.name == previous.winner.name and new.winner.recipe != previous.winner.recipe:
        return False  # A mixed-precision search has one name for each of its results.
    return any(attempt.timings for attempt in _get_winner_attempts(previous, new))


def _get_winner_attempts(previous: Verdict, new: Verdict) -> list[Attempt]:
    """Return the attempts of `new` that have the name and provider options of the winner of `previous`."""
    assert previous.winner
    key = previous.winner.name, previous.run.provider_options if previous.run else {}
    return [attempt for attempt in new.entries if (attempt.name, attempt.provider_options) == key]
