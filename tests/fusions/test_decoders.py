"""A cache with grouped heads, weights of 8 and 4 bits, and bf16."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import fusions
from fusions import Recipe
from fusions.passes.int8.blocks import block_scales, round_blocks
from tests.fusions import provider
from tests.fusions.graphs import Graph
from tests.fusions.models import decoder, encoder, save
from tests.fusions.running import assert_runs_on_cuda, check, has_cuda, interface, runner

MODEL, FEEDS = decoder()
WEIGHTS_ONLY = [Recipe("cpu", "int8", variant="weights_only"), Recipe("cpu", "int4")]
WEIGHTS_ONLY += [pytest.param(Recipe("cuda", name), marks=pytest.mark.gpu) for name in ("int8", "int4")]
BITS = {"int8": 8, "int4": 4}
BF16 = Recipe("cuda", "bf16")
GROUP_QUERY = Recipe("cuda", "fp16", variant="group_query")
weights_only = pytest.mark.parametrize("recipe", WEIGHTS_ONLY, ids=lambda r: f"{r.provider}-{r.precision}")


def built(model, folder, recipe):
    source, result = save(model, folder / "source.onnx"), folder / "result.onnx"
    report = fusions.build(source, result, recipe)
    assert not report.faults and interface(onnx.load(result)) == interface(model)
    return report, result


def worst_error(model, result, feeds, target):
    original, run = runner(model), runner(result, target, optimized=target == "cpu")
    pairs = (pair for feed in feeds for pair in zip(run(feed), original(feed), strict=True))
    return max(np.linalg.norm(got - wanted) / np.linalg.norm(wanted) for got, wanted in pairs)


def with_no_new_tokens(feeds):
    return [*feeds, {x: data if "past" in x else data[:, : 4 * (x == "mask")] for x, data in feeds[2].items()}]


def on_cuda(function, *arguments):
    return function(*arguments) if has_cuda() else provider.on_the_mock(function, *arguments)


@pytest.mark.parametrize(("heads", "shared_heads"), [(4, 2), (8, 2), (4, 1)])
def test_a_cache_is_not_repeated_and_any_padding_and_sizes_stay_right(heads, shared_heads):
    model, feeds = decoder(heads=heads, shared_heads=shared_heads)
    report = check(model, with_no_new_tokens(feeds), Recipe(variant="lean"))
    assert report.counts["grouped_heads"] == 2
    assert report.operators_after["Transpose"] == 4  # one for Q, K and V, and one for the result
    assert report.operators_after["Tile"] == 1  # the mask's, which the layers share


def test_the_default_recipe_keeps_attention_in_one_kernel():
    assert check(MODEL, FEEDS).operators_after["MultiHeadAttention"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "heads", "shared_heads"), [("fp32", 8, 2), ("fp16", 8, 1), ("fp16", 4, 2)])
def test_on_cuda_a_layer_neither_repeats_its_cache_nor_pads(precision, heads, shared_heads, tmp_path):
    """Eight heads in a group make even one token's queries aligned."""
    model, feeds = decoder(3, heads=heads, shared_heads=shared_heads, cuts_mask=True, empty_rows="zero")
    after = check(model, with_no_new_tokens(feeds), Recipe("cuda", precision)).operators_after
    assert after["MultiHeadAttention"] == after["RotaryEmbedding"] == 3 and "Tile" not in after
    result = built(model, tmp_path, Recipe("cuda", precision))[1]
    pads = [node for node in onnx.load(result).graph.node if node.op_type == "Pad" and "/attention" in node.name]
    assert len(pads) == 1  # the mask's
    on_cuda(provider.replay, result, feeds[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("empty_rows", "cuts_mask"), [("zero", True), ("impossible", False)])
def test_group_query_is_right_for_any_padding_and_sizes(empty_rows, cuts_mask, tmp_path):
    model, feeds = decoder(cuts_mask=cuts_mask, empty_rows=empty_rows)
    assert check(model, with_no_new_tokens(feeds), GROUP_QUERY).counts["group_query"] == 2
    result = built(model, tmp_path, GROUP_QUERY)[1]
    for sm in (80, 90):
        on_cuda(provider.replay, result, feeds[0], sm)
    kernels = [node for node in on_cuda(provider.as_loaded, result).graph.node if node.op_type == "GroupQueryAttention"]
    assert [bool(node.input[10]) for node in kernels] == [empty_rows == "zero"] * 2  # with no bias, it reaches flash
    assert not any(node.input[7] for node in kernels)  # onnxruntime has not moved the rotation inside


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.03), ("int8", 0.03), ("int4", 0.35)])
def test_group_query_is_raced_in_each_short_precision(precision, most, tmp_path):
    model, feeds = decoder(cuts_mask=True, empty_rows="zero")
    report, result = built(model, tmp_path, fusions.recipes("cuda", precision)[-1])
    assert report.counts["group_query"] == 2 and worst_error(model, result, feeds, "cuda") < most
    on_cuda(provider.replay, result, feeds[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"empty_rows": "even"}, "hides the later keys"),
        ({}, {"cuts_mask": False}, "hides the later keys"),  # a mask that is broadcast may be shorter than the keys
        ({}, {"heads": 16}, "head sizes"),
        ({}, {"shared_heads": 4}, "grouped heads"),
        ({"precision": "fp32"}, {}, "16-bit"),
        ({"runtime": "1.31"}, {}, "in onnxruntime 1.31"),
    ],
)
def test_group_query_leaves_what_it_would_get_wrong(changes, options, reason, tmp_path):
    model, _ = decoder(1, **{"cuts_mask": True, "empty_rows": "zero"} | options)
    report, _ = built(model, tmp_path, replace(GROUP_QUERY, **changes))
    (declined,) = (entry for entry in report.declined if entry.fusion == "group_query")
    assert reason in declined.reason and report.counts["attention"] == 1


