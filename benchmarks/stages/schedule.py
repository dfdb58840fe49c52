"""Runs steps in their order until they have all ended, or the time is up."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.stages.steps import Progress, Step
from benchmarks.workspace import BenchmarkError

GRACE = 10
"""The seconds that a stopped step gets to clear up."""
REPORT_EVERY = 5
BACKGROUND_NICENESS = 10


@dataclass(eq=False)
class Job:
    steps: list[Step]
    process: subprocess.Popen[bytes]
    started: float

    def send(self, number: int) -> bool:
        """Signals the process and all that it started, and says whether any was left."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)
            return True
        return False


@dataclass
class Scheduler:
    progress: Progress
    source: Path
    """The steps' working directory."""
    version: str
    """Of that source."""
    cores: int
    """How many background steps run at once."""
    report: Callable[[], object]
    """Called every few seconds."""

    def run(self, steps: list[Step], deadline: float) -> None:
        """A step that is stopped, by the deadline or by an interrupt, has not ended."""
        self._waiting, self._running = list(steps), list[Job]()
        reported = time.monotonic()
        try:
            while (self._waiting or self._running) and time.monotonic() < deadline:
                self._start_on_device()
                self._start_in_background()
                time.sleep(0.02)
                for job in list(self._running):
                    self._check(job)
                if time.monotonic() > reported + REPORT_EVERY:
                    self.report()
                    reported = time.monotonic()
        finally:
            self._stop()

    def _next_on_device(self) -> list[Step]:
        """The most important step and the rest of its batch, if they can start. No other jumps the queue."""
        queue = [step for step in self._waiting if step.lane != "background"]
        if not queue or any(job.steps[0].lane != "background" for job in self._running):
            return []
        first = queue[0]
        batch = [step for step in queue if (step.stage, step.command) == (first.stage, first.command)][: first.batch]
        return batch if all(map(self._is_ready, batch)) else []

    def _start_on_device(self) -> None:
        if (batch := self._next_on_device()) and not (batch[0].lane == "alone" and self._running):
            self._start(batch)

    def _start_in_background(self) -> None:
        if any(step.lane == "alone" for step in (*self._next_on_device(), *(job.steps[0] for job in self._running))):
            return
        busy = sum(job.steps[0].lane == "background" for job in self._running)
        ready = [step for step in self._waiting if step.lane == "background" and self._is_ready(step)]
        for step in ready[: self.cores - busy]:
            self._start([step])

    def _is_ready(self, step: Step) -> bool:
        return all(name in self.progress.ended for name in step.needs)

    def _start(self, batch: list[Step]) -> None:
        first = batch[0]
        self._note(batch, "started")
        with self.progress.workspace.log(first.name).open("a") as log:
            process = subprocess.Popen(
                [*first.command, *(step.model for step in batch if step.model)],
                cwd=self.source,
                env=os.environ | first.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                close_fds=False,  # It keeps the work folder locked if we are killed.
            )
        self._running.append(Job(batch, process, time.monotonic()))
        self._waiting = [step for step in self._waiting if step not in batch]
        if first.lane == "background":
            os.setpriority(os.PRIO_PROCESS, process.pid, max(BACKGROUND_NICENESS, os.nice(0)))

    def _check(self, job: Job) -> None:
        first, seconds = job.steps[0], time.monotonic() - job.started
        if overdue := seconds > first.timeout:
            job.send(signal.SIGKILL)
        ended, status, usage = os.wait4(job.process.pid, os.WNOHANG)  # `poll` would not give its memory.
        if not ended:
            return
        code = job.process.returncode = os.waitstatus_to_exitcode(status)
        job.send(signal.SIGKILL)  # A stray process would disturb the next timing.
        self._running.remove(job)
        failure = None
        if code:
            failure = f"took over {first.timeout:g} s" if overdue else f"exit status {code}: {self._last_words(first)}"
        cost = {"seconds": round(seconds / len(job.steps), 2), "peak_mib": usage.ru_maxrss // 1024}
        for step in job.steps:
            self.progress.record(step, failure, log=first.name, source=self.version, **cost)
        failed = [step.name for step in job.steps if self.progress.failure(step)]
        self._note(job.steps, f"ended after {seconds:.0f} s" + (f"; failed: {', '.join(failed)}" if failed else ""))
        if failure and first.essential:
            raise BenchmarkError(f"the step '{first.name}', which all others need, ended with {failure}. See log.txt.")

    def _last_words(self, step: Step) -> str:
        return self.progress.workspace.log(step.name).read_text(errors="replace").strip().splitlines()[-1][:300]

    def _stop(self) -> None:
        for job in self._running:
            job.send(signal.SIGTERM)
        deadline = time.monotonic() + GRACE
        for job in self._running:
            while (job.process.poll() is None or job.send(0)) and time.monotonic() < deadline:
                time.sleep(0.05)
            job.send(signal.SIGKILL)
            job.process.wait()
            self._note(job.steps, "stopped, to be resumed")

    def _note(self, batch: list[Step], event: str) -> None:
        line = f"{time.strftime('%H:%M:%S')} {', '.join(step.name for step in batch)}: {event}"
        path = self.progress.workspace.log(batch[0].name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as log:
            print(f"-- {line}", file=log)
        if batch[0].lane != "background":
            print(line, flush=True)
