"""Shows what a run is doing: a table of its jobs on a terminal, and plain lines in a log file."""

import time
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from workflow.records.summary import Activity, Outcome
from workflow.report.text import counted, format_job, printable

QUIET_SECONDS = 3
"""A job that ends sooner gets only its outcome's line."""
REMINDER_SECONDS = 60
MOST_ROWS = 12


class Display:
    def __init__(self, jobs: int) -> None:
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._jobs, self._done = jobs, 0
        self._said: dict[tuple[str, str], tuple[str, float]] = {}

    def __enter__(self) -> "Display":
        if self._jobs:
            self._console.print(f"{counted(self._jobs, 'job')} to do")
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def ended(self, outcome: Outcome) -> None:
        self._done += 1
        self._said.pop((outcome.model, outcome.target), None)
        cause = f": {outcome.reason}" if outcome.status == "failed" else ""
        place = f"[{self._done}/{self._jobs}]"
        self._console.print(printable(f"{place} {format_job(outcome.model, outcome.target)}: {outcome.status}{cause}"))

    def working(self, activities: Sequence[Activity]) -> None:
        if self._console.is_terminal:
            self._live.update(self._table(activities), refresh=True)
            return
        for job in (job for job in activities if job.seconds > QUIET_SECONDS):
            slot, now = (job.model, job.target), time.monotonic()
            doing, when = self._said.get(slot, ("", now))
            if doing != job.doing or now > when + REMINDER_SECONDS:
                self._said[slot] = job.doing, now
                line = f"{format_job(job.model, job.target)}, {_clock(job.seconds)}: {job.stage}: {job.doing}"
                self._console.print(printable(line))

    def _table(self, activities: Sequence[Activity]) -> Table:
        table = Table.grid(padding=(0, 2))
        for _ in range(4):
            table.add_column(no_wrap=True)
        for job in activities[:MOST_ROWS]:
            cells = _clock(job.seconds), format_job(job.model, job.target), job.stage, job.doing
            table.add_row(*(Text(printable(cell)) for cell in cells))
        table.add_row("", f"{self._done} of {self._jobs} done")
        return table


def _clock(seconds: float) -> str:
    return f"{int(seconds // 60)}:{int(seconds % 60):02}"
