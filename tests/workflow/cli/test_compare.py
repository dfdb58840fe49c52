import json

import pytest

from tests.workflow.trial.graphs import encoder

pytestmark = pytest.mark.slow


def test_a_right_model_exits_0_with_its_timings(zoofuse, tmp_path):
    model = encoder(tmp_path / "a.onnx")
    done = zoofuse("compare", model, model, "--shapes", "batch=2, length=9", "--shapes", "ids=1x5", "--json")
    assert done.returncode == 0, done.stderr
    timings = json.loads(done.stdout)["entries"][0]["timings"]
    assert [timing["shapes"]["mask"] for timing in timings] == [[2, 9], [1, 5]]


def test_a_wrong_model_exits_1_and_says_where(zoofuse, tmp_path):
    done = zoofuse("compare", encoder(tmp_path / "a.onnx"), encoder(tmp_path / "b.onnx", fill=0.0))
    assert done.returncode == 1
    assert "b.onnx is wrong: on `batch of 4`, `y` has a relative error" in done.stdout


def test_a_file_that_is_no_model_is_named(zoofuse, tmp_path):
    (tmp_path / "b.onnx").touch()
    done = zoofuse("compare", encoder(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert done.returncode == 1
    assert "b.onnx is empty" in done.stdout + done.stderr


@pytest.mark.parametrize("arguments", [["missing.onnx"], ["a.onnx", "--shapes", "batch"]])
def test_a_wrong_call_exits_2(zoofuse, tmp_path, arguments):
    encoder(tmp_path / "a.onnx")
    assert zoofuse("compare", "a.onnx", *arguments, cwd=tmp_path).returncode == 2
