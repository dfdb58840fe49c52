"""Joins a Ray cluster, or starts a private one that keeps to loopback and leaves nothing behind."""

import logging
import os
import re
import secrets
import signal
import site
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, urlsplit

import psutil

from workflow.scratch import scratch
from workflow.spec.config_sections import Cluster
from workflow.spec.errors import RefusedError

if TYPE_CHECKING:
    from workflow.cluster.scheduler import Scheduler

ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Under `uv run`, Ray would upload the working folder and build a new environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
LOCAL = {
    # Otherwise Ray swaps 127.0.0.1 for the machine's outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Tasks that reserved no GPU do not see one.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # Ray would end a worker that idles for a second while the CPUs are taken, and a new one takes longer to start.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    # At Ray's low priority, a timing would give way to every other process on the machine.
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
}
WORKERS = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
CAUSES = {
    "version mismatch|python minor versions differ": "its Ray or its Python is of another version than this machine's",
    "authenticat|token|metadata": "the token is missing or wrong; check RAY_AUTH_TOKEN and RAY_AUTH_MODE",
    "could not find any running": "no Ray is running on this machine",
    "no node info": "this machine is no node of it; use ray://host:10001",
    "AF_UNIX path": "the path in RAY_TMPDIR is too long for its sockets",
    "timed out|timeout": "it did not answer in time",
}
"""By a clue in Ray's message."""
CLIENT_TRIES = 4
CLIENT_PORT = 10001
"""Where a head listens for `ray://`, unless it is told otherwise."""


@contextmanager
def connect(config: Cluster) -> Iterator[Scheduler]:
    """A program that is already connected to Ray keeps its connection."""
    local = config.address == "local"
    _tidy_token()
    # Ray reads some of these as it is imported.
    os.environ.update(ALWAYS | (LOCAL if local else {}))
    import ray

    from workflow.cluster.scheduler import Scheduler

    with ExitStack() as stack:
        if local and not ray.is_initialized():
            files = stack.enter_context(_private_ray())
            # Tasks get the user's real home back, and with it their AWS profile.
            yield Scheduler(config, WORKERS | {"HOME": str(Path.home())}, shared=files)
            return
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _init(_reachable(config.address))
        scheduler = Scheduler(config, WORKERS)
        stack.callback(scheduler.stop)
        yield scheduler


@contextmanager
def private_home(folder: Path) -> Iterator[None]:
    """While Ray starts. Unless it finds this file in its home, it asks every cloud's metadata service where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    with _environment(HOME=str(folder), PYTHONUSERBASE=site.getuserbase()):
        yield


@contextmanager
def _private_ray() -> Iterator[Path]:
    """Yields its workers' temporary folder."""
    import ray

    earlier = set(psutil.Process().children(recursive=True))
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    # Ray's sockets need a short path, and the models need room.
    with scratch(Path(os.environ.get("RAY_TMPDIR", "/tmp"))) as sockets, scratch() as files:
        try:
            with private_home(sockets), _environment(TMPDIR=str(files), RAY_TMPDIR=str(sockets)):
                _init("local", include_dashboard=False, object_spilling_directory=str(files))
            yield files
        finally:
            started = set(psutil.Process().children(recursive=True)) - earlier
            _kill(started, "ray/autoscaler/")  # It does not heed Ray's request to stop, and Ray would wait for it.
            ray.shutdown()
            _kill(started)


def _kill(processes: Iterable[psutil.Process], command_has: str = "") -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if not command_has or command_has in " ".join(process.cmdline()[:3]):
                process.kill()


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _tidy_token() -> None:
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():  # A secret made with `echo` ends in a line break.
        os.environ["RAY_AUTH_TOKEN"] = token
    if not (token.isascii() and token.isprintable()):  # gRPC would abort the process.
        raise RefusedError("RAY_AUTH_TOKEN holds a line break, or another character that cannot be sent")


def _reachable(address: str) -> str:
    """`host:port` serves only a machine that is one of the cluster's nodes. Any other goes in as a client."""
    if address == "auto":
        return address
    _knock(address, f"cannot join the Ray cluster at '{address}'")
    place = _place(address)
    if "://" in address or _has_a_node_of(place.port):
        return address
    client = f"ray://{address.rpartition(':')[0]}:{CLIENT_PORT}"
    _knock(client, f"this machine is no node of the Ray cluster at '{address}', and cannot be its client at '{client}'")
    return client


def _has_a_node_of(port: int | None) -> bool:
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    return any(word.startswith("--gcs-address=") and word.endswith(f":{port}") for words in commands for word in words)


def _place(address: str) -> SplitResult:
    return urlsplit(address if "://" in address else f"//{address}")


def _knock(address: str, failure: str) -> None:
    """Ray would try a dead address for a quarter of an hour, deaf to Ctrl-C."""
    place = _place(address)
    try:
        socket.create_connection((place.hostname, place.port or CLIENT_PORT), timeout=30).close()
    except OSError as error:
        raise RefusedError(f"{failure}: {error.strerror or 'it does not answer'}") from None


def _init(address: str, **options: Any) -> None:
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        # A head forks a server for each client, and on a busy machine gRPC now and then kills that as it starts.
        for tries_left in reversed(range(CLIENT_TRIES)):
            with suppress(*([ConnectionAbortedError] if tries_left else [])):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
                return
            ray.shutdown()
    except Exception as error:  # Ray lets those of gRPC through.
        action = "start Ray" if address == "local" else f"join the Ray cluster at '{address}'"
        raise RefusedError(f"cannot {action}: {_cause(error)}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own handler in place.


def _cause(error: Exception) -> str:
    """In our own words: Ray's may repeat the token, or the environment."""
    for clue, cause in CAUSES.items():
        if re.search(clue, str(error), re.IGNORECASE):
            return cause
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return f"Ray raised {type(error).__name__}; `python -c 'import ray; ray.init(...)'` with that address says more"
