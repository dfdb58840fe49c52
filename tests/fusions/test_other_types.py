"""Sequences, maps, optionals and strings keep their meaning, and random operators stay random."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusions
from tests.fusions.graphs import all_nodes
from tests.fusions.models import save
from tests.fusions.running import interface, runner

RECIPES = [fusions.recipes(*target)[0] for target in (("cpu", "fp32"), ("cpu", "int8"), ("cuda", "fp16"))]
every_precision = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.precision)
RNG = np.random.default_rng(0)
W, X, LONGER = (RNG.normal(0, 0.5, shape).astype(np.float32) for shape in ((4, 4), (2, 4), (3, 4)))
WORDS = np.array(["cat", "犬", ""], object)

CASES = {  # opset, graph, feeds
    "sequence_in": (
        17,
        "g (seq(float[n, 4]) x) => (float[?, 4] y) { all = ConcatFromSequence<axis = 0>(x)  y = MatMul(all, w) }",
        [{"x": [X]}, {"x": [X, LONGER]}],
    ),
    "pieces_of_unequal_length": (
        17,
        """g (seq(float[n, 4]) x) => (float[?, 4] y, int64[2] size) <int64 zero = {0}, int64 one = {1}> {
            a = SequenceAt(x, zero)  b = SequenceAt(x, one)  y = MatMul(a, w)  size = Shape(b) }""",
        [{"x": [X, LONGER]}],
    ),
    "sequence_passed_through": (
        17,
        "g (seq(float[n, 4]) x) => (seq(float[n, 4]) y, seq(float[n, 4]) z) { y = Identity(x)  z = Identity(y) }",
        [{"x": [X, LONGER]}],
    ),
    "sequence_map": (
        17,
        """g (seq(float[n, 4]) x) => (seq(float[n, 4]) y) { y = SequenceMap(x) <body = each (float[n, 4] a) =>
            (float[n, 4] b) { h = MatMul(a, w)  s = Sigmoid(h)  b = Mul(h, s) }> }""",
        [{"x": [X, LONGER]}],
    ),
    "sequence_grown_by_a_loop": (
        13,
        """g (seq(float[n, 4]) x, float[m, 4] a) => (seq(float[?, 4]) y) <int64 two = {2}> {
            h = MatMul(a, w)
            y = Loop(two, , x) <body = step (int64 i, bool go, seq(float[?, 4]) s) => (bool on, seq(float[?, 4]) t) {
                on = Identity(go)  t = SequenceInsert(s, h) }> }""",
        [{"x": [X], "a": LONGER}],
    ),
    "equal_sequences_before_identity_takes_one": (
        11,
        """g (float[n, 4] x) => (seq(float[n, 4]) y, seq(float[n, 4]) z) {
            h = MatMul(x, w)  y = SequenceConstruct(h)  z = SequenceConstruct(h) }""",
        [{"x": X}],
    ),
    "optional_in": (
        18,
        """g (optional(float[n, 4]) extra, float[n, 4] x) => (float[n, 4] y) {
            h = MatMul(x, w)  given = OptionalHasElement(extra)
            y = If(given) <then_branch = t () => (float[n, 4] a) { e = OptionalGetElement(extra)  a = Add(h, e) },
                           else_branch = f () => (float[n, 4] b) { b = Neg(h) }> }""",
        [{"x": X, "extra": X}, {"x": X}, {"x": X[:1], "extra": LONGER}],
    ),
    "optional_out": (
        15,
        """g (float[n, 4] x) => (optional(float[n, 4]) y, optional(float[n, 4]) z) {
            h = MatMul(x, w)  y = Optional(h)  z = Optional(h) }""",
        [{"x": X}],
    ),
    "map_in": (
        13,
        """g (map(string, float) x) => (float[1, 4] y) {
            row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b", "c", "d"]>(x)  y = MatMul(row, w) }""",
        [{"x": {"a": 1.0, "d": 0.5}}],
    ),
    "map_out_twice": (
        13,
        """g (float[n, 4] x) => (seq(map(int64, float)) y, seq(map(int64, float)) y) {
            h = MatMul(x, w)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3, 4]>(h) }""",
        [{"x": X}],
    ),
    "strings": (
        20,
        """g (string[n] x) => (string[n] y, bool[n] same, float[n, 4] row) <string[1] cat = {"cat"}> {
            end = Constant<value_strings = ["!"]>()  y = StringConcat(x, end)  same = Equal(x, cat)
            id = ai.onnx.ml.LabelEncoder<keys_strings = ["cat", "犬"], values_int64s = [1, 2], default_int64 = 0>(x)
            found = Gather(w, id)  row = MatMul(found, w) }""",
        [{"x": WORDS}],
    ),
    "strings_that_are_numbers": (
        17,
        """g (string[n, 4] x) => (float[n, 4] y, string[1] label) <string[2] labels = {"a", "b"}, int64[1] i = {1}> {
            numbers = Cast<to = 1>(x)  y = MatMul(numbers, w)  label = Gather(labels, i) }""",
        [{"x": np.array([["0.5", "1", "-1", "0"]], object)}],
    ),
}


