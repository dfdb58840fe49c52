"""Builds are right on NaN, infinities, no-data fills and every usual additive mask."""

import numpy as np
import onnx
import pytest

import fusions
from fusions import Recipe
from tests.fusions.graphs import Graph
from tests.fusions.models import decoder, encoder, layer_norm, save
from tests.fusions.running import RUN_ERRORS, assert_close, runner

WIDTH, LENGTH = 32, 16
LOWEST = float(np.finfo(np.float32).min)
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 0.16}
CUDA_RECIPES = [pytest.param(Recipe("cuda", precision), marks=pytest.mark.gpu) for precision in TOLERANCES]
for_each_recipe = pytest.mark.parametrize(
    "recipe",
    [Recipe(), Recipe(variant="lean"), *CUDA_RECIPES],
    ids=lambda recipe: f"{recipe.provider}-{recipe.precision}-{recipe.variant}",
)


def build_runners(model, recipe, directory):
    """Return the report, and functions that run the source and the build."""
    source, result = save(model, directory / "source.onnx"), directory / "result.onnx"
    report = fusions.build(source, result, recipe)
    assert not report.faults
    return report, runner(source), runner(result, recipe.provider)


def add_attention(g, x, mask_scores, memory=None, has_nan_guard=False):
    def project(tokens):
        return tokens @ g.matrix(WIDTH, WIDTH) + g.weight(WIDTH, spread=0.1)

    sources = (x, memory or x, memory or x)
    query, key, value = (g.Reshape(project(tokens), [0, 0, 4, 8]).permute(0, 2, 1, 3) for tokens in sources)
    weights = g.Softmax(mask_scores(query @ key.permute(0, 1, 3, 2) * 8**-0.5), axis=-1)
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if has_nan_guard else weights
    return project(g.Reshape((weights @ value).permute(0, 2, 1, 3), [0, 0, WIDTH]))


def add_inputs(g):
    return g.input("batch", "length", WIDTH), g.input("batch", "length", name="mask", dtype=bool)


def create_feed(mask, fill=None):
    x = np.random.default_rng(1).standard_normal((*mask.shape, WIDTH)).astype(np.float32)
    if fill is not None:
        x[mask == 0] = fill
    return {"x": x, "mask": mask}


def create_mask(*lengths):
    return np.arange(LENGTH) < np.array(lengths)[:, None]


@for_each_recipe
@pytest.mark.parametrize("overwrites_by_query", [False, True])
def test_caller_bias_with_overwriting_mask_matches_source(recipe, overwrites_by_query, tmp_path):
    g = Graph()
    x, mask = add_inputs(g)
    bias, visible = g.input("batch", 1, "length", "length", name="bias"), mask.unsqueeze(1, 2)
    if overwrites_by_query:
        visible = g.And(visible, np.tri(LENGTH, k=2, dtype=bool))
    model = g.model(add_attention(g, x, lambda scores: g.Where(visible, scores + bias, -1e9)))
    report, run_source, run_build = build_runners(model, recipe, tmp_path)
    assert report.counts["attention"] == (not overwrites_by_query)
    for fill in (-1e4, -1e9, -1e12, LOWEST, -np.inf):
        for diagonal, key_mask in ((1, create_mask(10)[:, ::-1].copy()), (0, create_mask(10))):
            causal_bias = np.triu(np.full((LENGTH, LENGTH), fill, np.float32), diagonal)[None, None]
            feed = create_feed(key_mask) | {"bias": causal_bias}
            tolerance = max(TOLERANCES[recipe.precision], 4e-3 * (fill == -1e4))  # the source's own rounding
            assert_close(run_build(feed)[0], run_source(feed)[0], tolerance, f"fill {fill}")


MASK_STYLES = {
    "overwrite": (lambda g, visible, scores: g.Where(visible, scores, -1e9), (-9999, 65535, 1e20, 9.96921e36)),
    "add": (lambda g, visible, scores: scores + g.Where(visible, 0.0, LOWEST), (-9999, 65535, 1e15)),
    "guarded": (lambda g, visible, scores: scores + g.Where(visible, 0.0, -np.inf), (65535, 1e20, 9.96921e36)),
}


