"""`open_model`, on onnxruntime's real CUDA provider over the mock libraries."""

import json
import subprocess
import sys

import numpy as np
import pytest

from tests.workflow.trial.graphs import save
from workflow.runtime import Model, open_model
from workflow.trial.child import ChildError

NETWORK = "(float[n, 32] x) => (float[n, 32] y) { a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }"
REPLAY = {"provider_options": {"enable_cuda_graph": "1"}, "shapes": [{"x": [n, 32]} for n in (2, 8, 4)]}
BATCH = {"inputs": [["x", 0]], "outputs": [["y", 0]], "side": "end", "masks": [], "accepts": "any"}


def published(folder, provider="CUDAExecutionProvider", width=16, **run):
    path = save(folder / "model.onnx", NETWORK, w1=(32, width), w2=(width, 32))
    (folder / "model.onnx.run.json").write_text(json.dumps({"provider": provider, "provider_options": {}} | run))
    return path


def requests(*batches):
    rng = np.random.default_rng(0)
    return [{"x": rng.standard_normal((batch, 32), np.float32)} for batch in batches]


def assert_right(path, feeds, outputs):
    original = Model(path)
    for one, output in zip(feeds, outputs, strict=True):
        np.testing.assert_allclose(output["y"], original.run(one)["y"], atol=1e-5)


def test_a_pulled_model_opens_and_runs(tmp_path):
    path, feeds = published(tmp_path, "CPUExecutionProvider"), requests(3)
    assert_right(path, feeds, [open_model(str(path)).run(feeds[0])])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_is_never_used_silently(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(RuntimeError, match="CUDA"):
        open_model(published(tmp_path))


@pytest.mark.parametrize(("axes", "replays"), [({}, 3), ({"padded_axes": [BATCH]}, 5)])
def test_what_fits_a_captured_shape_is_replayed_and_the_rest_runs_plainly(tmp_path, on_gpu, axes, replays):
    path, feeds = published(tmp_path, **REPLAY, **axes), requests(2, 3, 8, 5000, 1, 0, 2)
    outputs, opened, after = on_gpu("serve", path, feeds)
    assert_right(path, feeds, outputs)
    assert after["replays"] - opened["replays"] == replays
    assert after["device_syncs"] == opened["device_syncs"]


def test_graphs_are_captured_once_however_many_threads_call(tmp_path, on_gpu):
    path, feeds = published(tmp_path, **REPLAY, padded_axes=[BATCH]), requests(*np.arange(300) % 11 + 1)
    outputs, opened, after = on_gpu("serve", path, feeds, 9)
    assert_right(path, feeds, outputs)
    assert (opened["captures"], after["captures"], after["illegal_in_capture"]) == (3, 3, 0)


@pytest.mark.parametrize("run", [{}, REPLAY])
def test_a_model_can_be_opened_while_another_serves(tmp_path, on_gpu, run):
    path, feeds = published(tmp_path, **run), requests(*np.arange(600) % 11 + 1)
    outputs, after = on_gpu("reopen_while_serving", path, feeds)
    assert_right(path, feeds, outputs)
    assert after["illegal_in_capture"] == 0


def test_all_shapes_share_one_copy_of_the_weights(tmp_path, gpu, on_gpu):
    gpu(MOCK_COMPUTE=0)
    one = published(tmp_path / "one", width=2**16, **REPLAY | {"shapes": REPLAY["shapes"][1:2]})
    held = [
        on_gpu("serve", path, requests(1))[2]["bytes_held"]
        for path in (one, published(tmp_path, width=2**16, **REPLAY))
    ]
    assert 16 * 2**20 <= held[0] <= held[1] < held[0] + 8 * 2**20


def test_a_wrong_type_is_refused_and_not_copied(tmp_path, on_gpu):
    with pytest.raises(ChildError, match="Unexpected input data type"):
        on_gpu("serve", published(tmp_path, **REPLAY), [{"x": np.ones((2, 32), np.int32)}])


@pytest.mark.parametrize(("runtime_version", "capture_count"), [("1.29.1", 0), ("1.30.0", 3)])
def test_strided_inputs_are_correct_and_old_runtimes_never_replay(tmp_path, on_gpu, runtime_version, capture_count):
    path, feeds = published(tmp_path, **REPLAY, onnxruntime="1.29.1"), requests(2, 8)
    transposed = [np.ascontiguousarray(feed["x"].T) for feed in feeds]
    outputs, counters = on_gpu("serve_strided_views", path, transposed, runtime_version)
    assert_right(path, feeds, outputs)
    assert counters["captures"] == capture_count


def test_other_threads_are_served_after_the_main_thread_returns(tmp_path, gpu):
    server = """
import sys, threading, numpy, zoofuse
model = zoofuse.open_model(sys.argv[1])
def serve():
    threading.main_thread().join()
    for opened in (model, zoofuse.open_model(sys.argv[1])):
        print(*(len(opened.run({"x": numpy.ones((size, 32), "float32")})["y"]) for size in (2, 9)))
threading.Thread(target=serve).start()
"""
    command = [sys.executable, "-c", server, published(tmp_path, **REPLAY)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "2 9\n2 9\n"), result.stderr


def test_a_dropped_model_ends_its_threads(tmp_path, on_gpu):
    assert on_gpu("count_threads_after_collection", published(tmp_path, **REPLAY), requests(2)[0]) == 0


def test_a_replayed_model_raises_in_a_fork_and_does_not_block(tmp_path, on_gpu):
    assert on_gpu("run_in_fork", published(tmp_path, **REPLAY), requests(2)[0]) == 3
