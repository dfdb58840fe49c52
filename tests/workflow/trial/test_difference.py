import numpy as np
import pytest

from workflow.trial.inputs.cases import tensors
from workflow.trial.verify.difference import Difference, MismatchError, measure


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(20))
def test_overall_is_the_relative_l2_error(seed):
    shape = np.random.default_rng(seed).integers(1, 7, seed % 5)
    reference = np.asarray(normal(*shape, seed=seed) + 3)
    actual = np.asarray(reference + 0.01 * normal(*shape, seed=seed + 1))
    expected = np.linalg.norm((actual - reference).ravel()) / np.linalg.norm(reference.ravel())
    assert measure(reference, actual).overall == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("place", [np.s_[3, 100], np.s_[..., 7]], ids=["token", "feature"])
def test_an_error_in_one_place_is_not_averaged_away(place):
    reference = normal(8, 512, 4096)
    actual = reference.copy()
    actual[place] *= 0.5
    found = measure(reference, actual)
    assert found.overall < 0.01
    assert found.local == pytest.approx(0.5, rel=0.1)


def test_a_huge_token_does_not_hide_the_others():
    reference = normal(1, 256, 64)
    reference[0, 0] *= 100
    actual = reference.copy()
    actual[0, 9] *= 1.5
    assert measure(reference, actual).local > 0.4


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_masked_logits_do_not_hide_the_others(fill):
    reference = normal(4, 64)
    reference[:, 40:] = fill
    assert measure(reference, reference * np.where(reference > -100, 1.1, 1).astype("f")).overall == pytest.approx(
        0.1, 1e-3
    )


def test_a_changed_mask_fill_counts():
    reference = np.array([1, 2, -1e9], np.float32)
    assert measure(reference, np.array([1, 2, 0], np.float32)).local == 1


@pytest.mark.parametrize(
    ("was", "became"), [(1, np.nan), (np.nan, 1), (1, np.inf), (np.inf, -np.inf), (np.nan, np.inf)]
)
def test_nans_and_infinities_must_stay_where_they_are(was, became):
    with pytest.raises(MismatchError, match="NaN"):
        measure(np.array([was, 2.0]), np.array([became, 2.0]))
    assert measure(np.array([was, 2.0]), np.array([was, 2.0])) == Difference()


def test_integers_are_equal_or_not():
    assert measure(np.array([10**15, 1]), np.array([10**15 + 1, 1])) == Difference(unequal=0.5)


def test_anything_differs_from_all_zeros():
    assert measure(np.zeros(64, np.float32), np.full(64, 1e-9, np.float32)).overall > 1


def test_a_value_that_cancels_is_held_to_its_usual_size():
    assert measure(np.array([1e-6]), np.array([2e-6]), usual=1.0).local == pytest.approx(1e-6)


@pytest.mark.parametrize("actual", [np.ones((1, 3), np.float32), np.ones(3, np.float16)])
def test_shapes_and_types_never_broadcast(actual):
    with pytest.raises(MismatchError, match=r"not float32\[3\]"):
        measure(np.ones(3, np.float32), actual)


def test_sequences_and_maps_are_taken_apart():
    flat = tensors({"p": [{"cat": 0.25, "dog": 0.75}], "absent": None})
    assert {name: value.tolist() for name, value in flat.items()} == {
        "p[0].keys": ["cat", "dog"],
        "p[0].values": [0.25, 0.75],
    }
