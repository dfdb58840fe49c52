"""One job, as three stages that may run on machines that share no disk: build, judge and upload.

A stage takes the job's progress and a parcel of files, and returns the same, or the job's result.
"""

import errno
import hashlib
import json
import logging
import math
import mmap
import os
import re
import shutil
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pickle import PickleBuffer
from posixpath import basename, dirname, join, normpath, relpath

from pydantic import TypeAdapter

import fusions
from workflow import trial
from workflow.planning import fingerprint
from workflow.records.manifest import ArtifactFile, Entry, Failure, SourceFile
from workflow.records.sample_names import MODEL_FIELDS, compute_aliases
from workflow.scratch import scratch
from workflow.spec.errors import WorkflowError, redact
from workflow.spec.job import WEIGHTS_SUFFIXES, Job
from workflow.spec.stored import stored
from workflow.spec.trial import VERIFICATION, Candidate, TrialSettings, Verdict
from workflow.store import MissingError, Store, in_parallel, open_source, sha256
from workflow.trial.child import OutOfTimeError
from workflow.zoo import Zoo
from workflow.zoo.pointer import unlocked_pointer

Content = PickleBuffer | memoryview | bytes | Path
"""A file: mapped, so that it travels without being read into memory, or its place on a shelf."""
Parcel = dict[str, Content]
"""Files by their paths in the scratch folder."""

SOURCE, BUILT, SAMPLES = "source", "built", "samples"
PAST_DEADLINE = "the run's deadline came before any candidate had won; the next run tries again"
LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    job: Job
    deadline: float = math.inf
    """The run's, as `time.time` gives it."""
    worked: float = 0.0
    """The seconds that its earlier stages took."""
    candidates: list[Candidate] = field(default_factory=list)
    verdict: Verdict | None = None
    files: Sequence[str] = ()
    """The files that the next stage needs."""

    def until(self) -> float:
        """When a stage that starts now must end."""
        return min(self.deadline, time.time() + self.job.trial.limit_seconds - self.worked)


Step = Progress | Entry | Failure
Stage = Callable[[Progress, Path], Step]


def perform(stage: Stage, progress: Progress, parcel: Parcel, shelf: Path | None = None) -> tuple[Step, Parcel]:
    """Run a stage in a scratch folder. Whatever goes wrong fails this job alone.

    Where all stages do share a disk, `shelf` is a folder in which the files can wait for the next, with no copying.
    """
    job, start = progress.job, time.monotonic()
    try:
        if mismatch := fingerprint.differences(job.libraries, fingerprint.libraries(job.trial.fusion_sets)):
            return job.failure(f"the worker's libraries differ from the driver's: {mismatch}"), {}
        if job.verification not in (0, VERIFICATION):
            return job.failure("the worker's zoofuse verifies otherwise than the driver's"), {}
        with scratch() as folder:
            _unpack(parcel, folder)
            step = stage(progress, folder)
            if isinstance(step, Progress):
                step = replace(step, deadline=progress.deadline, worked=progress.worked + time.monotonic() - start)
            if isinstance(step, Failure) and step.lasting:
                Zoo.at(job.publish).note(step)
            names = dict.fromkeys(step.files if isinstance(step, Progress) else ())
            return step, {
                name: _moved(folder / name, shelf / name) if shelf else _mapped(folder / name) for name in names
            }
    except WorkflowError as error:
        return job.failure(str(error)), {}
    except OutOfTimeError:
        if time.time() >= progress.deadline:
            return job.create_timeout_failure(PAST_DEADLINE), {}
        limit = job.trial.limit_seconds
        return job.create_timeout_failure(f"no candidate had been judged after {limit:g} s: raise its `time_limit`"), {}
    except Exception as error:
        LOG.error("an unexpected error, at\n%s", "".join(traceback.format_tb(error.__traceback__)))
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        return job.failure(f"{'the worker disk is full' if full else type(error).__name__}: {error}"), {}


def build(progress: Progress, folder: Path) -> Step:
    """Fetch the model at the versions that were planned, and build its candidates."""
    until = progress.until()
    LOG.info("fetching it")
    job = fetch(progress.job, folder)
    if isinstance(job, Failure):
        return job
    (folder / BUILT).mkdir()
    try:
        candidates = trial.build_candidates(folder / SOURCE / job.source.graph.path, folder / BUILT, job.trial, until)
    except fusions.ModelError as error:
        return _unusable(job, error, folder)
    hashes = fingerprint.hash_source_files(job, folder / SOURCE)
    digest = fingerprint.digest(job, hashes, folder / BUILT, candidates)
    source_digest = fingerprint.compute_source_digest(job, hashes)
    job = job.model_copy(update={"size": job.source.size, "digest": digest, "source_digest": source_digest})
    for earlier in job.earlier:
        if earlier.digest == digest and _has_the_same_winner(earlier, job, candidates, folder):
            return job.hide_sample_names(earlier.model_copy(update=job.inputs))
    built = [f"{BUILT}/{file}" for candidate in candidates for file in candidate.files]
    samples = {f"{SAMPLES}/{name}": content for name, content in job.given_samples.items()}
    _unpack(samples, folder)
    files = [*_source_names(job.source.files), *built, *samples]
    return Progress(job.model_copy(update={"earlier": (), "given_samples": {}}), candidates=candidates, files=files)


