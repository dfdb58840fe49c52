"""What, beside a model's own files, decides a job's result."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import fusions
from workflow.paths import is_file
from workflow.records.manifest import Entry, Failure, Result
from workflow.report.text import some
from workflow.spec.job import WEIGHTS_SUFFIXES, Job
from workflow.spec.trial import Candidate, TrialSettings
from workflow.store import sha256

LIBRARIES = ("zoofuse", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxruntime-gpu")


@cache
def libraries(fusion_sets: tuple[tuple[str, ...] | None, ...]) -> dict[str, str]:
    """The versions of the libraries, and of the fusions in these sets."""
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name.removesuffix("-gpu")] = metadata.version(name)
    for name, version in sorted(fusions.available().items()):
        if any(names is None or name in names for names in fusion_sets):
            versions[f"fusion {name}"] = version
    return versions


def settings_hash(settings: TrialSettings, accelerator: str | None, samples: Mapping[str, bytes]) -> str:
    """A setting at its default is left out, so that a new one changes no hash. To change a default, raise VERIFICATION.

    The user's own code and samples count by their content, where this machine has them, and not by their place.
    """
    module, _, function = (settings.accept or "").rpartition(":")
    own_code = list(map(_content, (*settings.custom_ops, module)))
    places = {"custom_ops", "accept", "samples", "runtime_path"}
    chosen = settings.model_dump(mode="json", exclude_defaults=True, exclude=places)
    if settings.measure:
        module, _, name = settings.measure.function.rpartition(":")
        chosen["measure"]["function"] = [_content(module), name]
    if samples:
        chosen["samples"] = {name: hashlib.sha256(content).hexdigest() for name, content in samples.items()}
    return _hash([chosen, accelerator, own_code, function])


def change(done: Result, job: Job) -> str | None:
    """What, apart from its source, differs between an earlier result's inputs and the job's."""
    if not done.verification:
        return "it was published untried"
    if _was_cut_short(done):
        is_interrupted = isinstance(done, Entry) and done.verdict.interrupted
        return "a subprocess was killed or timed out" if is_interrupted else "a run's deadline cut its trial short"
    if done.verification < job.verification:
        return "verification has become stricter"
    if done.settings != job.settings:
        return "its settings or its target have changed"
    if _has_anothers_name(done, job):
        return "its weight file has a name that another graph may need"
    if _has_gained_a_neighbour(done, job):
        return "its folder has another graph now, to which a sample may belong"
    return differences(done.libraries, job.libraries) or None


def may_stand(done: Result, job: Job) -> bool:
    """Whether the job may take over an earlier result, should its digest turn out the same."""
    # A new release may be able to try a model that the last one could not.
    is_retried = isinstance(done, Failure) and done.libraries.get("zoofuse") != job.libraries.get("zoofuse")
    # A failure's reason may hold a sample's alias, which changes with the sample's version.
    has_other_samples = done.source.compute_samples_digest() != job.source.compute_samples_digest()
    is_retried = is_retried or _was_cut_short(done) or (isinstance(done, Failure) and has_other_samples)
    return bool(done.digest) and not (is_retried or _has_anothers_name(done, job) or _has_gained_a_neighbour(done, job))


def hash_source_files(job: Job, source: Path) -> dict[str, str]:
    """Return the SHA-256 of each of the job's files under the directory `source`, by its path."""
    return {file.path: sha256(source / file.path) for file in job.source.files}


def compute_source_digest(job: Job, sources: Mapping[str, str]) -> str:
    """Hash the graph and its weights. `sources` is the result of `hash_source_files`."""
    return _hash([sources[file.path] for file in (job.source.graph, *job.source.weights)])


def digest(job: Job, sources: Mapping[str, str], built: Path, candidates: list[Candidate]) -> str:
    """Covers all that the judge is given, by content: the source, the candidates, the settings and onnxruntime."""
    builds = [
        (
            candidate.recipe.precision,
            [sha256(built / file) for file in candidate.files],
            [candidate.report.counts.get(name, 0) for name in sorted(job.trial.require)],
        )
        for candidate in candidates
    ]
    return _hash([sources, builds, job.settings, job.verification, job.libraries.get("onnxruntime")])


def differences(old: dict[str, str], new: dict[str, str]) -> str:
    if old == new:
        return ""
    names = [name for name in old | new if old.get(name) != new.get(name)]
    changes = {name: f"{name} {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names}
    # The built-in fusions share one version, a hash, which would be repeated for each.
    if len(edited := [name for name in names if name.startswith("fusion ") and name in old and name in new]) > 1:
        return some([*(changes[name] for name in names if name not in edited), f"{len(edited)} fusions have changed"])
    return some(changes.values())


def _was_cut_short(done: Result) -> bool:
    return isinstance(done, Entry) and not done.verdict.lasting


def _has_gained_a_neighbour(done: Result, job: Job) -> bool:
    has_samples = bool(done.source.samples or done.source.samples_digest)
    return isinstance(done, Failure) and has_samples and done.source.alone and not job.source.alone


def _has_anothers_name(done: Result, job: Job) -> bool:
    made = done.files[1:] if isinstance(done, Entry) and done.verdict.winner else ()
    return any(
        file.path == done.model + suffix
        for file in made
        for suffix in WEIGHTS_SUFFIXES[: WEIGHTS_SUFFIXES.index(job.weights_suffix)]
    )


def _content(file: str) -> str:
    return sha256(Path(file)) if is_file(Path(file)) else file


def _hash(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
