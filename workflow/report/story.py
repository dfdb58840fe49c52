"""One model's story as tables of text, which `show` prints and the report embeds."""

from collections import Counter, defaultdict

from pydantic import ByteSize

from workflow.records.verdict import Attempt, Change, Score, Timing, Verdict
from workflow.report.advice import advice, fastest_right
from workflow.report.text import NOTHING, Table, fired, settings, small, some, times

INPUTS = {"samples": "your samples", "generated": "made-up inputs"}


def story(verdict: Verdict) -> list[Table]:
    chapters = (facts, hints, timings, candidates, _faults, _culprits, _declined)
    return [table for chapter in chapters if (table := chapter(verdict)).rows]


def precision(verdict: Verdict | None) -> str:
    return verdict.winner.recipe.precision if verdict and verdict.winner else NOTHING


def measure(verdict: Verdict) -> str:
    """The first of the task's measures."""
    return _score(verdict.scores[0]) if verdict.scores else NOTHING


def footprint(verdict: Verdict) -> tuple[str, str]:
    """The size and the memory of what is published."""
    size, memory = (_in_bytes(change.after) if change else NOTHING for change in (verdict.size, verdict.memory))
    return size, memory


def pace(verdict: Verdict) -> str:
    return f"{verdict.tokens_per_second.after:,.1f} tokens/s" if verdict.tokens_per_second else ""


def in_brief(verdict: Verdict) -> str:
    size, memory = footprint(verdict)
    parts = [(measure(verdict), ""), (pace(verdict), ""), (size, " on disk"), (memory, " in memory")]
    return ", ".join(figure + words for figure, words in parts if figure not in ("", NOTHING))


def _score(score: Score) -> str:
    return f"{score.measure} {score.value:.5g}" if score.value > 0.99 else f"{score.measure} {score.value:.3g}"


def _score_in_full(score: Score) -> str:
    limits = {"at least": score.least, "at most": score.most}
    allowed = ", ".join(f"{side} {limit:.4g}" for side, limit in limits.items() if limit is not None)
    return _score(score) + (f" for {score.output}" if score.output else "") + (f" ({allowed})" if allowed else "")


def _tokens(change: Change | None) -> str | None:
    return f"{change.after:,.1f}, from {change.before:,.1f}" if change else None


def _bytes(change: Change | None) -> str | None:
    return f"{_in_bytes(change.after)}, from {_in_bytes(change.before)}" if change else None


def _in_bytes(count: float) -> str:
    return ByteSize(count).human_readable(separator=" ")


def facts(verdict: Verdict) -> Table:
    options = verdict.run.provider_options if verdict.run else {}
    known = {
        "Fused" if verdict.winner else "Fused, but not published": fired(verdict.counts),
        "Precision": precision(verdict),
        "Layers by scheme": _schemes(verdict),
        "Speed-up": times(verdict.speedup),
        "Tokens a second": _tokens(verdict.tokens_per_second),
        "Measure": ";\n".join(map(_score_in_full, verdict.scores)),
        "Size": _bytes(verdict.size),
        "Memory": _bytes(verdict.memory),
        "Run options": settings(options),
        "Through open_model": _through_open_model(verdict),
        "Speed-up without them": times(verdict.plain_speedup) if options else None,
        "Speed-up with no fusion": times(verdict.unfused_speedup),
        "Error": small(verdict.error),
        "Tolerance": small(verdict.tolerance),
        "Excused": "\n".join(verdict.allowances),
        "Checked on": INPUTS.get(verdict.inputs or ""),
        "Cases": "; ".join(verdict.cases),
        "Notes": "\n".join(verdict.notes),
        "Promise": "callers pad on the right" if verdict.padding == "right" else None,
        "Clamped to fit fp16": some(verdict.winner.report.clamped) if verdict.winner else None,
        "Verified with": _runtime(verdict),
        "Device": verdict.device + (f", threads={verdict.threads}" if verdict.threads else ""),
        "Versions": settings(verdict.versions),
    }
    return Table("", (), [(name, value) for name, value in known.items() if value and value != NOTHING])