def parse(opset, graph):
    opsets = f'["": {opset}, "ai.onnx.ml": 2]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}> {graph}")
    model.graph.initializer.append(numpy_helper.from_array(W, "w"))
    return model


def build(model, recipe, folder):
    report = fusions.build(save(model, folder / "source.onnx"), folder / "result.onnx", recipe)
    result = onnx.load(folder / "result.onnx")
    assert not report.faults and interface(result) == interface(model)
    return result


def assert_same(got, wanted, tolerance):
    assert type(got) is type(wanted)
    if isinstance(wanted, list):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(wanted, dict):
        assert got == pytest.approx(wanted, abs=tolerance)
    elif wanted.dtype.kind == "f":
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


@every_precision
@pytest.mark.parametrize("name", CASES)
def test_a_model_with_other_types_keeps_its_meaning(name, recipe, tmp_path):
    opset, graph, feeds = CASES[name]
    model = parse(opset, graph)
    result = build(model, recipe, tmp_path)
    for feed in feeds:
        assert_same(runner(result)(feed), runner(model)(feed), 1e-5 if recipe.precision == "fp32" else 0.05)


DRAWS = {
    "RandomNormal": "RandomNormal<shape = [64, 4]{seed}>()",
    "RandomUniform": "RandomUniform<shape = [64, 4]{seed}>()",
    "RandomNormalLike": "RandomNormalLike<dtype = 1{seed}>(fixed)",
    "RandomUniformLike": "RandomUniformLike<dtype = 1{seed}>(layer)",
    "Bernoulli": "Bernoulli<dtype = 1{seed}>(fixed)",
    "Multinomial": "Multinomial<sample_size = 4{seed}>(fixed)",
    "Dropout": "Dropout(fixed, half, yes)",
}
PLACES = {
    "graph": "{name} = {draw}",
    "branch": """{name} = If(yes) <then_branch = t () => ({name}1) {{ {name}1 = {draw} }},
                                   else_branch = f () => ({name}2) {{ {name}2 = {draw} }}>""",
}


def two_draws(operator, place, seed=""):
    """Both have the same inputs, which are constants wherever the operator allows."""
    draws = " ".join(PLACES[place].format(name=name, draw=DRAWS[operator].format(seed=seed)) for name in "ab")
    return parse(
        17,
        f"""g (float[64, 4] x) => (float[64, 4] y, float[64, 4] z)
            <int64[2] size = {{64, 4}}, float half = {{0.5}}, bool yes = {{1}}> {{
            fixed = Expand(half, size)  layer = MatMul(x, w)  {draws}
            first = Cast<to = 1>(a)  second = Cast<to = 1>(b)  y = Sub(first, second)  z = Add(layer, first) }}""",
    )


@every_precision
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("operator", DRAWS)
def test_random_operators_are_neither_folded_nor_merged(operator, place, recipe, tmp_path):
    result = build(two_draws(operator, place), recipe, tmp_path)
    assert [node.op_type for node in all_nodes(result.graph)].count(operator) == 2
    run, feed = runner(result), {"x": np.zeros((64, 4), np.float32)}
    (difference, first), (_, again) = run(feed), run(feed)
    assert difference.any() and not np.array_equal(first, again)


@every_precision
@pytest.mark.parametrize("operator", list(DRAWS)[:-1])
def test_a_seed_gives_the_draws_that_it_gave(operator, recipe, tmp_path):
    model, feed = two_draws(operator, "graph", ", seed = 7.0"), {"x": np.zeros((64, 4), np.float32)}
    assert_same(runner(build(model, recipe, tmp_path))(feed), runner(model)(feed), 5e-3)
