"""A model, loaded the way that it was verified and timed."""

import functools
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from workflow.architecture import RUN_FILE_KEY, check_host_architecture
from workflow.compatibility import too_old
from workflow.runtime.padding import PaddedAxis
from workflow.runtime.replay import GPU, Binding, Replayer, supports_replay
from workflow.runtime.session import CPU, load_session, ort

REPLAY = "enable_cuda_graph"


class OldRuntimeError(RuntimeError):
    """The model was optimized for a newer onnxruntime than this one."""


def open_model(
    path: str | os.PathLike[str],
    session_options: ort.SessionOptions | None = None,
    *,
    allow_older_runtime: bool = False,
) -> "Model":
    """Open a pulled model with the provider and the options in its `.run.json`."""
    try:
        run = json.loads(Path(f"{os.fspath(path)}.run.json").read_bytes())
    except FileNotFoundError as error:
        error.strerror = f"{error.strerror} (open_model takes the path of a .onnx file that `pull` wrote)"
        raise
    cause = too_old("this process", ort.__version__, run.get("onnxruntime"))
    if cause and run.get("status") != "original" and not allow_older_runtime:
        raise OldRuntimeError(f"cannot open {os.fspath(path)}: {cause}")
    check_host_architecture(os.fspath(path), run.get(RUN_FILE_KEY))
    axes = map(_padded_axis, run.get("padded_axes", ()))
    return Model(path, run["provider"], run["provider_options"], run.get("shapes", ()), session_options, axes)


class Model:
    """With `enable_cuda_graph`, a request that has one of `shapes`, or can be padded to one, replays a CUDA graph."""

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes,
        provider: str = CPU,
        provider_options: Mapping[str, str] | None = None,
        shapes: Iterable[Mapping[str, Sequence[int]]] = (),
        session_options: ort.SessionOptions | None = None,
        padded_axes: Iterable[PaddedAxis] = (),
    ) -> None:
        options = dict(provider_options or {})
        captured = [{name: tuple(shape) for name, shape in one.items()} for one in shapes]
        replays = options.pop(REPLAY, "0") == "1" and captured and supports_replay(ort.__version__)
        self._on_gpu = provider != CPU
        with self._turn():
            model = source if isinstance(source, bytes) else Path(source).absolute()
            self.session = load_session(model, provider, options | ({REPLAY: "1"} if replays else {}), session_options)
        """For asking about the model. Run it through `run`."""
        self._outputs = [output.name for output in self.session.get_outputs()]
        self._replayer = Replayer(self.session, captured, tuple(padded_axes)) if replays else None

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Return every output by name. Safe to call from several threads."""
        if self._replayer:
            return self._replayer.run(feeds)
        with self._turn():
            return dict(zip(self._outputs, self.session.run(None, dict(feeds)), strict=True))

    def bind(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """For timing: put the inputs on the device, and return a function that runs the model on them."""
        if self._replayer:
            return self._replayer.bind(feeds)
        types = [value.type for value in (*self.session.get_inputs(), *self.session.get_outputs())]
        if self._on_gpu and all(kind.startswith("tensor") and "string" not in kind for kind in types):
            return Binding(self.session, feeds).launch
        return functools.partial(self.session.run, None, dict(feeds))

    def close(self) -> None:
        """Free the model now. On a GPU, this also keeps that from disturbing another model that is being opened."""
        if self._replayer:
            self._replayer.close()
        with self._turn():
            self._replayer = self.session = None

    def _turn(self) -> AbstractContextManager[None]:
        return GPU.shared() if self._on_gpu else nullcontext()


def _padded_axis(stored: Mapping[str, Any]) -> PaddedAxis:
    inputs, outputs = (tuple(map(tuple, stored[side])) for side in ("inputs", "outputs"))
    return PaddedAxis(inputs, outputs, stored["side"], tuple(stored["masks"]), stored["accepts"])
