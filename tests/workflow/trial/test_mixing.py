"""Calibrated int8: a scheme for each layer, within the budget on inputs that the trial never saw."""

import itertools

import numpy as np
import onnx
import pytest

from fusions.precisions import Tolerance
from tests.workflow.trial.graphs import run_trial, save
from workflow.runtime import Model
from workflow.trial.calibrate.harm import Option
from workflow.trial.calibrate.weighing import limit_weights
from workflow.trial.search.mixing import mixes
from workflow.trial.verify.budget import Budget

WIDTH = 256
MLP = """(float[n, 256] x) => (float[n, 256] y) {
    normed = LayerNormalization(x, gain, shift)  a = Gemm<transB = 1>(normed, w1, bias)  b = Relu(a)
    c = Gemm<alpha = 0.5, beta = 2.0>(b, w2, bias)  d = Add(c, x)  y = MatMul(d, w3) }"""
RESIDUAL = """(float[n, 3, 16, 16] x) => (float[n, 16, 8, 8] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, stem, bias)  b = Relu(a)  c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, w1, bias)  e = Clip(d, zero, six)
    f = Conv<pads = [1, 1, 1, 1], group = 16>(e, depthwise)  g = Add(f, c)  y = Relu(g) }"""
LOOKUP = "(int64[n, s] ids) => (float[n, s, 256] y) { x = Gather(table, ids)  y = MatMul(x, w) }"


def uneven(rng, rows=64):
    """A few features are a hundred times the rest, as in a transformer."""
    return {"x": (rng.normal(size=(rows, WIDTH)) * np.where(np.arange(WIDTH) % 100 == 7, 100, 1)).astype("f")}


def mlp(folder):
    quiet = np.where(np.arange(WIDTH) % 100 == 7, 0.01, 1).astype("f")
    w1, w2, w3 = np.random.default_rng(0).normal(0, WIDTH**-0.5, (3, WIDTH, WIDTH)).astype("f")
    weights = {"w1": w1 * quiet, "w2": w2, "w3": w3 * quiet[:, None], "gain": np.full(WIDTH, 10, "f")}
    return save(folder / "in/model.onnx", MLP, shift=(WIDTH,), bias=(WIDTH,), **weights)


def mixed(model, draw, budget):
    """The mix's recipe, its operators, and its error on a fresh input."""
    rng = np.random.default_rng(1)
    for number in range(12):
        np.savez(model.with_name(f"{number}.npz"), **draw(rng))
    verdict = run_trial(model, precisions=["int8"], tolerance={"int8": budget}, race_seconds=0.05)
    entry = [entry for entry in verdict.entries if "mixed" in entry.name][-1]
    assert entry.outcome in ("won", "right"), entry.reason
    built, feeds = model.parent.with_name("out") / entry.name / model.name, draw(rng)
    expected, actual = (Model(path).run(feeds)["y"] for path in (model, built))
    return verdict, entry.recipe, built, np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_calibration_meets_a_budget_that_plain_int8_misses_and_gives_the_same_bytes_again(tmp_path):
    verdict, recipe, built, error = mixed(mlp(tmp_path), uneven, 0.02)
    assert (verdict.entries[0].name, verdict.entries[0].outcome) == ("int8-default", "wrong")
    assert {"a", "c"} <= dict(recipe.schemes).keys()
    assert 0 < error < 0.02
    assert mixed(mlp(tmp_path / "again"), uneven, 0.02)[2].read_bytes() == built.read_bytes()


def test_a_tight_budget_leaves_layers_in_float_and_an_impossible_one_all(tmp_path):
    _, recipe, _, error = mixed(mlp(tmp_path), uneven, 0.008)
    assert (0 < len(recipe.schemes) < 3, error < 0.008) == (True, True)
    verdict, recipe, _, error = mixed(mlp(tmp_path), uneven, 0.0002)
    assert (recipe.precision, error < 1e-5) == ("fp32", True)
    assert "int8 changed nothing" in " ".join(verdict.notes)


def test_an_input_that_rejects_a_mix_has_a_say_in_the_next(tmp_path, monkeypatch):
    usual, tight = Budget.limit, Tolerance(0.004, 0.6)
    monkeypatch.setattr(Budget, "limit", lambda self, case, y: usual(self, case, y) if case.kind == "sample" else tight)
    verdict, recipe, _, error = mixed(mlp(tmp_path), uneven, 0.1)
    assert [entry.outcome == "wrong" for entry in verdict.entries if "mixed" in entry.name] == [True, False]
    assert recipe.schemes and 0 < error < 0.01


