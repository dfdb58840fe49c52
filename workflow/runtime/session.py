"""Loads an onnxruntime session on exactly the provider that was asked for."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when onnxruntime is imported

import onnxruntime as ort

from workflow.compatibility import release

CPU = "CPUExecutionProvider"


class ProviderError(RuntimeError):
    """onnxruntime did not load the provider that was asked for."""


def load_session(
    model: Path | bytes, provider: str, options: Mapping[str, str], session_options: ort.SessionOptions | None
) -> ort.InferenceSession:
    if provider != CPU:
        _load_gpu_libraries()
    session = ort.InferenceSession(model, session_options, providers=[(provider, dict(options))], enable_fallback=0)
    session.disable_fallback()  # Older releases ignore the argument.
    if (loaded := session.get_providers()[0]) != provider:
        raise ProviderError(
            f"onnxruntime loaded {loaded} in place of {provider}: "
            "check the GPU driver, and install the CUDA libraries with `pip install 'onnxruntime-gpu[cuda,cudnn]'`"
        )
    return session


@functools.cache
def _load_gpu_libraries() -> None:
    if release(ort.__version__) >= (1, 21):  # Before that, they had to be on the loader's path.
        ort.preload_dlls()
