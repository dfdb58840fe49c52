"""Path queries that distinguish an absent path from an unreadable one.

From Python 3.14, `Path.exists`, `is_file`, `is_dir` and `is_symlink` return False on any OSError, as `os.path`'s
always have. `glob`, `rglob` and `walk` skip an unreadable directory. These functions return False or nothing only for
an absent path, and raise on an I/O or permission error.
"""

import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path


def stat_if_present(path: Path, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return the status of `path`, or None if it or one of its parent directories is absent."""
    try:
        return path.stat(follow_symlinks=follow_symlinks)
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: Path, *, follow_symlinks: bool = True) -> bool:
    return stat_if_present(path, follow_symlinks=follow_symlinks) is not None


def is_file(path: Path) -> bool:
    status = stat_if_present(path)
    return status is not None and stat.S_ISREG(status.st_mode)


def is_directory(path: Path, *, follow_symlinks: bool = True) -> bool:
    status = stat_if_present(path, follow_symlinks=follow_symlinks)
    return status is not None and stat.S_ISDIR(status.st_mode)


def is_symlink(path: Path) -> bool:
    status = stat_if_present(path, follow_symlinks=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def is_mount_point(path: Path) -> bool:
    status = stat_if_present(path, follow_symlinks=False)
    return status is not None and stat.S_ISDIR(status.st_mode) and status.st_dev != path.parent.stat().st_dev


def resolve_path(path: Path) -> Path:
    """Return `path` with its links resolved. It may be absent."""
    try:
        return path.resolve(strict=True)
    except (FileNotFoundError, NotADirectoryError):
        return path.resolve()


def list_directory(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the children of `directory` whose names match `pattern`, sorted."""
    try:
        with os.scandir(directory) as entries:
            return sorted(directory / entry.name for entry in entries if fnmatchcase(entry.name, pattern))
    except (FileNotFoundError, NotADirectoryError):
        return []


def iter_files(directory: Path) -> Iterator[Path]:
    """Yield everything under `directory` that is not a directory. A link is yielded and not followed."""
    for child in list_directory(directory):
        yield from iter_files(child) if is_directory(child, follow_symlinks=False) else [child]


def iter_directories(directory: Path) -> Iterator[Path]:
    """Yield `directory` and every directory under it, parents first. No link is followed."""
    if is_directory(directory, follow_symlinks=False):
        yield directory
        for child in list_directory(directory):
            yield from iter_directories(child)
