"""One thread that runs functions for any number of callers."""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


class DedicatedThread:
    """Unlike a `ThreadPoolExecutor`, this still accepts work after the main thread has returned.

    The thread ends on `close`, or when this object is garbage-collected.
    """

    def __init__(self, name: str) -> None:
        self._tasks, self._lock = Tasks(), threading.Lock()
        self._thread = threading.Thread(target=_run_tasks, args=(self._tasks,), name=name, daemon=True)
        self._thread.start()
        self._request_stop = weakref.finalize(self, self._tasks.put, None)
        self._request_stop.atexit = False  # Its thread-local GPU state must not be freed while the process exits.

    def call(self, function: Callable[[], T]) -> T:
        """Run `function` on the thread, and return its result or raise its exception."""
        if not self._thread.is_alive():
            raise RuntimeError(f"thread {self._thread.name} is not running: it was closed, or this process is a fork")
        future: Future[T] = Future()
        with self._lock:
            if not self._request_stop.alive:
                raise RuntimeError(f"thread {self._thread.name} is being closed")
            self._tasks.put((function, future))
        return future.result()

    def close(self) -> None:
        """Wait for the pending calls, and end the thread."""
        if self._thread.is_alive():
            with self._lock:
                self._request_stop()
            self._thread.join()


def _run_tasks(tasks: Tasks) -> None:
    while task := tasks.get():
        _run_task(*task)
        del task  # It refers to its caller, which could otherwise not be garbage-collected.


def _run_task(function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
