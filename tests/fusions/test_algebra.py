"""The readers of meaning, each against plain arithmetic or NumPy, on seeded random cases."""

import math
import operator
import random
from dataclasses import FrozenInstanceError

import numpy as np
import onnx_ir as ir
import pytest

from fusions.algebra.columns import equal_columns
from fusions.algebra.dims import Size, broadcast_dim, divide, floor_divide, least, minimum, nonnegative, shape, size
from fusions.algebra.indices import AtLeastZero, Indices
from fusions.algebra.inference import infer_model
from fusions.algebra.layout import SELECTING, trace
from fusions.algebra.poly import atoms_of, terms_of
from fusions.algebra.terms import Terms
from fusions.algebra.ties import ties_of
from fusions.passes.prepare import prepare
from tests.fusions.graphs import Graph
from tests.fusions.running import runner

A, B = size("a"), size("b")
seeded = pytest.mark.parametrize("rng", range(8), indirect=True)


@pytest.fixture
def rng(request):
    return random.Random(request.param)


def at(formula, numbers):
    """Its value, given that of each unknown by name."""

    def value_of(unknown):
        if not isinstance(unknown, Size) or not unknown.parts:
            return numbers[unknown.name]
        parts = [at(part, numbers) for part in unknown.parts]
        return {"floor": operator.floordiv, "capped": min}[unknown.origin](*parts)

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in terms_of(formula).items())


def polynomial(rng, lowest=-3):
    return sum(rng.randint(lowest, 3) * math.prod(rng.choices([A, B], k=rng.randrange(3))) for _ in range(3))


def points(rng):
    return [{"a": 0, "b": 0}, *({"a": rng.randrange(12), "b": rng.randrange(12)} for _ in range(6))]


def inferred(g, *outputs):
    """The graph, and the values behind its outputs."""
    model = ir.from_proto(g.model(*outputs))
    prepare(model)
    infer_model(model)
    return model.graph, [output.producer().inputs[0] for output in model.graph.outputs]


@seeded
def test_polynomials_add_and_multiply_as_their_values_do(rng):
    for _ in range(20):
        p, q = polynomial(rng), polynomial(rng)
        assert (p + q) * (p - q) == p * p - q * q and hash(p * q) == hash(q * p) and p - p == 0
        for point in points(rng):
            assert at(p * q - p, point) == at(p, point) * at(q, point) - at(p, point)


@seeded
def test_division_is_exact_or_says_that_it_is_not(rng):
    for _ in range(20):
        p, q = polynomial(rng), polynomial(rng, lowest=1) + A
        assert divide(p * q, q) == p and divide(p * q + 1, q) is None


