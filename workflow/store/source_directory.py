"""A source store in a directory. It follows no link out of itself.

Whoever can write to a source could otherwise publish any file that a worker can read. The links of a Hugging Face
cache to its own blobs are the one exception.
"""

import errno
import os
import re
import shutil
from pathlib import Path

from workflow.store.base import StoreError
from workflow.store.folder import NO_TARGET, FolderStore

CACHE_REPOSITORY = re.compile(r"(models|datasets|spaces)--.+")
SHARED_BLOB = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}")
"""Relative to the `blobs` directory that all repositories of a cache share."""
SEARCH_DIRECTORY = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY


class SourceDirectoryStore(FolderStore):
    def download(self, key: str, path: Path) -> None:
        with (
            self._translating(key),
            open(_open_without_links(self._path(key)), "rb") as source,
            path.open("wb") as copy,
        ):
            shutil.copyfileobj(source, copy)

    def _path(self, key: str) -> Path:
        """Return the real path of `key`."""
        path = super()._path(key)
        target = path.resolve(strict=True)
        if not self._is_allowed_target(path, target):
            raise StoreError(f"{path} is behind a link that leaves the store; copy the file into {self.url}")
        return target

    def _may_follow(self, link: Path) -> bool:
        try:
            target = link.resolve(strict=True)
        except OSError as error:
            if error.errno not in (*NO_TARGET, errno.EACCES):
                raise
            target = link.resolve()  # If this is in the store, the walk meets the same error and handles it.
        return self._is_allowed_target(link, target)

    def _is_allowed_target(self, path: Path, target: Path) -> bool:
        root = self._root.resolve(strict=True)
        if target.is_relative_to(root):
            return True
        parent = path.parent.resolve(strict=True)
        repositories = [above for above in (parent, *parent.parents) if CACHE_REPOSITORY.fullmatch(above.name)]
        return parent.is_relative_to(root) and any(_is_blob(target, repository) for repository in repositories)


def _is_blob(target: Path, repository: Path) -> bool:
    shared_blobs = repository.parent / "blobs"
    if target.is_relative_to(shared_blobs):
        return SHARED_BLOB.fullmatch(target.relative_to(shared_blobs).as_posix()) is not None
    return target.parent == repository / "blobs"


def _open_without_links(real_path: Path) -> int:
    """Fail if a component of `real_path` was replaced by a link after it was checked."""
    directory = os.open(real_path.anchor, SEARCH_DIRECTORY)
    try:
        for name in real_path.parts[1:-1]:
            parent, directory = directory, os.open(name, SEARCH_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory)
            os.close(parent)
        # O_NONBLOCK, or a named pipe would block the open.
        return os.open(real_path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory)
    finally:
        os.close(directory)
