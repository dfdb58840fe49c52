"""The documents of the publish store: `current.json`, and the manifests that it points at."""

import hashlib
import json
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, Field

from workflow.records import Record
from workflow.records.verdict import Verdict

FORMAT = 1
MANIFEST_ID = r"\d{8}-\d{6}-[0-9a-f]{8}"

Slot = tuple[str, str]
"""A model's id and a target's name."""


def is_inside(path: str) -> bool:
    """Whether a path with `/` between its parts stays within the folder that it is joined to."""
    return not {"", ".", ".."} & set(path.replace("\\", "/").split("/")) and "\0" not in path


def _inside(path: str) -> str:
    if not is_inside(path):
        raise ValueError(f"{path!r} points outside its folder")
    return path


RelativePath = Annotated[str, AfterValidator(_inside)]


class SourceFile(Record):
    path: str
    """Its key in the source store."""
    version: str = ""
    """Empty for a weight file that the graph names and the store lacks."""
    size: int = 0

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.path, self.version, self.size


class ArtifactFile(Record):
    path: RelativePath
    """Where it belongs in a pulled zoo: `<store>/<path>`, as in a model's id."""
    key: RelativePath
    """Where it is in the publish store: `artifacts/<hash>/...`."""
    sha256: str
    size: int


class Source(Record):
    """The files that a job read."""

    url: str
    origin: str | None = None
    """The store as its config names it, which tells it from another of the same name."""
    alone: bool = True
    """No other graph lay in the graph's folder, so every sample there was its own."""
    graph: SourceFile
    weights: tuple[SourceFile, ...] = ()
    samples: tuple[SourceFile, ...] = ()
    """Filled in a job. A stored result has `samples_digest` instead, unless 0.1 wrote it."""
    samples_digest: str | None = None
    side_files: tuple[SourceFile, ...] = ()

    def compute_samples_digest(self) -> str | None:
        """Return a hash of the samples' paths and versions, or None if there are no samples."""
        if not self.samples:
            return self.samples_digest
        return hashlib.sha256(json.dumps(sorted({file.identity for file in self.samples})).encode()).hexdigest()

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return self.graph, *self.weights, *self.samples, *self.side_files

    @property
    def served_files(self) -> set[tuple[str, str, int]]:
        """The version of the model, as far as a consumer can tell: samples are no part of it."""
        return {file.identity for file in (self.graph, *self.weights, *self.side_files)}

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


class Result(Record):
    """What came of one model on one target. With the fields up to `verification` unchanged, it would again."""

    model: str
    target: str
    source: Source
    settings: str
    """A hash of the recipes, promises, tolerances and kind of device."""
    libraries: dict[str, str]
    """The versions of the libraries and fusions."""
    verification: int = 1
    """How strict the trial was. 0 for a source that was published untried."""
    digest: str | None = None
    """A hash of all that the judge was given. While it stays the same, so does the verdict."""
    source_digest: str | None = None
    """A hash of the content of the source's graph and weights. None before they are fetched, and in 0.1."""
    planned: AwareDatetime
    """When the source was listed. Of two runs that overlap, the later listing wins."""

    @property
    def slot(self) -> Slot:
        return self.model, self.target

    @property
    def inputs(self) -> dict[str, Any]:
        """The fields that every kind of result has."""
        return {name: getattr(self, name) for name in Result.model_fields}


class Entry(Result):
    """A published model."""

    files: tuple[ArtifactFile, ...]
    """The graph, whose `path` is the model's id, then its weights, which share its folder under `artifacts/`."""
    side_files: tuple[ArtifactFile, ...] = ()
    """Tokenizers and the like. Several models may name the same one."""
    verdict: Verdict

    @property
    def all_files(self) -> tuple[ArtifactFile, ...]:
        return self.files + self.side_files


class Failure(Result):
    """The latest attempt failed. An earlier entry for the same model and target stays published."""

    reason: str
    lasting: bool
    """It would only repeat, so it is not redone until something changes."""
    verdict: Verdict | None = None
    timed_out: bool = False
    """The job reached `time_limit` or `limits.deadline`, whether or not it has a verdict."""
    log: tuple[str, ...] = ()
    """The last lines that its workers logged."""


class Manifest(Record):
    format: int = FORMAT
    id: str
    parent: str | None = None
    """The manifest that this one replaced."""
    sequence: int = 0
    """One more than its parent's. 0 for those from before manifests were numbered."""
    created: AwareDatetime
    command: str = "run"
    """`run`, `rollback` or `release`."""
    restores: str | None = None
    """The manifest that a rollback went back to."""
    entries: tuple[Entry, ...] = ()
    failures: tuple[Failure, ...] = ()
    held: tuple[str, ...] = ()
    """The ids of the models that a rollback changed. Runs leave them alone until they are released."""

    @classmethod
    def empty(cls) -> "Manifest":
        """Stands in before the first one is published."""
        return cls(id="", created=datetime.now(UTC))

    def holding(self, entries: Iterable[Entry], failures: Iterable[Failure], held: Iterable[str]) -> "Manifest":
        return Manifest(
            id=self.id,
            created=self.created,
            entries=tuple(sorted(entries, key=lambda entry: entry.slot)),
            failures=tuple(sorted(failures, key=lambda failure: failure.slot)),
            held=tuple(sorted(held)),
        )

    @cached_property
    def entry_at(self) -> dict[Slot, Entry]:
        return {entry.slot: entry for entry in self.entries}

    @cached_property
    def failure_at(self) -> dict[Slot, Failure]:
        return {failure.slot: failure for failure in self.failures}


class Pending(Record):
    """A finished job that no manifest holds yet, kept under `pending/` in case its run is killed."""

    format: int = FORMAT
    result: Entry | Failure


class Pointer(Record):
    """The content of `current.json`."""

    format: int = FORMAT
    manifest: Annotated[str, Field(pattern=f"^{MANIFEST_ID}$")]
    """The id of the current manifest, which is at `manifests/<id>.json`."""
    revision: int = 0
    """Rises with every write, so that no two versions of the pointer are equal."""
    locked_until: AwareDatetime | None = None
    """Set while `gc` deletes. Writers wait; readers need not."""