def _runtime(verdict: Verdict) -> str | None:
    version = verdict.versions.get("onnxruntime")
    return version and f"onnxruntime {version}"


def _schemes(verdict: Verdict) -> str:
    schemes = verdict.winner.recipe.schemes if verdict.winner else None
    return fired(dict(Counter(scheme for _, scheme in schemes or ()).most_common()))


def _through_open_model(verdict: Verdict) -> str | None:
    if not verdict.traffic:
        return None
    traffic = verdict.traffic[0]
    return f"{times(traffic.speedup)} on {traffic.case}, copies included; the slowest took {traffic.slowest_ms:.3g} ms"


def _faults(verdict: Verdict) -> Table:
    rows = [(fault.fusion, fault.at, fault.error) for fault in verdict.faults]
    return Table("Left out: the fusion failed (`show --json` has the traceback)", ("Fusion", "Where", "Error"), rows)


def _culprits(verdict: Verdict) -> Table:
    rows = [(found.candidate, found.action, found.fusion, found.id, found.reason) for found in verdict.culprits]
    return Table("Undone to make a candidate right", ("Candidate", "Action", "What", "Where", "Why"), rows)


def hints(verdict: Verdict) -> Table:
    return Table("To make it faster", (), [(hint,) for hint in advice(verdict)])


def attempt_name(entry: Attempt) -> str:
    return f"{entry.name} {settings(entry.provider_options)}{', padded' if entry.padded else ''}".strip()


def candidates(verdict: Verdict) -> Table:
    rows = [
        (
            attempt_name(entry),
            entry.outcome,
            times(entry.speedup),
            small(entry.error),
            small(entry.tolerance),
            entry.reason,
        )
        for entry in verdict.entries
    ]
    return Table("Candidates", ("Candidate", "Outcome", "Speed-up", "Error", "Tolerance", "Why"), rows)


def timings(verdict: Verdict, names: bool = True) -> Table:
    """Of the winner. Where there is none, of the original beside what came closest."""
    closest = None if verdict.timings else fastest_right(verdict)
    timed = closest or verdict
    rows = [
        (
            timing.case if timing in timed.traffic else _sizes(timing, names),
            f"{timing.original_ms:.4g} ms",
            f"{timing.ms:.4g} ms",
            times(timing.speedup),
            f"{times(timing.low)} to {times(timing.high)}",
            str(timing.rounds),
        )
        for timing in timed.timings + timed.traffic
    ]
    title = f"Timings beside {attempt_name(closest)}, which is not published" if closest else "Timings"
    return Table(title, ("Inputs", "Before", "After", "Speed-up", "99% interval", "Rounds"), rows)


def _sizes(timing: Timing, names: bool) -> str:
    sizes = (f"{name} {list(shape)}" if names else str(list(shape)) for name, shape in timing.shapes.items())
    return some(dict.fromkeys(sizes)) or timing.case


def _declined(verdict: Verdict) -> Table:
    places = defaultdict(list)
    for declined in verdict.declined:
        places[declined.fusion, declined.reason].append(declined.at)
    rows = [(fusion, str(len(at)), reason, some(at)) for (fusion, reason), at in sorted(places.items())]
    return Table("Nearly fused", ("Fusion", "Times", "Why not", "Where"), rows)


def operators(verdict: Verdict) -> Table:
    report = verdict.winner.report if verdict.winner else None
    before, after = (report.operators_before, report.operators_after) if report else ({}, {})
    counts = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted(before | after)]
    total = [("All", sum(before.values()), sum(after.values()))] if counts else []
    counts.sort(key=lambda row: (row[1] > 0, row[2] - row[1]))  # The new operators, then those that shrank most.
    rows = [(name, str(old), str(new)) for name, old, new in total + counts]
    return Table("Operators", ("Operator", "Before", "After"), rows)
