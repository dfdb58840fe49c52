"""Provides the onnxruntime that a target will be served with, for the inference subprocess.

`python -m workflow.trial.runtimes PROVIDER:VERSION ...` fills the cache in advance, for workers with no network.
"""

import math
import re
import sys
import time
from importlib import metadata
from pathlib import Path

from fusions.backends import BACKENDS, version_of
from workflow import paths
from workflow.environments import CURRENT_VERSION, EnvironmentSpec, InstallError, Interpreter, ensure_environment
from workflow.environments.interpreters import ensure_python
from workflow.environments.tools import Uv
from workflow.spec.trial import TrialSettings
from workflow.trial.errors import DeviceError

FIRST_RELEASE_FOR_CURRENT_PYTHON = (1, 24)
OLDER_PYTHON_VERSIONS = ("3.13", "3.12", "3.11")
"""Those for which every release from 1.20 to 1.23 has wheels."""
GPU_PACKAGE = "onnxruntime-gpu"
CUDA_LIBRARIES = {
    # It has no extras.
    (1, 20): (
        "nvidia-cuda-nvrtc-cu12~=12.0",
        "nvidia-cuda-runtime-cu12~=12.0",
        "nvidia-cufft-cu12~=11.0",
        "nvidia-curand-cu12~=10.0",
        "nvidia-cudnn-cu12~=9.0",
    ),
    # Its `cuda` extra requires packages that do not exist. These are the requirements of 1.28.
    (1, 27): (
        "nvidia-cuda-nvrtc~=13.0",
        "nvidia-cuda-runtime~=13.0",
        "nvidia-cufft~=12.0",
        "nvidia-curand~=10.0",
        "nvidia-cudnn-cu13~=9.0",
    ),
}
"""For the releases whose extras cannot be used."""


def ensure_runtime(settings: TrialSettings, deadline: float) -> Interpreter | None:
    """Return an interpreter that has the target's onnxruntime, or None if this one does. Raises DeviceError."""
    if settings.runtime is None:
        return None
    deadline = min(deadline, time.time() + settings.timeout_seconds)
    try:
        if settings.runtime_path:
            return _open_runtime_path(Path(settings.runtime_path), settings.runtime, deadline)
        if _find_distribution(sys.path, settings.runtime):
            return None
        return ensure_environment(get_environment_spec(settings.provider, settings.runtime), deadline)
    except (InstallError, OSError) as error:
        advice = "" if settings.runtime_path else ". Where workers have no network, supply it in `runtime_path`"
        raise DeviceError(f"onnxruntime {settings.runtime} is not available on this worker: {error}{advice}") from None


def get_environment_spec(provider: str, version: str) -> EnvironmentSpec:
    package, release = BACKENDS[provider].runtime_package, version_of(version)
    name = package.partition("[")[0]
    libraries = CUDA_LIBRARIES.get(release, ()) if name == GPU_PACKAGE else ()
    requirements = (f"{name if libraries else package}=={version}.*", *libraries, "numpy>=2")
    python_versions = (CURRENT_VERSION,) if release >= FIRST_RELEASE_FOR_CURRENT_PYTHON else OLDER_PYTHON_VERSIONS
    return EnvironmentSpec(f"{name}-{version}", requirements, python_versions)


def _open_runtime_path(directory: Path, version: str, deadline: float) -> Interpreter:
    """`directory` is a virtual environment, or the result of `pip install --target` on any Python."""
    prefix = f"`runtime_path` is {directory}"
    if not paths.is_directory(directory):
        raise DeviceError(f"{prefix}, and this worker has no such directory")
    is_environment = paths.exists(directory / "bin/python", follow_symlinks=False)
    interpreter = Interpreter.from_environment(directory)
    search_path = interpreter.package_directories if is_environment else (directory,)
    if not (distribution := _find_distribution(list(map(str, search_path)), version)):
        raise DeviceError(f"{prefix}, and this worker has no onnxruntime {version} there")
    if is_environment:
        if not paths.is_file(interpreter.executable):
            raise DeviceError(f"{prefix}, whose bin/python links to an interpreter that this worker does not have")
        return interpreter
    tag = re.search(r"^Tag: cp3(\d+)-", distribution.read_text("WHEEL") or "", re.MULTILINE)
    python_version = f"3.{tag[1]}" if tag else CURRENT_VERSION
    if python_version == CURRENT_VERSION:  # so the directory need not hold numpy
        return Interpreter(Path(sys.executable), (directory, *(Path(entry).absolute() for entry in sys.path)))
    try:
        return Interpreter(ensure_python([python_version], Uv(deadline)), (directory,))
    except InstallError as error:
        raise DeviceError(f"{prefix}, which was installed for Python {python_version}, but {error}") from None


def _find_distribution(search_path: list[str], version: str) -> metadata.Distribution | None:
    for name in ("onnxruntime", GPU_PACKAGE):
        for distribution in metadata.distributions(name=name, path=search_path):
            if f"{distribution.version}.".startswith(f"{version}."):
                return distribution
    return None


def install_runtimes(*arguments: str) -> None:
    for argument in arguments:
        provider, _, version = argument.partition(":")
        if provider not in BACKENDS:
            sys.exit(f"expected PROVIDER:VERSION, such as cpu:1.23, got '{argument}'")
        try:
            print(ensure_environment(get_environment_spec(provider, version), math.inf).executable.parents[1])
        except (InstallError, ValueError) as error:
            sys.exit(f"{argument}: {error}")


if __name__ == "__main__":
    install_runtimes(*sys.argv[1:])
