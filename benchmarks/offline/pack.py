"""Packs what `python -m benchmarks` needs on a Linux x86-64 machine with no network.

The parts hold this interpreter and packages. The source travels beside them in benchmarks.pyz, so they stay valid as
the source changes.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import zipapp
from pathlib import Path
from unittest.mock import patch

from benchmarks.offline import parts
from benchmarks.offline.install import INDEX
from benchmarks.workspace import ROOT, write_json
from tests import mock_cuda

LAUNCHER = "benchmarks.pyz"
PLATFORMS = ["manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{glibc}" for glibc in range(5, 29))]
FOR_TESTS = ["pytest", "pytest-xdist", "moto[s3]", "flask", "flask-cors"]  # The last three are an S3 server.
BESIDE_TRANSFORMERS = ["diffusers", "importlib_metadata", "zipp"]
"""What the exporter needs on a machine that has torch, transformers and onnxscript."""
EXPORTER = ROOT / "benchmarks/zoo/requirements.txt"


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]).returncode:
        sys.exit("Packing failed; pip's message is above.")


def download(folder: Path, python: str, *requirements: str | Path) -> None:
    platforms = [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    pip("download", "--only-binary=:all:", f"--python-version={python}", *platforms, "--dest", folder, *requirements)


def copy_interpreter(prefix: Path, destination: Path) -> None:
    """Copy the relocatable Python installation at `prefix`, as uv and conda-forge build it, without its packages."""
    if prefix in (Path("/usr"), Path("/usr/local")):
        sys.exit(f"The Python in {prefix} cannot be moved to another machine. Pack with uv's or conda-forge's.")
    unused = shutil.ignore_patterns("site-packages", "__pycache__", "*.a", "config-3.*", "terminfo")
    shutil.copytree(prefix / "lib", destination / "lib", symlinks=True, ignore=unused)
    (destination / "bin").mkdir()
    shutil.copy(prefix / f"bin/python{sysconfig.get_python_version()}", destination / "bin/python")


def gather(contents: Path, options: argparse.Namespace) -> None:
    """One folder for each place that `install` fills."""
    copy_interpreter(Path(sys.base_prefix), contents / "python")
    pip("wheel", "--no-deps", "--wheel-dir", contents / "zoofuse", ROOT)
    (wheel,) = (contents / "zoofuse").iterdir()
    pinned = [
        "--constraint",
        str(ROOT / "constraints.txt"),
        "--requirement",
        str(ROOT / "benchmarks/race/requirements.txt"),
    ]
    download(contents / "zoofuse", sysconfig.get_python_version(), wheel, "pip", *FOR_TESTS, *pinned)
    if options.torch:
        download(contents / "exporter", options.python, "--requirement", EXPORTER)
    else:
        download(contents / "exporter", options.python, "--no-deps", "--constraint", EXPORTER, *BESIDE_TRANSFORMERS)
    if options.cuda_libraries:
        download(contents / "cuda", options.python, "--no-deps", "--requirement", ROOT / "deploy/cuda-constraints.txt")
    if obstacle := mock_cuda.obstacle():
        print(f"The bundle will not have the mock CUDA libraries: {obstacle}.")
    else:
        with patch.dict(os.environ, ZOOFUSE_MOCK_CUDA_HOME=str(contents / "mock-cuda")):
            mock_cuda.libraries()


def pack_source(launcher: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    with tempfile.TemporaryDirectory() as source:
        shutil.copy(ROOT / "pyproject.toml", source)  # It has pytest's settings.
        for folder in (*packages, "benchmarks", "configs", "tests"):
            shutil.copytree(ROOT / folder, Path(source, folder), ignore=shutil.ignore_patterns("__pycache__"))
        zipapp.create_archive(source, launcher, main="benchmarks.__main__:main", compressed=True)


def _python_version(text: str) -> str:
    if not re.fullmatch(r"3\.\d+", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a version such as 3.12")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "bundle", help="default: bundle")
    parser.add_argument("--python", type=_python_version, default="3.12", help="the exporter's Python; default: 3.12")
    parser.add_argument("--cuda-libraries", action="store_true", help="for a machine without CUDA 13 and cuDNN 9")
    parser.add_argument("--torch", action="store_true", help="for a machine without torch, transformers and onnxscript")
    options = parser.parse_args()
    folder = options.folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        gather(Path(scratch, "contents"), options)
        archive = Path(scratch, "contents.tar.gz")
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:  # Most of it is compressed already.
            packed.add(Path(scratch, "contents"), ".")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob("[0-9][0-9]*.part"):
            earlier.unlink()
        checksums = parts.split(archive, folder)
    write_json(folder / INDEX, {"python": options.python, "parts": checksums})
    pack_source(folder / LAUNCHER)
    size = sum((folder / name).stat().st_size for name in checksums)
    print(f"{folder} holds {len(checksums)} parts ({size / 2**20:.0f} MiB), {INDEX} and {LAUNCHER}.")
    print(f"On the other machine: python3 {folder.name}/{LAUNCHER} OUT")


if __name__ == "__main__":
    main()
