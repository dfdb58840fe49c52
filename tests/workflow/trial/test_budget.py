import numpy as np
import pytest

from fusions.precisions import PRECISIONS
from tests.workflow.trial.graphs import compare, is_right, reference_of, save
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.measures import losses

WIDTH, WORDS, SAMPLED = 32, 48, 24
TABLE = np.random.default_rng(0).normal(size=(WORDS, WIDTH)).astype("f")
NOISE = np.random.default_rng(1).normal(size=(WORDS, WIDTH)).astype("f")
HEADS = {
    "other": "y = Identity(x)",
    "embedding": "y = LayerNormalization(x, ones)",
    "logits": "h = MatMul(x, classes)  y = Mul(h, gain)",
    "probabilities": "h = MatMul(x, classes)  y = Softmax(h)",
    "tokens": "h = MatMul(x, words)  y = Mul(h, gain)",
}


def model(path, head="other", table=TABLE, gain=1.0):
    text = f"(int64[n, length] ids) => (float[n, length, width] y) {{ x = Gather(table, ids)  {HEADS[head]} }}"
    return save(path, text, table=table, ones=np.ones(WIDTH, "f"), classes=(WIDTH, 9), words=(WIDTH, WORDS), gain=gain)


def sampled(path, *arguments, **changes):
    model(path, *arguments, **changes)
    for n in range(4):
        np.savez(path.with_name(f"{n}.npz"), ids=np.random.default_rng(n).integers(SAMPLED, size=(2, 20 + n)))
    return path


def judged(tmp_path, original, table, head="other", gain=1.0, **settings):
    return compare(original, model(tmp_path / "b/m.onnx", head, table, gain), "int8", min_speedup=0, **settings)


@pytest.mark.parametrize("head", HEADS)
def test_an_outputs_kind_is_read_from_the_graph_and_its_values(tmp_path, head):
    with reference_of(sampled(tmp_path / "m.onnx", head)) as reference:
        assert reference.kinds == {"y": head}


def test_a_product_whose_softmax_would_be_flat_gives_no_logits(tmp_path):
    with reference_of(sampled(tmp_path / "m.onnx", "logits", gain=0.01)) as reference:
        assert reference.kinds == {"y": "other"}


def test_without_samples_a_quantized_model_has_the_limit_of_fp16_unless_one_is_given(tmp_path):
    original = model(tmp_path / "a/m.onnx")
    assert is_right(judged(tmp_path, original, TABLE * 1.015))
    verdict = judged(tmp_path, original, TABLE * 1.03)
    assert (verdict.status, verdict.entries[0].tolerance) == ("original", 0.02)
    assert "put real samples beside the model" in verdict.reason
    verdict = judged(tmp_path, original, TABLE * 1.03, tolerance={"int8": 0.04})
    assert (verdict.status, "samples" in verdict.reason) == ("optimized", False)


def test_the_budget_holds_on_samples_and_only_a_coarse_limit_on_other_inputs(tmp_path):
    """A batch of one row is no sample, and this candidate is worse on those."""
    text = """(float[n, 32] x) => (float[n, 32] y) {
        rows = Shape<end = 1>(x)  is_one = Equal(rows, one)  gain = Where(is_one, alone, usual)  y = Mul(x, gain) }"""
    original = save(tmp_path / "a/m.onnx", text, one=np.array([1]), alone=1.0, usual=1.0)
    np.savez(tmp_path / "a/real.npz", x=TABLE)

    def verdict(alone, usual):
        other = save(tmp_path / "b/m.onnx", text, one=np.array([1]), alone=alone, usual=usual)
        return compare(original, other, "int8", min_speedup=0, tolerance={"int8": 0.03})

    good = verdict(1.15, 1.02)
    assert (good.error, good.tolerance) == (pytest.approx(0.02, abs=1e-5), 0.03)
    assert not is_right(verdict(1.25, 1.02))
    assert not is_right(verdict(1.0, 1.04))


def test_the_error_that_is_reported_is_that_on_held_out_samples(tmp_path):
    original = model(tmp_path / "a/m.onnx")
    np.savez(tmp_path / "a/held_out.npz", ids=np.arange(8)[None])
    np.savez(tmp_path / "a/calibration.npz", ids=np.arange(8, 20)[None])
    gains = np.where(np.arange(WORDS) < 8, 1.01, 1.04).astype("f")[:, None]
    assert judged(tmp_path, original, TABLE * gains).error == pytest.approx(0.01, abs=1e-5)


@pytest.mark.parametrize(
    ("head", "noise", "right"), [("other", 0.06, 0), ("embedding", 0.06, 1), ("embedding", 0.075, 0)]
)
def test_an_embedding_is_judged_by_its_direction(tmp_path, head, noise, right):
    verdict = judged(tmp_path, sampled(tmp_path / "a/m.onnx", head), TABLE + np.float32(noise) * NOISE, head)
    assert is_right(verdict) == right
    if right:
        (score,) = verdict.scores
        assert (score.measure, score.value) == ("cosine", pytest.approx(1 - noise**2 / 2, abs=3e-4))