def fetch(job: Job, folder: Path) -> Job | Failure:
    """Returns the job with its weights known. So they are in a failure, for other graphs may share them."""
    store, root = open_source(job.store), folder / SOURCE
    try:
        _download(store, [job.source.graph], root)
        locations = fusions.weight_files(root / job.source.graph.path)
        names = dict.fromkeys(normpath(join(dirname(job.source.graph.path), name)) for name in locations)
        weights = tuple(in_parallel(lambda key: _look_up(store, key), names))
        job = job.model_copy(update={"source": job.source.model_copy(update={"weights": weights})})
        if missing := [file.path for file in weights if not file.version]:
            raise fusions.ModelError(f"its weight file {missing[0]} is missing from {store.url}")
        if refusal := job.refusal():
            return refusal
        _download(store, set(job.source.files) - {job.source.graph}, root)
        _require_unchanged(store, job.source.files)
    except fusions.ModelError as error:
        _require_unchanged(store, [job.source.graph])
        return _unusable(job, error, folder)
    except WorkflowError as error:
        return job.failure(str(error))
    return job


def judge(progress: Progress, folder: Path) -> Step:
    """Verify and race the candidates. Only this stage holds the target's device."""
    job = progress.job
    (folder / BUILT).mkdir(exist_ok=True)
    graph = folder / SOURCE / job.source.graph.path
    settings = job.trial.model_copy(update={"samples": job.trial.samples and str(folder / SAMPLES)})
    verdict = trial.judge(graph, folder / BUILT, progress.candidates, settings, job.source.alone, progress.until())
    # A crashed child's output is quoted in the verdict.
    text = _replace_sample_numbers(redact(verdict.model_dump_json()), job, folder, settings)
    masked = Verdict.model_validate_json(text.replace(f"{folder}/", ""))
    # These hold only the model's own names, which must stay as they are even if a secret happens to be one of them.
    verdict = masked.model_copy(update={name: getattr(verdict, name) for name in MODEL_FIELDS})
    is_past_deadline = verdict.timed_out and time.time() >= progress.deadline
    if verdict.status != "failed" and verdict.timed_out:
        if not is_past_deadline:  # the job's own limit, which another run would meet again
            verdict = verdict.model_copy(update={"lasting": True})
        elif not verdict.winner:
            return job.create_timeout_failure(PAST_DEADLINE, verdict=stored(verdict))
    if verdict.interrupted:
        # The next run tries again. If a call times out there too, the cause is taken to be the model.
        verdict = verdict.model_copy(update={"lasting": verdict.lasting and job.was_interrupted})
    if verdict.status == "failed":
        return job.failure(verdict.reason, verdict.lasting, stored(verdict))
    return replace(progress, verdict=verdict, files=[*_winner(job, verdict), *_source_names(job.source.side_files)])


def upload(progress: Progress, folder: Path) -> Step:
    """Store the winner and its side files under their hashes."""
    job, verdict = progress.job, progress.verdict
    assert verdict
    LOG.info("storing its files")
    store_name = job.model.partition("/")[0]
    groups = [
        _named_apart(job, _winner(job, verdict), folder),
        *([name] for name in _source_names(job.source.side_files)),
    ]
    homes = [dirname(job.model), *(dirname(f"{store_name}/{file.path}") for file in job.source.side_files)]
    artifacts = [_describe(folder, names, home) for names, home in zip(groups, homes, strict=True)]
    model, *sides = (tuple(artifact.values()) for artifact in artifacts)
    entry = job.entry(model, sum(sides, ()), stored(verdict))

    # The note comes first, so that gc knows every file that zoofuse writes. A gc that starts later sees the note and
    # spares the files; one that has started is waited for.
    zoo = Zoo.at(job.publish)
    zoo.note(entry)
    unlocked_pointer(zoo)
    for artifact in artifacts:
        for name, file in artifact.items():
            if not zoo.holds_intact(file):
                zoo.store.upload(file.key, folder / name)
    return entry


