"""Sets up an environment in .venv, and runs a command in it.

python3 bootstrap.py zoofuse run configs/laptop.yaml
python3 bootstrap.py test [pytest's arguments]
"""

import os
import re
import shutil
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"bootstrap.py needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

from workflow import paths
from workflow.environments.interpreters import ensure_python
from workflow.environments.tools import InstallError, Uv, install_conda_package, run_tool
from workflow.locks import lock_path

ROOT = Path(__file__).resolve().parent
HOME = ROOT / ".venv"
BIN = HOME / "bin"
PINS = ("constraints.txt", "deploy/cuda-constraints.txt")
SEAWEEDFS = "seaweedfs=4.18"
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def install(extra=None):
    """Bring .venv up to date. If it already is, this takes one call of uv and no network."""
    project = f".[{extra}]" if extra else "."
    with tempfile.TemporaryDirectory() as name:
        # uv always rebuilds a project that is named on its command line, but not one in a requirements file.
        (requirements := Path(name, "requirements.txt")).write_text(f"--editable {project}")
        # The constraints' paths are relative, because uv splits that option's value at spaces.
        arguments = ["--directory", ROOT, "--requirements", requirements, *(f"--constraints={path}" for path in PINS)]
        if has_current_environment() and is_satisfied(arguments):
            return
        print(f"Installing {project} into {HOME}, on Python {PYTHON_VERSION}.", file=sys.stderr)
        uv = ensure_uv(Path(name, "tools"))
        if not has_current_environment():
            uv.run("venv", "--clear", "--no-project", "--python", ensure_python([PYTHON_VERSION], uv), HOME)
        uv.install(HOME, *arguments)


def has_current_environment():
    return paths.is_file(BIN / "python") and paths.is_directory(HOME / f"lib/python{PYTHON_VERSION}")


def is_satisfied(arguments):
    try:
        Uv(executable=BIN / "uv").run("pip", "install", "--check", "--offline", "--python", HOME, *arguments)
    except (InstallError, FileNotFoundError):
        return False
    return True


def ensure_uv(tool_directory):
    """Install the pinned uv into `tool_directory` with pip. A Python without pip needs uv on the PATH."""
    if not (find_spec("pip") or find_spec("ensurepip")):
        if executable := shutil.which("uv"):
            return Uv(executable=Path(executable), pip_python=None)
        raise InstallError("this Python has neither pip nor ensurepip: install python3-venv, python3-pip or uv")
    venv.create(tool_directory, symlinks=True, with_pip=not find_spec("pip"))
    pip_python = Path(sys.executable) if find_spec("pip") else tool_directory / "bin/python"
    requirement = re.search(r"^uv==\S+", (ROOT / PINS[0]).read_text(), re.MULTILINE)[0]
    pip = [pip_python, "-m", "pip", "--python", tool_directory / "bin/python"]
    run_tool([*pip, "install", "--quiet", "--no-user", "--only-binary=:all:", requirement])
    return Uv(executable=tool_directory / "bin/uv", pip_python=pip_python)


def install_seaweedfs():
    """The tests' S3 server. Without it they use moto's."""
    if shutil.which("weed") or paths.is_file(HOME / "seaweedfs/bin/weed"):
        return
    try:
        install_conda_package(SEAWEEDFS, HOME / "seaweedfs")
    except InstallError as error:
        print(f"The tests will use moto in place of SeaweedFS: {error}", file=sys.stderr)


def main(command=None, *arguments):
    if command in (None, "-h", "--help"):
        sys.exit(__doc__)
    try:
        with lock_path(ROOT, os.O_RDONLY):
            if command == "test":
                install("dev")
                install_seaweedfs()
                os.chdir(ROOT)
                command = "pytest"
            else:
                install("cuda" if shutil.which("nvidia-smi") else None)
    except InstallError as error:
        sys.exit(f"The installation failed: {error}")
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    if not shutil.which(command):
        sys.exit(f"There is no command '{command}'.\n\n{__doc__}")
    os.execvp(command, [command, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
