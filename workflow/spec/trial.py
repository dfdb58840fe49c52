"""What a trial is asked to do, and what it found. The config fills the first, and `stored.py` keeps the second."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fusions.precisions import FULL
from fusions.recipe import DEFAULT_PROVIDER, Padding, Recipe
from fusions.report import Declined, Fault, Report

VERIFICATION = 3
"""Raise it whenever verification gets stricter: every model that was published under a lower one is checked again."""

Shapes = dict[str, NonNegativeInt | tuple[NonNegativeInt, ...]]
"""One size of input. A key names a dynamic axis (`batch: 8`) or an input (`pixels: [1, 3, 224, 224]`)."""


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Measure(Frozen):
    """A user's own. `function` is named and called as `accept` is, and returns a number."""

    function: str
    budget: PositiveFloat
    """How far a candidate's score may be from that of the original's own outputs."""
    replaces_l2: bool = False
    """Whether a quantized candidate is spared the default limits on the samples."""


class TrialSettings(Frozen):
    """Everything that decides the verdict on one model for one target."""

    provider: str = DEFAULT_PROVIDER
    runtime: str | None = None
    """The version of onnxruntime to build for, verify on and time on. None is the installed one."""
    runtime_path: str | None = None
    """A folder on the worker that holds that version."""
    precisions: tuple[str, ...] = (FULL,)
    fusion_sets: tuple[tuple[str, ...] | None, ...] = (None,)
    """The sets of fusion names to race. None stands for every fusion."""
    padding: Padding = "any"
    min_speedup: NonNegativeFloat = 1.05
    """0 publishes the best right candidate even if it gains nothing."""
    require: dict[str, NonNegativeInt] = {}
    tolerance: dict[str, PositiveFloat] = {}
    """The relative error allowed at a precision, in place of the default."""
    shapes: tuple[Shapes, ...] = ()
    """The sizes to time. The default is those of the samples."""
    custom_ops: tuple[str, ...] = ()
    """Paths, on the worker, of custom-operator libraries."""
    accept: str | None = None
    """`module:function` or `/path/file.py:function`, called as `function(inputs, original, candidate)`.

    Each argument is a list with one dict of arrays for each sample."""
    measure: Measure | None = None
    samples: str | None = None
    """A file or a folder with more samples than those beside the model."""
    threads: PositiveInt | None = None
    """Threads for each session. The default is onnxruntime's: one for each core."""
    race_seconds: PositiveFloat = 10.0
    """The time after which an undecided race ends."""
    repair_seconds: NonNegativeFloat = 120.0
    """The time after which the search for culprits ends, and the suspects not yet cleared are left out."""
    limit_seconds: PositiveFloat = 7200.0
    """The working time after which the whole job ends with what it has proven."""
    timeout_seconds: PositiveFloat = 600.0
    """The time after which one build, load or run counts as hung."""


class Candidate(Frozen):
    """One build of a model, in the folder `name` under the trial's output folder."""

    name: str
    recipe: Recipe
    report: Report = Report()
    failure: str | None = None
    """Why it could not be built."""
    interrupted: bool = False
    """Whether `failure` is a killed or timed-out subprocess."""

    @property
    def files(self) -> list[str]:
        """Relative to the trial's output folder, with the graph first."""
        return [f"{self.name}/{file}" for file in self.report.files]


class RunOptions(Frozen):
    """The content of a `.run.json`."""

    provider: str
    provider_options: dict[str, str] = {}
    shapes: tuple[dict[str, tuple[int, ...]], ...] = ()
    """The input shapes to capture as CUDA graphs."""
    padded_axes: tuple[dict[str, Any], ...] = ()
    """Where a request may be padded up to one of them: the fields of `runtime.padding.PaddedAxis`."""


class Timing(Frozen):
    """One contestant against the original, at one size, by medians; or on traffic up to that size, by means."""

    case: str
    shapes: dict[str, tuple[int, ...]]
    original_ms: float
    ms: float
    speedup: float
    low: float
    high: float
    """`low` and `high` bound the speed-up with 99% confidence."""
    rounds: int
    slowest_ms: float | None = None
    """On traffic, the contestant's slowest request."""


