"""A published model as the files that a consumer needs, and the plain layout of them."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace

from workflow.architecture import RUN_FILE_KEY, describe_architecture_mismatch, get_required_architecture
from workflow.records.manifest import ArtifactFile, Entry
from workflow.records.verdict import RunOptions, Verdict
from workflow.spec.errors import WorkflowError

RUN_FILE_SUFFIX = ".run.json"


@dataclass(frozen=True)
class Generated:
    """A file that is made from the manifest instead of being downloaded."""

    content: bytes
    editable: bool = False
    """Users are expected to tune it, so their changes are kept."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


Piece = ArtifactFile | Generated


@dataclass(frozen=True)
class Bundle:
    """Paths are relative to the destination."""

    graph: str
    weights: tuple[str, ...]
    pieces: dict[str, Piece]
    """Every file, the graph and the weights included."""

    @property
    def hashes(self) -> dict[str, str]:
        return {path: piece.sha256 for path, piece in self.pieces.items()}


@dataclass(frozen=True)
class Layout:
    name: str
    bundle: Callable[[Entry], Bundle]
    folders_are_models: bool = False
    """Its server takes every folder in the destination for a model, hidden or not."""

    def restrict_to_architecture(self, architecture: str, advice: str = "") -> "Layout":
        """Return the same layout, which refuses the models that a host of `architecture` must not serve."""

        def bundle(entry: Entry) -> Bundle:
            if mismatch := describe_architecture_mismatch(get_required_architecture(entry.verdict), architecture):
                raise WorkflowError("; ".join(filter(None, (mismatch, advice))))
            return self.bundle(entry)

        return replace(self, bundle=bundle)


def plain(entry: Entry) -> Bundle:
    """The source's own layout, so that whatever loaded the original folder loads this one."""
    graph, *weights = (file.path for file in entry.files)
    pieces: dict[str, Piece] = {file.path: file for file in entry.all_files}
    if entry.verdict.run:
        pieces[graph + RUN_FILE_SUFFIX] = Generated(_run_file(entry.verdict.run, entry.verdict))
    return Bundle(graph, tuple(weights), pieces)


def _run_file(run: RunOptions, verdict: Verdict) -> bytes:
    origin = {"status": verdict.status, "onnxruntime": verdict.versions.get("onnxruntime")}
    if architecture := get_required_architecture(verdict):
        origin[RUN_FILE_KEY] = architecture
    return f"{json.dumps(run.model_dump(mode='json') | origin, indent=2)}\n".encode()


PLAIN = Layout("plain", plain)
