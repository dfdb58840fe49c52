"""zoofuse-client as a serving host installs it: beside an old onnxruntime, with nothing else of ours in reach."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.manifests import entry, optimized, publish
from tests.sites import tiny_model
from workflow.environments import ensure_environment
from workflow.environments.tools import Uv
from workflow.trial.runtimes import get_environment_spec

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
OLD, NEW = "zoo/old.onnx", "zoo/new.onnx"
SERVICE = f"""
import sys, numpy, zoofuse

with zoofuse.Follower(sys.argv[1], "served", "{OLD}") as model:
    print(model.run({{"x": numpy.ones((3, 16), "float32")}})["y"].shape)
zoofuse.pull(sys.argv[1], "served", runtime="1.32")
zoofuse.open_model("served/{NEW}")
"""


@pytest.fixture
def interpreter(environment_cache):
    """An older Python, with only numpy and onnxruntime 1.20."""
    return ensure_environment(get_environment_spec("cpu", "1.20"), math.inf)


@pytest.fixture
def packages(tmp_path, interpreter):
    folder = tmp_path / "host"
    Uv().install(interpreter.executable, "--target", folder, "--reinstall-package=zoofuse-client", ROOT / "client")
    installed = {record.name.partition("-")[0] for record in folder.glob("*.dist-info")}
    assert not installed & {"ray", "onnx", "onnxruntime", "onnxruntime_gpu", "huggingface_hub", "numpy", "protobuf"}
    return folder


@pytest.fixture
def host(interpreter, packages, site, s3):
    model = tiny_model().SerializeToString()
    verdicts = {OLD: optimized(), NEW: optimized(versions={"onnxruntime": "1.32.0"})}
    publish(site, [entry(site, name, model, verdict=verdict) for name, verdict in verdicts.items()])
    env = os.environ | {"PYTHONPATH": str(packages), "AWS_ENDPOINT_URL": s3.endpoint}

    def python(*arguments):
        command = [interpreter.executable, "-s", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=site.folder)

    return python


def test_the_commands_that_only_read_work(host, packages, site):
    command, url = packages / "bin/zoofuse", site.zoo.store.url
    for arguments in (["--version"], ["--help"], ["show", url, "old.onnx"], ["history", url], ["report", url]):
        assert (done := host(command, *arguments)).returncode == 0, done.stderr
    pulled = host(command, "pull", url, "served").stdout
    assert f"{OLD}: updated" in pulled and '`runtime: "1.20"`' in pulled
    assert "the package zoofuse has" in host(command, "run", site.path).stderr
    assert "give the publish store's URL" in host(command, "show", site.path).stderr


def test_a_service_runs_what_was_built_for_it_and_refuses_the_rest(host, site):
    done = host("-c", SERVICE, site.zoo.store.url)
    assert done.stdout == "(3, 16)\n", done.stderr
    assert "OldRuntimeError" in done.stderr and '`runtime: "1.20"`' in done.stderr


def test_the_full_package_imports_no_more_for_a_service(folder_site):
    publish(folder_site, [entry(folder_site, OLD, tiny_model().SerializeToString())])
    program = f"""
import sys, zoofuse
zoofuse.pull(sys.argv[1], sys.argv[2])
zoofuse.open_model(sys.argv[2] + "/{OLD}")
assert not sys.modules.keys() & {{"ray", "onnx", "fusions"}}
"""
    subprocess.run([sys.executable, "-c", program, folder_site.zoo.store.url, folder_site.folder], check=True)


def test_wheels_that_overwrote_each_other_are_named(tmp_path, zoofuse):
    for name in ("onnxruntime", "onnxruntime-1.23.2.dist-info", "onnxruntime_gpu-1.32.0.dist-info"):
        (tmp_path / name).mkdir()
    (tmp_path / "onnxruntime/__init__.py").touch()
    done = zoofuse("run", "--help", env={"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"})
    assert "onnxruntime-1.23.2 and onnxruntime_gpu-1.32.0 have overwritten each other" in done.stderr
