"""Calls functions in another process, so that a crash, a hang or an out-of-memory kill is only an exception here.

The process may run on another interpreter, so this module needs only the standard library of Python 3.11.
"""

import atexit
import contextlib
import fcntl
import importlib
import logging
import math
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Hashable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from workflow.environments import Interpreter
from workflow.spec.errors import WorkflowError

LOG = logging.getLogger(__name__)
LOG_TAIL_BYTES = 1500
STDERR_PREFIX = "; stderr:"
MAX_ATTEMPTS = 3
MAX_IDLE_PROCESSES = 2
KILL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
"""Those that come from outside the process, such as from the OOM killer or an operator."""
PICKLE_PROTOCOL = 4
"""With protocol 5, an array's pickle calls a private function whose signature differs between numpy releases."""

Call = tuple[str, tuple[Any, ...]]


class ChildError(Exception):
    """The call raised, or its process died. `kind` is the exception's class name, `crash` or `hang`."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message)
        self.kind = kind


class MachineFaultError(WorkflowError):
    """Every attempt at a call was killed or ran out of memory. This is no fault of what ran, so it is no ChildError."""


class _KilledError(Exception):
    """One attempt at a call was killed or ran out of memory."""


class OutOfTimeError(Exception):
    """The job's time is up. This says nothing against what was running, so it is no ChildError."""


class Child:
    """A process that starts at the first call, and again at the first call after it has died or been stopped."""

    def __init__(self, timeout: float, interpreter: Interpreter | None = None) -> None:
        self.timeout = timeout
        self.until = math.inf
        """The time, as `time.time` gives it, at which every call raises OutOfTimeError."""
        self.interpreter = interpreter
        """None for this process's own."""
        self.setup_calls: dict[Hashable, Call] = {}
        """The calls that restore the process's state after it has been killed. The caller maintains them."""
        self.machine_fault: str | None = None
        """Set when every attempt at a call was killed or ran out of memory."""
        self.kill_count = 0
        """The number of attempts that were killed or ran out of memory."""
        self.has_timed_out = False
        """Whether a call, other than a probe, reached `timeout`."""
        self.has_lost_a_probe = False
        """Whether every attempt at a probe was killed. Its input may be at fault, or the machine."""
        self.has_failed_to_allocate = False
        """Whether a probe raised MemoryError."""
        self._probe_timeout: float | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: str, *arguments: Any) -> Any:
        """Call `module:name`. Functions go by name so that the caller need not import what they import.

        A call that is killed or runs out of memory is repeated in a new process, and finally raises MachineFaultError.
        """
        for attempt in range(MAX_ATTEMPTS):
            try:
                for setup_call in self.setup_calls.values() if attempt else ():
                    self._call_once(setup_call, None)
                return self._call_once((function, arguments), self._probe_timeout)
            except _KilledError as error:
                cause = str(error).partition(STDERR_PREFIX)[0]  # This is published, and stderr may quote a sample.
                self.kill_count += 1
                LOG.warning("subprocess attempt %d of %d failed: %.2000s", attempt + 1, MAX_ATTEMPTS, error)
        self.stop()
        message = f"a subprocess failed in all {MAX_ATTEMPTS} attempts: {cause:.2000}"
        if self._probe_timeout is not None:
            self.has_lost_a_probe = True
            raise ChildError(message, "crash")
        self.machine_fault = message
        raise MachineFaultError(message)

    @contextlib.contextmanager
    def probe(self, timeout: float) -> Iterator[None]:
        """For calls on untried inputs, which may ask for any amount of time or memory. They fail with ChildError."""
        previous, self._probe_timeout = self._probe_timeout, timeout
        try:
            yield
        finally:
            self._probe_timeout = previous

    @property
    def running(self) -> bool:
        return self._process is not None

    def stop(self) -> None:
        self._end_process()
        self.setup_calls = {}

    def _call_once(self, call: Call, probe_timeout: float | None) -> Any:
        if (left := self.until - time.time()) <= 0:
            raise OutOfTimeError
        if self._process is None:
            self._start()
        timeout = self.timeout if probe_timeout is None else min(self.timeout, probe_timeout)
        self._log.seek(0)  # the child shares this position
        self._log.truncate()
        try:
            self._connection.send_bytes(pickle.dumps(call, PICKLE_PROTOCOL))
            if not self._connection.poll(min(timeout, left)):
                if left < timeout:
                    raise OutOfTimeError
                self.has_timed_out |= probe_timeout is None
                raise ChildError(f"it hung, and was stopped after {timeout:g} s{self._log_tail()}", "hang")
            kind, result = self._receive()
        except ConnectionError:
            raise self._handle_exit() from None
        except BaseException:
            self.stop()
            raise
        if kind == MemoryError.__name__ and probe_timeout is None:
            self._end_process()
            raise _KilledError(f"its process ran out of memory ({result})")
        self.has_failed_to_allocate |= kind == MemoryError.__name__
        if kind:
            raise ChildError(result, kind)
        return result

    def _receive(self) -> tuple[str | None, Any]:
        try:
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):  # the latter if the process died in the middle of its reply
            raise ConnectionError from None
        return pickle.loads(reply)

    def _handle_exit(self) -> Exception:
        """Clean up after a process that has died, and return the error to raise."""
        assert self._process is not None
        status, log_tail = self._process.wait(), self._log_tail()
        if -status in KILL_SIGNALS or "bad_alloc" in log_tail:
            self._end_process()
            return _KilledError(describe_exit(status) + log_tail)
        self.stop()
        return ChildError(describe_exit(status) + log_tail, "crash")

    def _end_process(self) -> None:
        if self._process is not None:
            with self._process, self._connection, self._log:
                self._process.kill()
            self._process = None

    def _start(self) -> None:
        command = (
            self.interpreter.build_command(__name__) if self.interpreter else [sys.executable, "-P", "-m", __name__]
        )
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # a default socket timeout, set by any library, would leave both ends non-blocking
        theirs.setblocking(True)
        self._log = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115 (closed by `stop`)
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | _environment(self.interpreter),
            )
        self._connection = Connection(ours.detach())

    def _log_tail(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
        text = self._log.read().decode(errors="replace").strip()
        return f"{STDERR_PREFIX} {text}" if text else ""


def describe_exit(status: int) -> str:
    """`status` is a process's exit status, or the negated number of the signal that ended it."""
    if status >= 0:
        return f"its process exited with status {status}"
    if status == -signal.SIGKILL:
        return "its process was killed (SIGKILL), most likely for lack of memory"
    return f"its process {'was killed' if -status in KILL_SIGNALS else 'crashed'} ({signal.Signals(-status).name})"


def _environment(interpreter: Interpreter | None) -> dict[str, str]:
    search_path = [*sys.path, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in search_path),
        "ORT_DISABLE_TELEMETRY": "1",
        "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would spin beside the timings
    } | (interpreter.variables if interpreter else {})


