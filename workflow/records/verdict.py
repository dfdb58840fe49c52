"""A trial's verdict as it is stored. `workflow/spec/trial.py` says what each field means."""

from typing import Any

from workflow.records import Record


class Recipe(Record):
    provider: str = "cpu"
    precision: str = "fp32"
    fusions: tuple[str, ...] | None = None
    padding: str = "any"
    variant: str = "default"
    skip: tuple[str, ...] = ()
    keep_fp32: tuple[str, ...] = ()
    runtime: str | None = None
    schemes: tuple[tuple[str, str], ...] | None = None


class Report(Record):
    fusions: tuple[str, ...] = ()
    clamped: tuple[str, ...] = ()
    operators_before: dict[str, int] = {}
    operators_after: dict[str, int] = {}
    files: tuple[str, ...] = ()


class Candidate(Record):
    name: str
    recipe: Recipe = Recipe()
    report: Report = Report()
    failure: str | None = None
    interrupted: bool = False


class RunOptions(Record):
    """How to load a model. `pull` hands it on whole, in the `.run.json`."""

    provider: str
    provider_options: dict[str, str] = {}
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    padded_axes: tuple[dict[str, Any], ...] = ()


class Timing(Record):
    case: str
    shapes: dict[str, tuple[int, ...]]
    original_ms: float
    ms: float
    speedup: float
    low: float
    high: float
    rounds: int
    slowest_ms: float | None = None


class Score(Record):
    measure: str
    output: str = ""
    value: float
    least: float | None = None
    most: float | None = None


class Change(Record):
    before: float
    after: float


class Attempt(Record):
    name: str
    recipe: Recipe | None = None
    provider_options: dict[str, str] = {}
    padded: bool = False
    outcome: str
    reason: str = ""
    error: float | None = None
    tolerance: float | None = None
    speedup: float | None = None
    timings: tuple[Timing, ...] = ()
    traffic: tuple[Timing, ...] = ()


class Declined(Record):
    fusion: str
    at: str
    reason: str


class Fault(Record):
    fusion: str
    at: str
    error: str
    traceback: str


class Culprit(Record):
    candidate: str
    action: str
    fusion: str
    id: str
    reason: str


class Port(Record):
    name: str
    type: str
    shape: tuple[int | str | None, ...]


class Verdict(Record):
    status: str
    reason: str
    lasting: bool = True
    timed_out: bool = False
    interrupted: bool = False
    winner: Candidate | None = None
    run: RunOptions | None = None
    takes: tuple[Port, ...] = ()
    gives: tuple[Port, ...] = ()
    degenerate_outputs: dict[str, str] | None = None
    counts: dict[str, int] = {}
    declined: tuple[Declined, ...] = ()
    faults: tuple[Fault, ...] = ()
    culprits: tuple[Culprit, ...] = ()
    inputs: str | None = None
    cases: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    padding: str = "any"
    error: float | None = None
    tolerance: float | None = None
    scores: tuple[Score, ...] = ()
    allowances: tuple[str, ...] = ()
    speedup: float | None = None
    plain_speedup: float | None = None
    unfused_speedup: float | None = None
    size: Change | None = None
    memory: Change | None = None
    tokens_per_second: Change | None = None
    timings: tuple[Timing, ...] = ()
    traffic: tuple[Timing, ...] = ()
    entries: tuple[Attempt, ...] = ()
    device: str = ""
    architecture: str | None = None
    threads: int | None = None
    versions: dict[str, str] = {}

    @property
    def is_complete(self) -> bool:
        """Whether the search ran to its end, with no timeout and no killed subprocess."""
        return self.lasting and not (self.timed_out or self.interrupted)
