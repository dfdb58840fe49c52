"""A target's `runtime`, with old versions of onnxruntime really installed."""

import sysconfig
import time

import numpy as np
import pytest

import fusions
from tests.workflow.trial.graphs import encoder, run_trial, save
from workflow.environments import ensure_environment
from workflow.environments.tools import Uv
from workflow.serving.server import TRITON_BUNDLES
from workflow.trial.child import borrow
from workflow.trial.runtimes import get_environment_spec

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("environment_cache")]

GATED = """(float[b, s, 8] x) => (float[b, s, 8] y) {
    gate = MatMul(x, w)  up = MatMul(x, v)  open = Sigmoid(gate)  silu = Mul(gate, open)  y = Mul(silu, up) }"""


CHECKS = """import onnx, pydantic  # Neither is in the isolated environment.
def accept(inputs, original, candidate):
    return len(original) == len(candidate) > 0
"""


def ensure_cpu_runtime(version):
    return ensure_environment(get_environment_spec("cpu", version), time.time() + 600)


@pytest.mark.parametrize("version", ["1.20", "1.23"])
def test_a_model_is_verified_on_the_version_that_will_serve_it(tmp_path, version):
    model = encoder(tmp_path / "in/model.onnx", table=(4000, 32))
    np.savez(model.with_name("a.npz"), ids=np.arange(24).reshape(2, 12), mask=np.ones((2, 12)))
    (tmp_path / "checks.py").write_text(CHECKS)
    settings = {"precisions": ["int8"], "tolerance": {"int8": 0.1}, "accept": f"{tmp_path}/checks.py:accept"}
    verdict = run_trial(model, runtime=version, race_seconds=0.05, **settings)
    assert verdict.status == "optimized", verdict.reason
    assert verdict.winner.recipe.runtime == version
    assert verdict.versions["onnxruntime"].startswith(f"{version}.")
    assert "calibration failed" not in " ".join(verdict.notes)
    assert not verdict.culprits


def test_runtime_path_is_an_environment_or_a_pip_target_of_another_python(tmp_path):
    interpreter = ensure_cpu_runtime("1.23")
    model = save(tmp_path / "in/model.onnx", GATED, w=(8, 8), v=(8, 8))
    for directory in (interpreter.executable.parents[1], *interpreter.package_directories):
        verdict = run_trial(model, runtime="1.23", runtime_path=str(directory), race_seconds=0.05)
        assert verdict.versions.get("onnxruntime", "").startswith("1.23."), verdict.reason
    assert not run_trial(model, race_seconds=0.05).versions["onnxruntime"].startswith("1.23.")


def test_a_runtime_that_is_unavailable_is_a_machine_fault_with_its_cause(tmp_path, monkeypatch):
    model = save(tmp_path / "in/model.onnx", GATED, w=(8, 8), v=(8, 8))
    (corrupt := tmp_path / "corrupt/onnxruntime-1.24.0.dist-info").mkdir(parents=True)
    (corrupt / "METADATA").write_text("Name: onnxruntime\nVersion: 1.24.0\n")
    corrupt.with_name("onnxruntime.py").write_text("import absent_library")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for runtime_path, expected in [
        (str(tmp_path / "absent"), "no such directory"),
        (str(tmp_path), "no onnxruntime 1.24 there"),
        (str(corrupt.parent), "cannot import onnxruntime from `runtime_path`"),
        (None, "supply it in `runtime_path`"),
    ]:
        verdict = run_trial(model, runtime="1.24", runtime_path=runtime_path)
        assert (verdict.status, verdict.lasting) == ("failed", False)
        assert expected in verdict.reason and "GPU" not in verdict.reason


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize("version", sorted(set(TRITON_BUNDLES.values())))
def test_every_release_that_pull_recommends_resolves(tmp_path, provider, version):
    spec = get_environment_spec(provider, version)
    (tmp_path / "requirements.in").write_text("\n".join(spec.requirements))
    platform = [f"--python-version={spec.python_versions[0]}", "--python-platform=x86_64-manylinux_2_34"]
    pins = Uv().run("pip", "compile", "--only-binary=:all:", *platform, tmp_path / "requirements.in")
    assert f"onnxruntime{'-gpu' if provider == 'cuda' else ''}=={version}." in pins
    assert ("nvidia-cudnn" in pins) == ("nvidia-cuda-runtime" in pins) == (provider == "cuda")


def test_the_inference_subprocess_sees_none_of_the_optimizers_packages(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"))
    with borrow(60, reuse=False, interpreter=ensure_cpu_runtime("1.23")) as child:
        assert child.call("workflow.trial.native:call", "runtime_version").startswith("1.23.")
        assert [child.call("importlib.util:find_spec", name) for name in ("fusions", "onnx", "psutil")] == [None] * 3
        for array in (np.arange(24.0).reshape(2, 3, 4).transpose(1, 0, 2), np.array(["a", "bc"], object)):
            np.testing.assert_array_equal(child.call("numpy:copy", array), array, strict=True)


@pytest.mark.parametrize(("runtime", "has_kernel"), [("1.23", False), ("1.31.2", False), ("1.32", True), (None, True)])
def test_a_kernel_is_not_used_before_its_time(tmp_path, runtime, has_kernel):
    model = save(tmp_path / "model.onnx", GATED, w=(8, 8), v=(8, 8))
    report = fusions.build(model, tmp_path / "out.onnx", fusions.Recipe("cuda", runtime=runtime))
    assert ("SwiGLU" in report.operators_after) == has_kernel
    assert has_kernel or f"no cuda kernel in onnxruntime {runtime}" in str(report.declined)