@for_each_recipe
@pytest.mark.parametrize("style", MASK_STYLES)
@pytest.mark.parametrize("is_causal", [False, True])
def test_no_data_fill_behind_mask_does_not_change_pooled_output(recipe, style, is_causal, tmp_path):
    g, (mask_scores, fills) = Graph(), MASK_STYLES[style]
    x, mask = add_inputs(g)
    visible = mask.unsqueeze(1, 2)
    if is_causal:
        positions = g.Range(0, g.Gather(g.Shape(x), 1), 1)
        visible = g.And(visible, g.LessOrEqual(positions, positions.unsqueeze(1)))
    for _ in range(2):
        x = add_attention(g, x, lambda scores: mask_scores(g, visible, scores), has_nan_guard=style == "guarded")
    model = g.model(g.ReduceSum(x * mask.unsqueeze(2).to(np.float32), axes=[1]))
    report, run_source, run_build = build_runners(model, recipe, tmp_path)
    assert report.counts["attention"] == (0 if is_causal and style == "overwrite" else 2)
    (expected,) = run_source(create_feed(create_mask(10, LENGTH)))
    for fill in fills:
        feed = create_feed(create_mask(10, LENGTH), fill)
        assert_close(run_source(feed)[0], expected, 1e-6)
        assert_close(run_build(feed)[0], expected, TOLERANCES[recipe.precision], f"fill {fill}")


@for_each_recipe
@pytest.mark.parametrize("has_norm", [False, True])
def test_no_data_fill_in_later_token_does_not_change_earlier_outputs(recipe, has_norm, tmp_path):
    g = Graph()
    x = g.input("batch", "length", WIDTH)
    positions = g.Range(0, g.Gather(g.Shape(x), 1), 1)
    causal = g.LessOrEqual(positions, positions.unsqueeze(1))
    x = g.LayerNormalization(x, g.weight(WIDTH)) if has_norm else x
    model = g.model(add_attention(g, x, lambda scores: g.Where(causal, scores, -1e9)))
    report, run_source, run_build = build_runners(model, recipe, tmp_path)
    assert report.counts["attention"] == has_norm
    for fill in (65535, 1e20, 9.96921e36):
        feed = {"x": create_feed(create_mask(10), fill)["x"]}
        expected = run_source(feed)[0][:, :10]
        assert np.isfinite(expected).all()
        assert_close(run_build(feed)[0][:, :10], expected, TOLERANCES[recipe.precision], f"fill {fill}")


@for_each_recipe
@pytest.mark.parametrize("is_causal", [False, True])
def test_nan_key_with_overwritten_score_is_ignored(recipe, is_causal, tmp_path):
    g = Graph()
    query, key, value = (g.input(1, 2, LENGTH, 8, name=name) for name in "qkv")
    mask = g.input(1, LENGTH, name="mask", dtype=bool, make=lambda *_: create_mask(10))
    visible = g.constant(np.tri(LENGTH, dtype=bool)) if is_causal else mask.unsqueeze(1, 2)
    model = g.model(g.Softmax(g.Where(visible, query @ key.permute(0, 1, 3, 2), -np.inf), axis=-1) @ value)
    _, run_source, run_build = build_runners(model, recipe, tmp_path)
    feed = g.feeds()[0]
    feed["k"][:, :, 10:] = np.nan
    expected = run_source(feed)[0][:, :, :10]
    assert np.isfinite(expected).all()
    assert_close(run_build(feed)[0][:, :, :10], expected, TOLERANCES[recipe.precision])


