"""The cache of environments and interpreters, which any number of processes may use at once."""

import glob
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workflow import paths
from workflow.environments.tools import InstallError
from workflow.locks import lock_path

LOCK_POLL_SECONDS = 0.1


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zoofuse", "environments").absolute()


def create_once(name: str, install: Callable[[Path], None], deadline: float) -> Path:
    """Return the cache entry `name`. If it has no `bin/python`, call `install` to create it in a new directory.

    An environment holds absolute paths and cannot be renamed, so the entry is a symbolic link, made only after
    `install` has returned. A killed process therefore never leaves an incomplete entry.
    """
    entry = get_cache_directory() / name
    if paths.is_file(entry / "bin/python"):
        return entry
    entry.parent.mkdir(parents=True, exist_ok=True)
    with _lock_until(entry.with_name(f"{name}.lock"), deadline):
        if paths.is_file(entry / "bin/python"):
            return entry
        entry.unlink(missing_ok=True)
        for stale_directory in paths.list_directory(entry.parent, f"{glob.escape(name)}@*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        directory = entry.with_name(f"{name}@{uuid.uuid4().hex[:8]}")
        try:
            install(directory)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        entry.symlink_to(directory.name)
    return entry


@contextmanager
def _lock_until(path: Path, deadline: float) -> Iterator[None]:
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(lock_path(path, blocking=False))
                break
            except BlockingIOError:
                if time.time() >= deadline:
                    raise InstallError(f"timed out waiting for another process to install {path.stem}") from None
                time.sleep(LOCK_POLL_SECONDS)
        yield