def test_logits_are_judged_by_their_divergence_unless_a_tolerance_is_given(tmp_path):
    original, table = sampled(tmp_path / "a/m.onnx", "tokens", gain=10.0), TABLE + np.float32(0.08) * NOISE
    assert "by KL divergence (allowed: 0.01)" in judged(tmp_path, original, table, "tokens", 10.0).reason
    verdict = judged(tmp_path, original, table, "tokens", 10.0, tolerance={"int8": 0.12})
    assert verdict.status == "optimized"
    assert (verdict.scores[0].value > 0.01, verdict.scores[0].most) == (True, None)


def test_shares_add_up_and_come_to_what_verification_measures(tmp_path):
    rng = np.random.default_rng(2)
    with reference_of(sampled(tmp_path / "m.onnx", "tokens")) as reference:
        budget, cases = Budget(reference, PRECISIONS["int8"], None), reference.cases.held_out

        def noisy(count):
            return {
                c: {"y": c.reference["y"] + rng.normal(0, 0.05, (count, *c.outputs["y"].shape)).sum(0, "f")}
                for c in cases
            }

        once, twice = noisy(1), noisy(2)
        one, two = (budget.overall({c: budget.spent(c, got[c]) for c in cases}) for got in (once, twice))
        for limit in ("y", "y, KL divergence"):
            assert two[limit] == pytest.approx(2 * one[limit], rel=0.2)
        divergence, _ = budget.scores(budget.losses(case, once[case]) for case in cases)
        assert one["y, KL divergence"] == pytest.approx(divergence.value / divergence.most)


def test_measures_have_their_textbook_values_and_skip_padding():
    old, new = np.array([[0.5, 0.4, 0.1], [1, 0, 0]], "f"), np.array([[0.25, 0.7, 0.05], [0, 0, 1]], "f")
    first = np.array([[True], [False]])
    wanted = float((old[0] * np.log(old[0] / new[0])).sum())
    with np.errstate(divide="ignore"):
        both = losses("probabilities", old, new, first), losses("logits", np.log(old) + 7, np.log(new), first)
    for found in both:
        assert (found["KL divergence"].mean, found["agreement"].mean) == (pytest.approx(wanted, rel=1e-5), 1)
    assert losses("embedding", old[1:], 3 * new[1:] + 3 * old[1:], None)["cosine"].mean == pytest.approx(1 - 0.5**0.5)


def measure(tmp_path, body, **keys):
    (tmp_path / "own.py").write_text(f"def gain(inputs, old, new):\n    return {body}\n")
    return {"function": f"{tmp_path}/own.py:gain", "budget": 0.1} | keys


GAIN = "sum(abs(b['y']).sum() for b in new) / sum(abs(a['y']).sum() for a in old)"


def test_a_users_measure_has_a_budget_and_may_replace_the_default_limits(tmp_path):
    original = sampled(tmp_path / "a/m.onnx")
    assert not is_right(judged(tmp_path, original, TABLE * 1.08, measure=measure(tmp_path, GAIN)))
    alone = measure(tmp_path, GAIN, replaces_l2=True)
    (score,) = judged(tmp_path, original, TABLE * 1.08, measure=alone).scores
    assert (score.measure, score.value, score.least, score.most) == ("gain", pytest.approx(1.08), 0.9, 1.1)
    assert "scores 0.88 by gain (needed: 0.9)" in judged(tmp_path, original, TABLE * 0.88, measure=alone).reason


def test_a_users_measure_shows_in_the_budget(tmp_path):
    with reference_of(sampled(tmp_path / "m.onnx"), measure=measure(tmp_path, GAIN)) as reference:
        case = reference.cases.samples[0]
        spent = Budget(reference, PRECISIONS["int8"], None).spent(case, {"y": case.reference["y"] * 1.02})
        assert spent["gain()"] == pytest.approx(0.2, abs=1e-4)


@pytest.mark.parametrize("body", ["True", "float('nan')"])
def test_a_measure_that_gives_no_number_fails_the_model(tmp_path, body):
    verdict = judged(tmp_path, sampled(tmp_path / "a/m.onnx"), TABLE, measure=measure(tmp_path, body))
    assert (verdict.status, "must return one finite number" in verdict.reason) == ("failed", True)


@pytest.mark.parametrize(("hidden", "precision", "right"), [(3.0, "int8", 1), (np.inf, "int8", 0), (3.0, "fp16", 0)])
def test_under_an_odd_mask_a_quantized_models_hidden_positions_need_only_be_finite(tmp_path, hidden, precision, right):
    """The candidate differs at the positions before a row's first real one."""
    text = """(int64[n, length] ids, int64[n, length] mask) => (float[n, length, 32] y) {
        x = Gather(table, ids)  count = CumSum(mask, axis)  begun = Cast<to = 9>(count)
        gains = Where(begun, one, hidden)  wide = Unsqueeze(gains, last)  y = Mul(x, wide) }"""
    weights = {"table": TABLE, "axis": np.array(1), "last": np.array([-1]), "one": 1.0}
    original = save(tmp_path / "a/m.onnx", text, **weights, hidden=1.0)
    np.savez(tmp_path / "a/real.npz", ids=np.arange(8).reshape(2, 4), mask=[[1, 1, 1, 1], [1, 1, 0, 0]])
    assert is_right(compare(original, save(tmp_path / "b.onnx", text, **weights, hidden=hidden), precision)) == right
