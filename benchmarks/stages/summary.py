"""The summary of all calls so far, in Markdown. The headline comes last, where a terminal leaves it in view."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from benchmarks.race.score import ALL_PEERS, CALLED, ORIGINAL, OURS, PUBLISHED, Row, Score, best_peer
from benchmarks.stages.steps import Progress, Step

MOST_LISTED = 10


@dataclass(frozen=True)
class Findings:
    machine: dict[str, Any]
    runs: dict[str, dict[str, Any]]
    tests: dict[str, list[dict[str, Any]]]
    races: dict[str, dict[str, Any]]


def summarize(heading: str, findings: Findings, progress: Progress, steps: list[Step]) -> str:
    score = Score.of(findings.races)
    sections = [
        f"# {heading}",
        "; ".join(f"{name}: {value}" for name, value in findings.machine.items()),
        _table("zoofuse run", ["Model", "Status", "Speed-up", "Error through open_model", "Options"], _runs(findings)),
        _table("Tests", ["Step", "Passed", "Failed", "Skipped", "First failures"], _tests(findings, progress)),
        _table("Races", ["Model", "Original, ms", "Best peer", "Ours", "As published", "open_model"], _races(score)),
        _table("Traffic", ["Model", "Speed-up", "Median, ms", "Slowest, ms", "Original's slowest"], _traffic(score)),
        _table("Contestants", ["Name", "Races", "Mean", "Failed or wrong"], _contestants(score)),
        _table("Cost", ["Optimizer", "Models", "Mean seconds", "Most seconds", "Mean peak MiB"], _costs(progress)),
        _table("Failed steps", ["Step", "Why"], _failed_steps(progress, steps)),
        _table("Stages", ["Stage", "Done", "Failed", "Left", "Seconds", "Source"], _stages(progress, steps)),
        _table("Against the original at its defaults", ["", "Best peer of each", "Ours"], _headline(score, findings)),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _runs(findings: Findings) -> Iterator[list[object]]:
    for model, run in findings.runs.items():
        verdict = run.get("verdict") or {}
        status = f"failed: {run['failure']}" if run["failure"] else verdict["status"]
        if status == "original":
            status += f": {verdict['reason']}"
        options = (verdict.get("run") or {}).get("provider_options", {})
        listed = " ".join(f"{name}={value}" for name, value in options.items())
        yield [model, status[:200], _times(verdict.get("speedup")), _number(run.get("error"), ".1e"), listed]


def _tests(findings: Findings, progress: Progress) -> Iterator[list[object]]:
    ended = [name.removeprefix("tests.") for name in progress.ended if name.startswith("tests.")]
    for name in dict.fromkeys([*ended, *findings.tests]):
        tests = findings.tests.get(name, [])
        counts = Counter(test["outcome"] for test in tests)
        failed = [test["test"].rpartition("::")[2] for test in tests if test["outcome"] == "failed"]
        label = name if name in ended else f"{name} (unfinished)"
        yield [label, counts["passed"], counts["failed"], counts["skipped"], _some(failed)]


def _races(score: Score) -> Iterator[list[object]]:
    """A row for each model, with its sizes side by side."""
    models = defaultdict(list)
    for race, rows in score.races.items():
        peer, speedup = best_peer(rows)
        ours = [_result(rows[name]) if name in rows else "" for name in (OURS, PUBLISHED, CALLED)]
        models[race.partition("/")[0]].append([f"{rows[ORIGINAL]['ms']:.2f}", f"{_times(speedup)} {peer}", *ours])
    for model, sizes in models.items():
        yield [model, *(" / ".join(filter(None, column)) for column in zip(*sizes, strict=True))]


def _traffic(score: Score) -> Iterator[list[object]]:
    for model, row in score.traffic.items():
        times = [_number(row.get(key), ".1f") for key in ("median_ms", "slowest_ms", "original_slowest_ms")]
        yield [model, _result(row), *times]


def _contestants(score: Score) -> Iterator[list[object]]:
    for name in (*ALL_PEERS, OURS, PUBLISHED, CALLED):
        if entered := score.entered(name):
            yield [name, len(entered), _times(score.mean(name)), len(score.faults(name))]


def _costs(progress: Progress) -> Iterator[list[object]]:
    by_optimizer, peers_by_model = defaultdict(list), defaultdict(list)
    for name, outcome in progress.ended.items():
        if name.startswith("cost.") and not outcome["failure"]:
            _, optimizer, model = name.split(".", 2)
            by_optimizer[optimizer].append(outcome)
            if optimizer != OURS:
                peers_by_model[model].append(outcome)
    for outcomes in peers_by_model.values():
        best = {key: min(outcome[key] for outcome in outcomes) for key in ("seconds", "peak_mib")}
        by_optimizer["best peer of each model"].append(best)
    for optimizer, outcomes in by_optimizer.items():
        seconds, peaks = ([outcome[key] for outcome in outcomes] for key in ("seconds", "peak_mib"))
        means = f"{geometric_mean(seconds):.1f}", f"{geometric_mean(peaks):.0f}"
        yield [optimizer, len(outcomes), means[0], f"{max(seconds):.1f}", means[1]]


def _failed_steps(progress: Progress, steps: list[Step]) -> Iterator[list[object]]:
    for step in [step for step in steps if progress.failure(step)][:MOST_LISTED]:
        yield [step.name, str(progress.failure(step))[:300]]


def _stages(progress: Progress, steps: list[Step]) -> Iterator[list[object]]:
    for stage in dict.fromkeys(step.stage for step in steps):
        names = [step.name for step in steps if step.stage == stage]
        ended = [progress.ended[name] for name in names if name in progress.ended]
        failed, seconds = sum(bool(outcome["failure"]) for outcome in ended), sum(end["seconds"] for end in ended)
        sources = " ".join(sorted({outcome["source"] for outcome in ended}))
        yield [stage, len(ended) - failed, failed, len(names) - len(ended), f"{seconds:.0f}", sources]


def _headline(score: Score, findings: Findings) -> Iterator[list[object]]:
    if not score.races:
        return
    peers, (lead, race) = _times(score.mean_of_best_peers()), score.smallest_lead()
    yield ["Models raced", len(findings.races), len(findings.races)]
    worst = f"at worst {lead:.2f} of its best peer, on {race}"
    yield ["The same provider options for all", peers, f"{_times(score.mean(OURS))}; {worst}"]
    yield ["As published", peers, _times(score.mean(PUBLISHED))]
    if score.traffic:
        slowest = score.slowest_request()
        note = f"; the slowest took {slowest[0]:.1f} ms, on {slowest[1]}" if slowest else ""
        label = f"Requests of random batch and length through open_model, {len(score.traffic)} text encoders"
        yield [label, "", _times(score.mean_on_traffic()) + note]
    of_peers = ", ".join(f"{peer} {len(score.faults(peer))}" for peer in ALL_PEERS if score.entered(peer))
    faults = score.our_faults() + [f"{model}/run" for model, run in findings.runs.items() if run["failure"]]
    yield ["Failed or wrong", of_peers, f"{len(faults)}: {_some(faults)}" if faults else 0]
    verdicts = [run.get("verdict") or {} for run in findings.runs.values()]
    yield ["Published as the original", "", sum(verdict.get("status") == "original" for verdict in verdicts)]


def _result(row: Row) -> str:
    return "FAILED" if "failed" in row else _times(row["speedup"]) + ("" if row["right"] else " WRONG")


def _times(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}x"


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_LISTED]) + (", ..." if len(names) > MOST_LISTED else "")


def _table(title: str, header: list[str], rows: Iterable[list[object]]) -> str:
    """Nothing if there are no rows."""
    cells = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in rows]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *cells)]
    return "\n".join([f"## {title}", "", *lines]) if cells else ""
