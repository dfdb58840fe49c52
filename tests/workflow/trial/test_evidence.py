"""A check must be able to fail: on unusual sizes, on parts that ordinary inputs miss, on random and on noisy models."""

import numpy as np
import onnx
import pytest

from tests.workflow.trial.graphs import compare, is_right, run_trial, save

TWO_TOWERS = """(float[n, 8] query, float[n, 8] docs) => (float[?, 8] y) {
    count = Shape<end = 1>(docs)  many = Cast<to = 1>(count)  total = ReduceSum(docs, zero)
    mean = Div(total, many)  y = Add(query, mean) }"""
DETECTOR = """(float[n, 16] x) => (float[?, 2] y) {
    score = MatMul(x, scorer)  keep = Greater(score, least)  boxes = MatMul(x, boxer)
    y = Compress<axis = 0>(boxes, keep) }"""
RARE_BRANCH = """(float[n, 8] x) => (float[n, 8] y) {
    usual = MatMul(x, w)  rare = MatMul(x, v)  is_rare = Greater(x, least)  y = Where(is_rare, rare, usual) }"""
RANDOM = "(float[n, 32] x) => (float[n, 32] y) { h = MatMul(x, w)  same = Identity(h)  DRAW  y = Add(same, r) }"
DRAWS = [
    "r = RandomNormalLike(same)",
    "r = RandomUniformLike(same)",
    "r = RandomNormal<shape = [32]>()",
    "p = Sigmoid(same)  r = Bernoulli(p)",
    "r = Dropout(same, half, training)",
    "i = Multinomial(same)  r = Cast<to = 1>(i)",
]


def detector(path, least=5.0, boxer=(16, 2)):
    return save(path, DETECTOR, scorer=np.full(16, 0.01, "f"), least=least, boxer=boxer)


def outcome(verdict):
    return verdict.entries[0].outcome


def test_axes_that_share_a_name_are_tried_at_unequal_lengths(tmp_path):
    original = save(tmp_path / "a.onnx", TWO_TOWERS, zero=np.array([0]))
    confused = save(tmp_path / "b.onnx", TWO_TOWERS, edits=[("(docs)", "(query)")], zero=np.array([0]))
    assert is_right(compare(original, original))
    assert "longer " in compare(original, confused).entries[0].reason


def test_a_broadcast_between_namesakes_may_be_refused_but_not_answered_wrongly(tmp_path):
    text = "(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Add(a, b) }"
    sum_as = "s = Add(a, b)  like = Shape(a)  y = "
    weights = {"zeros": np.array([0, 0])}
    refuses = save(tmp_path / "b.onnx", text, edits=[("y = Add(a, b)", sum_as + "Reshape(s, like)")], **weights)
    crops = save(tmp_path / "c.onnx", text, edits=[("y = Add(a, b)", sum_as + "Slice(s, zeros, like)")], **weights)
    original = save(tmp_path / "a.onnx", text)
    assert is_right(compare(original, refuses))
    assert outcome(compare(original, crops)) == "wrong"


@pytest.mark.parametrize("axis", [0, 1])
def test_every_axis_is_tried_empty(tmp_path, axis):
    text = "(float[n, s, 4] x) => (float[n, s, 4] y) { y = Relu(x) }"
    guessing = ("y = Relu(x)", "r = Relu(x)  y = Reshape(r, to)")
    other = save(tmp_path / "b.onnx", text, edits=[guessing], to=np.array([[0, -1, 4], [-1, 0, 4]][axis]))
    (entry,) = compare(save(tmp_path / "a.onnx", text), other).entries
    assert (entry.outcome, f"empty x[{axis}]" in entry.reason) == ("broken", True)


def test_inputs_are_sought_for_an_output_that_noise_leaves_empty(tmp_path):
    original = detector(tmp_path / "a.onnx")
    assert is_right(compare(original, original))
    assert outcome(compare(original, detector(tmp_path / "b.onnx", boxer=np.zeros((16, 2), "f")))) == "wrong"


def test_an_output_that_nothing_exercises_is_not_shown_until_a_sample_does(tmp_path, zoofuse):
    model = detector(tmp_path / "in/model.onnx", least=1e6)
    verdict = run_trial(model)
    assert (verdict.status, outcome(verdict), verdict.error) == ("original", "not shown", None)
    assert "put a sample beside the model" in verdict.reason
    compared = zoofuse("compare", model, model)
    assert (compared.returncode, "is not shown" in compared.stdout, "is right" in compared.stdout) == (1, True, False)
    np.savez(model.with_name("loud.npz"), x=np.random.default_rng(0).uniform(1e7, 2e7, (3, 16)))
    assert run_trial(model).status == "optimized"


