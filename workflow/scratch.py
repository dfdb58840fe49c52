"""Scratch folders that do not pile up, even when their owners are killed.

The owner holds a lock inside its folder, which the system drops when the owner dies. Whoever comes next removes
the folders that nobody holds.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workflow.locks import lock_path
from workflow.paths import list_directory

PREFIX = "zoofuse-"
LOCK = ".scratch-lock"


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    sweep(parent)
    folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    try:
        with lock_path(folder / "new-lock"):
            # Under its real name, the lock is never seen free.
            (folder / "new-lock").rename(folder / LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def scratch_file(parent: Path) -> Iterator[Path]:
    """A file that is its own lock. Unlike a folder, it takes no room on a disk that is nearly full."""
    for abandoned in list_directory(parent, f"{PREFIX}*.part"):
        with suppress(OSError), lock_path(abandoned, os.O_RDWR, blocking=False):
            abandoned.unlink()
    new = parent / f"{PREFIX}{uuid.uuid4().hex}"
    with lock_path(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL):
        path = new.rename(new.with_suffix(".part"))
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)


def sweep(parent: Path | None = None) -> None:
    with suppress(OSError):  # A temporary directory may be writable but not listable.
        for directory in list_directory(parent or Path(tempfile.gettempdir()), f"{PREFIX}*"):
            # On an error, the lock is held, absent, or another user's.
            with suppress(OSError), lock_path(directory / LOCK, os.O_RDWR, blocking=False):
                shutil.rmtree(directory, ignore_errors=True)
