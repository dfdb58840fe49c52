import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from benchmarks.race.contestants import relative_error
from benchmarks.race.peers import PEERS
from benchmarks.race.score import CALLED, OURS, PUBLISHED, Score
from benchmarks.stages.output import write_output
from benchmarks.stages.steps import Progress
from benchmarks.workspace import ROOT, Workspace, read_json, write_json
from benchmarks.zoo.inputs import samples, text_requests

MODEL = "minilm-dynamo"
RIGHT = "output = Cast<to = 1>(input_ids)"
WRONG = "output = Cast<to = 1>(attention_mask)"
CRASHING = f"""
    smallest = Constant<value_int = {-(2**63)}>()
    one = ReduceMax(attention_mask)
    minus_one = Neg(one)
    overflow = Div(smallest, minus_one)
    output = Cast<to = 1>(overflow)
"""


def save(path, body):
    path.parent.mkdir(parents=True)
    ports = "(int64[b, s] input_ids, int64[b, s] attention_mask) => (float[b, s] output)"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> model {ports} {{ {body} }}'), path)


def race(workspace, run_options, *peers, environment=None):
    for path in (workspace.original(MODEL), workspace.pulled(MODEL)):
        save(path, RIGHT)
    for size, feeds in samples("text encoder").items():
        np.savez(workspace.zoo / MODEL / size, **feeds)
    write_json(workspace.pulled(MODEL).with_suffix(".onnx.run.json"), run_options)
    command = [sys.executable, "-m", "benchmarks.race.referee", workspace.argument(), MODEL, "--peers", *peers]
    subprocess.run(
        [*command, "--seconds=0", "--requests=5"], cwd=ROOT, env=os.environ | (environment or {}), check=True
    )
    return read_json(workspace.result(f"race.{MODEL}"))


def test_peers_that_crash_fail_or_are_wrong_do_not_end_the_race(tmp_path):
    workspace = Workspace(tmp_path, tmp_path / "zoo", "cpu", "fp32")
    for peer, body in (("ort", CRASHING), ("onnxslim", WRONG), ("onnxsim", RIGHT)):
        save(workspace.optimized(peer, MODEL), body)
    result = race(workspace, {"provider": "CPUExecutionProvider", "provider_options": {}}, *PEERS)
    for rows in result["sizes"].values():
        assert rows["ort"]["failed"].startswith("ended the process with SIG")
        assert rows["onnxscript"] == {"failed": "no model was made"}
        assert [rows[name]["right"] for name in ("onnxslim", "onnxsim", OURS, PUBLISHED)] == [False, True, True, True]
    assert (list(result["sizes"]), result["traffic"]["right"], result["failure"]) == (["small", "large"], True, None)
    summary = write_output(tmp_path / "out", Progress(workspace), [], "A race")
    assert "| Failed or wrong | ort 2, onnxscript 2, onnxslim 2, onnxsim 0 | 0 |" in summary
    assert len(list((tmp_path / "out").iterdir())) == 6


def test_the_published_options_are_raced_on_cuda(tmp_path, mock_gpu):
    run_options = {
        "provider": "CUDAExecutionProvider",
        "provider_options": {"enable_cuda_graph": "1", "sdpa_kernel": "7"},
        "shapes": [{"input_ids": [2, 32], "attention_mask": [2, 32]}],
    }
    workspace = Workspace(tmp_path, tmp_path / "zoo", "mock", "fp16")
    result = race(workspace, run_options, "tensorrt", environment=mock_gpu.environment())
    assert (result["failure"], result["traffic"]["requests"]) == (None, 5)
    assert [rows[PUBLISHED]["replayed"] for rows in result["sizes"].values()] == [True, False]
    assert all(rows[CALLED]["rounds"] >= 3 for rows in result["sizes"].values())


def test_what_fails_or_is_wrong_counts_as_no_gain():
    def right(speedup):
        return {"speedup": speedup, "right": True}

    wrong, failed = {"speedup": 100, "right": False}, {"failed": "it did"}
    small = {"ort": wrong, "onnxsim": right(0.5), OURS: right(2), PUBLISHED: right(9), CALLED: right(3)}
    large = {"ort": right(4), "onnxsim": failed, OURS: right(2), PUBLISHED: wrong, CALLED: right(3)}
    score = Score.of(
        {
            "a": {"sizes": {"small": small, "large": large}, "traffic": right(16) | {"slowest_ms": 7}},
            "b": {"sizes": {}, "traffic": failed},
        }
    )
    assert [score.mean(name) for name in ("ort", OURS, PUBLISHED)] == pytest.approx([2, 2, 3])
    assert (score.mean_of_best_peers(), score.mean_on_traffic()) == pytest.approx((2, 4))
    assert (score.smallest_lead(), score.slowest_request()) == ((0.5, "a/large"), (7, "a"))
    assert (score.faults("ort"), score.our_faults()) == (["a/small"], ["a/large", "b/traffic"])


def test_an_output_of_another_shape_or_with_a_nan_has_no_error_to_pass_with():
    reference = [np.array([[3.0, 4.0]], np.float32)]
    assert relative_error([np.array([[3.0, 4.5]])], reference) == pytest.approx(0.1)
    assert relative_error([np.array([3.0, 4.0])], reference) is None
    assert relative_error([np.array([[3.0, np.nan]])], reference) is None


def test_requests_vary_within_the_large_sample():
    shapes = np.array([feeds["input_ids"].shape for feeds in text_requests(200)])
    assert shapes.min() == 1 and (shapes <= samples("text encoder")["large"]["input_ids"].shape).all()
    assert len(np.unique(shapes, axis=0)) > 180
