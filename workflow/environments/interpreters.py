"""Finds or installs a Python interpreter, and runs zoofuse's modules on one that does not have zoofuse."""

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workflow import paths
from workflow.environments.cache import create_once, get_cache_directory
from workflow.environments.tools import InstallError, Uv, install_conda_package

CURRENT_VERSION = "{}.{}".format(*sys.version_info)


@dataclass(frozen=True)
class Interpreter:
    """A Python that imports its own packages and the `workflow` package, and none of zoofuse's dependencies."""

    executable: Path
    package_directories: tuple[Path, ...]

    @classmethod
    def from_environment(cls, directory: Path) -> "Interpreter":
        """`directory` is a virtual or conda environment."""
        site_packages = _list_subdirectories(directory / "lib", "python3*", "site-packages")
        return cls(directory / "bin/python", tuple(sorted({path.resolve() for path in site_packages})))

    def build_command(self, module: str) -> list[str]:
        """Return the equivalent of `python -m module`, to be run with `variables`."""
        return [str(self.executable), "-s", "-P", str(Path(__file__).with_name("launcher.py")), module]

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables to override. The caller's PYTHONPATH is for another interpreter."""
        variables = {"PYTHONPATH": os.pathsep.join(map(str, self.package_directories)), "PYTHONHOME": ""}
        # onnxruntime 1.20 does not look for the libraries of NVIDIA's wheels.
        roots = self.package_directories[:1]
        if libraries := [path for root in roots for path in _list_subdirectories(root / "nvidia", "*", "lib")]:
            inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
            variables["LD_LIBRARY_PATH"] = os.pathsep.join([*inherited, *map(str, libraries)])
        return variables


def _list_subdirectories(parent: Path, pattern: str, name: str) -> list[Path]:
    """Return the directories that match `parent/pattern/name`."""
    return sorted(path / name for path in paths.list_directory(parent, pattern) if paths.is_directory(path / name))


def ensure_python(versions: Sequence[str], uv: Uv) -> Path:
    """Return a CPython of one of the minor `versions`: an installed one, uv's download, or else conda-forge's."""
    if CURRENT_VERSION in versions:
        return Path(sys.executable)
    for version in versions:
        with suppress(InstallError):
            return _find_python(version, uv)
    version = versions[0]
    name = f"python-{version}-{platform.machine()}"
    if paths.is_file(cached_python := get_cache_directory() / name / "bin/python"):
        return cached_python
    try:
        uv.run("python", "install", "--no-bin", f"cpython@{version}")
        return _find_python(version, uv)
    except InstallError as download_error:
        try:
            requirement = f"python={version}"
            prefix = create_once(name, lambda path: install_conda_package(requirement, path, uv.deadline), uv.deadline)
        except InstallError as conda_error:
            raise InstallError(
                f"Python {' or '.join(versions)} is not installed, and could be neither downloaded "
                f"({download_error}) nor installed from conda-forge ({conda_error})"
            ) from None
        return prefix / "bin/python"


def _find_python(version: str, uv: Uv) -> Path:
    return Path(uv.run("python", "find", "--system", "--no-project", f"cpython@{version}").strip())
