"""The target's device, as a trial sees it: models that load on demand in a child process, and again after a crash."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import onnx

from fusions.backends import BACKENDS
from workflow.spec.trial import TrialSettings
from workflow.trial.child import Child, ChildError, MachineFaultError, OutOfTimeError
from workflow.trial.errors import DeviceError
from workflow.trial.load import Load

if TYPE_CHECKING:
    from workflow.trial import native, user_functions

    class Native(native.Native):
        accept = staticmethod(user_functions.accept)
        score = staticmethod(user_functions.score)


NATIVE_CALL = "workflow.trial.native:call"
USER_FUNCTIONS = ("accept", "score")
GPU_FAULT = re.compile(r"cu(da|dnn|blas)\w* (failure|error)", re.IGNORECASE)
NO_ROOM = re.compile(r"out of memory|Failed to allocate memory|ALLOC(ATION)?_FAILED|smaller than requested bytes")
GPU_MEMORY = "GPU memory"
"""The `kind` of a ChildError for which the GPU had no room."""


class Device:
    def __init__(self, child: Child, settings: TrialSettings, scratch: Path, worker: Child | None = None) -> None:
        """`child` runs builds, preprocessing and users' functions, and also inference unless `worker` is given."""
        self.child, self.scratch, self._settings = child, scratch, settings
        self._worker = worker or child
        self.backend = BACKENDS[settings.provider]
        self.native = cast("Native", _Remote(self._call))
        """Each of its methods runs in the child, and may raise ChildError."""

    def name(self) -> str:
        try:
            self.native.runtime_version()
        except ChildError as error:
            source = f" from `runtime_path` {self._settings.runtime_path}" if self._settings.runtime_path else ""
            raise DeviceError(f"this worker cannot import onnxruntime{source}: {error}") from None
        try:
            return self.native.gpu_name() if self.backend.on_gpu else self.native.cpu_name()
        except ChildError as error:
            raise DeviceError(
                f"the target asks for {self._settings.provider.upper()}, but this machine has no usable GPU: {error}"
            ) from None

    def load(self, path: Path, *, rival: bool = False) -> Load:
        """The way users load a file: no options."""
        settings = self._settings
        return Load(path.absolute(), self.backend.ort_provider, settings.threads, settings.custom_ops, rival=rival)

    def exact(self, load: Load) -> Load:
        """The same file with nothing between it and its arithmetic: no optimization, TF32 or replay."""
        plain = replace(self.load(load.path, rival=load.rival), edited=load.edited, optimized=False)
        return plain.with_options(self.backend.exact_options)

    def edited(self, load: Load, graph: onnx.ModelProto) -> Load:
        content = graph.SerializeToString()
        path = self.scratch / f"{hashlib.sha1(content).hexdigest()}.onnx"
        path.write_bytes(content)
        return replace(load, edited=path)

    def close(self, *keep: Load) -> None:
        """Free every model but those named."""
        if self._worker.running:
            # A process that dies here has freed them too.
            with contextlib.suppress(ChildError, MachineFaultError, OutOfTimeError):
                self.native.close(keep)

    def restart(self) -> None:
        """Also forget what the provider keeps beyond a session, such as compiled plans."""
        self._worker.stop()

    def within(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        """For inputs that the original may refuse: a call times out after `seconds`, if that is sooner."""
        return self._worker.probe(seconds)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            if method in USER_FUNCTIONS:
                return self.child.call(f"workflow.trial.user_functions:{method}", *arguments)
            return self._call_worker(method, *arguments)
        except ChildError as error:
            loads, message = [load for load in arguments if isinstance(load, Load)], str(error)
            no_room = self.backend.on_gpu and NO_ROOM.search(message)
            capturing = method == "open" and loads[0].replay.shapes
            if no_room or capturing or GPU_FAULT.search(message):
                self.restart()  # after a CUDA fault or a failed capture, every later call in that process fails
            message = message.replace(f"{loads[0].path.parent}/", "") if loads else message  # a scratch folder
            if no_room:
                raise ChildError(f"the GPU ran out of memory: {message:.2500}", GPU_MEMORY) from None
            raise ChildError(f"{message:.2500}", error.kind) from None

    def _call_worker(self, method: str, *arguments: Any) -> Any:
        """Also record what a new process needs in place of a killed one: loaded models, warmed up and bound."""
        worker = self._worker
        worker.until = self.child.until
        if method in ("close", "memory"):
            kept = arguments[0] if method == "close" else ()
            keys = [(name, load) for load in kept for name in ("open", "run")]
            worker.setup_calls = {key: call for key, call in worker.setup_calls.items() if key in keys}
        result = worker.call(NATIVE_CALL, method, *arguments)
        if method in ("open", "prepare_timing") or (method == "run" and not arguments[0].edited):
            key = (method, *arguments[: 2 if method == "prepare_timing" else 1])
            worker.setup_calls.setdefault(key, (NATIVE_CALL, (method, *arguments)))
        return result


class _Remote:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)
