"""Limits hold for each part of an output and with few samples, and allow for a quantized source's noise."""

import numpy as np
import pytest

from fusions.precisions import PRECISIONS
from tests.workflow.trial.graphs import reference_of, save
from tests.workflow.trial.test_unusual_values import assert_passes, assert_rejected, open_verifier
from workflow.trial.verify.budget import Budget

DETECTOR = """(float[n, 50, 16] x) => (float[n, a, b] y) {{
    product = MatMul(x, w)  logits = Add(product, bias)  unit = Sigmoid(logits)  fields = Mul(unit, scales)  {} }}"""
LAYOUTS = {
    "fields last": "y = Identity(fields)",
    "fields first": "y = Transpose<perm = [0, 2, 1]>(fields)",
    "flattened": "y = Reshape(fields, flat)",
}


def save_detector(path, layout="fields last", class_count=3, score_gain=1.0, box_gain=1.0):
    scales = np.float32([640 * box_gain] * 4 + [score_gain] * class_count)
    weights = {"w": (16, 4 + class_count), "bias": np.float32([0] * 4 + [-3] * class_count), "scales": scales}
    return save(path, DETECTOR.format(LAYOUTS[layout]), **weights, flat=np.array([0, 1, 50 * (4 + class_count)]))


def write_samples(model, *shape):
    for index in range(4):
        np.savez(model.with_name(f"{index}.npz"), x=np.random.default_rng(index).normal(size=shape))
    return model


@pytest.mark.parametrize(("layout", "class_count"), [("fields last", 1), ("fields first", 80), ("flattened", 3)])
def test_boxes_in_pixels_do_not_hide_scores(tmp_path, layout, class_count):
    def create(name, **gains):
        return save_detector(tmp_path / name / "m.onnx", layout, class_count, **gains)

    with open_verifier(write_samples(create("original"), 2, 50, 16)) as verify:
        for precision, wrong_gain, tolerated_gain in (
            ("fp32", 1.001, 1.00001),
            ("fp16", 1.05, 1.01),
            ("int8", 1.1, 1.03),
        ):
            assert_rejected(verify(create(f"wrong_{precision}", score_gain=wrong_gain), precision), "its own scale")
            assert_passes(verify(create(precision, score_gain=tolerated_gain, box_gain=tolerated_gain), precision))


def test_a_price_does_not_hide_a_probability_even_with_one_sample(tmp_path):
    text = "(float[1, 16] x) => (float[1, 2] y) { h = MatMul(x, w)  unit = Sigmoid(h)  y = Mul(unit, scales) }"
    original = save(tmp_path / "a/m.onnx", text, w=(16, 2), scales=np.float32([5000, 1]))
    np.savez(original.with_name("sample.npz"), x=np.random.default_rng(0).normal(size=(1, 16)))
    with open_verifier(original) as verify:
        assert_rejected(verify(save(tmp_path / "b.onnx", text, w=(16, 2), scales=np.float32([5000, 0.5])), "int8"))


def test_the_error_of_a_part_is_spent_from_the_budget(tmp_path):
    with reference_of(write_samples(save_detector(tmp_path / "m.onnx"), 2, 50, 16)) as reference:
        case = reference.cases.samples[0]
        outputs = {"y": case.reference["y"] * np.float32([1] * 4 + [1.1] * 3)}
        assert Budget(reference, PRECISIONS["int8"], None).spent(case, outputs)["y"] == pytest.approx(4, rel=0.25)


@pytest.mark.parametrize(
    "head", ["y = Relu(h)", "y = Softmax(h)", "y = LayerNormalization(h, gains)", "y = Identity(h)"]
)
def test_an_ordinary_output_is_one_part(tmp_path, head):
    text = f"(float[n, 16] x) => (float[n, 64] y) {{ product = MatMul(x, w)  h = Add(product, bias)  {head} }}"
    weights = {"w": (16, 64), "bias": np.linspace(-3, 1, 64, dtype="f"), "gains": np.float32([1e-4] * 8 + [1] * 56)}
    with reference_of(write_samples(save(tmp_path / "m.onnx", text, **weights), 32, 16)) as reference:
        assert not reference.parts.get("y")


def test_a_logit_whose_mean_is_near_zero_is_no_part_of_its_own(tmp_path):
    text = "(float[n, 16] x) => (float[n, 4] y) { product = MatMul(x, w)  y = Add(product, bias) }"
    with reference_of(save(tmp_path / "m.onnx", text, w=(16, 4), bias=np.float32([20, -15, 0, 12]))) as reference:
        assert not reference.parts.get("y")


@pytest.mark.parametrize(
    ("row_count", "flipped_count", "outcome", "is_retried"),
    [
        (20, 2, "right", False),
        (20, 3, "not shown", True),
        (20, 8, "wrong", True),
        (400, 60, "wrong", True),
        (4, 0, "not shown", False),
    ],
)
def test_few_samples_never_lower_the_required_agreement(tmp_path, row_count, flipped_count, outcome, is_retried):
    text = "(float[n, 3] x) => (float[n, 3] y) { y = MatMul(x, w) }"
    original = save(tmp_path / "a/m.onnx", text, w=np.eye(3, dtype="f"))
    near_ties, clear = [[2.001, 2, -2]] * flipped_count, [[3, 2, -2]] * (row_count - flipped_count)
    np.savez(original.with_name("sample.npz"), x=np.float32(clear + near_ties))
    with open_verifier(original) as verify:
        finding = verify(save(tmp_path / "b.onnx", text, w=np.diag(np.float32([1, 1.01, 1]))), "int8")
    assert (finding.outcome, finding.is_faulty) == (outcome, is_retried)
    assert [score.least for score in finding.scores if score.measure == "agreement"] == [0.9]


def test_a_rounding_step_in_a_quantized_source_does_not_reject_a_correct_candidate(tmp_path):
    text = """(float[n, 16] x) => (float[n, 16] y) {
        h = Mul(x, gain)  q = QuantizeLinear(h, step, zero)  d = DequantizeLinear(q, step, zero)  y = MatMul(d, w) }"""

    def create(name, gain):
        return save(tmp_path / name / "m.onnx", text, gain=gain, step=0.05, zero=np.uint8(128), w=(16, 16))

    original = write_samples(create("original", 1.0), 4, 16)
    near_step = np.random.default_rng(0).normal(size=(4, 16))
    near_step[3, 0] = 0.525 * (1 - 5e-7)  # an error of 1e-6 moves it by a step, and the usual noise does not
    np.savez(original.with_name("near_step.npz"), x=near_step)
    with open_verifier(original) as verify:
        finding = verify(create("rounded", 1 + 1e-6))
        assert_passes(finding)
        assert "set aside" in finding.allowances[0]
        assert_rejected(verify(create("scaled", 1.01)))
