"""The folder that a zoo is pulled into. It records what was put there, and touches nothing else."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from workflow import paths
from workflow.serving.bundle import Generated, Piece
from workflow.serving.grounds import Grounds
from workflow.serving.moves import Change, is_file
from workflow.serving.record import RECORD, Pulled, Record, Seen, get_stamp
from workflow.serving.stand_in import locked
from workflow.spec.errors import WorkflowError
from workflow.store import Store, sha256


@dataclass
class Update:
    """What must change in one step."""

    models: dict[str, Pulled | None]
    """As they are to be. None for one that leaves."""
    puts: dict[str, Piece] = field(default_factory=dict)
    drops: set[str] = field(default_factory=set)


class Destination:
    def __init__(self, grounds: Grounds, zoo: str) -> None:
        self._grounds, self._root, self._zoo = grounds, grounds.root, zoo
        self._staged: dict[str, Path] = {}
        self._placed: set[Path] = set()
        self._vouched: set[str] = set()
        """The paths whose hashes this pull has made sure of."""
        self._record = Record.read(self._root)
        self._saved = self._record.model_dump_json()
        self.models = self._record.zoos.setdefault(zoo, {})

    @classmethod
    @contextmanager
    def locked(cls, root: Path, zoo: str, folders_are_models: bool) -> Iterator["Destination"]:
        """One pull at a time. A second waits for the first."""
        root.mkdir(parents=True, exist_ok=True)
        grounds = Grounds(root.resolve(strict=True), folders_are_models)
        while True:
            with locked(grounds.root):
                held = grounds.root.stat()
                grounds.recover(grounds.root / path for path in cls(grounds, zoo)._record.files)
                if not os.path.samestat(held, grounds.root.stat()):
                    continue  # The lock is on a stand-in, which has now gone.
                destination = cls(grounds, zoo)
                destination._settle_claims()
                try:
                    yield destination
                finally:
                    grounds.sweep()
                return

    def readers_in_other_zoos(self) -> dict[str, set[str]]:
        readers = defaultdict(set)
        for zoo, models in self._record.zoos.items():
            for model, pulled in models.items() if zoo != self._zoo else ():
                for path in pulled.paths:
                    readers[path].add(model)
        return readers

    def lacks(self, path: str, piece: Piece) -> bool:
        """Whether the piece must be put there. Raises if that would take the place of something of the user's."""
        file = self._root / path
        self._require_a_way_to(path)
        found, seen = self._hash(path), self._record.files.get(path)
        is_ours = seen is not None and not seen.theirs and not paths.is_symlink(file)
        if found == piece.sha256:
            self._remember(path, found, theirs=not is_ours)
            return False
        if found and seen and found != seen.sha256 and isinstance(piece, Generated) and piece.editable:
            if seen.sha256 == piece.sha256:
                return False
            raise WorkflowError(f"{file} has your changes, but the model needs a new one; move it")
        inside = paths.iter_files(file)
        if (is_file(file) and not is_ours) or not all(self._wrote(str(one.relative_to(self._root))) for one in inside):
            raise _in_the_way(file)
        return True

    def stage(self, path: str, piece: Piece, store: Store) -> None:
        """Get a checked copy ready, on the disk where it belongs."""
        staged = self._grounds.spare(self._root / path)
        try:
            if isinstance(piece, Generated):
                staged.write_bytes(piece.content)
            else:
                store.download(piece.key, staged)
                if sha256(staged) != piece.sha256:
                    raise WorkflowError(
                        f"{store.url}/{piece.key} does not have the SHA-256 that the manifest gives; "
                        "`zoofuse check --repair` has it rebuilt"
                    )
            _flush(staged)
        except BaseException:
            staged.unlink(missing_ok=True)  # The room may be what another model needs.
            raise
        self._staged[path] = staged

    def commit(self, updates: list[Update]) -> dict[str, str]:
        """Make each update whole or not at all. Returns the error for each model of those that failed."""
        before, failed = dict(self.models), dict[str, str]()
        self._claim(updates)
        batches: dict[Path | None, list[tuple[Update, Change]]] = defaultdict(list)
        for update in updates:
            try:
                change = self._change(update, before)
                batches[self._grounds.folder_of(change) if change.paths else None].append((update, change))
            except (WorkflowError, OSError) as error:
                failed.update(dict.fromkeys(update.models, str(error)))
                self._set_models({model: before.get(model) for model in update.models})
        # The models of one folder switch together, or each would need a stand-in for all of it.
        queue = list(batches.values())
        while queue:
            batch = queue.pop()
            try:
                self._switch(batch)
            except OSError as error:
                if len(batch) > 1:
                    queue += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                else:  # The claims stay, for even the undoing may have failed.
                    failed.update(dict.fromkeys(batch[0][0].models, str(error)))
        self._grounds.sweep()
        self._settle_claims()
        if batches.keys() - {None}:
            self._renew_stamps()
        self._save()
        return failed

    def _claim(self, updates: list[Update]) -> None:
        """Record both versions as ours, so that the next pull can finish the work from any point."""
        for update in updates:
            for path, piece in update.puts.items():
                seen = self._record.files.get(path)
                ours = seen if seen and not seen.theirs else Seen()
                self._record.files[path] = ours.model_copy(update={"incoming": piece.sha256})
            for model, new in update.models.items():
                old = self.models.get(model)
                if new and (update.puts or update.drops):
                    both = tuple(dict.fromkeys((*new.paths, *(old.paths if old else ()))))
                    earlier = [version for version in (old.versions if old else ()) if version not in new.versions]
                    self.models[model] = new.model_copy(update={"paths": both, "versions": (*new.versions, *earlier)})
        if any(update.puts or update.drops for update in updates):
            self._save()

    def _change(self, update: Update, before: dict[str, Pulled]) -> Change:
        # The downloads took time, in which the user may have put something there.
        puts = {self._root / path: self._staged[path] for path, piece in update.puts.items() if self.lacks(path, piece)}
        versions = [pulled for model in update.models for pulled in (before.get(model), update.models[model]) if pulled]
        graphs = [pulled.graph for pulled in versions if pulled.graph in update.puts or self._wrote(pulled.graph)]
        # A file that someone has changed is theirs, and stays.
        drops = [path for path in update.drops if self._wrote(path)]
        return Change(puts, self._places(drops), self._places(graphs))

    def _switch(self, batch: list[tuple[Update, Change]]) -> None:
        whole = Change.of_all(change for _, change in batch)
        # A new file that several models share has come with the first of them.
        whole.puts = {path: staged for path, staged in whole.puts.items() if path not in self._placed}
        if whole.paths:
            self._grounds.switch(whole)
        self._placed |= whole.puts.keys()
        for update, _ in batch:
            self._set_models(update.models)
            for path in update.drops:
                self._record.files.pop(path, None)
                self._grounds.prune(self._root / path)
            for path, piece in update.puts.items():
                self._remember(path, piece.sha256, theirs=self._record.files[path].theirs)

    def _set_models(self, models: dict[str, Pulled | None]) -> None:
        for model, pulled in models.items():
            if pulled:
                self.models[model] = pulled
            else:
                self.models.pop(model, None)

    def _settle_claims(self) -> None:
        """Find out which version each claimed path holds."""
        for path, seen in list(self._record.files.items()):
            if seen.incoming and self._hash(path) == seen.incoming:
                self._remember(path, seen.incoming)
            elif seen.incoming and seen.sha256:
                seen.incoming = ""
            elif seen.incoming:
                del self._record.files[path]

    def _renew_stamps(self) -> None:
        """A hard link moves a file's change time, so a stand-in would have the next pull read every file again."""
        for path in self._vouched & self._record.files.keys():
            seen, stamp = self._record.files[path], get_stamp(self._root / path)
            if stamp.rpartition("-")[0] == seen.stamp.rpartition("-")[0]:
                seen.stamp = stamp

    def _require_a_way_to(self, path: str) -> None:
        longest = os.pathconf(self._root, "PC_NAME_MAX")
        if name := next((name for name in Path(path).parts if len(os.fsencode(name)) > longest), None):
            raise WorkflowError(f"the name {name} is longer than the {longest} bytes that this disk allows")
        for folder in reversed(Path(path).parents[:-1]):
            place = self._root / folder
            if is_file(place) and not paths.is_directory(place) and not self._wrote(str(folder)):
                raise _in_the_way(place)

    def _wrote(self, path: str) -> bool:
        """Whether the file there is one that a pull wrote."""
        seen = self._record.files.get(path)
        if seen is None or seen.theirs or paths.is_symlink(self._root / path):
            return False
        return self._hash(path) == seen.sha256

    def _hash(self, path: str) -> str | None:
        return self._record.hash_file(self._root, path)

    def _remember(self, path: str, digest: str, theirs: bool = False) -> None:
        self._record.files[path] = Seen(sha256=digest, stamp=get_stamp(self._root / path), theirs=theirs)
        self._vouched.add(path)

    def _places(self, relative_paths: Iterable[str]) -> set[Path]:
        return {self._root / path for path in relative_paths}

    def _save(self) -> None:
        content = self._record.model_dump_json()
        if content != self._saved:
            staged = self._grounds.spare(self._root / RECORD)
            staged.write_bytes(content.encode())
            _flush(staged)
            staged.replace(self._root / RECORD)
            self._saved = content


def _in_the_way(path: Path) -> WorkflowError:
    return WorkflowError(f"{path} is in the way, and no pull wrote it; move it")


def _flush(file: Path) -> None:
    with file.open("rb") as content:
        os.fsync(content.fileno())
