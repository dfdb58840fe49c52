"""What a model takes beside time: bytes on disk, and in memory."""

from pathlib import Path

from fusions.graph.files import weight_files, weight_path
from workflow.spec.trial import Change
from workflow.trial.child import ChildError, OutOfTimeError
from workflow.trial.load import Load
from workflow.trial.verify.reference import Reference


def size_of(model: Path) -> int:
    files = [model, *(weight_path(model.parent, name) for name in weight_files(model))]
    return sum(file.stat().st_size for file in files)


def footprint(reference: Reference, load: Load) -> dict[str, Change | None]:
    """The verdict's `size` and `memory`."""
    size = Change(before=size_of(reference.baseline.path), after=size_of(load.path))
    return {"size": size, "memory": None if reference.device.backend.on_gpu else _memory(reference, load)}


def _memory(reference: Reference, load: Load) -> Change | None:
    try:
        return Change(
            before=reference.memory or reference.memory_of(reference.baseline), after=reference.memory_of(load)
        )
    except ChildError, OutOfTimeError:
        return None  # both have been raced already, so this says nothing against either
