"""Tables for the terminal. Whatever comes from users is printed as text, never read as markup or control codes."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

import rich.table
from rich.console import Console
from rich.text import Text

from workflow.records.manifest import Manifest
from workflow.records.summary import Summary
from workflow.records.verdict import Verdict
from workflow.report.brief import brief, left_out
from workflow.report.standing import Standing, standings
from workflow.report.story import footprint, hints, measure, pace, precision, story
from workflow.report.text import NOTHING, Table, clipped, fired, format_job, printable, small, times

HEADERS = ("Model", "Target", "Status", "Fused", "Error", "Speed-up", "Measure", "Size", "Memory")
DISPENSABLE = ("Fused", "Memory", "Size", "Measure")
"""The columns that give way on a narrow terminal, in this order."""
MOST_UNCHANGED = 20
MOST_ROWS, MOST_FAILURES, MOST_FUSIONS, MOST_LOG_LINES, REASON_WIDTH = 25, 5, 1, 6, 240
CUT_SHORT = "its search was cut short by `time_limit` or `limits.deadline`, so a faster candidate may exist"
STYLES = {"failed": "bold red", "wrong": "red", "broken": "red", "optimized": "green", "won": "green"}


def print_line(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return
    if sys.stdout.isatty():
        columns = [rich.table.Column(header, overflow="fold") for header in headers or [""] * len(cells[0])]
        table = rich.table.Table(*columns, box=None, pad_edge=False, show_header=bool(headers))
        for row in cells:
            table.add_row(*(Text(cell, STYLES.get(cell, "")) for cell in row))
        Console().print(table)
        return
    # In a log or a pipe, a row stays on one line, where grep can find it.
    lines = [[cell.replace("\n", " ") for cell in row] for row in (headers, *cells) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def print_outcomes(summary: Summary) -> None:
    """The end of a run."""
    tally = Counter(job.status for job in summary.jobs)
    jobs = [job for job in summary.jobs if job.status != "unchanged" or tally["unchanged"] <= MOST_UNCHANGED]
    fusions = MOST_FUSIONS if sys.stdout.isatty() else None
    _print_models([(job.model, job.target, job.status, *_results(job.verdict, fusions)) for job in jobs])
    notes = [f"{format_job(model, target)}: removed" for model, target in summary.removed]
    notes += [f"{format_job(model, target)}: its source is gone" for model, target in summary.missing[:MOST_ROWS]]
    for status in ("original", "failed"):
        notes += [
            f"{format_job(job.model, job.target)}: {status}: {job.reason}" for job in jobs if job.status == status
        ]
    for job in (job for job in jobs if job.verdict and job.status in ("optimized", "original")):
        notes += [f"{format_job(job.model, job.target)}: {caveat}" for caveat in _caveats(job.verdict)]
    notes += [f"{format_job(job.model, job.target)}: {CUT_SHORT}" for job in jobs if job.timed_out and job.verdict]
    if jobs:
        print_line()
    for note in (*notes, *summary.warnings, *summary.problems):
        print_line(note)
    state = f"The current manifest is {summary.manifest}." if summary.manifest else "Nothing is published."
    timeouts = f" ({count:,} timed out)" if (count := sum(job.timed_out for job in summary.jobs)) else ""
    print_line(f"{_tally(tally)}{timeouts} in {summary.seconds:.1f} s. {state}", "bold")


def print_manifest(manifest: Manifest, detail: bool = False) -> None:
    """The tally, the failures, and then the models. Without `detail`, as many as fit a screen."""
    found = standings(manifest)
    made = f"made by {manifest.command} on {manifest.created:%Y-%m-%d at %H:%M %Z}"
    print_line(f"{_tally(Counter(one.status for one in found))} in manifest {manifest.id}, {made}.", "bold")
    failed = [one for one in found if one.failure]
    for one in failed if detail else failed[:MOST_FAILURES]:
        reason = one.reason if detail else clipped(one.reason, REASON_WIDTH)
        print_line(f"{format_job(one.model, one.target)}: failed: {reason}")
    print_line()
    found.sort(key=lambda one: (not one.failure, not one.held))
    shown, fusions = (found, None) if detail else (found[:MOST_ROWS], MOST_FUSIONS)
    _print_models([(one.model, one.target, one.label, *_results(one.verdict, fusions)) for one in shown], detail)
    if rest := len(found) - len(shown):
        print_line(f"and {rest:,} more. `--detail` lists them all, and a model's name or a pattern picks some.")


def print_standing(one: Standing, detail: bool = False) -> None:
    """The outcome first. Without `detail`, it fits a screen."""
    print_line(f"{format_job(one.model, one.target)}: {one.label}{'' if one.failure else _gain(one.verdict)}", "bold")
    print_line(one.reason if detail else clipped(one.reason, REASON_WIDTH))
    if one.failure:
        stays = f"The earlier entry stays published: {one.verdict.status}{_gain(one.verdict)}" if one.verdict else None
        print_line(stays or "Nothing is published for it.", "bold")
    if one.held:
        print_line("No run changes it until `zoofuse release`.")
    verdict = one.failure.verdict if one.failure else one.verdict
    if verdict:
        _print_tables(story(verdict) if detail else brief(verdict))
    log = one.failure.log if one.failure else ()
    lines = log if detail else [clipped(line, REASON_WIDTH) for line in log[-MOST_LOG_LINES:]]
    _print_tables([Table("The end of its workers' log", (), [(line,) for line in lines])] if lines else [])
    if detail and one.failure and one.verdict:
        print_line("\nThe earlier entry", "bold")
        print_story(one.verdict)
    if not detail:
        more = left_out(verdict) if verdict else []
        print_line(f"\n`--detail` gives it all{', with ' if more else ''}{', '.join(more)}.", "dim")


def print_story(verdict: Verdict, *, with_advice: bool = True) -> None:
    _print_tables(table for table in story(verdict) if with_advice or table != hints(verdict))


def _print_models(rows: Sequence[Sequence[str]], detail: bool = False) -> None:
    columns = {name: cells for name, *cells in zip(HEADERS, *rows, strict=True) if set(cells) != {NOTHING}}
    for name in DISPENSABLE if sys.stdout.isatty() and not detail else ():
        if sum(max(map(len, (header, *cells))) + 2 for header, cells in columns.items()) - 2 > Console().width:
            columns.pop(name, None)
    print_table(list(columns), zip(*columns.values(), strict=True))


def _print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        print_line(f"\n{table.title}" if table.title else "", "bold underline")
        print_table(table.headers, table.rows)


def _gain(verdict: Verdict | None) -> str:
    return f", {times(verdict.speedup)} in {precision(verdict)}" if verdict and verdict.status == "optimized" else ""


def _caveats(verdict: Verdict | None) -> list[str]:
    """What a user should hear of at once, though the model is published."""
    if verdict is None:
        return []
    faulty = {fault.fusion: fault for fault in verdict.faults}.values()
    faults = [f"the fusion {fault.fusion} failed at {fault.at or 'import'}: {fault.error}" for fault in faulty]
    interruption = ["a subprocess was killed or reached `timeout`"] if verdict.interrupted else []
    return [*interruption, *faults, *verdict.allowances, *verdict.notes[:3]]


def _results(verdict: Verdict | None, most_fusions: int | None = None) -> tuple[str, ...]:
    if verdict is None or verdict.status != "optimized":
        return (NOTHING,) * 6
    commonest = (+Counter(verdict.counts)).most_common()
    fused = fired(dict(commonest[:most_fusions])) + (", ..." if most_fusions and commonest[most_fusions:] else "")
    speed = ", ".join(filter(None, (times(verdict.speedup), pace(verdict))))
    what = f"{precision(verdict)}: {fused}" if commonest else precision(verdict)
    return what, small(verdict.error), speed, measure(verdict), *footprint(verdict)


def _tally(statuses: Counter) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in sorted(statuses.items())) or "No models"
