"""The ways to run one model that are raced against each other."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from benchmarks.race.score import CALLED, ORIGINAL, ORIGINAL_CALLED, OURS, PUBLISHED, TENSORRT, Row
from benchmarks.workspace import Workspace, read_json
from benchmarks.zoo.inputs import Feeds
from workflow.runtime import open_model

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
REPLAY = "enable_cuda_graph"
TOLERANCE = {"fp32": 1e-4, "fp16": 2e-2}


@dataclass(frozen=True)
class Runner:
    """A model with its inputs in place."""

    run: Callable[[], object]
    """Returns when the outputs are complete."""
    outputs: Callable[[], list[np.ndarray]]
    """Runs it once more."""
    replayed: bool = False


Contestant = Callable[[Feeds], Runner]


class Contestants:
    """Nothing is loaded until a contestant is given its inputs, so that a crash has a name."""

    def __init__(self, workspace: Workspace, model: str) -> None:
        self.workspace, self.model = workspace, model
        self.on_gpu = workspace.provider == "cuda"
        self._run_options = read_json(Path(f"{workspace.pulled(model)}.run.json"))
        self._sessions: dict[Path, ort.InferenceSession] = {}
        if self.on_gpu:
            ort.preload_dlls()

    def by_name(self, peers: Iterable[str]) -> dict[str, Contestant]:
        """The original comes first."""
        files = {ORIGINAL: self.workspace.original(self.model), OURS: self.workspace.pulled(self.model)}
        files |= {peer: self.workspace.optimized(peer, self.model) for peer in peers if peer != TENSORRT}
        contestants: dict[str, Contestant] = {
            name: functools.partial(self._at_defaults, path) for name, path in files.items()
        }
        if self._run_options.get("provider_options"):
            contestants[PUBLISHED] = self._as_published
        if self.on_gpu:
            contestants[ORIGINAL_CALLED] = lambda feeds: _called(functools.partial(self.call_original, feeds))
            contestants[CALLED] = lambda feeds: _called(functools.partial(self.call_ours, feeds))
            if TENSORRT in peers and tensorrt_loads():
                contestants[TENSORRT] = self._on_tensorrt
        return contestants

    def judge(self, errors: list[float | None]) -> Row:
        """The worst of these relative errors, and whether that is right."""
        worst = None if None in errors else max(filter(None, errors), default=0.0)
        # The original itself runs in TF32 on a GPU, which is about as coarse as fp16.
        tolerance = TOLERANCE["fp16" if self.on_gpu else self.workspace.precision]
        computes = self.workspace.device != "mock"
        return {"error": worst, "right": not computes or (worst is not None and worst <= tolerance)}

    @functools.cached_property
    def opened(self) -> Any:
        return open_model(self.workspace.pulled(self.model), _session_options())

    @functools.cached_property
    def original(self) -> ort.InferenceSession:
        return self._plain_session(self.workspace.original(self.model))

    def call_ours(self, feeds: Feeds) -> list[np.ndarray]:
        return list(self.opened.run(feeds).values())

    def call_original(self, feeds: Feeds) -> list[np.ndarray]:
        return self.original.run(None, feeds)

    def _plain_session(self, path: Path) -> ort.InferenceSession:
        if path not in self._sessions:
            self._sessions[path] = load(path, [(PROVIDERS[self.workspace.provider], {})])
        return self._sessions[path]

    def _at_defaults(self, path: Path, feeds: Feeds) -> Runner:
        return self._runner(self._plain_session(path), feeds)

    def _as_published(self, feeds: Feeds) -> Runner:
        """A session for each size, since it replays the first shape that it sees."""
        options = dict(self._run_options["provider_options"])
        if {name: list(value.shape) for name, value in feeds.items()} not in self._run_options.get("shapes", []):
            options.pop(REPLAY, None)  # Users get no graph of exactly this shape.
        providers = [(self._run_options["provider"], options)]
        runner = self._runner(load(self.workspace.pulled(self.model), providers), feeds)
        return replace(runner, replayed=options.get(REPLAY) == "1")

    def _on_tensorrt(self, feeds: Feeds) -> Runner:
        """A session for each size, so that its engine is built for exactly that size."""
        options = {"trt_fp16_enable": str(self.workspace.precision == "fp16")}
        providers = [("TensorrtExecutionProvider", options), (PROVIDERS["cuda"], {})]
        return _on_device(load(self.workspace.original(self.model), providers), feeds)

    def _runner(self, session: ort.InferenceSession, feeds: Feeds) -> Runner:
        return _on_device(session, feeds) if self.on_gpu else _called(functools.partial(session.run, None, feeds))


def load(model: Path | bytes, providers: list[tuple[str, dict[str, str]]]) -> ort.InferenceSession:
    if isinstance(model, Path) and not model.exists():
        raise FileNotFoundError("no model was made")
    session = ort.InferenceSession(model, _session_options(), providers=providers, enable_fallback=0)
    if session.get_providers()[0] != providers[0][0]:
        raise RuntimeError(f"{providers[0][0]} did not load")
    return session


def tensorrt_loads() -> bool:
    try:
        for library in ("libnvinfer.so.10", "libnvonnxparser.so.10"):
            ctypes.CDLL(library)
    except OSError:
        return False
    return True


def relative_error(outputs: list[np.ndarray], reference: list[np.ndarray]) -> float | None:
    """The largest relative L2 error of any output. None for another shape, or for a value that is not finite."""
    if [output.shape for output in outputs] != [wanted.shape for wanted in reference]:
        return None
    with np.errstate(all="ignore"):
        pairs = zip(outputs, reference, strict=True)
        errors = [_norm(np.subtract(got, wanted, dtype=np.float64)) / (_norm(wanted) or 1) for got, wanted in pairs]
    return max(errors) if np.isfinite(errors).all() else None


def _norm(array: np.ndarray) -> float:
    """Not numpy's own, whose BLAS threads would still spin during the next timing."""
    return float(np.sqrt(np.square(array, dtype=np.float64).sum()))


def _session_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle rivals must not take cores.
    return options


def _called(call: Callable[[], list[np.ndarray]]) -> Runner:
    return Runner(call, call)


def _on_device(session: ort.InferenceSession, feeds: Feeds) -> Runner:
    binding = session.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value, "cuda"))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    binding.synchronize_inputs()

    def run() -> None:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()

    def outputs() -> list[np.ndarray]:
        run()
        return binding.copy_outputs_to_cpu()

    return Runner(run, outputs)