@weights_only
def test_every_product_of_a_decoder_takes_quantized_weights(recipe, tmp_path):
    report, result = built(MODEL, tmp_path, recipe)
    graph = onnx.load(result).graph
    weights = {tensor.name for tensor in graph.initializer if tensor.dims[-1:] != [1]}  # NaN checks have one column
    assert not [node for node in graph.node if node.op_type == "MatMul" and node.input[1] in weights]
    assert len(set(report.lowered)) == len(report.lowered)
    least, most = {"int8": (0.002, 0.03), "int4": (0.05, 0.35)}[recipe.precision]
    assert least < worst_error(MODEL, result, FEEDS, recipe.provider) < most
    if recipe.provider == "cuda":
        assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in graph.initializer}
        assert_runs_on_cuda(tmp_path / "source.onnx", result, FEEDS)
        on_cuda(provider.replay, result, FEEDS[0])


@weights_only
@pytest.mark.parametrize("features", [32, 192, 256, 576])
def test_weights_that_the_bits_can_hold_give_the_exact_product(recipe, features, tmp_path):
    """The first columns and rows are all at the ends of their ranges, where a sum in 16 bits would saturate."""
    g, top = Graph(), 2 ** (BITS[recipe.precision] - 1)
    whole = g.rng.integers(-top, top, (features, 7))
    whole[:, 0], whole[:, 1], whole[::32], whole[:, 2] = -top, top - 1, -top, 0
    matrix = whole * np.array([1, 1, 1, -1, 2, -4, 8]) / 2**12
    model = g.model(g.Gemm(g.input("batch", features), g.constant(matrix.T), g.constant(np.ones(7)), transB=1))
    report, result = built(model, tmp_path, recipe)
    assert report.operators_after["MatMulNBits"] == 1
    x = g.rng.choice(np.float32([-1, 0, 1]), (5, features))
    x[0], x[1] = 1, -1
    for rows in (x, x[:1], x[:0]):
        np.testing.assert_allclose(runner(result, recipe.provider)({"x": rows})[0], rows @ matrix + 1, 2e-3, 2e-4)
    if recipe.provider == "cuda":
        assert_runs_on_cuda(tmp_path / "source.onnx", result, g.feeds())


@weights_only
def test_what_blocks_cannot_hold_stays_in_floats(recipe, tmp_path):
    g, infinite = Graph(), np.full((32, 32), 0.1)
    infinite[3, 3] = np.inf
    uneven = g.input("batch", 40) @ g.matrix(40, 32)
    kept = uneven @ g.matrix(32, 32)
    model = g.model(kept @ g.constant(infinite), kept @ g.matrix(32, 32))
    keeping = replace(recipe, keep_fp32=(kept.name,))
    assert built(model, tmp_path, keeping)[0].operators_after["MatMulNBits"] == 1


