"""Axes that share a name may differ, and any axis may be empty."""

import numpy as np
import onnx
import pytest

import fusions
from fusions.passes.safeguards.ties import CHECK
from tests.fusions.graphs import Graph
from tests.fusions.models import decoder, encoder, layer_norm, save
from tests.fusions.running import FP16_TOLERANCE, FP32_TOLERANCE, RUN_ERRORS, assert_close, check, runner
from tests.fusions.traps.parts import attend, heads, scores, tokens

RECIPES = [fusions.Recipe(), fusions.Recipe("cuda"), fusions.Recipe("cuda", "fp16")]
pytestmark = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.provider}-{recipe.precision}")
LOWEST = float(np.finfo(np.float32).min)


def parsed(opset, graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {graph}')


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def built(model, recipe, folder):
    fusions.build(save(model, folder / "source.onnx"), folder / "result.onnx", recipe)
    return runner(folder / "result.onnx", recipe.provider, optimized=True)


def test_a_mean_over_documents_counts_the_documents(recipe):
    model = parsed(
        13,
        """g (float[n, 8] query, float[n, 8] docs) => (float[?, 8] y) <int64[1] zero = {0}> {
            s = Shape(docs)  n = Gather(s, zero)  count = Cast<to = 1>(n)  total = ReduceSum(docs, zero)
            mean = Div(total, count)  like = Shape(query)  y = Expand(mean, like) }""",
    )
    check(model, [{"query": normal(a, 8), "docs": normal(b, 8)} for a, b in ((1, 5), (3, 2), (0, 4))], recipe)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_detector_may_detect_nothing(recipe, opset):
    g = Graph(opset)
    masks, score = g.input("found", "height", "width", name="masks"), g.input("found", name="score")
    kept = g.Compress(masks, g.Greater(score, 0.5), axis=0)
    area = g.Shape(masks).cut(0, 1, 2) * g.Shape(masks).cut(0, 2, 3)
    model = g.model(g.Sigmoid(g.Reshape(kept, g.Concat(g.Shape(kept).cut(0, 0, 1), area, axis=0))))
    check(model, [{"masks": normal(5, 4, 3), "score": np.full(5, s, np.float32)} for s in (0, 1)], recipe)


def two_towers(batches, lengths):
    g, towers = Graph(), []
    for name, *lead in zip(("query", "document"), batches, lengths, strict=True):
        x, mask = g.input(*lead, 16, name=name), g.input(*lead, name=f"{name}_mask", dtype=bool)
        y = attend(g, x, lambda s, mask=mask: g.Where(mask.unsqueeze(1, 2), s, LOWEST))
        towers.append(g.ReduceSum(y, axes=[2], keepdims=0) / g.Shape(x).cut(0, 1, 2).to(np.float32))
    return g.model(*towers)


@pytest.mark.parametrize("shapes", [((1, 3), (4, 9)), ((2, 7), (2, 1)), ((0, 3), (2, 5))])
def test_two_towers_keep_their_own_batches_and_lengths(recipe, shapes, tmp_path):
    """The reference has names of its own, since onnxruntime's plan for its memory would trip over shared ones."""
    feed = {}
    for name, lead in zip(("query", "document"), shapes, strict=True):
        feed |= {name: normal(*lead, 16), f"{name}_mask": normal(*lead) > -1}
    wanted = runner(save(two_towers("ab", "cd"), tmp_path / "reference.onnx"))(feed)
    got = built(two_towers(["batch"] * 2, ["length"] * 2), recipe, tmp_path)(feed)
    assert "Softmax" not in {node.op_type for node in onnx.load(tmp_path / "result.onnx").graph.node}
    for pair in zip(got, wanted, strict=True):
        assert_close(*pair, FP16_TOLERANCE if recipe.precision == "fp16" else FP32_TOLERANCE)


@pytest.mark.parametrize("shapes", [((1, 6), (6, 1)), ((2, 5), (1, 5)), ((2, 5), (2, 1))])
def test_an_axis_of_one_that_meets_its_namesake_is_an_error_that_says_so(recipe, shapes, tmp_path):
    model, _ = encoder(layers=1)
    feed = {name: np.ones(shape, np.int64) for name, shape in zip(("ids", "mask"), shapes, strict=True)}
    with pytest.raises(RUN_ERRORS, match=CHECK):
        built(model, recipe, tmp_path)(feed)


def test_axes_that_only_one_branch_combines_may_differ_in_the_other(recipe):
    g = Graph()
    a, b = (g.input("batch", "length", 16, name=name) for name in "ab")
    (y,) = g.branch(lambda: [layer_norm(g, a + b, 16)], lambda: [g.Expand(g.ReduceSum(a), g.Shape(b))])
    feeds = [
        {"a": normal(2, 3, 16), "b": normal(*lead, 16) + 1, "condition": np.array(taken)}
        for lead, taken in (((2, 3), True), ((4, 5), False), ((1, 0), False))
    ]
    assert check(g.model(y, g.Shape(b)), feeds, recipe).counts["skip_layer_norm"] == 1


def test_one_time_step_serves_a_whole_batch(recipe):
    g = Graph()
    step, x = g.input("batch", name="step"), g.input("batch", 4)
    steps = g.Expand(step, g.Shape(x).cut(0, 0, 1))
    feeds = [{"step": normal(count), "x": normal(3, 4)} for count in (3, 1)]
    check(g.model(x + steps.unsqueeze(1), g.ReduceSum(steps)), feeds, recipe)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_mask_that_is_looked_up_may_be_larger_than_its_tokens(recipe, is_flat):
    g = Graph()
    x, mask = tokens(g), g.input("batch", "length", name="mask", dtype=bool)
    rows, keys = (g.Range(0, g.Gather(g.Shape(x), axis), 1) for axis in (0, 1))
    if is_flat:
        visible = g.Gather(g.Reshape(mask, [-1]), rows.unsqueeze(1, 2, 3) * g.Gather(g.Shape(mask), 1) + keys)
    else:
        visible = g.Gather(g.Gather(mask, rows), keys, axis=1).unsqueeze(1, 2)
    model = g.model(attend(g, x, lambda s: g.Where(visible, s, LOWEST)))
    shapes = [(2, 5), (3, 8), *[(4, 3)] * is_flat]  # there, a short row runs on into the next
    assert check(model, [{"x": normal(2, 5, 16), "mask": normal(*s) > -0.5} for s in shapes], recipe).counts[
        "attention"
    ]


def test_layers_that_cut_one_mask_to_their_caches_share_it_and_refuse_a_shorter_cache(recipe, tmp_path):
    def masks(layers):
        return check(*decoder(layers, cuts_mask=True), recipe).operators_after["Where"]

    assert masks(3) == masks(1)
    model, feeds = decoder(cuts_mask=True)
    feed = next(feed for feed in feeds if feed["past"].shape[2] > 1)
    shorter = feed | {name: feed[name][:, :, 1:] for name in list(feed)[-2:]}
    with pytest.raises(RUN_ERRORS, match=CHECK):
        built(model, recipe, tmp_path)(shorter)


def test_a_concat_takes_its_other_axes_from_an_input_that_is_not_empty(recipe):
    g = Graph()
    joined = g.Concat(g.input("rows", "past", name="past"), g.input("batch", "length"), axis=1)
    feeds = [{"past": normal(*a), "x": normal(*b)} for a, b in (((2, 3), (2, 1)), ((5, 0), (2, 3)), ((5, 2), (2, 0)))]
    check(g.model(g.Shape(joined)), feeds, recipe)


@pytest.mark.parametrize("empty", [{"batch": 0}, {"length": 0}])
@pytest.mark.parametrize("pooled", [False, True])
def test_attention_takes_an_empty_axis(recipe, empty, pooled):
    g = Graph()
    g.sizes = [g.sizes[0], g.sizes[0] | empty]
    y = g.Softmax(scores(g, x := tokens(g)), axis=-1) @ heads(g, x)
    report = check(g.model(g.ReduceSum(y, axes=[2]) + 1.0 if pooled else y), g.feeds(), recipe)
    assert report.counts["attention"] == 1 and "If" not in report.operators_after


@pytest.mark.parametrize("merged", [(0, 1), (1, 2)])
def test_two_axes_may_be_empty_at_once_below_opset_14(recipe, merged):
    g = Graph(11)
    x = tokens(g)
    y = g.Reshape((g.Softmax(scores(g, x), axis=3) @ heads(g, x)).permute(0, 2, 1, 3), [0, 0, 16])
    sizes = [g.Shape(y).cut(0, axis, axis + 1) for axis in range(3)]
    sizes[merged[0] : merged[1] + 1] = [sizes[merged[0]] * sizes[merged[1]]]
    feeds = [{"x": normal(*lead, 16)} for lead in ((2, 3), (0, 0), (0, 3))]
    assert check(g.model(g.Reshape(y, g.Concat(*sizes, axis=0))), feeds, recipe).counts["attention"] == 1


def test_windows_that_attention_folds_into_the_batch_may_have_two_empty_axes_below_opset_14(recipe):
    g = Graph(11)
    q, k, v = (g.input("batch", "windows", 2, "length", 8, name=name) for name in "qkv")
    y = g.Softmax(q @ k.permute(0, 1, 2, 4, 3), axis=4) @ v
    sizes = (2, 3, 4), (0, 0, 4), (0, 3, 0), (2, 0, 0), (0, 0, 0), (2, 0, 4)
    feeds = [dict.fromkeys("qkv", normal(batch, windows, 2, length, 8)) for batch, windows, length in sizes]
    assert check(g.model(y), feeds, recipe).counts["attention"] == 1


@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("result", ["row", "b"])
def test_a_scan_may_read_the_tensor_that_carries_the_check(recipe, result, is_output):
    model = parsed(
        12,
        f"""g (float[n, 3] a, float[n, 3] b) => (float[] rows, float[] sum, float[] copy) {{
            sum = Add(a, b)  copy = Identity({"b" if is_output else "a"})
            rows = Scan(b) <num_scan_inputs = 1, body = f (float[] row) => (float[] y) {{ y = Identity({result}) }}>
        }}""",
    )
    check(model, [{"a": normal(2, 3), "b": normal(2, 3)}], recipe)


def test_a_grouped_cache_takes_no_new_tokens_where_the_inputs_cannot_be_lengthened(recipe):
    g = Graph()
    g.sizes = [g.sizes[0], g.sizes[0] | {"length": 0, "total": 3}]
    x, bias = tokens(g), g.input("batch", 1, "length", "total", name="bias")
    k, v = (g.Concat(g.input("batch", 1, "past", 8), g.Gather(heads(g, x), [0], axis=1), axis=2) for _ in "kv")
    keys, values = (g.Tile(cache, [1, 2, 1, 1]) for cache in (k, v))
    y = g.Softmax(heads(g, x) @ keys.permute(0, 1, 3, 2) + bias, axis=-1) @ values
    model = g.model(y, k, v, *g.branch(lambda: [-x], lambda: [x + 1.0]))
    assert check(model, g.feeds(), recipe).counts["attention"] == 1


def test_attention_over_no_keys_gives_zeros(recipe):
    g = Graph()
    g.sizes = [g.sizes[0], g.sizes[0] | {"memory": 0}]
    x, memory = tokens(g), g.input("batch", "memory", 16)
    visible = g.input("batch", "memory", name="mask", dtype=bool).unsqueeze(1, 2)
    weights = g.Softmax(heads(g, x) @ heads(g, memory).permute(0, 1, 3, 2) + g.Where(visible, 0.0, -np.inf), axis=-1)
    y = g.Where(g.IsNaN(weights), 0.0, weights) @ heads(g, memory)
    assert check(g.model(y), g.feeds(), recipe).counts["attention"] == 1


@pytest.mark.parametrize("opset", [11, 17])
def test_a_computed_zero_in_a_reshape_keeps_the_axis(recipe, opset):
    g = Graph(opset)
    x = tokens(g, 8)
    rows = g.Gemm(g.Reshape(x, [-1, 8]), g.matrix(8, 8), g.weight(8))
    y = g.Reshape(rows, g.Concat(g.Shape(x).cut(0, 0, 2), np.array([-1]), axis=0))
    check(g.model(y, g.Shape(y)), [{"x": normal(*lead, 8)} for lead in ((2, 3), (2, 0))], recipe)


def test_minus_one_beside_a_literal_zero_comes_from_the_other_sizes(recipe):
    g = Graph()
    x = g.input("batch", "height", "width", 8)
    y = g.Reshape(x, g.Concat(np.array([-1]), g.Shape(x).cut(0, 2), axis=0), allowzero=1)
    check(g.model(g.Shape(y)), [{"x": normal(3, side, side, 8)} for side in (2, 0)], recipe)


def test_a_size_of_one_is_divided_before_it_is_multiplied(tmp_path, recipe):
    text = """g (float[1, 8] x, int64[n] d) => (int64[n] y) {
        rows = Shape<end = 1>(x)  columns = Shape<start = 1>(x)  share = Div(rows, d)  y = Mul(share, columns) }"""
    onnx.save(parsed(17, text), tmp_path / "source.onnx")
    fusions.build(tmp_path / "source.onnx", tmp_path / "result.onnx", recipe)
    run = runner(tmp_path / "result.onnx", optimized=True)
    assert run({"x": normal(1, 8), "d": np.array([1, -1, 4, -3])})[0].tolist() == [8, -8, 0, 0]