@for_each_recipe
def test_no_data_fill_in_masked_memory_is_ignored(recipe, tmp_path):
    g = Graph()
    memory, mask = add_inputs(g)
    queries = layer_norm(g, g.input("batch", 3, WIDTH, name="queries"), WIDTH)
    bias = g.Where(mask.unsqueeze(1, 2), 0.0, LOWEST)
    model = g.model(add_attention(g, queries, lambda scores: scores + bias, memory))
    report, run_source, run_build = build_runners(model, recipe, tmp_path)
    assert any("attention" in name for name in report.lowered) == (recipe.precision != "fp32")
    for fill in (65535, 1e20):
        feed = create_feed(create_mask(10, LENGTH), fill) | {"queries": g.rng.normal(size=(2, 3, WIDTH)).astype("f")}
        assert_close(run_build(feed)[0], run_source(feed)[0], TOLERANCES[recipe.precision], f"fill {fill}")


@pytest.mark.gpu
@pytest.mark.parametrize(("shared_heads", "variant"), [(4, "default"), (2, "default"), (2, "group_query")])
def test_no_data_fill_in_masked_cache_is_ignored_in_fp16(shared_heads, variant, tmp_path):
    model, feeds = decoder(1, shared_heads=shared_heads, cuts_mask=True, empty_rows="zero")
    report, run_source, run_build = build_runners(model, Recipe("cuda", "fp16", variant=variant), tmp_path)
    assert report.counts["attention" if variant == "default" else "group_query"] == 1
    feed = feeds[0] | {"mask": np.ones_like(feeds[0]["mask"])}
    feed["mask"][1, :2] = 0
    for fill in (65535, 1e20):
        for name in (name for name in feed if name.startswith("past")):
            feed[name][1, :, :2] = fill
        expected = run_source(feed)[0]
        assert np.isfinite(expected).all()
        assert_close(run_build(feed)[0], expected, TOLERANCES["fp16"], f"fill {fill}")


@for_each_recipe
@pytest.mark.parametrize("has_nan_guard", [False, True])
def test_nan_stays_nan_and_stays_in_its_row(recipe, has_nan_guard, tmp_path):
    g = Graph()
    x, mask = add_inputs(g)
    bias = g.Where(mask.unsqueeze(1, 2), 0.0, -np.inf)
    model = g.model(add_attention(g, x, lambda scores: scores + bias, has_nan_guard=has_nan_guard))
    _, run_source, run_build = build_runners(model, recipe, tmp_path)
    feed = create_feed(create_mask(10, 0, LENGTH))
    feed["x"][0, 3, 5] = np.nan
    (expected,), (actual,) = run_source(feed), run_build(feed)
    assert np.isnan(expected).all((1, 2)).tolist() == [True, not has_nan_guard, False]
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert_close(actual, expected, TOLERANCES[recipe.precision])


@pytest.mark.parametrize("has_bias", [False, True])
def test_winograd_keeps_no_data_pixel_inside_its_receptive_field(has_bias, tmp_path):
    g = Graph()
    filters = g.weight(128, 128, 3, 3, spread=0.03)
    model = g.model(g.Conv(g.input("batch", 128, 14, 14), filters, *[g.weight(128)] * has_bias, pads=[1] * 4))
    report, run_source, run_build = build_runners(model, Recipe(variant="lean"), tmp_path)
    assert report.counts["winograd"] == 1
    is_outside = np.ones((2, 128, 14, 14), bool)
    is_outside[0, :, 5:8, 5:8] = False
    x = g.rng.normal(size=is_outside.shape).astype(np.float32)
    assert not np.array_equal(run_build({"x": x})[0], run_source({"x": x})[0])  # ordinary data takes the fast branch
    for fill in (30, 999, -9999, 65535, 1e20, np.inf, np.nan):
        x[0, :, 6, 6] = fill
        (expected,), (actual,) = run_source({"x": x}), run_build({"x": x})
        assert_close(actual, expected, 1e-4, f"fill {fill}", is_outside)
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    assert run_build({"x": x[:0]})[0].shape == (0, 128, 14, 14)


INVALID_MASKS = {
    "left padding": [0, 0, 1, 1, 1],
    "hole": [1, 1, 0, 1, 0],
    "empty row": [0, 0, 0, 0, 0],
    "value 2": [1, 2, 1, 0, 0],
}


