"""Changes many files of a folder in one step, which neither an error nor a kill can split.

1. A stand-in for the folder is made of hard links to its files, and the change is made there.
2. The two swap places, in one system call. From here on, every reader sees the new version.
3. The real folder, now out of sight, catches up with the stand-in.
4. They swap back. So whoever holds the folder itself, as a container's mount does, never loses it.

The work happens in a folder of its own, with a note from which the next pull can finish steps 3 and 4.
"""

import ctypes
import errno
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from workflow.locks import lock_path
from workflow.paths import is_directory, iter_directories, iter_files
from workflow.serving.moves import Change, is_file, prune, rearrange, status_of
from workflow.spec.errors import WorkflowError

PART = ".zoofuse-part-"
"""Begins the names of the files that a pull has not yet put in place, or has moved aside."""
AT_FDCWD, RENAME_EXCHANGE = -100, 2
UNSUITED = {
    *(errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EMLINK, errno.EBUSY),
    *(errno.EPERM, errno.EACCES, errno.EROFS, errno.EEXIST),
}
"""The errors of a place where hard links, or the swap of two folders, are not to be had."""


class UnsuitedError(Exception):
    """Nothing was changed."""


class UnfinishedError(WorkflowError):
    """The new version is served, but by the stand-in."""


class Note(BaseModel):
    folder: Path
    inode: int | None
    """Of the real folder, if there is one."""
    drops: list[Path]
    graphs: list[Path]
    """Both are relative to the folder."""


class StandIn:
    def __init__(self, workspace: Path) -> None:
        self._workspace = workspace
        self._note = workspace / "note.json"
        self._hidden = workspace / "parent" / "folder"
        """Whichever of the two is not being served."""
        self._known: set[int] = set()
        """The inodes that the real folder has, or has had."""

    def switch(self, folder: Path, change: Change, may_vanish: bool) -> None:
        """The change's ready files are linked, and so stay where they are."""
        with _unsuited_places_refused():
            self._workspace.mkdir(mode=0o700)
        with ExitStack() as locks:
            try:
                with _unsuited_places_refused():
                    self._prepare(folder, change, may_vanish)
                    self._lock_hidden(locks)
                    _swap(self._hidden, folder)
            finally:
                self.finish(is_locked=True)

    def finish(self, is_locked: bool = False) -> None:
        """Bring the real folder back if it is out of sight, and clear up. Also after a pull that was killed."""
        try:
            status = status_of(self._workspace)
            if not status or not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
                return
            note, hidden = self._read_note(), status_of(self._hidden)
            if note and hidden and hidden.st_ino == note.inode:
                with ExitStack() as locks:
                    if not is_locked:
                        self._lock_hidden(locks)
                    self._bring_back(note)
            for directory in iter_directories(self._workspace):
                directory.chmod(0o700)
            shutil.rmtree(self._workspace)
        except OSError as error:
            raise UnfinishedError(f"cannot clear up {self._workspace}: {error}; the next pull does that") from None

    def _prepare(self, folder: Path, change: Change, may_vanish: bool) -> None:
        # A new folder inherits its group and its ACL from the one that it is made in.
        self._hidden.parent.mkdir()
        _copy_status(folder.parent, self._hidden.parent)
        self._hidden.parent.chmod(self._hidden.parent.stat().st_mode | stat.S_IRWXU)
        real = status_of(folder)
        if real:
            self._clone(folder, self._hidden)
        note = Note(
            folder=folder,
            inode=real.st_ino if real else None,
            drops=[path.relative_to(folder) for path in change.drops],
            graphs=[path.relative_to(folder) for path in change.graphs if path.is_relative_to(folder)],
        )
        self._update(self._hidden, {path.relative_to(folder): file for path, file in change.puts.items()}, note.drops)
        if may_vanish:
            prune([self._hidden / "anything"], self._hidden.parent)
        with self._note.open("w") as file:
            file.write(note.model_dump_json())
            file.flush()
            os.fsync(file.fileno())

    def _clone(self, folder: Path, copy: Path) -> None:
        copy.mkdir()
        with os.scandir(folder) as found:
            entries = [entry for entry in found if not entry.name.startswith(PART)]
        for entry in entries:
            if is_directory(Path(entry.path), follow_symlinks=False):
                self._clone(Path(entry.path), copy / entry.name)
            else:
                os.link(entry.path, copy / entry.name, follow_symlinks=False)
                self._known.add((copy / entry.name).lstat().st_ino)
        _copy_status(folder, copy)

    def _bring_back(self, note: Note) -> None:
        served = note.folder
        drops = [path for path in note.drops if not is_file(served / path)]
        self._update(self._hidden, self._news(served, self._hidden), drops, note.graphs)
        if not status_of(served):
            prune([self._hidden / "anything"], self._hidden.parent)
        _swap(self._hidden, served)
        if last_moment := self._news(self._hidden, served):  # Someone else wrote these while the stand-in served.
            self._update(served, last_moment)

    def _news(self, stand_in: Path, real: Path) -> dict[Path, Path]:
        """The files of the stand-in that the real folder has never had, by their paths within it."""
        news = {}
        for file in iter_files(stand_in):
            inode, theirs = file.lstat().st_ino, status_of(real / file.relative_to(stand_in))
            if inode not in self._known and not (theirs and theirs.st_ino == inode):
                news[file.relative_to(stand_in)] = file
            self._known.add(inode)
        return news

    def _update(
        self, top: Path, puts: dict[Path, Path], drops: Iterable[Path] = (), graphs: Iterable[Path] = ()
    ) -> None:
        links = {top / path: self._spare(path) for path in puts}
        for path, file in puts.items():
            os.link(file, links[top / path], follow_symlinks=False)
        change = Change(links, {top / path for path in drops}, {top / path for path in graphs})
        rearrange(change, self._spare)
        prune(change.drops, top)

    def _spare(self, _: Path) -> Path:
        return self._workspace / uuid.uuid4().hex

    def _read_note(self) -> Note | None:
        with suppress(FileNotFoundError, ValidationError):  # Nothing is swapped until the note is whole.
            return Note.model_validate_json(self._note.read_bytes())
        return None

    def _lock_hidden(self, locks: ExitStack) -> None:
        """If it takes the place of the destination itself, another pull must find it locked."""
        if status_of(self._hidden):
            locks.enter_context(locked(self._hidden))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for whoever holds the folder."""
    while True:
        with lock_path(folder, os.O_RDONLY) as descriptor:
            if os.path.samestat(os.fstat(descriptor), folder.stat()):  # It may have been a stand-in.
                yield
                return


def exchange(one: Path, other: Path) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "renameat2"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if libc.renameat2(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(other))


def _swap(one: Path, other: Path) -> None:
    """Either may be absent."""
    if status_of(one) and status_of(other):
        exchange(one, other)
    elif status_of(one):
        other.parent.mkdir(parents=True, exist_ok=True)
        one.rename(other)
    elif status_of(other):
        other.rename(one)


def _copy_status(folder: Path, copy: Path) -> None:
    status = folder.stat()
    with suppress(PermissionError):
        os.chown(copy, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
    shutil.copystat(folder, copy)


@contextmanager
def _unsuited_places_refused() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in UNSUITED:
            raise UnsuitedError from error
        raise
