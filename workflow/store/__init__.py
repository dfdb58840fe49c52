"""Where models come from and go to: S3, a folder, or Hugging Face. Each kind's client is imported only if used."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from workflow.spec.location import Location
from workflow.store.base import (
    ChangedError,
    FullError,
    Item,
    MissingError,
    OutageError,
    Store,
    StoreError,
    Survey,
    WritableStore,
    sha256,
)
from workflow.store.folder import FolderStore
from workflow.store.source_directory import SourceDirectoryStore

__all__ = [
    "ChangedError",
    "FullError",
    "Item",
    "Location",
    "MissingError",
    "OutageError",
    "Store",
    "StoreError",
    "Survey",
    "WritableStore",
    "in_parallel",
    "open_source",
    "open_store",
    "sha256",
]

T = TypeVar("T")


@cache
def open_store(location: Location) -> WritableStore:
    if location.kind == "folder":
        return FolderStore(location)
    from workflow.store.s3 import S3Store

    return S3Store(location)


@cache
def open_source(location: Location) -> Store:
    if location.kind == "folder":
        return SourceDirectoryStore(location)
    if location.kind == "s3":
        return open_store(location)
    from workflow.store.hub import HubStore

    return HubStore(location)


def in_parallel(request: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """`map` for requests, whose time is mostly latency. None is under way when it returns or raises a failure."""
    pool = ThreadPoolExecutor(8)
    try:
        return list(pool.map(request, *arguments))
    except Exception:
        pool.shutdown()
        raise
    finally:
        pool.shutdown(wait=False)  # Ctrl-C must not wait for a store that hangs.