class Score(Frozen):
    """One of the task's measures, as a mean over the held-out samples."""

    measure: str
    output: str = ""
    value: float
    least: float | None = None
    most: float | None = None
    """`least` and `most` are its limits, where it has any."""


class Change(Frozen):
    """A figure of the original, and of what is published."""

    before: float
    after: float


class Attempt(Frozen):
    """How one candidate fared with one set of provider options."""

    name: str
    recipe: Recipe | None = None
    provider_options: dict[str, str] = {}
    padded: bool = False
    """Whether requests were padded up to the captured shapes."""
    outcome: Literal["won", "right", "wrong", "broken", "not shown"]
    """`right` lost the race; `wrong` failed verification; `broken` did not build, load or run; `not shown` agreed with
    the original, but on inputs that did not exercise it."""
    reason: str = ""
    error: float | None = None
    """The largest relative error of any output on any input; if quantized, on any held-out sample."""
    tolerance: float | None = None
    speedup: float | None = None
    """The geometric mean over `timings`."""
    timings: tuple[Timing, ...] = ()
    traffic: tuple[Timing, ...] = ()


class Culprit(Frozen):
    """A rewrite that was dropped, or a node that was restored to full precision, to make a candidate right."""

    candidate: str
    action: Literal["dropped", "restored"]
    fusion: str
    """The fusion's name; for a restored node, the precision that it could not take."""
    id: str
    reason: str


class Port(Frozen):
    """An input or output as onnxruntime reports it, with its own shape inference merged in."""

    name: str
    type: str
    shape: tuple[int | str | None, ...]


class Verdict(Frozen):
    """The result of a trial. Unless the status is `optimized`, the errors and timings are in `entries` alone."""

    status: Literal["optimized", "original", "failed"]
    reason: str
    lasting: bool = True
    """False for a failure that lies with the machine, and for a trial that the run's deadline cut short."""
    timed_out: bool = False
    """Whether the job's time limit or the run's deadline ended the search before its last candidate."""
    interrupted: bool = False
    """Whether a subprocess call was killed or reached `timeout_seconds`, so that a better candidate may be missing."""
    winner: Candidate | None = None
    """Set when the status is `optimized`. Its `files` are the ones to publish, under the names in `report.files`."""
    run: RunOptions | None = None
    takes: tuple[Port, ...] = ()
    gives: tuple[Port, ...] = ()
    """The inputs and outputs of the file to publish."""
    degenerate_outputs: dict[str, Literal["non-finite", "partly non-finite", "constant"]] | None = None
    """The original's outputs that are non-finite or constant on typical inputs. None if it was not run."""
    counts: dict[str, int] = {}
    """How often each fusion fired, zeros included: in the winner, or else in the best candidate."""
    declined: tuple[Declined, ...] = ()
    faults: tuple[Fault, ...] = ()
    """The rewrites that were left out because their fusion raised an error."""
    culprits: tuple[Culprit, ...] = ()
    inputs: Literal["samples", "generated"] | None = None
    cases: tuple[str, ...] = ()
    """The names of the inputs on which candidates were verified."""
    notes: tuple[str, ...] = ()
    """What the user may want to put right, such as a sample that does not fit."""
    padding: Padding = "any"
    error: float | None = None
    tolerance: float | None = None
    scores: tuple[Score, ...] = ()
    allowances: tuple[str, ...] = ()
    """What the original's own noise excused."""
    speedup: float | None = None
    """As published: with the options in `run`."""
    plain_speedup: float | None = None
    """The same file with no provider options."""
    unfused_speedup: float | None = None
    """The same precision with no fusion and no provider options."""
    size: Change | None = None
    """The bytes of the graph and its weights."""
    memory: Change | None = None
    """On a CPU, the bytes that a session holds after the largest timed request."""
    tokens_per_second: Change | None = None
    """A decoder's, at the timed step with the longest cache."""
    timings: tuple[Timing, ...] = ()
    traffic: tuple[Timing, ...] = ()
    """On a GPU, through `open_model` with its copies: requests of varying size, and then of larger sizes."""
    entries: tuple[Attempt, ...] = ()
    """Every candidate that was tried."""
    device: str = ""
    architecture: str | None = None
    """The CPU architecture of the worker that verified the file, as `platform.machine` names it."""
    threads: int | None = None
    versions: dict[str, str] = {}
