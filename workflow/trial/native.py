"""What a trial does in its child process: all that touches onnxruntime or the GPU.

It may run in an isolated environment, on Python 3.11 with only numpy and onnxruntime.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import platform
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workflow import paths
from workflow.runtime import Model, ProviderError
from workflow.runtime.dedicated_thread import DedicatedThread
from workflow.runtime.session import CPU, ort
from workflow.trial.load import Load

SHORTEST_TIMING = 2e-4
"""Seconds. Quicker runs are timed in a batch, so that the clock's own cost does not count."""
LONGEST_REWARMED = 0.02
"""Seconds. A quicker run is made once before each timing, to bring back the caches that its rival took."""
SHORTEST_STEADY = 0.2
"""Seconds. On a CPU, a run this slow is at its steady pace once the model has met its shapes."""

Request = Mapping[str, Any]


class Native:
    def __init__(self) -> None:
        self._models: dict[Load, Model] = {}
        self._bound: dict[tuple[Load, str], tuple[Callable[[], object], float]] = {}
        self._met: dict[tuple[Load, str], float] = {}
        """The seconds of the last run at each shape."""
        self.uses_gpu = False
        self._request_threads: dict[Load, DedicatedThread] = {}

    def open(self, load: Load) -> None:
        self._model(load)

    def run(self, load: Load, request: Request) -> dict[str, Any]:
        model, start = self._model(load), time.perf_counter()
        outputs = model.run(request)
        self._met[load, _shapes(request)] = time.perf_counter() - start
        return outputs

    def ports(self, load: Load) -> tuple[list[dict[str, Any]], ...]:
        """The inputs, and the outputs."""
        session = self._model(load).session
        sides = session.get_inputs(), session.get_outputs()
        return tuple([{"name": p.name, "type": p.type, "shape": p.shape} for p in side] for side in sides)

    def close(self, keep: tuple[Load, ...]) -> None:
        for load in self._request_threads.keys() - keep:
            self._request_threads.pop(load).close()
        warm = {load for load in keep if load.provider == CPU}  # on a GPU, bound inputs take room that is needed
        self._bound = {(load, case): bound for (load, case), bound in self._bound.items() if load in warm}
        self._met = {(load, shapes): seconds for (load, shapes), seconds in self._met.items() if load in warm}
        for load in self._models.keys() - keep:
            self._models.pop(load).close()

    def prepare_timing(self, load: Load, case: str, request: Request) -> None:
        """Bind the inputs and warm up: first runs search for algorithms and grow the arena."""
        if (load, case) in self._bound:
            return
        launch = self._model(load).bind(request)
        seconds = self._met.get((load, _shapes(request)), 0.0)
        if seconds < SHORTEST_STEADY or load.provider != CPU:
            seconds = _seconds(launch, 1)
        if seconds < 2 * LONGEST_REWARMED or load.provider != CPU:
            seconds = min(_seconds(launch, 1) for _ in range(2))
        self._bound[load, case] = launch, seconds

    def time_rounds(self, loads: tuple[Load, Load], case: str, rounds: int, limit: float) -> list[tuple[float, float]]:
        """Seconds per run of each model, for `rounds` rounds or until `limit` seconds have passed."""
        launches, estimates = zip(*(self._bound[load, case] for load in loads), strict=True)
        repeats = math.ceil(SHORTEST_TIMING / max(estimates))
        deadline = time.perf_counter() + limit
        results: list[tuple[float, float]] = []
        while len(results) < rounds and (not results or time.perf_counter() < deadline):
            seconds = [0.0, 0.0]
            for side in random.sample((0, 1), 2):  # a fixed order could fall in step with a periodic disturbance
                if max(estimates) < LONGEST_REWARMED or loads[side].provider != CPU:
                    launches[side]()
                seconds[side] = _seconds(launches[side], repeats)
            results.append((seconds[0], seconds[1]))
        return results

    def time_request(self, load: Load, request: Request) -> float:
        """Seconds for one call as users make it: with its copies, and with no warm-up.

        The CUDA provider keeps attention plans by thread, so each model is called on its own.
        """
        if load not in self._request_threads:
            self._request_threads[load] = DedicatedThread("zoofuse-requests")
        run = functools.partial(self._model(load).run, request)
        return self._request_threads[load].call(functools.partial(_seconds, run, 1))

    def memory(self, load: Load, requests: list[Request]) -> int:
        """The bytes that a model holds once it has served these requests. It frees every other model."""
        self.close(())
        before = _resident()
        for request in requests:
            self.run(load, request)
        return max(_resident() - before, 0)

    def cpu_name(self) -> str:
        details = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.+)", details.read_text()) if paths.exists(details) else None
        return named[1] if named else platform.machine()

    def gpu_name(self) -> str:
        driver = ctypes.CDLL("libcuda.so.1")
        device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        status = driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0)
        if status or (status := driver.cuDeviceGetName(name, len(name), device)):
            raise ProviderError(f"the CUDA driver reports error {status}")
        return name.value.decode()

    def runtime_version(self) -> str:
        return ort.__version__

    def _model(self, load: Load) -> Model:
        if load not in self._models:
            self.uses_gpu |= load.provider != CPU
            source = load.edited.read_bytes() if load.edited else load.path
            shapes, axes = map(dict, load.replay.shapes), load.replay.padded_axes
            with contextlib.chdir(load.path.parent):  # a graph that is given as bytes looks there for its weights
                model = Model(source, load.provider, dict(load.options), shapes, _session_options(load), axes)
            self._models[load] = model
        return self._models[load]


_NATIVE = Native()


def call(method: str, *arguments: Any) -> Any:
    try:
        return getattr(_NATIVE, method)(*arguments)
    except Exception as error:  # onnxruntime's errors share no other base
        message = str(error)
        # The arena's message is the same for a GPU's memory.
        if "bad_alloc" in message or ("Failed to allocate memory" in message and not _NATIVE.uses_gpu):
            raise MemoryError(message) from None
        raise


def _shapes(request: Request) -> str:
    return str({name: getattr(value, "shape", None) for name, value in request.items()})


def _resident() -> int:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what was freed
        trim(0)
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def _session_options(load: Load) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = load.threads or 0
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # an idle rival must not take cores
    if not load.optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for library in load.custom_ops:
        options.register_custom_ops_library(library)
    return options


def _seconds(launch: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        launch()
    return (time.perf_counter() - start) / repeats