def _replace_sample_numbers(text: str, job: Job, directory: Path, settings: TrialSettings) -> str:
    """Replace each `sample <n>` in `text` by that sample's alias, which the driver can turn back into its path."""
    from workflow.trial.inputs.samples import list_sample_paths

    aliases = {directory / SOURCE / path: alias for path, alias in compute_aliases(job.source.samples).items()}
    aliases |= {directory / SAMPLES / path: alias for path, alias in job.given_sample_aliases.items()}
    paths = list_sample_paths(directory / SOURCE / job.source.graph.path, settings)
    replacements = {f"sample {number}": aliases[path] for number, path in enumerate(paths, 1) if path in aliases}
    return re.sub(r"\bsample \d+\b", lambda match: replacements.get(match[0], match[0]), text)


def _unpack(parcel: Mapping[str, Content], folder: Path) -> None:
    for name, content in parcel.items():
        if isinstance(content, Path):
            _moved(content, folder / name)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _moved(file: Path, to: Path) -> Path:
    to.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.move(file, to))


def _download(store: Store, files: Iterable[SourceFile], root: Path) -> None:
    def download(file: SourceFile) -> None:
        (root / file.path).parent.mkdir(parents=True, exist_ok=True)
        store.download(file.path, root / file.path)

    in_parallel(download, files)


def _look_up(store: Store, key: str) -> SourceFile:
    try:
        item = store.stat(key)
    except MissingError:
        return SourceFile(path=key)
    return SourceFile(path=key, version=item.version, size=item.size)


def _require_unchanged(store: Store, files: Sequence[SourceFile]) -> None:
    """Asked after the last download, this shows that the files are of one moment, and whole."""
    for file, now in zip(files, in_parallel(lambda file: _look_up(store, file.path), files), strict=True):
        if now != file:
            raise WorkflowError(f"{file.path} changed during the run; the next run takes the new version")


def _source_names(files: Iterable[SourceFile]) -> list[str]:
    return [f"{SOURCE}/{file.path}" for file in files]


def _winner(job: Job, verdict: Verdict) -> list[str]:
    """The files to publish, with the graph first."""
    if verdict.winner:
        return [f"{BUILT}/{file}" for file in verdict.winner.files]
    return _source_names([job.source.graph, *job.source.weights])


def _named_apart(job: Job, names: list[str], folder: Path) -> list[str]:
    """Rename the weight file that we wrote, if another graph may be reading the source's file of that name."""
    graph = names[0]
    usual, own = graph + WEIGHTS_SUFFIXES[0], graph + job.weights_suffix
    if usual == own or usual not in names or not graph.startswith(f"{BUILT}/"):
        return names
    from onnx import StringStringEntryProto

    # The names are equally long, so nothing else in the verified file moves or changes.
    old, new = (
        StringStringEntryProto(key="location", value=basename(name)).SerializeToString() for name in (usual, own)
    )
    (folder / graph).write_bytes((folder / graph).read_bytes().replace(old, new))
    (folder / usual).rename(folder / own)
    return [own if name == usual else name for name in names]


def _has_the_same_winner(earlier: Entry | Failure, job: Job, candidates: list[Candidate], folder: Path) -> bool:
    """A winner that the judge built, as by a repair, is not in the digest. So it is built again, and compared."""
    winner = earlier.verdict.winner if isinstance(earlier, Entry) else None
    if not isinstance(earlier, Entry) or not winner or winner.name in {candidate.name for candidate in candidates}:
        return True
    graph = f"{BUILT}/.again/{basename(job.source.graph.path)}"
    try:
        (folder / graph).parent.mkdir(exist_ok=True)
        recipe = TypeAdapter(fusions.Recipe).validate_json(winner.recipe.model_dump_json())
        report = fusions.build(folder / SOURCE / job.source.graph.path, folder / graph, recipe)
    except Exception:  # The recipe may mean nothing to this release. The judge will find another.
        return False
    names = _named_apart(job, [join(dirname(graph), file) for file in report.files], folder)
    return [sha256(folder / name) for name in names] == [file.sha256 for file in earlier.files]


def _unusable(job: Job, error: fusions.ModelError, folder: Path) -> Failure:
    return job.failure(str(error).replace(f"{folder / SOURCE}/", ""), lasting=True)


def _describe(folder: Path, names: list[str], home: str) -> dict[str, ArtifactFile]:
    """Files that must stay together share one hash, which covers their names and contents."""
    inner = {name: relpath(name, dirname(names[0])) for name in names}
    hashes = {inner[name]: sha256(folder / name) for name in names}
    digest = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()
    return {
        name: ArtifactFile(
            path=f"{home}/{path}",
            key=f"artifacts/{digest}/{path}",
            sha256=hashes[path],
            size=(folder / name).stat().st_size,
        )
        for name, path in inner.items()
    }


def _mapped(path: Path) -> PickleBuffer | bytes:
    """The mapping outlives the file's name."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""
        return PickleBuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