def test_a_constant_output_is_not_shown_but_one_that_gives_a_size_is(tmp_path):
    text = "(float[n, 4] x) => (float[n, 4] y, int64[2] size) { size = Shape(x)  far = Sub(x, by)  y = Relu(far) }"
    for by, wanted in ((1e6, "not shown"), (0.0, "right")):
        model = save(tmp_path / "m.onnx", text, by=by)
        assert outcome(compare(model, model, min_speedup=9)) == wanted


@pytest.mark.parametrize(("least", "changed"), [(30.0, "wrong"), (1e6, "not shown")])
def test_a_changed_part_must_reach_an_output(tmp_path, least, changed):
    original = save(tmp_path / "a.onnx", RARE_BRANCH, w=(8, 8), v=(8, 8), least=least)
    other = save(tmp_path / "b.onnx", RARE_BRANCH, w=(8, 8), v=np.zeros((8, 8), "f"), least=least)
    assert is_right(compare(original, original))  # a part that is left as it was needs no evidence
    assert outcome(compare(original, other)) == changed


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_model_is_checked_on_equal_draws_and_stays_random(tmp_path, draw):
    text, constants = RANDOM.replace("DRAW", draw), {"half": 0.5, "training": np.array(True)}
    model = save(tmp_path / "in/model.onnx", text, w=(32, 32), **constants)
    verdict = run_trial(model)
    assert (verdict.status, verdict.error) == ("optimized", pytest.approx(0, abs=1e-6))
    report = verdict.winner.report
    assert report.operators_after == {name: n for name, n in report.operators_before.items() if name != "Identity"}
    other = save(tmp_path / "b.onnx", text, w=np.eye(32, dtype="f"), **constants)
    assert outcome(compare(model, other)) == "wrong"


def test_a_model_that_lost_its_randomness_is_wrong(tmp_path):
    original = save(tmp_path / "a.onnx", RANDOM.replace("DRAW", DRAWS[0]), w=(32, 32))
    assert not is_right(
        compare(original, save(tmp_path / "b.onnx", RANDOM.replace("DRAW", "r = Sub(h, h)"), w=(32, 32)))
    )


def test_a_noisy_original_hides_no_fault(tmp_path):
    """Its output is the small difference of two large sums, so any rounding moves it by far more than the limit."""
    text = """(float[n, 64] x) => (float[n, 64] y) {
        far = Add(x, offset)  a = MatMul(far, w)  y = Sub(a, b) }"""
    w = np.random.default_rng(0).normal(size=(64, 64)).astype("f")
    weights = {"offset": 3000.0, "b": (3000 * w.sum(0, dtype="d")).astype("f")}
    original = save(tmp_path / "a.onnx", text, w=w, **weights)
    scaled = save(
        tmp_path / "b.onnx",
        text,
        edits=[("y = Sub(a, b)", "d = Sub(a, b)  y = Mul(d, off)")],
        w=w,
        off=1.0005,
        **weights,
    )
    assert outcome(compare(original, scaled)) == "wrong"


def test_a_right_candidate_is_not_lost_to_an_input_that_nobody_sends(tmp_path):
    """At three times the usual amplitude, the sine is taken of sums so large that their last digit decides it."""
    text = "(float[n, 256] x) => (float[n, 64] y) { e = Exp(x)  h = MatMul(e, w)  y = Sin(h) }"
    w = np.random.default_rng(0).normal(size=(256, 64)).astype("f")
    rescaled = ("h = MatMul(e, w)", "less = Div(e, three)  same = Max(less, less)  h = MatMul(same, w)")
    other = save(tmp_path / "b.onnx", text, edits=[rescaled], w=3 * w, three=3.0)
    verdict = compare(save(tmp_path / "a.onnx", text, w=w), other, min_speedup=0)
    assert verdict.status == "optimized"
    assert "set aside" in verdict.reason and "set aside" in verdict.allowances[0]


def test_a_chaotic_original_is_named_as_the_cause(tmp_path):
    text = "(float[n, 256] x) => (float[n, 64] y) { h = MatMul(x, w)  y = Sin(h) }"
    w = np.random.default_rng(0).normal(0, 1e6, (256, 64)).astype("f")
    original = save(tmp_path / "a.onnx", text, w=w)
    (entry,) = compare(original, save(tmp_path / "b.onnx", text, w=np.nextafter(w, 0 * w))).entries
    assert (entry.outcome, "the original does not agree with itself" in entry.reason) == ("not shown", True)


def test_a_candidate_with_nothing_lowered_has_the_limits_and_the_name_of_full_precision(tmp_path):
    model = save(tmp_path / "in/model.onnx", "(float[n, 4] x) => (float[n, 4] y) { a = Identity(x)  y = Tanh(a) }")
    verdict = run_trial(model, precisions=["int8"])
    assert (verdict.winner.recipe.precision, verdict.tolerance) == ("fp32", 1e-4)
    assert [node.op_type for node in onnx.load(tmp_path / "out" / verdict.winner.files[0]).graph.node] == ["Tanh"]