_idle: list[tuple[Hashable, Child]] = []


@contextlib.contextmanager
def borrow(
    timeout: float, *, reuse: bool, until: float = math.inf, interpreter: Interpreter | None = None
) -> Iterator[Child]:
    """Lend a child. Starting one costs more than a small model's whole trial, so `reuse` keeps it for the next."""
    if not reuse:
        _stop_idle()
    key = interpreter, tuple(_environment(interpreter).items())
    index = next((index for index, (idle_key, _) in enumerate(_idle) if idle_key == key), None)
    child = Child(timeout, interpreter) if index is None else _idle.pop(index)[1]
    child.timeout, child.until, child.kill_count = timeout, until, 0
    child.has_lost_a_probe = False
    child.machine_fault, child.has_timed_out, child.has_failed_to_allocate = None, False, False
    try:
        yield child
    except BaseException:
        child.stop()
        raise
    if reuse and child.running:
        _idle.append((key, child))
        while len(_idle) > MAX_IDLE_PROCESSES:
            _idle.pop(0)[1].stop()
    else:
        child.stop()


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop()[1].stop()


def _die_with_parent() -> None:
    """The parent holds the other end of stdin. When that closes, SIGIO ends this process, even inside native code."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([sys.stdin], [], [], 0)[0]:
        sys.exit("the parent is gone already")


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops this process
    _die_with_parent()
    with contextlib.suppress(OSError):  # where memory runs out, Linux is to kill this process and not its parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    while True:
        connection.send_bytes(_handle_request(connection.recv_bytes()))


def _handle_request(request: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(request)
        module, name = function.split(":")
        return pickle.dumps((None, getattr(importlib.import_module(module), name)(*arguments)), PICKLE_PROTOCOL)
    except Exception as error:
        kind = MemoryError.__name__ if isinstance(error, MemoryError) else type(error).__name__
        return pickle.dumps((kind, str(error).strip() or kind), PICKLE_PROTOCOL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
