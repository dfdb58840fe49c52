"""Indices, counts and coordinates with offsets come through a lower precision, and the layers beside them move."""

import numpy as np
import pytest
from onnx import numpy_helper

import fusions
from tests.fusions.graphs import Graph
from tests.fusions.models import save
from tests.fusions.running import runner

ROWS, WIDTH = 8400, 8
LOWER = [fusions.Recipe("cuda", "fp16"), *fusions.recipes("cpu", "fp16"), *fusions.recipes("cpu", "int8")[:1]]
CASES = []


def case(write):
    """`write` takes a layer's result of [rows, 8]: small numbers, and a 3 in the last row."""
    CASES.append(write)
    return write


def places(g, h):
    return g.Range(0, g.Gather(g.Shape(h), 0), 1).unsqueeze(1)


def given(g, *dims, scale=1):
    return g.input(*dims, name="given", make=lambda rng, shape, trial: rng.integers(0, 80, shape) * scale + 1)


@case
def an_index_beside_its_score(g, h):
    return g.Concat(g.ArgMax(h, axis=0).to(np.float32), g.ReduceMax(h, axes=[0]), axis=0)


@case
def an_index_chosen_in_place_of_a_score(g, h):
    return g.Where(g.Less(h, 2.0), h, g.CastLike(places(g, h), h))


@case
def an_offset_in_the_shift_of_a_norm(g, h):
    normed = g.LayerNormalization(h, np.full(WIDTH, 1e-3, np.float32), np.full(WIDTH, 8399, np.float32))
    return g.Transpose(normed)


@case
def a_float_range(g, h):
    return g.Concat(h, g.Range(0.0, float(ROWS), 1.0).unsqueeze(1), axis=1)


@case
def a_count(g, h):
    return g.Concat(h, g.ReduceSum(g.Less(h, 2.0).to(np.float32), axes=[0]), axis=0)


@case
def a_count_by_a_product(g, h):
    return g.Concat(h, (g.Less(h, 2.0).to(np.float32).permute(1, 0) @ np.ones((ROWS, 1))).permute(1, 0), axis=0)


@case
def an_index_by_a_product(g, h):
    return g.Greater(h, 2.0).to(np.float32).permute(1, 0) @ np.arange(ROWS, dtype=np.float32)[:, None]


@case
def a_count_that_overflows(g, h):
    return g.Tanh(g.Relu(h) * 200.0 / (g.ArgMax(h, axis=0) * 10).to(np.float32) * 200.0)


@case
def a_class_times_an_offset(g, h):
    return h + g.Mod(places(g, h), 80).to(np.float32) * 7680.0


@case
def a_flag_times_an_offset(g, h):
    return h + g.Greater(h, 2.0).to(np.float32) * 4096.0


@case
def an_offset_that_is_taken_away_again(g, h):
    offset = places(g, h).to(np.float32)
    return (h + offset - offset) @ g.matrix(WIDTH, WIDTH)


@case
def an_offset_from_the_caller(g, h):
    return h + given(g, ROWS, 1, scale=1000)


@case
def ids_among_the_callers_features(g, h):
    rows = given(g, ROWS, 1 + WIDTH, scale=101)
    return g.Concat(rows.cut(1, 0, 1), h + (rows.cut(1, 1) / 8000.0) @ g.matrix(WIDTH, WIDTH) * 0.1, axis=1)


@case
def ids_that_also_feed_a_layer(g, h):
    ids = given(g, ROWS, WIDTH, scale=101).cut(0, 0, 4)
    return [ids.to(np.int64), -h, g.Tanh(g.Abs(ids @ g.constant(g.rng.uniform(0.1, 1, (WIDTH, 2)))))]


@case
def a_grid_of_anchors(g, h):
    return h + np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH) * 0.5


@case
def a_constant_offset(g, h):
    return g.Relu(h) + 4096.0


@case
def an_offset_in_a_bias(g, h):
    y = g.Conv(g.Relu(h).permute(1, 0).unsqueeze(0), g.weight(2, WIDTH, 1, spread=0.1)) + 4097.0
    return g.Relu(y) + g.Tanh(y - 4097.0)


@case
def an_expected_position(g, h):
    weights = g.Softmax(g.Greater(h, 2.0).to(np.float32) * 50.0, axis=0).permute(1, 0)
    return weights @ places(g, h).to(np.float32) + g.ReduceMax(h)


@case
def a_filled_offset(g, h):
    return h + g.ConstantOfShape(g.Shape(h), value=numpy_helper.from_array(np.float32([8399])))


@case
def a_small_table_of_ids(g, h):
    return g.Gather(g.constant(np.arange(ROWS, dtype=np.float32)[:, None]), g.ArgMax(h, axis=0))


