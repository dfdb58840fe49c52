"""Moves jobs through their stages, a bounded number at a time, and starts them again when workers are lost."""

import hashlib
import logging
import math
import os
import shutil
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from workflow import job as stages
from workflow import scratch
from workflow.cluster.mailbox import Mail, forwarding
from workflow.cluster.placement import Demand, Node, cpus_per_gpu, demand, describe
from workflow.job import Parcel, Progress, Step
from workflow.records.manifest import Entry, Failure, Slot
from workflow.records.summary import Activity
from workflow.report.text import format_job, printable
from workflow.spec.config_sections import Cluster
from workflow.spec.job import Job

STAGES = {"build": stages.build, "judge": stages.judge, "upload": stages.upload}
NEXT = {"build": "judge", "judge": "upload"}
PARCEL_PER_BYTE = 3
"""A parcel holds the source and its candidates."""
GRACE_SECONDS = 120
"""After a run's deadline, for the winners to be uploaded."""
KEPT_LINES = 60
LATE_UPLOAD = "its upload outlasted the run's deadline; the next run tries again"
WAITING = "waiting for a worker"
LOG = logging.getLogger(__name__)


# Ray's own retries are off: it would retry a task that runs out of memory for ever.
@ray.remote(num_returns=2, max_retries=0)
def perform(
    stage: str, progress: Progress, parcel: Parcel, environment: dict[str, str], mailbox: Any, shelf: Path | None
) -> tuple[Step, Parcel]:
    os.environ.update(environment)
    with forwarding(mailbox, progress.job.slot):
        return stages.perform(STAGES[stage], progress, parcel, shelf)


@ray.remote(num_cpus=0, max_retries=0)
def sweep() -> None:
    scratch.sweep()


@dataclass
class Task:
    progress: Progress
    planned_job: Job
    """As it was before the build stage, which takes the samples out of `progress.job`. A retry starts from it."""
    stage: str = "build"
    parcel: ray.ObjectRef | None = None
    """The stage's input; once it is submitted, `output` is the next one's. Neither passes through the driver."""
    output: ray.ObjectRef | None = None
    demand: Demand = field(init=False)
    attempts: int = 1
    all_memory: bool = False
    unplaceable_since: float | None = None
    started: float = field(default_factory=time.monotonic)
    doing: str = WAITING

    @property
    def job(self) -> Job:
        return self.progress.job


