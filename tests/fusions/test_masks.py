"""A fill hides a key only as far as the model's own arithmetic does."""

import numpy as np
import pytest

import fusions
from tests.fusions.graphs import Graph, padded
from tests.fusions.running import check

pytestmark = pytest.mark.parametrize("provider", ["cpu", "cuda"])


def attention(g, score, masked):
    """Each key's score is `score` times its place."""

    def heads(name, make=None):
        return g.input("batch", 2, "length", 8, name=name, make=make)

    q = heads("q", lambda rng, shape, _: np.ones(shape))
    k = heads("k", lambda rng, shape, _: np.broadcast_to(np.arange(shape[2])[:, None] * score / 8, shape))
    return g.Softmax(masked(q @ k.permute(0, 1, 3, 2), q), axis=-1) @ heads("v")


def causal(g, q):
    places = g.Range(0, g.Gather(g.Shape(q), 2), 1)
    return g.LessOrEqual(places, places.unsqueeze(1))


def real(g, _):
    return g.input("batch", "length", name="mask", dtype=bool, make=padded).unsqueeze(1, 2)


@pytest.mark.parametrize("visible", [causal, real])
@pytest.mark.parametrize(("fill", "score"), [(-1e4, 2**15), (-1e9, 2**17), (-1e9, 2**31), (-3e38, 2**31)])
def test_large_scores_meet_an_added_fill(provider, visible, fill, score):
    g = Graph()
    y = attention(g, score, lambda scores, q: scores + g.Where(visible(g, q), 0.0, fill))
    assert check(g.model(y), g.feeds(), fusions.Recipe(provider)).counts["attention"] == 1


@pytest.mark.parametrize(("fill", "score", "fused"), [(-1e4, -(2**15), 0), (-1e9, 2**10, 1), (-1e9, 2**31, 1)])
def test_large_scores_meet_a_fill_that_overwrites(provider, fill, score, fused):
    g = Graph()
    y = attention(g, score, lambda scores, q: g.Where(real(g, q), scores, fill))
    assert check(g.model(y), g.feeds(), fusions.Recipe(provider)).counts["attention"] == fused


def test_large_scores_meet_a_callers_bias(provider):
    def make(rng, shape, trial):
        return np.where(padded(rng, (shape[0], shape[3]), trial), 0, -(2.0**20))[:, None, None]

    g = Graph()
    y = attention(g, 2**17, lambda scores, _: scores + g.input("batch", 1, 1, "length", name="bias", make=make))
    assert check(g.model(y), g.feeds(), fusions.Recipe(provider)).counts["attention"] == 1
