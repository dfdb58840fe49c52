import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from workflow.environments import EnvironmentSpec, InstallError, ensure_environment
from workflow.environments.cache import create_once, get_cache_directory
from workflow.environments.interpreters import ensure_python
from workflow.environments.tools import UV_VARIABLES, Uv, run_tool, translate_pip_options
from workflow.locks import lock_path

SPEC = EnvironmentSpec("example", ("example==1.0",))


@pytest.fixture(autouse=True)
def wheel_directory(tmp_path, monkeypatch):
    """An empty cache, and a pip configuration whose only source is a directory with one wheel."""
    (directory := tmp_path / "wheels").mkdir()
    with zipfile.ZipFile(directory / "example-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("example.py", "print('imported')")
        wheel.writestr("example-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: example\nVersion: 1.0\n")
        wheel.writestr("example-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("example-1.0.dist-info/RECORD", "")
    (tmp_path / "pip.conf").write_text(f"[global]\nno-index = true\n[install]\nfind-links = {directory} /absent\n")
    for name in ("PIP_FIND_LINKS", "PIP_NO_INDEX", *UV_VARIABLES.values()):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return directory


def get_deadline():
    return time.time() + 120


def install_stub(directory):
    (directory / "bin").mkdir(parents=True)
    (directory / "bin/python").touch()


def test_concurrent_requests_share_one_environment_which_then_needs_no_index(wheel_directory):
    with ThreadPoolExecutor(4) as pool:
        (interpreter,) = set(pool.map(lambda _: ensure_environment(SPEC, get_deadline()), range(4)))
    assert len(list(get_cache_directory().glob("*@*"))) == 1
    shutil.rmtree(wheel_directory)
    assert ensure_environment(SPEC, deadline=0) == interpreter
    command, variables = interpreter.build_command("example"), os.environ | interpreter.variables
    assert subprocess.check_output(command, env=variables, text=True) == "imported\n"


def test_a_failed_install_names_its_cause_and_leaves_no_entry():
    with pytest.raises(InstallError, match=r"example==2\.0"):
        ensure_environment(EnvironmentSpec("example", ("example==2.0",)), get_deadline())
    assert [path.suffix for path in get_cache_directory().iterdir()] == [".lock"]


def test_an_entry_is_rebuilt_after_a_killed_install_or_the_loss_of_its_interpreter():
    install_stub(partial_directory := get_cache_directory() / "entry@killed")
    first_directory = create_once("entry", install_stub, get_deadline()).resolve()
    (first_directory / "bin/python").unlink()
    assert (create_once("entry", install_stub, get_deadline()) / "bin/python").exists()
    assert not partial_directory.exists() and not first_directory.exists()


def test_the_wait_for_another_install_ends_at_the_deadline():
    get_cache_directory().mkdir(parents=True)
    with lock_path(get_cache_directory() / "entry.lock"), pytest.raises(InstallError, match="timed out"):
        create_once("entry", install_stub, deadline=0)


def test_an_error_message_holds_no_index_url():
    with pytest.raises(InstallError, match=r"status 1: cannot fetch <URL> now$"):
        run_tool([sys.executable, "-c", "raise SystemExit('cannot fetch https://127.0.0.1/secret/simple now')"])


def test_pip_options_become_uv_variables_unless_the_user_has_set_those(monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "own.pem")
    options = {"index-url": "https://127.0.0.1/simple", "cert": "pip.pem", "extra-index-url": "file:///absent"}
    assert translate_pip_options(options) == {"UV_INDEX_URL": "https://127.0.0.1/simple", "UV_SYSTEM_CERTS": "1"}


def test_conda_supplies_an_interpreter_that_is_neither_installed_nor_downloadable(tmp_path, monkeypatch):
    tools = {name: shutil.which(name) for name in ("mkdir", "touch")}
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InstallError, match=r"Python 3\.99 is not installed.*none of micromamba"):
        ensure_python(["3.99"], Uv())
    script = '#!/bin/sh\n[ "$9" = python=3.99 ] && {mkdir} -p "$5/bin" && {touch} "$5/bin/python"\n'
    (tmp_path / "conda").write_text(script.format(**tools))
    (tmp_path / "conda").chmod(0o755)
    assert ensure_python(["3.99"], Uv()).is_relative_to(get_cache_directory())


def test_bootstrap_imports_only_the_standard_library():
    bootstrap = Path(__file__).parents[2] / "bootstrap.py"
    process = subprocess.run([sys.executable, "-S", bootstrap, "--help"], capture_output=True, text=True)
    assert process.stderr.startswith("Sets up an environment")
