"""The Python, the source and the variables that steps run with."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.offline.install import Installation
from benchmarks.workspace import BenchmarkError

ALWAYS = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}


@dataclass(frozen=True)
class Tools:
    source: Path
    python: str
    environment: dict[str, str]
    exporter_environment: dict[str, str]
    """The exporter runs on the Python that started the benchmarks, which has torch."""

    def version(self) -> str:
        """Tells whether two figures are of the same code. A bundle has no history to ask."""
        files = sorted(path for package in ("fusions", "workflow") for path in (self.source / package).rglob("*.py"))
        return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:8]


def find_tools(source: Path, installation: Installation | None, mock: bool) -> Tools:
    python, environment = sys.executable, ALWAYS | {"PYTHONPATH": str(source)}
    exporter = ALWAYS | {"PYTHONPATH": _search_path("PYTHONPATH", source), "CUDA_VISIBLE_DEVICES": ""}
    if installation:
        python = str(installation.python)
        exporter["PYTHONPATH"] = _search_path("PYTHONPATH", source, installation.exporter_packages)
        environment |= {
            "PATH": _search_path("PATH", installation.python.parent),
            "LD_LIBRARY_PATH": _search_path("LD_LIBRARY_PATH", *installation.cuda_libraries()),
            "ZOOFUSE_MOCK_CUDA_HOME": str(installation.mock_cuda),
            "PIP_NO_INDEX": "1",
            "PYTHONNOUSERSITE": "1",
        }
    if mock:
        environment |= _mock_environment(python, source, environment)
    return Tools(source, python, environment, exporter)


def _search_path(variable: str, *first: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, first), os.environ.get(variable)]))


def _mock_environment(python: str, source: Path, environment: dict[str, str]) -> dict[str, str]:
    ask = "import json; from tests import mock_cuda; print(json.dumps(mock_cuda.environment(90)))"
    answer = subprocess.run(
        [python, "-c", ask], cwd=source, env=os.environ | environment, capture_output=True, text=True
    )
    if answer.returncode:
        raise BenchmarkError(f"the mock CUDA libraries could not be built:\n{answer.stderr}")
    return json.loads(answer.stdout) | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}  # Ray cannot see the mock.
