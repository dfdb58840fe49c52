"""A store in a folder. On a cluster, every node must see the same one."""

import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workflow.locks import lock_path
from workflow.paths import exists, is_directory, is_symlink
from workflow.records.manifest import is_inside
from workflow.scratch import scratch_file
from workflow.spec.location import Location
from workflow.store.base import ChangedError, Item, MissingError, StoreError, Survey, local_failure, sha256

WORKSPACE = ".zoofuse"
"""Holds the lock for swaps, and the files that are still being written."""
KUBERNETES_DATA_LINK = "..data"
"""In a projected volume, each file links through it to a `..<timestamp>` directory. Neither of these is listed."""
NO_TARGET = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class FolderStore:
    def __init__(self, location: Location) -> None:
        self.location, self.url = location, location.url
        self._root = Path(location.url)

    def survey(self) -> Survey:
        return self._survey("")

    def list(self, folder: str = "") -> Iterator[Item]:
        with self._translating(folder):
            return iter(self._survey(folder).items if not folder or is_directory(self._root / folder) else ())

    def stat(self, key: str) -> Item:
        with self._translating(key):
            return _item(key, self._path(key).stat())

    def download(self, key: str, path: Path) -> None:
        with self._translating(key):
            shutil.copyfile(self._path(key), path)

    def read(self, key: str) -> tuple[bytes, str]:
        with self._translating(key):
            content = self._path(key).read_bytes()
        return content, hashlib.sha256(content).hexdigest()

    def sha256(self, key: str) -> str:
        with self._translating(key):
            return sha256(self._path(key))

    def write(self, key: str, content: bytes) -> None:
        with self._replacing(key) as partial:
            partial.write_bytes(content)

    def upload(self, key: str, path: Path) -> None:
        with self._replacing(key) as partial:
            shutil.copyfile(path, partial)

    def swap(self, key: str, content: bytes, token: str | None) -> None:
        with self._translating(key), lock_path(self._workspace() / "lock"):
            if token != (self.read(key)[1] if exists(self._path(key)) else None):
                raise ChangedError(f"{self.url}/{key} has changed")
            self.write(key, content)

    def delete(self, key: str) -> bool:
        with self._translating(key):
            self._path(key).unlink(missing_ok=True)
        # Top-level folders stay, so that a writer's folder does not vanish under it.
        with suppress(OSError):
            for folder in Path(key).parents[:-2]:
                (self._root / folder).rmdir()
        return True

    def _survey(self, folder: str) -> Survey:
        survey = Survey(self.location)
        with self._translating(folder):
            top = self._root / folder
            self._walk(survey, top, f"{folder}/" if folder else "", (top.stat(),))
        return survey

    def _walk(self, survey: Survey, directory: Path, prefix: str, ancestors: tuple[os.stat_result, ...]) -> None:
        """Follows the links that `_may_follow` allows, but no cycle. An unreadable directory is an error."""
        paths = list(directory.iterdir())
        if directory / KUBERNETES_DATA_LINK in paths:
            paths = [path for path in paths if not path.name.startswith("..")]
        for path in paths:
            key = prefix + path.name
            try:
                status = path.lstat()
                if stat.S_ISLNK(status.st_mode):
                    if not self._may_follow(path):
                        survey.outside_links.add(key)
                        continue
                    status = path.stat()
                if stat.S_ISREG(status.st_mode):
                    survey.items.append(_item(key, status))
                elif stat.S_ISDIR(status.st_mode) and not any(os.path.samestat(status, one) for one in ancestors):
                    self._walk(survey, path, f"{key}/", (*ancestors, status))
            except OSError as error:
                if error.errno not in NO_TARGET:
                    raise
                if is_symlink(path):  # Otherwise it was deleted during the walk.
                    survey.dead_links.add(key)

    def _may_follow(self, link: Path) -> bool:
        """Every link in a publish store is its operator's, such as `artifacts` on another disk."""
        return True

    def _path(self, key: str) -> Path:
        if not is_inside(key):
            raise StoreError(f"{key!r} points outside {self.url}")
        return self._root / key

    @contextmanager
    def _replacing(self, key: str) -> Iterator[Path]:
        """Yields a file to fill, which then takes the key's place whole."""
        path = self._path(key)
        with self._translating(key), scratch_file(self._workspace()) as partial:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(path)

    def _workspace(self) -> Path:
        (self._root / WORKSPACE).mkdir(parents=True, exist_ok=True)
        return self._root / WORKSPACE

    @contextmanager
    def _translating(self, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOENT:
                raise MissingError(f"{self._root / key}: {error.strerror}") from None
            raise local_failure(str(self._root / key), error) from None


def _item(key: str, status: os.stat_result) -> Item:
    # The change time catches a replacement that keeps the size and the modification time, as `cp -p` may.
    return Item(key, f"{status.st_mtime_ns:x}-{status.st_ctime_ns:x}", status.st_size)
