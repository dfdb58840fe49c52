"""Each faulty candidate here equals its original on typical inputs, and differs only on a value that callers send."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from tests.workflow.trial.graphs import encoder, reference_of, save
from workflow.spec.trial import TrialSettings
from workflow.trial.inputs.perturbations import Region
from workflow.trial.verify.dependence import find_dependence
from workflow.trial.verify.verifier import Verifier

CONSTANTS = {"zero": 0.0, "one": 1.0, "six": 6.0, "minus_six": -6.0, "fill": -1e9, "tiny": 1e-7, "steps": 127.0}
CONSTANTS |= {"axis1": np.array([1]), "last": np.array([-1]), "w": (16, 16), "scale": 0.25}
LEAK = "changes where the original does not depend on that"


@contextmanager
def open_verifier(original, **settings):
    """Yield a function that verifies a file at a precision."""
    with reference_of(original, **settings) as reference:
        verifier = Verifier(reference, TrialSettings(**settings))
        yield lambda path, precision="fp32": verifier.check(reference.device.load(path), precision)


def save_variant(directory, text, name, *edits, **weights):
    return save(directory / name / "model.onnx", text, edits=edits, **CONSTANTS | weights)


def assert_passes(finding):
    assert finding.right, finding.reason


def assert_rejected(finding, *fragments):
    assert finding.outcome == "wrong"
    for fragment in fragments:
        assert fragment in finding.reason


MLP = "(float[n, 16] x) => (float[n, 16] y) { a = Identity(x)  h = MatMul(a, w)  y = Relu(h) }"
QUANTIZE = """size = Abs(x)  peak = {}  step = Div(peak, steps)  scaled = Div(x, step)
    rounded = Round(scaled)  a = Mul(rounded, step)"""


def test_a_quantization_scale_must_not_be_shared_between_rows(tmp_path):
    create = partial(save_variant, tmp_path, MLP)
    original = create("original")
    np.savez(original.with_name("sample.npz"), x=np.random.default_rng(0).normal(size=(8, 16)))
    per_tensor = create("per_tensor", ("a = Identity(x)", QUANTIZE.format("ReduceMax(size)")))
    per_row = create("per_row", ("a = Identity(x)", QUANTIZE.format("ReduceMax(size, last)")))
    with open_verifier(original) as verify:
        assert_rejected(verify(per_tensor, "int8"), "999 in one element of x", LEAK)
        assert_passes(verify(per_row, "int8"))


def test_a_quantized_candidate_may_saturate_but_not_hide_a_nan_or_an_infinity(tmp_path):
    create = partial(save_variant, tmp_path, MLP)
    clip = "clipped = Clip(x, minus_six, six)  "
    original = create("original")
    np.savez(original.with_name("sample.npz"), x=np.random.default_rng(0).normal(size=(8, 16)))
    keeps_both = create("keeps_both", ("a = Identity(x)", clip + "poison = Mul(x, zero)  a = Add(clipped, poison)"))
    hides_infinity = create("hides_infinity", ("a = Identity(x)", clip + "a = Identity(clipped)"))
    hides_nan = create("hides_nan", ("a = Identity(x)", "is_nan = IsNaN(x)  a = Where(is_nan, zero, x)"))
    with open_verifier(original) as verify:
        assert_passes(verify(keeps_both, "int8"))
        assert_rejected(verify(keeps_both, "fp32"), "999 in one element of x")
        assert_rejected(verify(hides_infinity, "int8"), "inf in one element of x", "is finite")
        for precision in ("fp32", "fp16", "int8"):
            assert_rejected(verify(hides_nan, precision), "nan in one element of x", "is finite")
    with open_verifier(hides_nan) as verify:  # this model handles missing values, and so must its candidates
        assert_rejected(verify(original, "fp16"), "nan in one element of x")


def test_other_tokens_in_one_row_must_not_change_another(tmp_path):
    text = """(int64[n, length] ids) => (float[n, length, 16] y) {
        x = Gather(table, ids)  a = Identity(x)  y = MatMul(a, w) }"""
    create = partial(save_variant, tmp_path, text, table=(5000, 16))
    mixing = "mean = ReduceMean(x)  offset = Mul(mean, scale)  a = Add(x, offset)"
    with open_verifier(create("original"), tolerance={"int8": 0.2}) as verify:
        assert_rejected(verify(create("mixed", ("a = Identity(x)", mixing)), "int8"), "row 0 of ids", LEAK)


POOLING = """(float[n, length, 16] x, bool[n, length] mask) => (float[n, 16] y) {
    visible = Unsqueeze(mask, last)  h = Mul(x, x)  kept = Where(visible, h, zero)
    y = ReduceSum<keepdims = 0>(kept, axis1) }"""
MULTIPLY_BY_MASK = ("kept = Where(visible, h, zero)", "factor = Cast<to = 1>(visible)  kept = Mul(h, factor)")


@pytest.mark.parametrize("polarity", ["Identity", "Not"])
def test_a_value_behind_a_mask_must_stay_there(tmp_path, polarity):
    text = POOLING.replace(
        "visible = Unsqueeze(mask, last)", f"real = {polarity}(mask)  visible = Unsqueeze(real, last)"
    )
    selects, multiplies = save_variant(tmp_path, text, "where"), save_variant(tmp_path, text, "mul", MULTIPLY_BY_MASK)
    with open_verifier(selects) as verify:
        assert_rejected(verify(multiplies))
        assert_rejected(verify(multiplies, "fp16"), "1e+20 in x where mask is", LEAK)
    with open_verifier(multiplies) as verify:  # the original gives NaN for 0 * NaN, and the candidate the answer
        assert_passes(verify(selects))


def test_a_no_data_pixel_must_not_reach_beyond_its_receptive_field(tmp_path):
    text = """(float[1, 2, 12, 12] x) => (float[1, 4, 12, 12] y) {
        h = Conv<pads = [1, 1, 1, 1]>(x, filters)  y = Relu(h) }"""
    filters = np.random.default_rng(0).normal(size=(4, 2, 3, 3)).astype("f")
    create = partial(save_variant, tmp_path, text)
    padded_filters = np.pad(filters, ((0, 0), (0, 0), (1, 1), (1, 1)))
    widened = create("widened", ("1, 1, 1, 1", "2, 2, 2, 2"), filters=padded_filters)
    with open_verifier(create("original", filters=filters)) as verify:
        assert_rejected(verify(widened), "inf in one element of x", LEAK)


ATTENTION = """(float[n, s, 16] x, float[n, s, s] bias, bool[n, s] mask) => (float[n, s, 16] y) {
    keys = Transpose<perm = [0, 2, 1]>(x)  products = MatMul(x, keys)  scores = Mul(products, scale)
    biased = Add(scores, bias)  visible = Unsqueeze(mask, axis1)  masked = Where(visible, biased, fill)
    weights = Softmax(masked)  y = MatMul(weights, x) }"""


def test_an_additive_mask_is_tried_with_every_usual_fill(tmp_path):
    create = partial(save_variant, tmp_path, ATTENTION)
    # It keeps a bias within 16-bit range, which changes only the queries that have no visible key.
    clamped = create("clamped", ("biased = Add(scores, bias)", "b = Max(bias, low)  biased = Add(scores, b)"), low=-6e4)
    shallow = create("shallow", ("biased = Add(scores, bias)", "b = Max(bias, low)  biased = Add(scores, b)"), low=-6.0)
    with open_verifier(create("original")) as verify:
        assert_rejected(verify(clamped), "bias masked with -1e+09")
        assert_passes(verify(clamped, "fp16"))
        assert_rejected(verify(shallow, "fp16"), "bias masked with -1e+04")


def test_a_mask_that_violates_right_padding_gets_the_answer_or_an_error(tmp_path):
    by_length = """ones = Cast<to = 1>(mask)  count = ReduceSum(ones, axis1)
        doubled = Add(ones, ones)  parity = Sub(doubled, one)  steps = Abs(parity)
        position = CumSum(steps, first_axis)  is_real = LessOrEqual(position, count)
        real = Cast<to = 1>(is_real)"""
    guard = """ offset = Sub(ones, real)  distance = Abs(offset)  worst = ReduceSum<keepdims = 0>(distance)
        index = Cast<to = 7>(worst)  checked = Gather(one_element, index)  wide0 = Unsqueeze(real, axis1)
        wide = Mul(wide0, checked)"""
    weights = {"first_axis": np.array(1), "one_element": np.ones(1, "f")}
    edits = [("real = Cast<to = 1>(mask)", by_length)]
    unguarded = encoder(tmp_path / "unguarded/m.onnx", edits=edits, **weights)
    guarded = encoder(tmp_path / "guarded/m.onnx", edits=[*edits, ("wide = Unsqueeze(real, axis1)", guard)], **weights)
    with open_verifier(original := encoder(tmp_path / "original/m.onnx"), padding="right") as verify:
        assert_rejected(verify(unguarded), "left padding despite padding: right")
        assert_passes(verify(guarded))
        assert_passes(verify(original))


@pytest.mark.parametrize("seed", range(20))
def test_no_position_is_called_independent_because_an_activation_hides_its_dependence(seed):
    rng = np.random.default_rng(seed)
    weights, bias, x = rng.normal(size=(8, 64)), rng.normal(-3, 3, 64), rng.normal(size=(3, 5, 8))

    def run_model(value):
        filled = x.copy()
        filled[0, 3, 5] = value
        return np.clip(filled @ weights + bias, 0, 6)

    mild_results = [run_model(4), run_model(-4)]
    dependence = find_dependence(run_model(x[0, 3, 5]), mild_results, run_model(999), Region("", {}, 0), 3)
    assert not dependence.is_independent[0, 3].any()
    assert dependence.is_independent[1:].all()


def test_a_small_error_on_a_no_data_fill_is_rejected_at_full_precision(tmp_path):
    create = partial(save_variant, tmp_path, MLP)
    original = create("original")
    np.savez(original.with_name("sample.npz"), x=np.random.default_rng(0).normal(size=(8, 16)))
    edit = "a = Identity(x)", "is_large = Greater(x, limit)  factor = Where(is_large, skew, one)  a = Mul(x, factor)"
    with open_verifier(original) as verify:
        assert_rejected(verify(create("skewed", edit, limit=50_000.0, skew=1.005)), "65535 in one element of x")


def test_every_float_input_gets_a_nan(tmp_path):
    names = [f"x{index}" for index in range(5)]
    inputs = ", ".join(f"float[n, 16] {name}" for name in names)
    text = f"({inputs}) => (float[n, 16] y, float[n, 16] z) {{ y = Sum({', '.join(names[:-1])})  z = Identity(x4) }}"
    create = partial(save_variant, tmp_path, text)
    hides_nan = create("hides_nan", ("z = Identity(x4)", "is_nan = IsNaN(x4)  z = Where(is_nan, zero, x4)"))
    with open_verifier(create("original")) as verify:
        assert_rejected(verify(hides_nan), "nan in one element", "`z` is finite")
