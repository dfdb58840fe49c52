"""Builds one recipe: loads the model, runs the passes, saves the result, and leaves out any rewrite that spoils it."""

import gc
import tempfile
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from fusions.backends import version_of
from fusions.catalog import select
from fusions.graph.files import get_file_mode, resolve_path
from fusions.graph.nodes import walk
from fusions.graph.storage import SOURCE_FILES, load, save
from fusions.passes.contract import Work, run_passes
from fusions.passes.order import CLEAN_UP, PASSES
from fusions.recipe import Recipe, variants
from fusions.report import Applied, Fault, ModelError, Report

SEARCHES_PER_FUSION = 3
"""Each search takes several builds. A fusion that spoils the file this often is left out whole."""


def build(source: Path, destination: Path, recipe: Recipe, check: Callable[[Path], None] | None = None) -> Report:
    """Write the rewritten model, with its weights in `<destination>.data` if they are large.

    The same source and recipe always give the same bytes. Raises ModelError if the source is not a usable model,
    and ValueError for a recipe that cannot be built. `check` sees the file before it takes its place: it raises
    ModelError to give up, and any other error to have the rewrite that caused it left out.
    """
    source, destination = Path(source), Path(destination)
    if recipe.variant not in (offered := variants(recipe.provider, recipe.precision)):
        raise ValueError(f"no variant is called {recipe.variant!r}; there are: {', '.join(offered)}")
    if recipe.schemes and recipe.calibration is None:
        raise ValueError("a recipe with schemes needs the calibration that they were fitted in")
    if recipe.runtime:
        version_of(recipe.runtime)
    names = select(recipe.fusions)
    with _without_garbage_collection(), _folder_beside(destination) as folder:
        report = _Build(source, destination, folder / destination.name, check).without_faults(recipe, names)
        destination.parent.mkdir(parents=True, exist_ok=True)
        for name in reversed(report.files):
            (folder / name).replace(destination.with_name(name))
    return report


@dataclass(frozen=True)
class _Build:
    source: Path
    destination: Path
    staged: Path
    """Beside the destination, which may be the source, and which a failure must not harm."""
    check: Callable[[Path], None] | None

    def without_faults(self, recipe: Recipe, names: list[str]) -> Report:
        """Some faults show only at the end, such as a weight that cannot be computed. Their rewrites are left out."""
        faults: list[Fault] = []
        while True:
            report = Report(fusions=names)
            spoilt = Counter(fault.fusion for fault in faults)
            working = [name for name in names if spoilt[name] < SEARCHES_PER_FUSION]
            if self._attempt(recipe, working, report) is None:
                report.faults += faults
                return report
            culprit, error = self._first_to_fail(recipe, working, report.applied)
            faults.append(Fault.of(culprit.fusion, culprit.at, error))
            recipe = replace(recipe, skip=(*recipe.skip, culprit.id))

    def _first_to_fail(self, recipe: Recipe, names: list[str], applied: list[Applied]) -> tuple[Applied, BaseException]:
        def error_after(count: int) -> BaseException | None:
            return self._attempt(recipe, names, Report(), count)

        count = 0
        if error_after(0) is None:
            count = bisect_left(range(len(applied)), True, lo=1, key=lambda count: error_after(count) is not None)
        error = error_after(count)
        if count == 0 and error is not None and CLEAN_UP.id not in recipe.skip:
            return CLEAN_UP, error
        if count == 0 or error is None:  # a malformed graph can trip any step
            message = f"{self.source.name} is not a valid model, or meets a fault in zoofuse: {error!r}"
            raise ModelError(message) from error
        return applied[count - 1], error

    def _attempt(self, recipe: Recipe, names: list[str], report: Report, limit: int | None = None) -> Exception | None:
        try:
            self._write(recipe, names, report, limit)
            if self.check is not None:
                self.check(self.staged)
        except ModelError, OSError, MemoryError:
            raise
        except Exception as error:
            return error
        return None

    def _write(self, recipe: Recipe, names: list[str], report: Report, limit: int | None) -> None:
        model = load(self.source)
        self._protect_weights(model)
        report.operators_before = _census(model)
        run_passes(PASSES, Work(model, recipe, report, names, limit))
        report.files = save(model, self.staged)
        report.clamped.sort()
        report.operators_after = _census(model)

    def _protect_weights(self, model: ir.Model) -> None:
        source, destination = self.source, self.destination
        written = {resolve_path(destination), resolve_path(destination.with_name(f"{destination.name}.data"))}
        is_in_place = resolve_path(source) == resolve_path(destination)
        if not is_in_place and (shared := written & (SOURCE_FILES.of(model) or set())):
            raise ModelError(f"writing {min(shared).name} would overwrite a file that {source.name} needs")


def _census(model: ir.Model) -> dict[str, int]:
    return dict(sorted(Counter(node.op_type for node in walk(model.graph)).items()))


@contextmanager
def _folder_beside(destination: Path) -> Iterator[Path]:
    """A temporary one, on the destination's disk. The destination's own folders are made only for a result."""
    home = next(parent for parent in destination.absolute().parents if get_file_mode(parent))
    with tempfile.TemporaryDirectory(dir=home, prefix=".zoofuse-") as folder:
        yield Path(folder)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """The collector would scan a large graph over and over while it is being loaded, and find nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
