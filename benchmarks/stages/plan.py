"""What the benchmarks consist of, most important first."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.race.peers import PEERS
from benchmarks.race.score import OURS
from benchmarks.stages.steps import Step
from benchmarks.stages.tools import Tools
from benchmarks.workspace import Workspace

STAGES = ("smoke", "tests", "zoo", "race", "cost")
SMALL_MODELS = ("minilm-dynamo", "resnet50-script")
"""One for each exporter: a transformer and a convolutional network."""
ZOO_BATCH = 5
"""A run publishes only when it ends, so short ones keep more of their figures. Each costs a start of Ray."""
PEER_TIMEOUT = 300
ONE_KEY_CASES = "self_attention-0-disturbed or cross_attention-1-respelling"
"""They reach cuDNN's attention with a single key, which PyTorch never gives it."""
NO_CUDNN_ATTENTION = {"ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0"}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Plan:
    workspace: Workspace
    tools: Tools
    options: Namespace

    def steps(self) -> list[Step]:
        models = self.options.models
        small = sorted(models, key=lambda model: model not in SMALL_MODELS)[: len(SMALL_MODELS)]
        others = [model for model in models if model not in small]
        return [
            replace(self._step("machine", "machine", self._module("stages.machine")), essential=True),
            *(self._export(model) for model in (*small, *others) if not self.options.zoo),
            *(self._run(model, "smoke") for model in small),
            *self._tests(),
            *(self._run(model, "zoo") for model in others),
            *(self._peer(peer, model) for model in models for peer in PEERS if peer in self.options.peers),
            *map(self._race, models),
            *(step for model in models for step in self._costs(model)),
        ]

    def _export(self, model: str) -> Step:
        command = [sys.executable, "-m", "benchmarks.zoo.export", "--random-weights", str(self.workspace.zoo), model]
        return Step(
            f"export.{model}", "export", command, self.tools.exporter_environment | ONE_THREAD, lane="background"
        )

    def _run(self, model: str, stage: str) -> Step:
        command = self._module("stages.publish", json.dumps(self.options.settings))
        environment = self.tools.environment
        if self.workspace.provider == "cuda" and self.options.trials > 1:
            environment = environment | _shared_gpu(self.options.trials)
        batch = ZOO_BATCH * self.options.trials
        step = Step(f"run.{model}", stage, command, environment, self._exported(model), model=model, batch=batch)
        return replace(step, lane="alone") if self.workspace.provider == "cpu" else step

    def _tests(self) -> Iterator[Step]:
        one_key = ["tests/fusions", "-k", ONE_KEY_CASES, "-n", "1"]
        yield self._pytest("tests.one-key", *one_key)
        yield _without_cudnn_attention(self._pytest("tests.one-key-no-cudnn", *one_key))
        workers = ["-n", str(self.options.jobs)]
        selection = ["-k", self.options.tests, *workers]
        # Other test files import packages that a bundle lacks.
        files = sorted((self.tools.source / "tests").rglob("test_*.py"))
        if marked := [str(path.relative_to(self.tools.source)) for path in files if b"mark.gpu" in path.read_bytes()]:
            yield self._pytest("tests.gpu", *marked, "-m", "gpu", *selection)
        yield self._pytest("tests.fusions", "tests/fusions", "-m", "not gpu", *selection)
        failures = f"--failed-in={self.workspace.result('tests.fusions')}"
        again = self._pytest("tests.failures-no-cudnn", "tests/fusions", failures, *workers)
        yield replace(_without_cudnn_attention(again), needs=("tests.fusions",))

    def _pytest(self, name: str, *arguments: str) -> Step:
        command = [
            *(self.tools.python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"),
            *("-p", "benchmarks.stages.recorder", f"--record={self.workspace.result(name)}"),
            # A test that crashes or hangs then ends only its worker.
            "--max-worker-restart=100",
            *("-o", "faulthandler_timeout=240", "-o", "faulthandler_exit_on_timeout=true"),
        ]
        return Step(name, "tests", [*command, *arguments], self.tools.environment | ONE_THREAD)

    def _peer(self, peer: str, model: str) -> Step:
        command, environment = self._module("race.peers", peer, model), self.tools.environment | ONE_THREAD
        needs = self._exported(model)
        return Step(f"peer.{peer}.{model}", "peers", command, environment, needs, "background", timeout=PEER_TIMEOUT)

    def _race(self, model: str) -> Step:
        options = self.options
        limits = [f"--seconds={options.seconds}", f"--requests={options.requests}"]
        step = self._step(f"race.{model}", "race", self._module("race.referee", "--peers", *options.peers, *limits))
        peers = (f"peer.{peer}.{model}" for peer in PEERS if peer in options.peers)
        return replace(step, needs=(f"run.{model}", *peers), lane="alone", model=model)

    def _costs(self, model: str) -> Iterator[Step]:
        """Each optimizer as a whole process, with the machine to itself."""
        scratch = replace(self.workspace, folder=self.workspace.folder / "cost")
        files = [str(scratch.original(model)), str(scratch.folder / OURS / f"{model}.onnx")]
        target = [f"--provider={scratch.provider}", f"--precision={scratch.precision}"]
        commands = {OURS: [self.tools.python, "-m", "workflow", "fuse", *files, *target]}
        for peer in filter(self.options.peers.__contains__, PEERS):
            commands[peer] = [self.tools.python, "-m", "benchmarks.race.peers", scratch.argument(), peer, model]
        for optimizer, command in commands.items():
            step = self._step(f"cost.{optimizer}.{model}", "cost", command)
            yield replace(step, needs=self._exported(model), lane="alone", timeout=PEER_TIMEOUT)

    def _step(self, name: str, stage: str, command: list[str]) -> Step:
        return Step(name, stage, command, self.tools.environment)

    def _module(self, name: str, *arguments: str) -> list[str]:
        return [self.tools.python, "-m", f"benchmarks.{name}", self.workspace.argument(), *arguments]

    def _exported(self, model: str) -> tuple[str, ...]:
        return () if self.options.zoo else (f"export.{model}",)


def _without_cudnn_attention(step: Step) -> Step:
    return replace(step, environment=step.environment | NO_CUDNN_ATTENTION)


def _shared_gpu(trials: int) -> dict[str, str]:
    """Ray hands out the listed devices one to a task, and does not mind that they are all the same."""
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return {"CUDA_VISIBLE_DEVICES": ",".join([device] * trials), "RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": trials})}
