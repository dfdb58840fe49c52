"""Installs a bundle into a folder of its own, and changes nothing else on the machine."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.offline import parts
from benchmarks.workspace import BenchmarkError, read_json, write_json

INDEX = "index.json"


class IncompleteError(BenchmarkError):
    """More parts are to come."""


@dataclass(frozen=True)
class Installation:
    folder: Path

    @property
    def python(self) -> Path:
        """The bundle's interpreter. It sees none of the machine's packages, whose onnxruntime would clash with ours."""
        return self.folder / "contents/python/bin/python"

    @property
    def exporter_packages(self) -> Path:
        """They go before the machine's own."""
        return self.folder / "exporter"

    @property
    def mock_cuda(self) -> Path:
        return self.folder / "contents/mock-cuda"

    def cuda_libraries(self) -> list[Path]:
        """The folders of NVIDIA's wheels: the bundle's, or else those that came with the machine's torch."""
        sites = [self.folder / "cuda", self.exporter_packages, *map(Path, sys.path)]
        return [folder for site in sites for folder in sorted(site.glob("nvidia/*/lib"))]


def install(bundle: Path, work: Path, log: Path) -> Installation:
    """Does nothing if this bundle is installed. Once it is, no part needs to be at hand."""
    installation = Installation(work / "installed")
    installed = read_json(installation.folder / INDEX)
    index = read_json(bundle / INDEX) or installed or read_json(work / "parts" / INDEX)
    if not index:
        raise BenchmarkError(f"{bundle / INDEX} is missing")
    if index == installed:
        return installation
    if index["python"] != (python := sysconfig.get_python_version()):
        raise BenchmarkError(f"the bundle is for Python {index['python']}; pack it again with --python {python}")
    write_json(work / "parts" / INDEX, index)
    if missing := parts.collect(index["parts"], bundle, work / "parts"):
        raise IncompleteError(f"of {len(index['parts'])} parts, these have yet to arrive: {', '.join(missing)}")
    print("Installing the bundle", flush=True)
    shutil.rmtree(installation.folder, ignore_errors=True)
    installation.folder.mkdir()
    archive = installation.folder / "contents.tar.gz"
    parts.join(index["parts"], work / "parts", archive)
    with tarfile.open(archive, "r|gz") as packed:
        packed.extractall(installation.folder / "contents", filter="data")
    archive.unlink()
    _install_wheels(installation, log)
    write_json(installation.folder / INDEX, index)
    return installation


def _install_wheels(installation: Installation, log: Path) -> None:
    contents = installation.folder / "contents"
    (pip,) = contents.glob("zoofuse/pip-*.whl")
    command = ["-I", pip / "pip", "--isolated", "install", "--no-index", "--no-deps", "--no-compile"]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        for name in ("zoofuse", "exporter", "cuda"):
            python = sys.executable if name == "exporter" else installation.python
            # uv marks its interpreters as externally managed. This copy is the bundle's own.
            destination = "--break-system-packages" if name == "zoofuse" else f"--target={installation.folder / name}"
            wheels = sorted(contents.glob(f"{name}/*.whl"))
            arguments = list(map(str, [python, *command, destination, *wheels]))
            if wheels and subprocess.run(arguments, stdout=output, stderr=output).returncode:
                raise BenchmarkError("pip could not install the bundle; its message is in log.txt")
