"""Trials that choose, layer by layer, how few bits the weights can have."""

import numpy as np
import pytest

from tests.workflow.trial.graphs import run_trial, save
from tests.workflow.trial.test_mixing import mlp, uneven
from workflow.runtime import Model

STEP = """(float[b, s, 576] x, float[b, 2, p, 8] past) => (float[b, s, 64] y, float[b, 2, t, 8] present) {
    normed = LayerNormalization(x, gain)  k = MatMul(normed, wk)  y = MatMul(normed, w)
    split = Reshape(k, heads)  new = Transpose<perm = [0, 2, 1, 3]>(split)  present = Concat<axis = 2>(past, new) }"""


def mixed(model, draw, precision, budget):
    """The outcomes by name, the mix's schemes, and its error on a fresh input."""
    rng = np.random.default_rng(1)
    for number in range(12):
        np.savez(model.with_name(f"{number}.npz"), **draw(rng))
    verdict = run_trial(model, precisions=[precision], tolerance={precision: budget}, race_seconds=0.05)
    entry = [entry for entry in verdict.entries if "mixed" in entry.name][-1]
    assert entry.outcome in ("won", "right"), entry.reason
    built, feeds = model.parent.with_name("out") / entry.name / model.name, draw(rng)
    expected, actual = (Model(path).run(feeds)["y"] for path in (model, built))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return {entry.name: entry.outcome for entry in verdict.entries}, set(dict(entry.recipe.schemes).values()), error


@pytest.mark.slow
def test_int4_keeps_in_8_bits_the_layers_that_the_budget_needs(tmp_path):
    outcomes, schemes, error = mixed(mlp(tmp_path), uneven, "int4", 0.11)
    assert outcomes["int4-default"] == "wrong"
    assert schemes == {"4-bit weights", "8-bit weights"} and 0.03 < error < 0.11


def test_a_model_with_a_cache_gets_blocks_with_its_loud_features_evened_out(tmp_path):
    def step(rng):
        return {"x": rng.normal(size=(2, 24, 576)).astype("f"), "past": rng.normal(size=(2, 2, 3, 8)).astype("f")}

    gain = np.where(np.arange(576) % 50 == 7, 30, 1).astype("f")
    wk, w = (np.random.default_rng(n).normal(size=(576, n)).astype("f") / gain[:, None] for n in (16, 64))
    model = save(tmp_path / "in/model.onnx", STEP, gain=gain, wk=wk, w=w, heads=np.array([0, 0, 2, 8]))
    outcomes, schemes, error = mixed(model, step, "int8", 0.03)
    assert outcomes["int8-weights_only"] == "wrong"
    assert schemes == {"8-bit weights"} and 0 < error < 0.03