@pytest.mark.parametrize("recipe", [Recipe(padding="right"), Recipe(padding="right", variant="lean")])
def test_mask_that_is_not_right_padded_raises_on_cpu(recipe, tmp_path):
    model, feeds = encoder()
    report, run_source, run_build = build_runners(model, recipe, tmp_path)
    assert report.counts["remove_padding"] == 1
    feed = feeds[0]
    assert_close(run_build(feed)[0], run_source(feed)[0], 1e-4, compared=feed["mask"][..., None] == 1)
    for row in INVALID_MASKS.values():
        with pytest.raises(RUN_ERRORS, match="mask_must_be_right_padded"):
            run_build(feed | {"mask": np.array([[1] * 5, row])})


def test_left_padding_under_causal_mask_raises_on_cpu(tmp_path):
    g = Graph()
    x, mask = add_inputs(g)
    positions = g.Range(0, g.Gather(g.Shape(x), 1), 1)
    bias = g.Where(g.And(mask.unsqueeze(1, 2), g.LessOrEqual(positions, positions.unsqueeze(1))), 0.0, LOWEST)
    model = g.model(add_attention(g, x, lambda scores: scores + bias))
    _, run_source, run_build = build_runners(model, Recipe(padding="right"), tmp_path)
    feed = create_feed(create_mask(10), 1e15)
    assert_close(run_build(feed)[0][:, :10], run_source(feed)[0][:, :10], 1e-4)
    with pytest.raises(RUN_ERRORS, match="mask_must_be_right_padded"):
        run_build(create_feed(~create_mask(6)))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_mask_that_is_not_right_padded_is_right_on_cuda(precision, tmp_path):
    model, feeds = encoder()
    _, run_source, run_build = build_runners(model, Recipe("cuda", precision, padding="right"), tmp_path)
    assert "If" not in {node.op_type for node in onnx.load(tmp_path / "result.onnx").graph.node}
    for name, row in INVALID_MASKS.items():
        feed = feeds[0] | {"mask": np.array([[1] * 5, row])}
        assert_close(run_build(feed)[0], run_source(feed)[0], TOLERANCES[precision], name)


@pytest.mark.parametrize("window_size", [None, 3])
def test_nan_in_a_cached_key_reaches_only_the_tokens_whose_window_holds_it(window_size, tmp_path):
    g = Graph()
    x = g.Tanh(g.input("batch", "length", WIDTH))
    past_key, past_value = (g.input("batch", 4, "past", 8, name=name) for name in ("past_key", "past_value"))
    query, key, value = (g.Reshape(x @ g.matrix(WIDTH, WIDTH), [0, 0, 4, 8]).permute(0, 2, 1, 3) for _ in range(3))
    key, value = g.Concat(past_key, key, axis=2), g.Concat(past_value, value, axis=2)
    past_length, total_length = (g.Gather(g.Shape(tensor), 2) for tensor in (past_key, key))
    queries, keys = g.Range(past_length, total_length, 1).unsqueeze(1), g.Range(0, total_length, 1).unsqueeze(0)
    visible = g.LessOrEqual(keys, queries)
    visible = g.And(visible, g.Greater(keys, queries - window_size)) if window_size else visible
    weights = g.Softmax(g.Where(visible, query @ key.permute(0, 1, 3, 2) * 8**-0.5, LOWEST), axis=-1)
    model = g.model(g.Reshape((weights @ value).permute(0, 2, 1, 3), [0, 0, WIDTH]))
    report, run_source, run_build = build_runners(model, Recipe(), tmp_path)
    assert report.counts["attention"] == (window_size is None)
    rng = np.random.default_rng(0)
    feed = {name: rng.standard_normal((1, 4, 5, 8), np.float32) for name in ("past_key", "past_value")}
    feed["x"] = rng.standard_normal((1, 4, WIDTH), np.float32)
    feed["past_key"][:, :, 3] = np.nan
    (expected,), (actual,) = run_source(feed), run_build(feed)
    assert np.isnan(expected).all(2).tolist() == [[True, *[window_size is None] * 3]]
    np.testing.assert_allclose(actual, expected, atol=TOLERANCES["fp32"])
