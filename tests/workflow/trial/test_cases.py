"""Inputs: the user's samples, and those made up from what the graph does."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.workflow.trial.graphs import VOCABULARY, compare, encoder, is_right, reference_of, save

pytestmark = pytest.mark.slow

FOREIGN = sorted((Path(__file__).parents[4] / "shared/foreign").glob("*/model.onnx"))
DECODER = """(int64[b, new] ids, int64[b, new] positions, int64[b, total] mask, float[b, past, 8] cache)
    => (float[b, new, 8] y, float[b, total, 8] present) {
    x = Gather(table, ids)  steps = Cast<to = 1>(positions)  column = Unsqueeze(steps, last)
    angles = Mul(column, rates)  cos = Cos(angles)  turned = Mul(x, cos)
    present = Concat<axis = 1>(cache, turned)
    keys = Transpose<perm = [0, 2, 1]>(present)  scores = MatMul(turned, keys)
    real = Cast<to = 1>(mask)  wide = Unsqueeze(real, axis1)  weights = Mul(scores, wide)  y = MatMul(weights, present)
}"""
SQUARE = "(float[n, w] x) => (float[n, 37, 37] y) { y = Reshape(x, shape) }"


def find(path, **settings):
    with reference_of(path, **settings) as reference:
        return {
            case.name: SimpleNamespace(feeds=case.feeds, reference=case.reference, shapes=case.shapes, kind=case.kind)
            for case in reference.cases.kept
        }


def test_ids_cover_their_table_and_masks_take_every_form(tmp_path):
    cases = find(encoder(tmp_path / "m.onnx"))
    assert set(np.concatenate([case.feeds["ids"].ravel() for case in cases.values()])) == set(range(VOCABULARY))
    right, left, holed, empty = (cases[f"{form} mask"].feeds["mask"] for form in ("right", "left", "holed", "empty"))
    assert (np.diff(right) <= 0).all() and not right[:, -1].any()
    assert (np.diff(left) >= 0).all() and not left[:, 0].any()
    assert (np.abs(np.diff(holed)).sum(axis=1) > 2).all()
    assert not empty[-1].any()


@pytest.mark.parametrize("edits", [[], [("[b, new] ids", "[?, ?] ids")]])
def test_a_cache_agrees_with_the_mask_and_the_positions(tmp_path, edits):
    weights = {"table": (9, 8), "rates": (8,), "last": np.array([-1]), "axis1": np.array([1])}
    cases = find(save(tmp_path / "m.onnx", DECODER, edits=edits, **weights))
    assert {"empty cache", "left mask", "one token"} <= cases.keys()
    assert cases["odd sizes"].feeds["cache"].size
    for feeds in (case.feeds for name, case in cases.items() if "varied" not in name and case.kind != "irregular"):
        assert feeds["mask"].shape[1] == feeds["cache"].shape[1] + feeds["ids"].shape[1]
        assert feeds["positions"][0, 0] == feeds["cache"].shape[1]


def test_an_image_gets_a_size_that_its_strides_accept(tmp_path):
    text = """(float[n, 1, h, w] x) => (float[n, 1, h, w] y) {
        small = MaxPool<kernel_shape = [32, 32], strides = [32, 32]>(x)
        large = Resize(small, , scales)  y = Add(x, large)
    }"""
    cases = find(save(tmp_path / "m.onnx", text, scales=np.array([1, 1, 32, 32], np.float32)))
    assert cases["odd sizes"].shapes == {"x": (3, 1, 32, 64)}


@pytest.mark.parametrize(
    ("axes", "timed"),
    [("n, 3, h, w", (1, 3, 224, 224)), ("n, h, w, 3", (1, 224, 224, 3)), ("n, 4, h, w", (1, 4, 32, 32))],
)
def test_only_a_photo_is_timed_at_a_photos_size(tmp_path, axes, timed):
    cases = find(save(tmp_path / "m.onnx", f"(float[{axes}] x) => (float[{axes}] y) {{ y = Relu(x) }}"))
    assert cases["typical size"].shapes == {"x": timed}


def test_outputs_that_are_maps_and_strings_are_compared(tmp_path):
    text = """(float[n, 2] x, string[n] words) => (seq(map(int64, float)) y, string[n] same) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 6]>(p)  same = Identity(words)
    }"""
    before = save(tmp_path / "a.onnx", text)
    assert is_right(compare(before, before))
    for edit in (("Softmax", "Sigmoid"), ("5, 6", "5, 7")):
        assert compare(before, save(tmp_path / "b.onnx", text, edits=[edit])).entries[0].outcome == "wrong"


def test_both_branches_are_taken(tmp_path):
    text = """(float[2] x, int64 rate) => (float[2] y) {
        is_high = Equal(rate, high)
        y = If(is_high) <then_branch = t () => (float[2] a) { a = Neg(x) },
                         else_branch = e () => (float[2] b) { b = Abs(x) }>
    }"""
    before = save(tmp_path / "a.onnx", text, high=np.array(16000))
    for old in ("Neg", "Abs"):
        assert not is_right(
            compare(before, save(tmp_path / "b.onnx", text, edits=[(old, "Relu")], high=np.array(16000)))
        )


def test_a_logarithm_gets_positive_values(tmp_path):
    cases = find(save(tmp_path / "m.onnx", "(float[n, 8] x) => (float[n, 8] y) { y = Log(x) }"))
    assert all(np.isfinite(case.reference["y"]).all() for case in cases.values())


def test_an_output_that_is_always_nan_is_not_called_checked(tmp_path):
    model = save(tmp_path / "m.onnx", "(float[8] x) => (float[8] y) { z = Sub(x, x) y = Div(z, z) }")
    verdict = compare(model, model)
    assert (verdict.status, verdict.entries[0].outcome) == ("original", "not shown")
    assert "put a sample" in verdict.reason


def test_a_model_that_cannot_be_run_says_what_to_supply(tmp_path):
    model = save(tmp_path / "m.onnx", SQUARE, shape=np.array([0, 37, 37]))
    verdict = compare(model, model)
    assert verdict.status == "failed"
    assert "give `shapes`" in verdict.reason and "x: float32[n, w]" in verdict.reason
    for shapes in ({"n": 2, "w": 1369}, {"x": (2, 1369)}):
        verdict = compare(model, model, shapes=[shapes])
        assert [timing.shapes for timing in verdict.entries[0].timings] == [{"x": (2, 1369)}]
        assert "batch of 1" in verdict.cases
    assert "`shapes` names `width`" in compare(model, model, shapes=[{"width": 1369}]).reason


def test_an_unknown_operator_asks_for_its_library(tmp_path):
    model = save(tmp_path / "m.onnx", "(float[2] x) => (float[2] y) { y = com.microsoft.Mystery(x) }")
    assert "`custom_ops`" in compare(model, model).reason


def test_samples_count_however_they_were_saved(tmp_path):
    model = encoder(tmp_path / "m.onnx")
    ids, mask = np.arange(6).reshape(2, 3), np.ones((2, 3), np.int64)
    np.savez(tmp_path / "other types.npz", ids=ids.astype(np.int32), mask=mask > 0, expected=np.zeros(3))
    np.savez_compressed(tmp_path / "unnamed.npz", np.asfortranarray(ids), mask)
    np.savez(tmp_path / "unrelated.npz", vocabulary=np.array([{}], object))
    np.savez(tmp_path / "unrunnable.npz", ids=ids + 1000, mask=mask)
    (tmp_path / "test_data_set_0").mkdir()
    for n, array in enumerate([ids[:1], mask[:1]]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), tmp_path / f"test_data_set_0/input_{n}.pb")
    verdict = compare(model, model)
    assert verdict.inputs == "samples"
    assert verdict.cases[:3] == ("sample 2", "sample 1", "sample 3")
    assert [timing.shapes["ids"] for timing in verdict.entries[0].timings] == [(1, 3), (2, 3)]
    assert [note.partition(" is not used")[0] for note in verdict.notes] == ["sample 4", "sample 5"]


def test_a_damaged_sample_is_numbered_in_the_verdict_and_named_in_the_log(tmp_path, caplog):
    model = encoder(tmp_path / "m.onnx")
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04")
    assert "sample 1 cannot be read (BadZipFile)" in compare(model, model).reason
    assert "sample 1 (cut.npz) cannot be read" in caplog.text


@pytest.mark.parametrize("model", FOREIGN, ids=lambda path: path.parent.name)
def test_models_from_other_exporters_run_without_samples(model, tmp_path):
    copy = tmp_path / "model.onnx"
    copy.write_bytes(model.read_bytes())
    verdict = compare(copy, copy, min_speedup=0)
    assert "`custom_ops`" in verdict.reason or is_right(verdict)
