"""Brings a folder up to date with the published zoo. Models that work together change as one; others fail alone."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path

from rich.console import Console
from rich.progress import track

from workflow.records.manifest import Entry, Manifest
from workflow.serving.bundle import Layout, Piece
from workflow.serving.destination import Destination, Update
from workflow.serving.record import PublishedVersion, Pulled, get_zoo_key
from workflow.spec.errors import RefusedError, WorkflowError, unknown
from workflow.store import Store
from workflow.zoo.families import Member, Tie, joined, lasting_ties, with_relatives
from workflow.zoo.selection import is_selected, require_matches

AT_ONCE = 8


@dataclass
class Pull:
    """What became of each model."""

    updated: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    """No run has managed to publish them."""


def chosen_target(manifest: Manifest, target: str | None, configured: Collection[str] = ()) -> str:
    """The one that was asked for, or else the only one."""
    published = {entry.target for entry in manifest.entries}
    known = list(configured) or _list_targets(manifest)
    if target is None and len(known) > 1:
        raise RefusedError(f"say which --target to pull: {', '.join(known)}")
    if not known:
        raise RefusedError(f"the manifest {manifest.id} holds no model")
    target = target or known[0]
    if target in published:
        return target
    if target not in known:
        raise RefusedError(unknown("target", target, known))
    raise RefusedError(f"nothing is published for the target '{target}'; `zoofuse show` lists what is")


def pull(
    manifest: Manifest,
    target: str,
    store: Store,
    root: Path,
    layout: Layout,
    only: Sequence[str] = (),
    progress: bool = False,
) -> Pull:
    """With `only`, it touches just the models that match one of those globs, and those that work together with them."""

    def is_wanted(model: str) -> bool:
        return is_selected(model, only)

    entries = [entry for entry in manifest.entries if entry.target == target]
    failed = [failure for failure in manifest.failures if failure.target == target and is_wanted(failure.model)]
    absent = [failure.model for failure in failed if failure.slot not in manifest.entry_at]
    is_sole_target = _list_targets(manifest) == [target]
    with Destination.locked(root, get_zoo_key(store, layout), layout.folders_are_models) as destination:
        require_matches(only, [*destination.models, *(entry.model for entry in entries)])
        # Those already here count too, as they may share a file that is to change.
        concerned = with_relatives([*destination.models, *filter(is_wanted, (one.model for one in entries))], entries)
        concerned_entries = [entry for entry in entries if entry.model in concerned]
        work = Work(concerned_entries, layout, destination, progress, is_sole_target)
        work.updates = [update for update in work.updates if any(map(is_wanted, update.models))]
        updates = [update for update in work.updates if not work.cause(update)]
        pieces = {path: piece for update in updates for path, piece in update.puts.items()}
        work.errors |= _each(pieces, lambda path: destination.stage(path, pieces[path], store), "Pulling", progress)
        result = work.result(destination.commit([update for update in updates if not work.cause(update)]))
    return replace(result, absent=absent)


class Work:
    """The difference between the published models and those in the destination."""

    def __init__(
        self, entries: list[Entry], layout: Layout, destination: Destination, progress: bool, is_sole_target: bool
    ) -> None:
        self.errors: dict[str, str] = {}
        """By path. A model that has no layout has its error under its id."""
        self._old, self._new = dict(destination.models), dict[str, Pulled]()
        self._published = {entry.model for entry in entries}
        self._pieces: dict[str, Piece] = {}
        self._families = joined(lasting_ties(map(Member.of, entries)))
        names = {model: name for family in self._families for name in [min(family)] for model in family}
        for entry in entries:
            self._add(entry, layout, names[entry.model], is_sole_target)
        self._lacking: set[str] = set()

        def look(path: str) -> None:
            if destination.lacks(path, self._pieces[path]):
                self._lacking.add(path)

        self.errors = _each(self._pieces, look, "Checking", progress) | self.errors
        self._elsewhere = destination.readers_in_other_zoos()
        for path in self._lacking & self._elsewhere.keys():
            if others := self._elsewhere[path] - self._published:
                self.errors[path] = f"{min(others)}, of another zoo in this folder, needs another version of {path}"
        self._stale = {path for pulled in self._old.values() for path in pulled.paths}
        self._stale -= {*self._pieces, *self._elsewhere}
        self.updates = [self._update(sorted(models)) for models in joined(self._ties())]

    def cause(self, update: Update) -> tuple[str, str] | None:
        """The model that keeps the update from being made, and why."""
        own_errors = ((model, self._error(model)) for model in update.models)
        return next(((model, error) for model, error in own_errors if error), None)

    def result(self, failed: dict[str, str]) -> Pull:
        result = Pull()
        for update in self.updates:
            cause = self.cause(update)
            for model in update.models:
                is_changing = model not in self._new or not self._is_settled(model)
                if error := self._error(model) or (is_changing and failed.get(model)):
                    result.failed[model] = error
                elif cause and is_changing:
                    result.failed[model] = f"it works together with {cause[0]}, which failed: {cause[1]}"
                elif model not in self._new:
                    result.removed.append(model)
                else:
                    (result.updated if is_changing else result.unchanged).append(model)
        return Pull(
            updated=sorted(result.updated),
            unchanged=sorted(result.unchanged),
            removed=sorted(result.removed),
            failed=dict(sorted(result.failed.items())),
        )

    def _add(self, entry: Entry, layout: Layout, family: str, is_sole_target: bool) -> None:
        try:
            bundle = layout.bundle(entry)
        except WorkflowError as error:
            self.errors[entry.model] = str(error)
            return
        version = PublishedVersion(target=entry.target, is_sole_target=is_sole_target, hashes=bundle.hashes)
        self._new[entry.model] = Pulled(
            graph=bundle.graph, weights=bundle.weights, paths=tuple(bundle.pieces), family=family, versions=(version,)
        )
        for path, piece in bundle.pieces.items():
            if self._pieces.setdefault(path, piece).sha256 != piece.sha256:
                self.errors[path] = f"the manifest has two versions of {path}; a run or a rollback must settle that"

    def _ties(self) -> Iterator[Tie]:
        """Models change together if they work together now or did before, or if a file that they share changes."""
        yield from ((model, ("now", index)) for index, family in enumerate(self._families) for model in family)
        yield from ((model, ("before", old.family)) for model, old in self._old.items() if old.family)
        unnamed = [(model, old) for model, old in self._old.items() if not old.family]  # 0.1.0 recorded no families.
        yield from lasting_ties(Member(model, old.weights, dict.fromkeys(old.paths, "")) for model, old in unnamed)
        changing = self._lacking | self._stale | self.errors.keys()
        changing &= set[str]().union(*map(self._paths, self._old))  # Any other is new to all of its readers.
        for model in {*self._old, *self._new}:
            yield from ((model, path) for path in self._paths(model) & changing)

    def _update(self, models: list[str]) -> Update:
        paths = set[str]().union(*map(self._paths, models))
        puts = {path: self._pieces[path] for path in paths & self._lacking}
        return Update({model: self._new.get(model) for model in models}, puts, paths & self._stale)

    def _paths(self, model: str) -> set[str]:
        return {path for pulled in (self._old.get(model), self._new.get(model)) if pulled for path in pulled.paths}

    def _is_settled(self, model: str) -> bool:
        paths = self._paths(model)
        return not (paths & self._lacking or paths & self._stale)

    def _error(self, model: str) -> str | None:
        paths = self._new[model].paths if model in self._new else [model] if model in self._published else []
        return next((self.errors[path] for path in paths if path in self.errors), None)


def _list_targets(manifest: Manifest) -> list[str]:
    return sorted({result.target for result in (*manifest.entries, *manifest.failures)})


def _each(paths: Collection[str], step: Callable[[str], None], doing: str, progress: bool) -> dict[str, str]:
    """Returns the error for each path at which the step failed."""
    errors = {}

    def attempt(path: str) -> None:
        try:
            step(path)
        except (WorkflowError, OSError) as error:
            errors[path] = str(error)

    console = Console(stderr=True)
    # Unlike an executor, this pool does not wait for its downloads after Ctrl-C.
    with ThreadPool(min(AT_ONCE, len(paths)) or 1) as pool:
        steps = pool.imap_unordered(attempt, paths)
        list(
            track(
                steps,
                doing,
                len(paths),
                console=console,
                transient=True,
                disable=not (progress and console.is_terminal),
            )
        )
    return errors
