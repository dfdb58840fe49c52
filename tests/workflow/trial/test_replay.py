"""Which shapes are captured, and where a request may be padded, with real arithmetic on a CPU in the GPU's place."""

import json

import numpy as np
import pytest

from tests.workflow.trial import fake_gpu
from tests.workflow.trial.graphs import encoder, reference_of, run_trial, save
from workflow.runtime import Model, open_model
from workflow.spec.trial import TrialSettings
from workflow.trial.search.captures import plan_captures
from workflow.trial.verify.padding import find_padded_axes

DECODER = """(int64[b, new] ids, int64[b, total] mask, float[b, past, 8] cache)
    => (float[b, new, 8] y, float[b, total, 8] present) {
    x = Gather(table, ids)  present = Concat<axis = 1>(cache, x)
    keys = Transpose<perm = [0, 2, 1]>(present)  scores = MatMul(x, keys)
    real = Cast<to = 1>(mask)  wide = Unsqueeze(real, axis1)  hidden = Sub(one, wide)  bias = Mul(hidden, fill)
    masked = Add(scores, bias)  weights = Softmax(masked)  y = MatMul(weights, present)
}"""


def decoder(path):
    return save(path, DECODER, table=(9, 8), axis1=np.array([1]), one=1.0, fill=-1e30)


def padded_axes(model, **settings):
    with reference_of(model, **settings) as reference:
        return {axis.inputs[0]: axis for axis in find_padded_axes(reference, TrialSettings(**settings)).values()}


def plans(model, **settings):
    with reference_of(model, **settings) as reference:
        return [captures.replay for captures in plan_captures(reference, TrialSettings(**settings))]


def test_a_masked_length_may_be_padded_unless_a_row_is_empty(tmp_path):
    axes = padded_axes(encoder(tmp_path / "m.onnx"))
    assert (axes["ids", 0].outputs, axes["ids", 0].masks) == ((("y", 0),), ())
    assert (axes["ids", 1].outputs, axes["ids", 1].masks, axes["ids", 1].accepts) == (
        (("y", 1),),
        ("mask",),
        "no empty row",
    )


@pytest.mark.parametrize(
    ("body", "allowed"),
    [
        ("y = Relu(x)", {0, 1}),
        ("y = Softmax<axis = 1>(x)", {0}),
        ("y = Softmax<axis = 0>(x)", {1}),
        ("m = ReduceMax(x, first) y = Sub(x, m)", {1}),  # the edge's copies leave it unchanged, but only by luck
        ("m = ReduceMean(x, first) y = Sub(x, m)", {1}),
        ("y = CumSum<reverse = 1>(x, one)", {0}),
        ("y = CumSum(x, one)", {0, 1}),
        ("y = Concat<axis = 1>(x, x)", {0}),
    ],
)
@pytest.mark.parametrize("sample", [False, True])
def test_an_axis_that_the_model_mixes_is_never_padded(tmp_path, body, allowed, sample):
    text = f"(float[n, s, 4] x) => (float[n, ?, 4] y) {{ {body} }}"
    if sample:  # of one row, so every batch that is cut from it has equal rows
        np.savez(tmp_path / "one.npz", x=np.random.default_rng(0).normal(size=(1, 20, 4)))
    model = save(tmp_path / "m.onnx", text, first=np.array([0]), one=np.array(1))
    assert {axis for _, axis in padded_axes(model)} == allowed


def test_shapes_come_from_the_samples_unless_the_config_gives_them(tmp_path):
    model = encoder(tmp_path / "m.onnx")
    np.savez(tmp_path / "large.npz", ids=np.arange(8 * 256).reshape(8, 256) % 40, mask=np.ones((8, 256)))
    padded, exact = plans(model)
    assert {dict(shapes)["ids"] for shapes in padded.shapes} == {
        (b, s) for b in (1, 2, 4, 8) for s in (32, 64, 128, 256)
    }
    assert (len(exact.shapes), exact.padded_axes) == (1, ())
    padded, _ = plans(model, shapes=[{"batch": 2, "length": 48}])
    assert [dict(shapes)["ids"] for shapes in padded.shapes] == [(2, 48)]


def test_random_operators_are_never_replayed(tmp_path):
    assert not plans(
        save(tmp_path / "m.onnx", "(float[n] x) => (float[n] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    )


def opened(path, monkeypatch):
    """As the trial would publish it, with a count of the requests that ran plainly."""
    replay = plans(path)[0]
    run = {"provider": fake_gpu.CUDA, "provider_options": {"enable_cuda_graph": "1"}}
    run |= {"shapes": list(map(dict, replay.shapes)), "padded_axes": list(map(vars, replay.padded_axes))}
    path.with_name(f"{path.name}.run.json").write_text(json.dumps(run))
    fake_gpu.install(monkeypatch.setattr)
    model, plain = open_model(path), []
    monkeypatch.setattr(model.session, "run", lambda *given, run=model.session.run: plain.append(1) or run(*given))
    return model, plain


def test_any_request_in_range_is_replayed_and_right(tmp_path, monkeypatch):
    path, rng = encoder(tmp_path / "m.onnx"), np.random.default_rng(0)
    original, (model, plain) = Model(path), opened(path, monkeypatch)
    for _ in range(60):
        shape = rng.integers(1, 6), rng.integers(1, 140)
        feeds = {"ids": rng.integers(40, size=shape), "mask": (rng.random(shape) < rng.choice([1, 0.7, 0.05])) * 1}
        plain.clear()
        result = model.run(feeds)["y"]
        np.testing.assert_allclose(result, original.run(feeds)["y"], atol=1e-4)
        assert result.flags.c_contiguous
        needs_no_keys_added = feeds["mask"].any(axis=1).all() or shape[1] in (16, 32, 64, 128)
        assert bool(plain) != (shape[0] <= 4 and shape[1] <= 128 and needs_no_keys_added)


def test_a_growing_cache_is_replayed_at_every_step(tmp_path, monkeypatch):
    path, rng = decoder(tmp_path / "m.onnx"), np.random.default_rng(0)
    original, (model, plain) = Model(path), opened(path, monkeypatch)
    cache = rng.normal(size=(1, 3, 8)).astype(np.float32)
    for _ in range(70):
        feeds = {"ids": rng.integers(9, size=(1, 1)), "mask": np.ones((1, cache.shape[1] + 1), int), "cache": cache}
        outputs, wanted = model.run(feeds), original.run(feeds)
        np.testing.assert_allclose(outputs["y"], wanted["y"], atol=1e-5)
        np.testing.assert_array_equal(cache := outputs["present"], wanted["present"])
    assert not plain


def test_a_replay_that_freezes_an_input_is_wrong(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from tests.workflow.trial import fake_gpu\n"
        "from workflow.trial import native\n"
        "fake_gpu.install(setattr, ['time'])\n"
        "native.Native.gpu_name = lambda self: 'Fake GPU'\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = "(float[n, 4] x, float[n, 1] time) => (float[n, 4] y) { y = Add(x, time) }"
    model = save(tmp_path / "in/model.onnx", text)
    np.savez(model.with_name("sample.npz"), x=np.arange(8).reshape(2, 4), time=np.zeros((2, 1)))  # as it is captured
    verdict = run_trial(model, provider="cuda")
    assert [entry.outcome for entry in verdict.entries] == ["won", "wrong", "wrong"]
    assert not verdict.run.provider_options