@case
def a_large_table_of_ids(g, h):
    return g.Gather(g.constant(np.arange(ROWS * 9, dtype=np.float32).reshape(ROWS, 9)), g.ArgMax(h, axis=0))


@case
def boxes_through_a_matrix_of_halves(g, h):
    corners = np.array([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    return (h.cut(1, 0, 4) + places(g, h).to(np.float32)) @ corners


@case
def boxes_of_each_class_kept_apart(g, h):
    corner = h.cut(0, 0, 80).cut(1, 0, 2)
    boxes = g.Concat(corner, corner + 10.0, axis=1)
    offset = places(g, boxes).to(np.float32) * (g.ReduceMax(boxes) * 99.0)
    scores = g.constant(np.linspace(1, 0.5, 80)[None, None])
    kept = g.NonMaxSuppression((boxes + offset).unsqueeze(0), scores, np.array([80]), np.array([0.5]))
    return kept.to(np.int64)


@case
def a_large_number_that_becomes_an_integer(g, h):
    return g.Greater((g.ReduceMax(h) * 200.0 * 200.0).to(np.int64), 100_000)


@case
def an_index_out_of_a_branch(g, h):
    (index,) = g.branch(lambda: [g.ArgMax(h, axis=0).to(np.float32)], lambda: [g.ReduceMax(h, axes=[0])])
    index.dtype = g.dtype
    return g.Concat(index, h, axis=0)


@case
def an_offset_carried_by_a_loop(g, h):
    def step(_, going, total):
        return [going, total + h @ g.matrix(WIDTH, WIDTH) * 0.25]

    body = g.body(step, step=(np.int64, []), going=(bool, []), total=(np.float32, None))
    total = g.Loop(g.constant(2), g.constant(True), h + places(g, h).to(np.float32), body=body)
    total.dtype = g.dtype
    return total


@case
def an_index_through_a_sequence(g, h):
    index = g.SequenceAt(g.SequenceConstruct(g.ArgMax(h, axis=0).to(np.float32)), g.constant(0))
    return g.Concat(index, h, axis=0)


def rows(rng, shape, trial):
    data = rng.uniform(0, 0.3, shape)
    data[-1] = 3
    return data


@pytest.mark.parametrize("write", CASES)
def test_whole_numbers_are_not_rounded(write, tmp_path):
    g = Graph()
    layer = g.input(ROWS, WIDTH, make=rows) @ g.constant(np.eye(WIDTH) * 0.9 + 0.0125)
    outputs = write(g, layer)
    model = g.model(*outputs if isinstance(outputs, list) else [outputs])
    source, feed = save(model, tmp_path / "source.onnx"), g.feeds()[0]
    for recipe in LOWER:
        assert layer.name in fusions.build(source, tmp_path / "result.onnx", recipe).lowered
        # The stand-in for a GPU really rounds to fp16, which the CPU provider does not.
        for got, wanted in zip(runner(tmp_path / "result.onnx", "cuda")(feed), runner(source)(feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=0.1, err_msg=str(recipe), strict=True)


@pytest.mark.parametrize("recipe", LOWER[1:3], ids=["fp16", "int8"])
def test_a_mask_of_integers_holds_no_later_layer_back(recipe, tmp_path):
    g, layers = Graph(), []
    y, mask = g.input("batch", WIDTH), g.input("batch", 1, dtype=np.int64).to(np.float32)
    for _ in range(3):
        layers.append(y @ g.matrix(WIDTH, WIDTH))
        y = (y + g.Relu(layers[-1])) * mask
    report = fusions.build(save(g.model(y), tmp_path / "source.onnx"), tmp_path / "result.onnx", recipe)
    # In fp16 the first layer could overflow on a masked row, and infinity times 0 is NaN.
    assert [layer.name in report.lowered for layer in layers] == [recipe.precision != "fp16", True, True]


@pytest.mark.parametrize("recipe", fusions.recipes("cpu", "int8"), ids=lambda recipe: recipe.variant)
@pytest.mark.parametrize("row", [0, 3])
def test_a_nan_in_one_row_spoils_no_other_in_int8(recipe, row, tmp_path):
    g = Graph()
    source = save(g.model(g.input(4, 32) @ g.matrix(32, WIDTH)), tmp_path / "source.onnx")
    assert fusions.build(source, tmp_path / "result.onnx", recipe).lowered
    feed = g.feeds()[0]
    feed["x"][row] = np.nan
    got, wanted = (np.delete(runner(path)(feed)[0], row, 0) for path in (tmp_path / "result.onnx", source))
    np.testing.assert_allclose(got, wanted, atol=0.1)
