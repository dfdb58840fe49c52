"""Rounding to 8 bits: no processor's sums saturate, and knowing the inputs makes it more exact."""

import numpy as np
import pytest

from fusions.passes.int8.rounding import column_scales, round_for, round_to_nearest


def layer(seed):
    """Inputs whose features go together, and weights with tails of any length."""
    rng = np.random.default_rng(seed)
    features, outputs = rng.integers(1, 200), rng.integers(1, 40)
    inputs = rng.normal(size=(600, 8)) @ rng.normal(size=(8, features)) + 0.1 * rng.normal(size=(600, features))
    weights = rng.standard_t(rng.choice([2, 5, 100]), (features, outputs)) + rng.choice([0, 0, 5, -5])
    return inputs.astype("f"), (weights * (rng.random(outputs) > 0.1)).astype("f")


@pytest.mark.parametrize("seed", range(30))
def test_no_two_neighbouring_products_pass_16_bits(seed):
    inputs, weights = layer(seed)
    scales = column_scales(weights)
    for whole in (round_to_nearest(weights, scales), round_for(inputs, weights, scales)):
        pairs = np.pad(whole.astype(int), ((0, len(whole) % 2), (0, 0))).reshape(-1, 2, whole.shape[1])
        assert 255 * max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min()) < 2**15
    assert (np.abs(round_to_nearest(weights, scales) * scales - weights) <= 1.5 * scales).all()


def test_a_lone_large_weight_gets_all_eight_bits():
    weights = np.float32([[1], [0], [-0.5], [0.5]])
    assert round_to_nearest(weights, column_scales(weights)).ravel().tolist() == [127, 0, -64, 64]


@pytest.mark.parametrize("seed", range(5))
def test_rounding_for_the_inputs_halves_the_error_on_others_like_them(seed):
    rng = np.random.default_rng(seed)
    inputs = (rng.normal(size=(600, 8)) @ rng.normal(size=(8, 150))).astype("f")
    weights = rng.normal(size=(150, 20)).astype("f")
    scales = column_scales(weights)
    plain, fitted = (
        np.linalg.norm(inputs[300:] @ (whole * scales - weights))
        for whole in (round_to_nearest(weights, scales), round_for(inputs[:300], weights, scales))
    )
    assert fitted < plain / 2
