"""Changes a folder's files by renames alone, which can all be undone."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from workflow.paths import iter_directories, stat_if_present


@dataclass
class Change:
    puts: dict[Path, Path] = field(default_factory=dict)
    """For each path, the ready file that is to take its place."""
    drops: set[Path] = field(default_factory=set)
    graphs: set[Path] = field(default_factory=set)
    """Those that load any of these files, whether or not they change themselves."""

    @property
    def paths(self) -> set[Path]:
        return self.puts.keys() | self.drops

    @classmethod
    def of_all(cls, changes: Iterable["Change"]) -> "Change":
        whole = cls()
        for change in changes:
            whole.puts |= change.puts
            whole.drops |= change.drops
            whole.graphs |= change.graphs
        return whole


def rearrange(change: Change, spare: Callable[[Path], Path]) -> None:
    """The graphs step aside first and return last, so that none is ever beside another version's files.

    `spare` gives a new name, on the same disk, for a file that steps aside. After an error, all is as it was.
    """
    done: list[tuple[Path, Path]] = []

    def move(source: Path, target: Path) -> Path:
        done.append((source, target))
        _move(source, target)
        return target

    try:
        leaving = dict.fromkeys([*change.graphs, *change.paths])
        aside = {path: move(path, spare(path)) for path in leaving if is_file(path)}
        returning = {graph: aside[graph] for graph in change.graphs - change.drops if graph in aside} | change.puts
        for path in sorted(returning, key=change.graphs.__contains__):
            move(returning[path], path)
    except BaseException:
        for source, target in reversed(done):
            if not is_file(source):
                _move(target, source)
        raise


def is_file(path: Path) -> bool:
    """Anything but a folder. Unlike `Path.is_file`, it follows no link, and takes no error for a no."""
    status = status_of(path)
    return status is not None and not stat.S_ISDIR(status.st_mode)


def status_of(path: Path) -> os.stat_result | None:
    return stat_if_present(path, follow_symlinks=False)


def prune(paths: Iterable[Path], top: Path) -> None:
    """Remove the folders between these paths and `top` that hold nothing."""
    for path in paths:
        for folder in path.relative_to(top).parents[:-1]:
            try:
                (top / folder).rmdir()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                    break


def _move(source: Path, target: Path) -> None:
    # In Triton's layout, a graph's name is a folder's in one version and a file's in the next.
    for directory in reversed(list(iter_directories(target))):
        directory.rmdir()
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
