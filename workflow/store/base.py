"""What every store can do, and how it says no."""

import errno
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from workflow.spec.errors import WorkflowError
from workflow.spec.location import Location


class StoreError(WorkflowError):
    pass


class MissingError(StoreError):
    """There is no such key."""


class ChangedError(StoreError):
    """The key is not at the version that was asked for."""


class FullError(StoreError):
    """There is no room for what was to be written."""


class UnavailableError(StoreError):
    """The store is down or throttling, so the request is worth trying again. Callers of a store never see it."""


class OutageError(StoreError):
    """It stayed so for longer than the store's patience."""


def local_failure(where: str, error: BaseException) -> StoreError:
    """Says what kind of error it was, and none of its text, which may hold a credential."""
    if isinstance(error, OSError) and error.errno:
        kind = FullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StoreError
        return kind(f"{where}: {os.strerror(error.errno)}")
    return StoreError(f"{where}: the request failed with {type(error).__name__}")


class Item(NamedTuple):
    key: str
    version: str
    """Changes whenever the content does."""
    size: int


@dataclass
class Survey:
    """All of a store at one moment."""

    location: Location
    """Opens the store as it was at that moment, if it is of a kind that can do so."""
    items: list[Item] = field(default_factory=list)
    dead_links: set[str] = field(default_factory=set)
    """The keys of the links that have no target."""
    outside_links: set[str] = field(default_factory=set)
    """The keys of the links that were not followed, because their targets are outside the store."""


class Store(Protocol):
    """Keys are relative to `url`, with `/` between their parts. Every failure is a `StoreError`."""

    location: Location
    url: str

    def survey(self) -> Survey: ...

    def stat(self, key: str) -> Item: ...

    def download(self, key: str, path: Path) -> None:
        """Write the file at `path`, whose folder must exist."""


class WritableStore(Store, Protocol):
    """A write is atomic: readers see the old content or the new."""

    def list(self, folder: str = "") -> Iterator[Item]:
        """Everything under the folder, at any depth."""

    def read(self, key: str) -> tuple[bytes, str]:
        """The content, and the token that `swap` takes."""

    def sha256(self, key: str) -> str:
        """Of the content, which is read to find it."""

    def write(self, key: str, content: bytes) -> None: ...

    def upload(self, key: str, path: Path) -> None: ...

    def swap(self, key: str, content: bytes, token: str | None) -> None:
        """Write if the key is as it was read or, with no token, absent. Otherwise raise `ChangedError`."""

    def delete(self, key: str) -> bool:
        """A missing key is no error. False if the store hides the file, but keeps an old version of it."""


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