class Scheduler:
    def __init__(self, config: Cluster, environment: dict[str, str], shared: Path | None = None) -> None:
        """`shared` is a scratch folder that every worker can reach, if there is one."""
        self.config, self.environment, self.shared = config, environment, shared
        self.local = config.address == "local"
        self.running: dict[ray.ObjectRef, Task] = {}
        self.nodes: list[Node] = []
        self.unserved: dict[str, str] = {}
        """Why no node can serve a target, by its name."""
        self.lost_workers = False
        self.deadline = math.inf
        self.mail = Mail()
        self.logs: dict[tuple[str, str], deque[str]] = defaultdict(lambda: deque(maxlen=KEPT_LINES))

    def run(
        self,
        jobs: Iterable[Job],
        deadline: float = math.inf,
        watch: Callable[[Sequence[Activity]], None] = lambda activities: None,
    ) -> Iterator[Entry | Failure]:
        """Yields each job's result as it ends. `deadline` is a time as `time.time` gives it."""
        self.deadline = deadline
        planned_jobs = {job.slot: job for job in jobs}
        for result in self._results(planned_jobs.values(), watch):
            self._read_mail(seconds=2 if isinstance(result, Failure) else 0.1)
            if isinstance(result, Failure):
                result = result.model_copy(update={"log": tuple(self.logs[result.slot])})
                result = planned_jobs[result.slot].hide_sample_names(result)
            self.logs.pop(result.slot, None)
            if shelf := self._shelf(result.slot):
                shutil.rmtree(shelf, ignore_errors=True)
            yield result

    def _results(self, jobs: Iterable[Job], watch: Callable[[Sequence[Activity]], None]) -> Iterator[Entry | Failure]:
        # A queue for each target, so that a slow or missing device keeps no other idle.
        waiting: dict[str, deque[Job]] = defaultdict(deque)
        for job in jobs:
            waiting[job.target].append(job)
        surveyed = float("-inf")
        while any(waiting.values()) or self.running:
            if time.monotonic() > surveyed + 1:
                self.nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
                surveyed = time.monotonic()
                yield from self._review()
                self._read_mail(seconds=0.02)
                watch([_activity(task) for task in sorted(self.running.values(), key=lambda task: task.started)])
            for queue in waiting.values():
                while queue and (refusal := self._refusal(queue[0])):
                    job = queue.popleft()
                    yield (job.create_timeout_failure if refusal == stages.PAST_DEADLINE else job.failure)(refusal)
            while ready := [queue for queue in waiting.values() if queue and self._has_room(queue[0])]:
                job = max(ready, key=lambda queue: queue[0].size).popleft()
                self._submit(Task(Progress(job, self.deadline), job))
            for ended in ray.wait(list(self.running), timeout=0.25)[0]:
                if result := self._advance(ended):
                    yield result

    def stop(self) -> None:
        """End what still runs on a cluster that outlives us, and clear what killed workers left on its disks."""
        for ref in self.running:
            ray.cancel(ref, force=True)
        if self.running or self.lost_workers:
            ray.wait(list(self.running), num_returns=len(self.running) or 1, timeout=3)
            nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
            sweeps = [
                sweep.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote()
                for node in nodes
            ]
            ray.wait(sweeps, num_returns=len(sweeps), timeout=10)

    def _read_mail(self, seconds: float) -> None:
        tasks = {task.job.slot: task for task in self.running.values()}
        for slot, level, line in self.mail.collect(seconds):
            if level == logging.WARNING:  # It may quote a sample, so it is printed here and never stored.
                LOG.warning("%s: %s", format_job(*slot), printable(line[:2000]))
                continue
            self.logs[slot].append(line[:2000])
            if slot in tasks:
                tasks[slot].doing = line.partition("\n")[0][:200]

    def _has_room(self, job: Job) -> bool:
        tasks = self.running.values()
        cpus, gpus, room = (sum(n.get(name, 0) for n in self.nodes) for name in ("CPU", "GPU", "object_store_memory"))
        on_gpu, alike = job.needs_gpu, sum(task.job.target == job.target for task in tasks)
        # The default is twice what can run at once, so that a freed slot finds work and an autoscaler sees a queue.
        limit = self.config.max_in_flight
        if (len(tasks) >= limit) if limit else (alike >= 2 * (cpus + gpus + 1)):
            return False
        # Each device has its next job ready, even if the parcels must then spill to disk. On a cluster, more jobs
        # wait than can be judged at once, however large they are, or its autoscaler would see no reason to grow.
        parcels = PARCEL_PER_BYTE * (job.size + sum(task.job.size for task in tasks))
        if parcels > room and alike > ((gpus if on_gpu else 0) if self.local else 2 * self._places(job)):
            return False
        # Builds leave the GPUs' cores free, or a GPU would idle behind a queue of them.
        reserved = sum(cpus_per_gpu(node) * node["GPU"] for node in self.nodes if "GPU" in node)
        building = sum(task.stage == "build" for task in tasks)
        return not on_gpu or not reserved or building < cpus - reserved

    def _places(self, job: Job) -> int:
        """How many jobs like this one the cluster can judge at once. One if it has yet to start a node."""
        return sum(map(demand("judge", job, self.nodes).times_in, self.nodes)) or 1

    def _refusal(self, job: Job) -> str | None:
        if time.time() > self.deadline:
            return stages.PAST_DEADLINE
        # A local Ray never grows, so there is nothing to wait for.
        if self.local and not self._placeable(needed := demand("judge", job, self.nodes)):
            return f"target '{job.target}' needs {needed}, but this machine has {describe(self.nodes)}"
        return self.unserved.get(job.target)

    def _placeable(self, needed: Demand) -> bool:
        return any(map(needed.fits, self.nodes))

    def _submit(self, task: Task) -> None:
        task.demand = demand(task.stage, task.job, self.nodes, task.all_memory)
        progress = task.progress
        if task.stage == "judge" and not task.job.trial.threads:
            trial = task.job.trial.model_copy(update={"threads": task.demand.cpus or 1})
            progress = replace(progress, job=task.job.model_copy(update={"trial": trial}))
        placed: Any = perform.options(name=task.stage, **task.demand.options())
        surroundings = self.environment, self.mail.box, self._shelf(task.job.slot)
        step, task.output = placed.remote(task.stage, progress, task.parcel or {}, *surroundings)
        self.running[step], task.doing = task, WAITING

    def _shelf(self, slot: Slot) -> Path | None:
        return self.shared and self.shared / f"shelf-{hashlib.sha256(repr(slot).encode()).hexdigest()}"

    def _advance(self, ended: ray.ObjectRef) -> Entry | Failure | None:
        task = self.running.pop(ended)
        try:
            step = ray.get(ended)
        except RayError as error:
            return self._retry(task, error)
        if not isinstance(step, Progress):
            return step
        # The threads that were chosen for one node must not bind a retry on another.
        step = replace(step, job=step.job.model_copy(update={"trial": task.job.trial}))
        self._submit(replace(task, progress=step, stage=NEXT[task.stage], parcel=task.output, unplaceable_since=None))
        return None

    def _retry(self, task: Task, error: RayError) -> Failure | None:
        """The parcel may have gone with the node, so the job starts from the beginning."""
        self.lost_workers = True
        out_of_memory = isinstance(error, OutOfMemoryError)
        if out_of_memory and task.all_memory:
            # A process outside Ray may have taken the memory, so it takes two runs to blame the model.
            reason = "it ran out of memory, even with all of the largest node's reserved for it"
            return task.job.failure(reason, lasting=reason == task.job.failed_before)
        if task.attempts > self.config.retries:
            cause = type(getattr(error, "cause", None) or error).__name__
            return task.job.failure(f"lost its worker on each of {task.attempts} attempts, last to {cause}")
        self.logs[task.job.slot].append(f"its worker was lost in the stage {task.stage}, so it starts again")
        again, all_memory = Progress(task.planned_job, self.deadline), task.all_memory or out_of_memory
        self._submit(Task(again, task.planned_job, attempts=task.attempts + 1, all_memory=all_memory))
        return None

    def _review(self) -> Iterator[Failure]:
        """Ray lets a task that fits no node wait for ever."""
        placeable = {needed: self._placeable(needed) for needed in {task.demand for task in self.running.values()}}
        for ref, task in list(self.running.items()):
            may_have_a_winner = task.stage != "build" and placeable[task.demand]
            if time.time() > self.deadline + (GRACE_SECONDS if may_have_a_winner else 0):
                ray.cancel(ref, force=True)
                del self.running[ref]
                yield task.job.create_timeout_failure(LATE_UPLOAD if task.stage == "upload" else stages.PAST_DEADLINE)
                continue
            if placeable[task.demand]:
                task.unplaceable_since = None
                continue
            task.unplaceable_since = task.unplaceable_since or time.monotonic()
            resized = demand(task.stage, task.job, self.nodes, task.all_memory)
            if resized != task.demand:  # The nodes that it was sized for have gone.
                ray.cancel(ref, force=True)
                self._submit(self.running.pop(ref))
            elif task.job.target in self.unserved or time.monotonic() > task.unplaceable_since + self.config.wait:
                ray.cancel(ref, force=True)
                del self.running[ref]
                reason = (
                    f"target '{task.job.target}' needs {task.demand}, and no such node came within "
                    f"{self.config.wait:g} s (cluster.wait); the cluster has {describe(self.nodes)}"
                )
                yield task.job.failure(self.unserved.setdefault(task.job.target, reason))


def _activity(task: Task) -> Activity:
    return Activity(*task.job.slot, task.stage, task.doing, time.monotonic() - task.started)
