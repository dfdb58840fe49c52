"""Whole CUDA jobs on real models: onnxruntime's CUDA provider over the mock, with the reference kernels' arithmetic."""

import json
import math
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.workflow.cuda.reference_kernels import SESSION_LOG
from workflow.environments import EnvironmentSpec, ensure_environment
from workflow.runtime import Model

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
REPLAY = "enable_cuda_graph"


@pytest.fixture(scope="module")
def exported_zoo(tmp_path_factory):
    lines = (ROOT / "benchmarks/zoo/requirements.txt").read_text().splitlines()
    spec = EnvironmentSpec("exporter", tuple(line for line in lines if not line.startswith("#")))
    directory = tmp_path_factory.mktemp("exported")
    command = [ensure_environment(spec, math.inf).executable, "-m", "tests.workflow.cuda.export_models", directory]
    variables = {"PYTHONPATH": "", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_ETAG_TIMEOUT": "300"}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return directory


@pytest.fixture
def session_log(gpu, tmp_path, monkeypatch):
    """Gives new processes the reference kernels, and returns the file in which they list their CUDA sessions."""
    gpu(MOCK_COMPUTE=0, MOCK_LAUNCH_US=20, **{SESSION_LOG: tmp_path / "sessions.jsonl"})
    (tmp_path / "startup").mkdir()
    (tmp_path / "startup/sitecustomize.py").write_text(
        "from tests.workflow.cuda import reference_kernels\nreference_kernels.install()\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "startup")
    return tmp_path / "sessions.jsonl"


def generate_request(name, rng):
    """A request within the captured shapes that matches none of them."""
    if name == "convolutional":
        return {"pixel_values": rng.standard_normal((3, 3, 64, 64), np.float32)}
    if name == "encoder":
        return {"input_ids": rng.integers(1000, 20000, (2, 21)), "attention_mask": 1 * (np.arange(21) < [[21], [9]])}
    names = (f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value"))
    cache = {name: rng.standard_normal((1, 3, 20, 64), np.float32) for name in names}
    tokens = {"input_ids": [[1234]], "attention_mask": [[1] * 21], "position_ids": [[20]]}
    return cache | {name: np.array(values) for name, values in tokens.items()}


@pytest.mark.parametrize(
    ("name", "expected_options", "max_session_count"),
    [
        ("encoder", {"sdpa_kernel"}, 13),
        ("convolutional", {"fuse_conv_bias", "cudnn_conv_algo_search"}, 11),
        ("decoder", {"sdpa_kernel"}, 13),
    ],
)
def test_a_real_model_is_verified_tuned_captured_and_served(
    exported_zoo, folder_site, tried, session_log, on_gpu, name, expected_options, max_session_count
):
    site = folder_site
    shutil.copytree(exported_zoo / name, site.folder / "models" / name)
    site.configure(
        targets={"gpu": {"provider": "cuda", "precisions": ["fp16"]}},
        models=[{"store": "zoo", "time_budget": 1, "min_speedup": 0}],
    )
    site.run()
    (entry,) = json.loads(site.command("show", "--json").stdout)["entries"]
    verdict, attempts = entry["verdict"], entry["verdict"]["entries"]
    assert verdict["status"] == "optimized", verdict["reason"]
    assert [attempt["reason"] for attempt in attempts if attempt["outcome"] not in ("won", "right")] == []
    assert all(0 < attempt["error"] < 2e-2 and attempt["traffic"] for attempt in attempts)
    replays = [attempt for attempt in attempts if REPLAY in attempt["provider_options"]]
    assert all(attempt["padded"] for attempt in replays)
    assert {option for attempt in replays for option in attempt["provider_options"]} == {REPLAY, *expected_options}
    assert REPLAY in verdict["run"]["provider_options"]
    sessions = [json.loads(line) for line in session_log.read_text().splitlines()]
    assert len({session["process"] for session in sessions}) == 1
    # Up to five are the original's, each attempt has one, and an undecided race may load a build again.
    assert len(sessions) <= max_session_count

    site.pulled()
    request = generate_request(name, np.random.default_rng(0))
    (outputs,), opened, after = on_gpu("serve", site.folder / "served/zoo" / name / "model.onnx", [request])
    assert after["replays"] - opened["replays"] == 1
    for output_name, expected in Model(exported_zoo / name / "model.onnx").run(request).items():
        assert np.linalg.norm(outputs[output_name] - expected) < 2e-2 * np.linalg.norm(expected)