def test_without_samples_only_schemes_that_withstand_real_inputs_are_used(tmp_path):
    quiet = np.where(np.arange(WIDTH) % 100 == 7, 0.01, 1).astype("f")[:, None]
    w = np.random.default_rng(0).normal(size=(WIDTH, 2048)).astype("f") * quiet
    model = save(tmp_path / "in/model.onnx", "(float[n, 256] x) => (float[n, 2048] y) { y = MatMul(x, w) }", w=w)
    verdict = run_trial(model, precisions=["int8"], race_seconds=0.05)
    [entry] = [entry for entry in verdict.entries if "mixed" in entry.name]
    assert {scheme.split()[0] for _, scheme in entry.recipe.schemes} == {"twice"}
    built, feeds = tmp_path / "out" / entry.name / model.name, uneven(np.random.default_rng(5))
    expected, actual = (Model(path).run(feeds)["y"] for path in (model, built))
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_a_limit_that_one_layer_threatens_does_not_hold_back_the_others():
    savings, usual = [np.ones(1)] * 20, np.array([[0.05, 0.01]])
    weights = limit_weights(savings, [np.array([[0.05, 5.0]]), *[usual] * 19], aim=0.88)
    assert weights.sum() == pytest.approx(1) and weights[0] > 3 * weights[1]
    weights = limit_weights(savings, [usual[:, ::-1]] * 20, aim=0.88)
    assert weights[1] > 3 * weights[0]


def test_convolutions_stay_in_8_bits_from_the_first_to_the_last(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"stem": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "depthwise": (16, 1, 3, 3), "bias": (16,)}
    weights = {name: rng.normal(0, 0.15, shape).astype("f") for name, shape in shapes.items()}
    model = save(tmp_path / "in/model.onnx", RESIDUAL, zero=0.0, six=6.0, **weights)
    *_, built, error = mixed(model, lambda rng: {"x": rng.uniform(-1, 1, (2, 3, 16, 16)).astype("f")}, 0.05)
    chain = [name for name in operators(built) if "Linear" in name or name in ("Conv", "MaxPool")]
    assert operators(built).count("If") == 1
    assert chain == [
        "QuantizeLinear", "QLinearConv", "MaxPool", "QLinearConv", "QLinearConv", "QLinearAdd", "DequantizeLinear"
    ]  # fmt: skip
    assert 0 < error < 0.05


def test_a_table_shrinks_to_a_quarter(tmp_path):
    model = save(tmp_path / "in/model.onnx", LOOKUP, table=(4096, WIDTH), w=(WIDTH, WIDTH))
    *_, built, error = mixed(model, lambda rng: {"ids": rng.integers(4096, size=(2, 20))}, 0.05)
    assert (built.stat().st_size < 0.27 * model.stat().st_size, error < 0.05) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "(float[n, 256] x) => (float[n, 256] y) { a = Gemm(x, w, bias)  b = MatMul(x, v)  y = Sub(a, b) }",
        "(float[n, 256] x, float[64, 256] q) => (float[n, 256] y) { a = MatMul(x, w) b = MatMul(q, v) y = Sub(a, b) }",
    ],
    ids=["two products of one input", "an input with a default"],
)
def test_each_product_gets_its_own_weights(tmp_path, text):
    model = save(tmp_path / "in/model.onnx", text, w=(WIDTH, WIDTH), v=(WIDTH, WIDTH), bias=(WIDTH,), q=(64, WIDTH))
    verdict, recipe, _, error = mixed(model, lambda rng: {"x": rng.normal(size=(64, WIDTH)).astype("f")}, 0.05)
    assert ("a" in dict(recipe.schemes), 0 < error < 0.05, verdict.notes) == (True, True, ())


def test_a_relu_inside_a_branch_stays_there(tmp_path):
    text = """(float[n, 16, 8, 8] x, bool on) => (float[n, 16, 8, 8] y) {
        a = Conv(x, w)
        y = If(on) <then_branch = t () => (float[n, 16, 8, 8] r) { r = Relu(a) },
            else_branch = f () => (float[n, 16, 8, 8] s) { s = Neg(x) }> }"""
    model = save(tmp_path / "in/model.onnx", text, w=(16, 16, 1, 1))
    _, recipe, _, error = mixed(
        model, lambda rng: {"x": rng.uniform(-1, 1, (2, 16, 8, 8)).astype("f"), "on": np.array(True)}, 0.05
    )
    assert (recipe.schemes, 0 < error < 0.05) == ((("a", "static"),), True)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_mix_is_both_faster_and_less_harmful_than_one_on_the_path(seed):
    rng = np.random.default_rng(seed)
    options = {layer: [Option(str(n), *rng.random(2)) for n in range(rng.integers(1, 4))] for layer in "abcd"}
    everything = list(itertools.product(*([Option("", 0, 0), *choices] for choices in options.values())))
    for mix in mixes(options):
        saving = sum(options[layer][int(scheme)].saving for layer, scheme in mix.schemes)
        rivals = (sum(o.saving for o in other) for other in everything if sum(o.harm for o in other) <= mix.harm + 1e-9)
        assert saving == pytest.approx(max(rivals))
    assert saving == pytest.approx(sum(max(o.saving for o in choices) for choices in options.values()))
