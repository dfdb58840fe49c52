"""Isolated Python environments, for packages that cannot be installed beside zoofuse's own.

    spec = EnvironmentSpec("onnxruntime-1.23", ("onnxruntime==1.23.*",), ("3.13", "3.12", "3.11"))
    interpreter = ensure_environment(spec, deadline)
    subprocess.run(interpreter.build_command("workflow.trial.child"), env=os.environ | interpreter.variables)

`bootstrap.py` imports this package before anything is installed, so it uses only the standard library of Python 3.11.
"""

import hashlib
import logging
import platform
from dataclasses import dataclass
from pathlib import Path

from workflow.environments.cache import create_once
from workflow.environments.interpreters import CURRENT_VERSION, Interpreter, ensure_python
from workflow.environments.tools import InstallError, Uv

__all__ = ["CURRENT_VERSION", "EnvironmentSpec", "InstallError", "Interpreter", "ensure_environment"]

LOG = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnvironmentSpec:
    name: str
    """The prefix of its directory in the cache."""
    requirements: tuple[str, ...]
    python_versions: tuple[str, ...] = (CURRENT_VERSION,)
    """The acceptable minor versions, in order of preference."""


def ensure_environment(spec: EnvironmentSpec, deadline: float) -> Interpreter:
    """Return the interpreter of the cached environment for `spec`, creating the environment if necessary.

    A cache hit needs neither the network nor write access. Raises InstallError, at the latest at `deadline`, which
    is a `time.time` value.
    """

    def install_environment(directory: Path) -> None:
        LOG.info("installing %s", spec.name)
        uv = Uv(deadline)
        uv.run("venv", "--no-project", "--python", ensure_python(spec.python_versions, uv), directory)
        uv.install(directory, "--only-binary=:all:", "--", *spec.requirements)

    key = repr((sorted(spec.requirements), spec.python_versions, platform.system(), platform.machine()))
    name = f"{spec.name}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    return Interpreter.from_environment(create_once(name, install_environment, deadline))
