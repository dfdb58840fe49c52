import numpy as np
import pytest

from tests.workflow.trial.graphs import compare, save

CLASSIFIER = """(float[n, 8] x) => (float[n, 4] scores, int64[n] label) {
    product = MatMul(x, w)  shift = Sqrt(variance)  scores = Add(product, shift)
    label = ArgMax<axis = 1, keepdims = 0>(scores) }"""
WEIGHTS = np.random.default_rng(0).normal(size=(8, 4)).astype("f")
ONES = np.ones(4, "f")
NON_FINITE, CONSTANT = ({"scores": kind, "label": kind} for kind in ("non-finite", "constant"))


def get_degenerate_outputs(model):
    return compare(model, model, race_seconds=0.01).degenerate_outputs


@pytest.mark.parametrize(
    ("weights", "variance", "expected"),
    [
        (WEIGHTS, ONES, {}),
        (WEIGHTS * np.nan, ONES, NON_FINITE),
        (WEIGHTS, -ONES, NON_FINITE),
        (WEIGHTS, np.float32([1, 1, 1, np.inf]), NON_FINITE),
        (WEIGHTS * 0, ONES, CONSTANT),
        (WEIGHTS / 1000, np.float32([1, 1, 1, 1e8]), {}),
    ],
    ids=["healthy", "NaN weights", "computed NaN", "one infinite column", "zero weights", "label constant by chance"],
)
def test_a_label_is_judged_by_the_scores_behind_it(tmp_path, weights, variance, expected):
    assert get_degenerate_outputs(save(tmp_path / "m.onnx", CLASSIFIER, w=weights, variance=variance)) == expected


def test_one_label_for_all_samples_is_constant(tmp_path):
    model = save(tmp_path / "m.onnx", CLASSIFIER, w=WEIGHTS, variance=np.float32([1, 1, 1, 1e4]))
    for index in range(2):
        np.savez(tmp_path / f"{index}.npz", x=np.random.default_rng(index).normal(size=(4, 8)))
    assert get_degenerate_outputs(model) == {"label": "constant"}


def test_a_nan_in_one_row_of_an_embedding_table_is_found_although_no_input_selects_it(tmp_path):
    table = np.random.default_rng(0).normal(size=(50_000, 2)).astype("f")
    table[123, 0] = np.nan
    model = save(tmp_path / "m.onnx", "(int64[1, 4] ids) => (float[1, 4, 2] y) { y = Gather(table, ids) }", table=table)
    assert get_degenerate_outputs(model) == {"y": "non-finite"}


def test_masked_logits_are_not_degenerate(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y) { y = Add(x, mask) }"
    assert get_degenerate_outputs(save(tmp_path / "m.onnx", text, mask=np.float32([0, 0, 0, -np.inf]))) == {}


def test_a_nan_on_one_sample_of_three_is_recorded(tmp_path):
    model = save(tmp_path / "m.onnx", "(float[n, 4] x) => (float[n, 4] y) { y = Sqrt(x) }")
    for index, offset in enumerate((1, 2, -1)):
        np.savez(tmp_path / f"{index}.npz", x=np.arange(8.0).reshape(2, 4) + offset)
    assert get_degenerate_outputs(model) == {"y": "partly non-finite"}
