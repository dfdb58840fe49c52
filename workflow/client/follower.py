"""Keeps a running service on the published version of a model, without dropping a request."""

import ctypes
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from workflow.client import PathLike, open_zoo
from workflow.client.model_files import ModelFiles
from workflow.serving.record import Hashes
from workflow.spec.errors import WorkflowError

PATIENCE = 5.0
"""Seconds. A service has a version to go on with, and its next look is the retry."""
MAX_PULL_ATTEMPTS = 3
"""Another process can replace the files between a pull and the load."""

log = logging.getLogger("zoofuse")


def _open_model(path: Path) -> Any:
    from workflow.runtime import open_model

    return open_model(path)


@dataclass
class Version:
    loaded: Any
    hashes: Hashes
    process_id: int = field(default_factory=os.getpid)
    """Of the process that loaded it."""
    holders: int = 1
    """The requests under way, and the follower while this is its current version."""


class Follower:
    """Pulls and loads a model, and does so again whenever a run or a rollback changes it or its family.

    `model` is its id. `load` is given its path, and may open the family's other graphs and its tokenizer too: no pull
    changes them meanwhile. `every` is the seconds between looks at the store; with None, only `refresh` looks. `store`
    takes a store's keys, such as `endpoint`.
    """

    def __init__(
        self,
        url: PathLike,
        dest: PathLike,
        model: str,
        *,
        target: str | None = None,
        load: Callable[[Path], Any] = _open_model,
        every: float | None = 60.0,
        **store: Any,
    ) -> None:
        if every is not None and every <= 0:
            raise ValueError("`every` is a number of seconds above 0, or None")
        self.error: Exception | None = None
        """Why the latest look left the service behind the store."""
        publish_store = open_zoo(url, **{"patience": PATIENCE} | store)[0].store
        self._files = ModelFiles(publish_store, Path(dest).absolute(), model, target)
        self._model, self._load, self._every = model, load, every
        self._current: Version | None = None
        self._process_id = os.getpid()
        self._create_locks(is_closed=False)
        self._look()
        if self.error and not self._current:
            raise self.error
        self._report()
        _followers.add(self)
        self._start_watcher()

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """One request, on the current version."""
        with self.current() as model:
            return model.run(feeds)

    @contextmanager
    def current(self) -> Iterator[Any]:
        """What `load` returned. It stays open until the block ends, so a request of many steps sees one version."""
        self._resume_after_fork()
        with self._counting:
            if not (version := self._current):
                raise WorkflowError(f"the follower of {self._model} is closed")
            version.holders += 1
        try:
            yield version.loaded
        finally:
            self._let_go(version)

    def refresh(self) -> bool:
        """Look at the store now. Returns whether another version took over. A failure is logged, and in `error`."""
        before = self._current
        self._resume_after_fork()
        self._look()
        self._report()
        return before is not None and self._current is not None and self._current.hashes != before.hashes

    def close(self) -> None:
        """Stop following. Requests that are under way finish."""
        self._closed.set()
        with self._refreshing:
            self._put_in_service(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create_locks(self, is_closed: bool) -> None:
        self._counting, self._refreshing, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._resuming = threading.RLock()
        if is_closed:
            self._closed.set()

    def _reset_in_child(self) -> None:
        """A lock that another thread held during the fork would never be released in the child."""
        self._create_locks(self._closed.is_set())
        if self._current:
            _leak_object(self._current.loaded)

    def _resume_after_fork(self) -> None:
        """Load the model again and restart the watcher, since a fork copies neither's threads.

        This waits for the child's first use of the follower, so that a forked preprocessing pool loads nothing.
        """
        with self._resuming:
            if self._process_id != os.getpid():
                self._process_id = os.getpid()
                self.refresh()
                self._start_watcher()

    def _start_watcher(self) -> None:
        if self._every:
            threading.Thread(target=self._watch, args=(self._every,), name="zoofuse-follower", daemon=True).start()

    def _watch(self, every: float) -> None:
        while not self._closed.wait(every):
            self.refresh()

    def _look(self) -> None:
        with self._refreshing:
            if self._closed.is_set():
                return
            try:
                self._synchronize()
                self.error = None
            except Exception as error:  # `load` is the user's, and nothing may end the service.
                self.error = error

    def _synchronize(self) -> None:
        for _ in range(MAX_PULL_ATTEMPTS):
            try:
                hashes = self._files.pull_published()
            except Exception:
                self._load_without_pull()
                raise
            if self._load_version(hashes):
                return
        raise WorkflowError(f"another process keeps replacing {self._files.graph_path}; give each target a directory")

    def _load_without_pull(self) -> None:
        """The directory may hold the published version from another process, or one from before a restart."""
        try:
            if (hashes := self._files.published_hashes) and self._load_version(hashes):
                return
            if hashes := self._current.hashes if self._current else self._files.find_recorded_hashes():
                self._load_version(hashes)
        except Exception as error:  # The pull's error is the one that the caller gets.
            log.warning("cannot load %s from its directory: %s", self._model, error)

    def _load_version(self, hashes: Hashes) -> bool:
        """Serve the version that has `hashes`. Return False if that takes files which the directory does not hold."""
        if self._current and self._current.hashes == hashes and self._current.process_id == os.getpid():
            return True
        with self._files.lock_files(hashes) as is_intact:
            if not is_intact:
                return False
            self._files.check_host(hashes)
            version = Version(self._load(self._files.graph_path), hashes)
        self._put_in_service(version)
        log.info("loaded %s; the latest pull was of manifest %s", self._model, self._files.pulled_manifest_id)
        return True

    def _put_in_service(self, version: Version | None) -> None:
        with self._counting:
            old, self._current = self._current, version
        if old:
            self._let_go(old)

    def _let_go(self, version: Version) -> None:
        with self._counting:
            version.holders -= 1
            if version.holders:
                return
        loaded, version.loaded = version.loaded, None
        if version.process_id != os.getpid():
            _leak_object(loaded)
            return
        try:
            if hasattr(loaded, "close"):
                loaded.close()
        except Exception:  # The request that happened to be its last must not fail for that.
            log.exception("an earlier version of %s did not close", self._model)

    def _report(self) -> None:
        if self.error:
            log.warning("%s stays at the version that it has: %s", self._model, self.error)


def _leak_object(inherited: object) -> None:
    """Keep a forked child from ever destroying `inherited`, even at exit.

    An onnxruntime session's destructor joins threads that exist only in the parent.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _reset_followers_in_child() -> None:
    for follower in _followers:
        follower._reset_in_child()


_followers = weakref.WeakSet[Follower]()
os.register_at_fork(after_in_child=_reset_followers_in_child)
