"""Runs the package managers: uv, with the user's pip configuration, and conda."""

import ast
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from workflow import paths

MAX_MESSAGE_LENGTH = 800
UV_VARIABLES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
"""For each pip option, uv's equivalent. Unlike arguments, variables hide an index's password from other users."""


class InstallError(Exception):
    """An interpreter or a package could not be installed."""


def run_tool(
    command: Sequence[str | Path], deadline: float = math.inf, variables: Mapping[str, str] | None = None
) -> str:
    """Return the command's standard output. Raises InstallError if it fails, or is still running at `deadline`."""
    name = Path(command[0]).name
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, **(variables or {})},
            timeout=None if deadline == math.inf else deadline - time.time(),
        )
    except subprocess.TimeoutExpired:
        raise InstallError(f"{name} timed out") from None
    if process.returncode:
        # The message may reach a manifest, and any part of an index's URL may be a credential.
        message = " ".join(re.sub(r"\w+://\S+", "<URL>", process.stderr).split())
        raise InstallError(f"{name} exited with status {process.returncode}: {message[-MAX_MESSAGE_LENGTH:]}")
    return process.stdout


def _find_uv() -> Path:
    from uv import find_uv_bin

    return Path(find_uv_bin())


@dataclass(frozen=True)
class Uv:
    deadline: float = math.inf
    """The `time.time` value at which every command times out."""
    executable: Path = field(default_factory=_find_uv)
    pip_python: Path | None = Path(sys.executable)
    """An interpreter that has pip, which is asked for the user's configuration."""

    def run(self, *arguments: str | Path, variables: Mapping[str, str] | None = None) -> str:
        return run_tool([self.executable, "--color=never", *arguments], self.deadline, variables)

    def install(self, environment: Path, *arguments: str | Path) -> None:
        """Run `uv pip install` on `environment`, with the indexes and certificates that pip would use."""
        options = self._read_pip_options()
        flags = ["--no-index"] if options.get("no-index", "").lower() in ("1", "true", "yes", "on") else []
        variables = translate_pip_options(options)
        self.run("pip", "install", "--quiet", "--python", environment, *flags, *arguments, variables=variables)

    def _read_pip_options(self) -> dict[str, str]:
        if self.pip_python is None:
            return {}
        output = run_tool([self.pip_python, "-m", "pip", "config", "list"], self.deadline, {"PIP_QUIET": "0"})
        return {
            name: ast.literal_eval(value)
            for section in ("global", "install", ":env:")  # in pip's order of precedence
            for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)$", output, re.MULTILINE)
        }


def translate_pip_options(options: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give uv these pip options. A variable that the user has set takes precedence."""
    variables = {"UV_SYSTEM_CERTS": "1"}
    for option, variable in UV_VARIABLES.items():
        values = options.get(option, "").split()
        if option in ("extra-index-url", "find-links"):  # pip ignores a missing directory, and uv fails on it
            values = list(filter(_is_remote_or_present, values))
        if values:
            variables[variable] = ("," if option == "find-links" else " ").join(values)
    if "UV_EXTRA_INDEX_URL" in variables:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # as pip, take the best version of any index
    if timeout := options.get("timeout") or options.get("default-timeout"):
        variables["UV_HTTP_TIMEOUT"] = str(math.ceil(float(timeout)))
    return {name: value for name, value in variables.items() if name not in os.environ}


def _is_remote_or_present(location: str) -> bool:
    url = urlsplit(location)
    if url.scheme not in ("", "file"):
        return True
    return paths.exists(Path(unquote(url.path) if url.scheme else location))


def install_conda_package(requirement: str, prefix: Path, deadline: float = math.inf) -> None:
    """Create a conda environment at `prefix`, with one package of conda-forge."""
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise InstallError("none of micromamba, mamba and conda is on the PATH")
    channel = ["--override-channels", "--channel", "conda-forge"]
    run_tool([conda, "create", "--yes", "--quiet", "--prefix", prefix, *channel, requirement], deadline)
