"""One model on one target: the work that is planned."""

from pydantic import ByteSize, Field

from fusions.backends import BACKENDS
from workflow.records.manifest import ArtifactFile, Entry, Failure, Result
from workflow.records.sample_names import compute_aliases, hide_sample_names
from workflow.records.verdict import Verdict
from workflow.spec.errors import redact
from workflow.spec.location import Location
from workflow.spec.trial import TrialSettings

WEIGHTS_SUFFIXES = (".data", *(f".dat{digit}" for digit in range(1, 10)))
"""What follows a graph's name in that of the weight file that we write. All are as long as the rewriter's own."""


class Job(Result):
    """All that a worker needs. The weights of a new graph are unknown until it is fetched."""

    why: str = ""
    failed_before: str | None = None
    """Why the last run failed at the very same job."""
    was_interrupted: bool = False
    """Whether the last run's result for the very same job was `interrupted`."""
    earlier: tuple[Entry | Failure, ...] = ()
    """Results whose verdicts stand if the job's digest turns out to be theirs."""
    weights_suffix: str = WEIGHTS_SUFFIXES[0]
    size: int
    """The bytes of the graph and, as far as the plan can tell, of its weights."""
    max_size: int
    trial: TrialSettings
    given_samples: dict[str, bytes] = Field(default={}, repr=False)
    """What `trial.samples` names on the driver, by file."""
    given_sample_aliases: dict[str, str] = Field(default={}, repr=False)
    """The alias of each of those files, by its path."""
    accelerator: str | None
    store: Location
    publish: Location

    @property
    def needs_gpu(self) -> bool:
        return BACKENDS[self.trial.provider].on_gpu

    def compute_sample_aliases(self) -> dict[str, str]:
        """Return the alias that stands for each sample's path in the publish store."""
        return compute_aliases(self.source.samples) | self.given_sample_aliases

    def entry(self, files: tuple[ArtifactFile, ...], side_files: tuple[ArtifactFile, ...], verdict: Verdict) -> Entry:
        return self.hide_sample_names(Entry(**self.inputs, files=files, side_files=side_files, verdict=verdict))

    def failure(self, reason: str, lasting: bool = False, verdict: Verdict | None = None) -> Failure:
        return self.hide_sample_names(Failure(**self.inputs, reason=redact(reason), lasting=lasting, verdict=verdict))

    def create_timeout_failure(self, reason: str, verdict: Verdict | None = None) -> Failure:
        return self.failure(reason, verdict=verdict).model_copy(update={"timed_out": True})

    def hide_sample_names[ResultType: Entry | Failure](self, result: ResultType) -> ResultType:
        """Every result of this job must pass through here before it is stored."""
        return hide_sample_names(result, self.compute_sample_aliases())

    def refusal(self) -> Failure | None:
        if self.source.size <= self.max_size:
            return None
        size, limit = (ByteSize(size).human_readable() for size in (self.source.size, self.max_size))
        return self.failure(f"its files take {size}, and limits.model_size allows {limit}")