@pytest.mark.gpu
def test_the_weights_of_an_fp16_model_are_quantized_too(tmp_path):
    g = Graph(dtype=np.float16)
    model = g.model(g.input("batch", 64) @ g.matrix(64, 16))
    assert 0.002 < worst_error(model, built(model, tmp_path, Recipe("cuda", "int8"))[1], g.feeds(), "cuda") < 0.01


def test_rounding_for_the_inputs_beats_the_nearest_on_others_like_them():
    rng = np.random.default_rng(0)
    seen, unseen = (rng.normal(size=(2, 400, 16)) @ rng.normal(size=(16, 128))).astype(np.float32)
    matrix = rng.normal(size=(128, 24)).astype(np.float32)
    scales = block_scales(matrix, 4, 32)
    nearest, fitted = (round_blocks(matrix, 4, 32, inputs) for inputs in (None, seen))
    assert (fitted.min(), fitted.max()) == (-8, 7)
    nearest, fitted = (np.linalg.norm(unseen @ (whole * scales.repeat(32, 0) - matrix)) for whole in (nearest, fitted))
    assert fitted < nearest / 2


@pytest.mark.gpu
@pytest.mark.parametrize("make", [decoder, encoder])
def test_bf16_is_right_for_any_padding_and_stays_on_the_gpu(make, tmp_path):
    model, feeds = make()
    report, result = built(model, tmp_path, BF16)
    assert 0.002 < worst_error(model, result, feeds, "cuda") < 0.03
    assert "Softmax" not in report.operators_after
    assert not on_cuda(provider.failures, tmp_path / "source.onnx", result, feeds, (80, 90))
    on_cuda(provider.replay, result, feeds[0])


@pytest.mark.gpu
def test_bf16_holds_what_overflows_fp16(tmp_path):
    g = Graph()
    large = g.input("batch", 8) @ g.weight(8, 8) @ g.weight(8, 8, spread=70) @ g.weight(8, 8, spread=70)
    model = g.model(g.Relu(large @ g.weight(8, 8, spread=70)) @ g.weight(8, 8, spread=1e-3))
    assert not worst_error(model, built(model, tmp_path, Recipe("cuda", "fp16"))[1], g.feeds(), "cuda") < 1
    report, result = built(model, tmp_path, BF16)
    assert len(report.lowered) == 6 and worst_error(model, result, g.feeds(), "cuda") < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize(("opset", "moved"), [(12, []), (17, ["matmul"]), (22, ["matmul", "conv"])])
def test_bf16_moves_only_the_nodes_that_have_a_kernel(opset, moved, tmp_path):
    g = Graph(opset)
    model = g.model(g.LeakyRelu(g.Conv(g.input("batch", 4, 6, 8) @ g.matrix(8, 8), g.weight(4, 4, 1, 1))))
    report, result = built(model, tmp_path, Recipe("cuda", "bf16", fusions=()))
    assert report.lowered == moved
    on_cuda(provider.replay, result, g.feeds()[0])


@pytest.mark.parametrize(
    ("recipe", "runtime"),
    [(WEIGHTS_ONLY[0], "1.21"), (BF16, "1.31")],
)
def test_a_runtime_that_lacks_the_kernels_gets_floats(recipe, runtime, tmp_path):
    assert not built(MODEL, tmp_path, replace(recipe, runtime=runtime))[0].lowered


@pytest.mark.parametrize(("runtime", "heads"), [("1.20", 4), ("1.21", 1)])
def test_a_runtime_that_misreads_a_bias_shared_by_the_heads_gets_one_for_each(runtime, heads, tmp_path):
    recipe = Recipe(runtime=runtime)
    check(MODEL, FEEDS, recipe)
    result = onnx.load(built(MODEL, tmp_path, recipe)[1])
    bias = next(node.input[5] for node in result.graph.node if node.op_type == "MultiHeadAttention")
    result.graph.output.add(name=bias)
    assert runner(result)(FEEDS[0])[-1].shape == (2, heads, 5, 8)