@seeded
def test_floors_and_their_bounds_are_those_of_the_numbers(rng):
    for _ in range(20):
        p, first, added, second = polynomial(rng, lowest=0), rng.randint(1, 5), rng.randint(-3, 3), rng.randint(1, 5)
        formula = floor_divide(floor_divide(p, first) + added, second)
        for point in points(rng):
            assert at(formula, point) == (at(p, point) // first + added) // second >= least(formula)


@seeded
def test_a_minimum_or_a_sign_that_is_claimed_is_right(rng):
    pairs = [(A + 3, 7), (A * B + B, B), *((polynomial(rng), polynomial(rng)) for _ in range(30))]
    assert all(minimum(p, q) is not None for p, q in pairs[:2]) and minimum(A, B) is None
    for p, q in pairs:
        for point in points(rng):
            assert minimum(p, q) is None or at(minimum(p, q), point) == min(at(p, point), at(q, point))
            assert not nonnegative(p) or at(p, point) >= 0


def test_equal_sizes_are_equal_however_they_were_written():
    assert floor_divide(A - 1, 2) + 1 == floor_divide(A + 1, 2)
    assert floor_divide(A * B, A) == B
    assert broadcast_dim(A, B) == broadcast_dim(B, broadcast_dim(A, 1)) not in (A, B)


def test_a_size_cannot_be_changed():
    (unknown,) = atoms_of(A)
    with pytest.raises(FrozenInstanceError):
        unknown.origin = "floor"


@pytest.mark.parametrize(("combine", "tied"), [(operator.add, 1), (lambda x, y: x.graph.Concat(x, y, axis=0), 0)])
def test_namesakes_are_tied_only_where_an_operator_combines_them(combine, tied):
    g = Graph()
    graph, _ = inferred(g, combine(g.input("batch", 4), g.input("batch", 4)))
    assert len(ties_of(graph)) == tied == (shape(graph.inputs[0]) == shape(graph.inputs[1]))


@seeded
def test_inferred_shapes_are_those_of_a_run(rng):
    g = Graph()
    steps = [
        lambda x: x.permute(0, 1, 3, 2),
        lambda x: g.Concat(x, x, axis=rng.choice([0, 2, 3])),
        lambda x: g.Pad(x, np.array([0, 0, rng.randrange(3), 0, 0, 0, 1, rng.randrange(3)])),
        lambda x: g.Conv(x, g.weight(2, 2, 3, 3), pads=[1] * 4, strides=[rng.randint(1, 3), 2]),
        lambda x: g.Tile(x, np.array([1, 1, 2, 1])),
    ]
    results = [g.input("batch", 2, "height", "width")]
    for _ in range(6):
        results.append(rng.choice(steps)(results[-1]))
    _, values = inferred(g, *results[1:])
    run = runner(g.model(*results[1:]))
    for feed in g.feeds():
        lengths = {f"x[{axis}]": length for axis, length in enumerate(feed["x"].shape)}
        assert [tuple(at(dim, lengths) for dim in shape(value)) for value in values] == [y.shape for y in run(feed)]


@seeded
def test_a_view_says_where_each_element_came_from(rng):
    reached_the_input = 0
    for _ in range(10):
        g, places = Graph(), np.arange(2 * 4 * 6).reshape(2, 4, 6)
        y = g.input(*places.shape)
        for _ in range(3):
            move, axis = rng.randrange(4), rng.randrange(3)
            if move == 0:
                y, places = y.permute(*(perm := rng.sample(range(3), 3))), places.transpose(perm)
            elif move == 1:
                dims = (places.shape[0] * places.shape[1], 1, places.shape[2])
                y, places = g.Reshape(y, np.array(dims)), places.reshape(dims)
            elif move == 2 and places.shape[axis] > 1:
                y, places = y.cut(axis, 1, step=2), places.take(range(1, places.shape[axis], 2), axis)
            else:
                y, places = g.Tile(y, times := np.where(np.arange(3) == axis, 2, 1)), np.tile(places, times)
        graph, (value,) = inferred(g, y)
        if (view := trace(value, SELECTING)).root is graph.inputs[0]:
            reached_the_input += 1
            np.testing.assert_array_equal(view.positions(0, 1, 2), places)
    assert reached_the_input >= 5


@seeded
def test_a_formula_gives_the_numbers_that_its_graph_does(rng):
    g = Graph()
    y = x = g.input(5)
    steps = [lambda y: y + x, lambda y: rng.uniform(1, 2) - y, lambda y: y / rng.uniform(1, 2), lambda y: -(y * x)]
    for _ in range(6):
        y = rng.choice(steps)(y)
    graph, (value, beyond) = inferred(g, y := y * x + x, g.Sin(y))
    feed, terms = g.feeds()[0], Terms(graph.inputs[0])
    np.testing.assert_allclose(at(terms.read(value), feed), runner(g.model(y))(feed)[0], rtol=1e-4, atol=1e-5)
    assert terms.read(beyond) is None


@seeded
def test_the_conditions_of_a_band_hold_just_where_it_is_true(rng):
    g = Graph()
    places = g.Range(0, g.Gather(g.Shape(g.input("length")), 0), 1)
    above, below = rng.choice(["Less", "LessOrEqual"]), rng.choice(["Greater", "GreaterOrEqual"])
    queries = places.unsqueeze(1)
    band = g.And(g.op(above, places, queries + rng.randint(0, 2)), g.Not(g.op(below, queries - 3, places)))
    _, (value,) = inferred(g, band)
    indices = Indices(shape(value))
    conditions = indices.conditions(value, indices.index, True)
    assert [type(condition) for condition in conditions] == [AtLeastZero] * 2
    (wanted,) = runner(g.model(band))({"x": np.zeros(7, np.float32)})
    grid = dict(zip(map(repr, indices.index), np.indices(wanted.shape), strict=True))
    np.testing.assert_array_equal(np.all([at(condition.formula, grid) >= 0 for condition in conditions], 0), wanted)


@seeded
def test_columns_share_a_label_just_where_they_are_equal(rng):
    g = Graph()
    angles = g.input("length", 1) * g.weight(4)
    picks = np.array(rng.choices(range(8), k=6))
    table = g.Gather(g.Sin(g.Concat(angles, angles, axis=1)), picks, axis=1)
    labels = equal_columns(inferred(g, table)[1][0])
    np.testing.assert_array_equal(labels[:, None] == labels, picks[:, None] % 4 == picks % 4)
