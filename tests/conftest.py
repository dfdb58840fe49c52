import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import mock_cuda, servers
from tests.proxy import proxy_for
from tests.sites import InProcess, Site, copy_untried
from workflow import job as stages

servers.use_test_credentials()


def pytest_collection_modifyitems(items):
    """Tests that connect this process to Ray run last: afterwards, a fork of it crashes."""
    items.sort(key=lambda item: "cluster" in item.fixturenames)


@pytest.fixture
def environment_cache(monkeypatch):
    """Keeps isolated environments in the tests' own virtual environment, so that each is installed once."""
    monkeypatch.setenv("XDG_CACHE_HOME", f"{sys.prefix}/cache")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """A real S3 server. `s3.new_store()` gives an empty store for a config, and `s3.client` is boto3's."""
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def proxy(s3):
    with proxy_for(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def site(tmp_path, s3, proxy):
    """Empty stores on the S3 server, and a config that reaches them through the proxy."""
    return Site(tmp_path, s3.new_store(), s3.new_store(), proxy.endpoint)


@pytest.fixture
def folder_site(tmp_path):
    (tmp_path / "models").mkdir()
    return Site(tmp_path, {"url": str(tmp_path / "models")}, {"url": str(tmp_path / "published")})


@pytest.fixture
def in_memory():
    """A folder for tests that would mostly wait for the disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as folder:
        yield Path(folder)


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and the start of a command for which that folder is a disk of 1 MiB."""
    (folder := tmp_path / "small").mkdir()
    mount = 'mount -t tmpfs -o size=1m small "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    return folder, prefix


@pytest.fixture
def untried(monkeypatch):
    """`run` fetches and publishes each model as it is, with no Ray and no trial."""
    monkeypatch.setattr("workflow.cluster.connect", (worker := InProcess(copy_untried)).connect)
    return worker


@pytest.fixture
def tried(monkeypatch):
    """`run` does every stage, with no Ray."""
    worker = InProcess(stages.build, stages.judge, stages.upload)
    monkeypatch.setattr("workflow.cluster.connect", worker.connect)
    return worker


@pytest.fixture(scope="session")
def zoofuse():
    """Runs the real command, and returns its `CompletedProcess` with text output."""

    def run(*arguments, env=None, cwd=None):
        command = [sys.executable, "-m", "workflow", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), cwd=cwd)

    return run


@pytest.fixture(scope="session")
def mock_gpu():
    """The module `mock_cuda`, with its libraries built. CI sets `CI`, and there a test that needs it never skips."""
    if obstacle := mock_cuda.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
    mock_cuda.libraries()
    return mock_cuda
