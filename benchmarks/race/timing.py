"""Times the contestants on one model, in turns, in one process."""

import random
import signal
import statistics
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.race.contestants import Contestants, Runner, relative_error
from benchmarks.race.score import CALLED, ORIGINAL, ORIGINAL_CALLED, OURS, PUBLISHED, TENSORRT, Row
from benchmarks.zoo.inputs import Feeds

LEAST_ROUNDS = 3
PATIENCE = 120
"""The seconds after which one load or run counts as hung."""
TENSORRT_PATIENCE = 240


class Race:
    def __init__(self, contestants: Contestants, barred: dict[str, str], announce: Callable[[str], None]) -> None:
        """`barred` says why a contestant ended an earlier process. `announce` hears whose turn it is."""
        self.contestants, self.barred, self.announce = contestants, barred, announce

    def at_one_size(self, feeds: Feeds, peers: list[str], seconds: float) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        runners: dict[str, Runner] = {}
        for name, contestant in self.contestants.by_name(peers).items():
            if name in self.barred:
                rows[name] = {"failed": self.barred[name]}
                continue
            self._turn_to(name)
            try:
                runner = contestant(feeds)
                runner.run()
                runners[name] = runner
            except Exception as error:
                if name in (ORIGINAL, ORIGINAL_CALLED):
                    raise
                rows[name] = self._failure(error, feeds)
        times = self._rounds(runners, seconds)
        self._turn_to(ORIGINAL)
        reference = runners[ORIGINAL].outputs()
        for name, runner in runners.items():
            self._turn_to(name)
            baseline = times[ORIGINAL_CALLED if name in (CALLED, ORIGINAL_CALLED) else ORIGINAL]
            rows[name] = {
                "ms": 1000 * statistics.median(times[name]),
                "speedup": statistics.median(old / new for old, new in zip(baseline, times[name], strict=True)),
                "rounds": len(baseline),
                "replayed": runner.replayed,
            } | self.contestants.judge([relative_error(runner.outputs(), reference)])
        rows.setdefault(PUBLISHED, rows[OURS])  # It was published with no options.
        return rows

    def on_traffic(self, requests: list[Feeds]) -> Row:
        """Ours gets no warm-up but `open_model` itself. The original gets one request, which starts its libraries."""
        if CALLED in self.barred:
            return {"failed": self.barred[CALLED]}
        ours: list[float] = []
        original: list[float] = []
        errors = []
        try:
            self._turn_to(CALLED)
            opening, _ = _timed(lambda: self.contestants.opened)
            for feeds in requests:
                self._turn_to(CALLED)
                seconds, outputs = _timed(self.contestants.call_ours, feeds)
                ours.append(seconds)
                self._turn_to(ORIGINAL)
                if not original:
                    self.contestants.call_original(feeds)
                seconds, reference = _timed(self.contestants.call_original, feeds)
                original.append(seconds)
                errors.append(relative_error(outputs, reference))
        except Exception as error:
            if len(ours) > len(original):  # It was the original's turn.
                raise
            return self._failure(error, requests[0])
        slowest = int(np.argmax(ours))
        return {
            "requests": len(requests),
            "speedup": sum(original) / sum(ours),
            "open_seconds": opening,
            "median_ms": 1000 * statistics.median(ours),
            "slowest_ms": 1000 * ours[slowest],
            "slowest_request": {"number": slowest + 1, "shape": requests[slowest]["input_ids"].shape},
            "original_median_ms": 1000 * statistics.median(original),
            "original_slowest_ms": 1000 * max(original),
        } | self.contestants.judge(errors)

    def _rounds(self, runners: dict[str, Runner], seconds: float) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in runners}
        order, deadline = random.Random(0), time.monotonic() + seconds
        while len(times[ORIGINAL]) < LEAST_ROUNDS or time.monotonic() < deadline:
            for name in order.sample(list(runners), len(runners)):
                self._turn_to(name)
                if self.contestants.on_gpu:
                    runners[name].run()  # A rival has just had the caches.
                times[name].append(_timed(runners[name].run)[0])
        return times

    def _turn_to(self, name: str) -> None:
        self.announce(name)
        signal.alarm(TENSORRT_PATIENCE if name == TENSORRT else PATIENCE)

    def _failure(self, error: Exception, feeds: Feeds) -> Row:
        traceback.print_exception(error)
        # Some errors leave CUDA unusable. This then ends the process, while the turn is still the culprit's.
        self.contestants.call_original(feeds)
        return {"failed": " ".join(str(error).split())[-300:]}


def _timed(function: Callable[..., Any], *arguments: object) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result
