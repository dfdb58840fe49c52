"""What a run did, as `run --json` prints it."""

from typing import NamedTuple

from pydantic import Field

from workflow.records import Record
from workflow.records.manifest import Entry, Failure
from workflow.records.verdict import Verdict

STATUSES = ("optimized", "original", "unchanged", "failed")


class Outcome(Record):
    """A line of a run's summary."""

    model: str
    target: str
    status: str
    reason: str
    speedup: float | None = None
    error: float | None = None
    size_bytes: int | None = None
    """These three describe the published entry. They are None for a job that failed."""
    timed_out: bool = False
    """Whether `time_limit` or `limits.deadline` ended the search early."""
    verdict: Verdict | None = Field(default=None, exclude=True)
    """For `unchanged`, that of the published entry."""

    @classmethod
    def of(cls, result: Entry | Failure) -> "Outcome":
        if isinstance(result, Failure):
            status, reason = "failed", result.reason
        else:
            status, reason = result.verdict.status, result.verdict.reason
        return cls(
            model=result.model,
            target=result.target,
            status=status,
            reason=reason,
            timed_out=isinstance(result, Failure) and result.timed_out,
            verdict=result.verdict,
        )

    def add_figures(self, published: Entry | None) -> "Outcome":
        """Return a copy with `timed_out` from its verdict, and the figures of `published` unless the job failed."""
        figures: dict[str, object] = {"timed_out": self.timed_out or bool(self.verdict and self.verdict.timed_out)}
        if published and self.status != "failed":
            verdict = published.verdict
            figures["speedup"], figures["error"] = (verdict.speedup, verdict.error) if verdict.winner else (1.0, 0.0)
            figures["size_bytes"] = sum(file.size for file in published.files)
        return self.model_copy(update=figures)


class Summary(Record):
    """What a run did."""

    manifest: str | None
    """The id of the manifest that is current after it."""
    jobs: tuple[Outcome, ...]
    removed: tuple[tuple[str, str], ...] = ()
    """The model and target of each entry that left the manifest."""
    missing: tuple[tuple[str, str], ...] = ()
    """The model and target of each entry that stays published although its source is gone."""
    problems: tuple[str, ...] = ()
    """What went wrong apart from any one job, such as a source that could not be listed."""
    warnings: tuple[str, ...] = ()
    """What was left out of a source, such as a link that leaves it. They do not fail the run."""
    seconds: float

    @property
    def failed(self) -> bool:
        return bool(self.problems) or any(job.status == "failed" for job in self.jobs)


class Activity(NamedTuple):
    """A job that is under way."""

    model: str
    target: str
    stage: str
    doing: str
    seconds: float
