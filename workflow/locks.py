"""Exclusive `flock` locks that only the acquiring process holds.

A lock belongs to an open file description, which `fork` shares with the child. Closing the parent's descriptor
therefore releases nothing while a forked child lives.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_open_descriptors: set[int] = set()


@contextmanager
def lock_path(path: Path, flags: int = os.O_WRONLY | os.O_CREAT, *, blocking: bool = True) -> Iterator[int]:
    """Open `path` with `flags`, lock it and yield its descriptor.

    With `blocking=False`, raise `BlockingIOError` if another descriptor holds the lock.
    """
    descriptor, owner_pid = os.open(path, flags, 0o666), os.getpid()
    _open_descriptors.add(descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        yield descriptor
    finally:
        if os.getpid() == owner_pid:
            _open_descriptors.discard(descriptor)
            with suppress(OSError):  # Needed only for a child of a native library's fork, which runs no Python hook.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _close_inherited_descriptors() -> None:
    """Otherwise the child would keep the locks of a parent that is killed."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


os.register_at_fork(after_in_child=_close_inherited_descriptors)
