"""x times a gate, and Softmax."""

from math import pi, sqrt

import numpy as np

from tests.fusions.drafts import cuda_only

WIDTH = 8


def _biased(g):
    lead = g.pick(("batch", "length"), ("batch",), ("batch", 2, "length"))
    x = g.input(*lead, WIDTH)
    if g.maybe():
        x = x @ g.matrix(WIDTH, WIDTH)
    if g.flawed():
        return x + g.weight(*g.pick((1,), (2, 1, 1, 1, WIDTH), (1, 1, 1, 1, WIDTH)))
    return g.maybe_read(g.total(x, g.weight(*g.pick((WIDTH,), (1, WIDTH))))) if g.maybe() else x


def _twin(g, x):
    """x, or in a near miss a tensor that could be taken for it."""
    return g.spell(lambda: x + 0.25, lambda: -x, lambda: g.Relu(x)) if g.flawed() else x


def _half_of_one_plus(g, x, gate):
    half, one, x = g.unless(0.5, 0.51, -0.5, 1.0), g.unless(1.0, 1.01, -1.0, 0.0), _twin(g, x)
    return g.spell(
        lambda: g.product(x, half, g.total(gate, one)),
        lambda: g.product(x, g.total(gate, one)) / (1 / half),
        lambda: g.product(x, g.total(g.product(gate, half), half * one)),
        lambda: g.product(g.total(x if one == 1 else x * one, g.product(x, gate)), half),
    )


def erf_gelu(g, x):
    if g.opset >= 20 and g.maybe(0.2):
        return g.Gelu(x, approximate=g.unless("none", "tanh"))
    factor = g.unless(sqrt(0.5), 0.7, 1.0, -sqrt(0.5))
    gate = g.Erf(g.scaled(x, factor)) if g.maybe(0.8) else -g.Erf(g.scaled(-x, factor))
    return _half_of_one_plus(g, x, gate)


def gelu(g):
    y = erf_gelu(g, _biased(g))
    g.expect("Erf")
    return y


def fast_gelu(g):
    x = _biased(g)
    wide = x.to(np.float32) if x.dtype == np.float16 and g.maybe() else x
    outer, cubic, other = g.unless(sqrt(2 / pi), 0.79, 1.0), g.unless(0.044715, 0.05, -0.044715), _twin(g, wide)
    argument = g.spell(
        lambda: g.product(outer, g.total(wide, g.product(cubic, other ** g.unless(3, 2)))),
        lambda: g.product(outer, g.total(wide, g.product(cubic, wide, other, wide))),
        lambda: g.product(outer, wide, g.total(1.0, g.product(cubic, g.square(other)))),
        lambda: g.product(wide, g.total(outer, g.product(outer * cubic, wide, other))),
    )
    if g.maybe(0.15):
        y = g.product(wide, g.Sigmoid(g.product(argument, g.unless(2.0, -2.0, 1.0))))
    else:
        y = _half_of_one_plus(g, wide, g.Tanh(g.maybe_read(argument)))
    g.expect("Tanh Sigmoid", fast_gelu=1)
    return y if wide is x else y.to(x.dtype)


def swish(g, x, alpha=1.0):
    argument = x if alpha == 1 else g.scaled(x, alpha)
    if g.flawed():
        argument = g.spell(lambda: argument + 0.5, lambda: argument * g.weight(1, 1, 1, 1), lambda: argument * x)
    return g.product(_twin(g, x), g.Sigmoid(argument))


def quick_gelu(g):
    g.expect("Sigmoid", quick_gelu=1)
    return swish(g, _biased(g), g.pick(1.0, 1.702, 0.5))


def hard_sigmoid(g):
    x, (slope, offset, top) = _biased(g), g.pick((1.0, 3.0, 6.0), (0.2, 0.5, 1.0), (2.0, 1.0, 4.0))
    x = x * g.weight(WIDTH, spread=4)  # wide enough to reach both limits
    line = g.total(x if slope == 1 else g.scaled(x, slope), g.unless(offset, -offset, 2 * top))
    gate = g.Clip(line, g.unless(0.0, -1.0, 0.5), g.unless(top, top + 1))
    g.expect("Clip", hard_sigmoid=1)
    return g.product(gate, 1 / top, *[_twin(g, x)] * g.maybe())


def _halves(g, x, width):
    half = width // 2
    if g.flawed():
        return g.spell(
            lambda: [x.cut(-1, 0, width, 2), x.cut(-1, 1, width, 2)],
            lambda: [x.cut(-1, 0, half), x.cut(-1, half - 1, width - 1)],
            lambda: [x.cut(-1, half), x.cut(-1, 0, half)],
            lambda: [x.cut(-1, 0, half), x.cut(-1, width, half - 1, -1)],
            lambda: [x.cut(-1, 0, half)] * 2,
        )

    def computed():
        middle = (g.Shape(x).cut(0, -1) + 1) / 2
        return [x.cut(-1, 0, middle * 1), x.cut(-1, middle * 1, middle * 2)]

    return g.spell(
        computed,
        lambda: [x.cut(-1, 0, half), x.cut(-1, half, g.pick(width, 2**63 - 1))],
        lambda: [x.cut(-1, 0, -half), x.cut(-1, -half)],
        lambda: g.Split(x, axis=-1, split=[half, half], outputs=2),
        lambda: g.Split(x, axis=-1, outputs=2, **{"num_outputs": 2} if g.opset >= 18 else {}),
    )


@cuda_only
def bias_split_gelu(g):
    width, lead = g.unless(2560, 64), g.unless(("batch", "length"), ("batch",), ("batch", 1, "length"))
    x = g.maybe_read(g.linear(g.input(*lead, WIDTH), WIDTH, width))
    left, right = _halves(g, x, width)
    g.expect("Erf Gelu", bias_split_gelu=1)
    if g.maybe():  # no value holds the GELU alone
        return g.product(left, right, 0.5, g.total(g.Erf(g.scaled(right, sqrt(0.5))), 1.0))
    return g.product(left, erf_gelu(g, right))


@cuda_only
def gated_mlp(g):
    x = g.input(*g.pick(("batch", "length"), ("batch",)), WIDTH)
    if g.maybe(0.3):
        gate, up = _halves(g, g.linear(x, WIDTH, 32), 32)
    else:
        gate, up = g.linear(x, WIDTH, 16), g.maybe_read(g.linear(_twin(g, x), WIDTH, g.unless(16, 1)))
    g.expect("Sigmoid", gated_mlp=1)
    return g.linear(g.product(swish(g, gate, g.pick(1.0, 1.702)), up), 16, WIDTH)


def softmax(g):
    x, axis = g.input(*g.pick(("batch", "length", WIDTH), (4, 4, 4))), g.pick(2, 2, 0, 1) if g.opset >= 13 else 2
    g.expect("Exp", softmax=1)

    def reduced(operator, y):
        along = g.unless(g.pick(axis, axis - 3), (axis + 1) % 3)
        found = g.spell(
            lambda: g.op(operator, y, axes=[along]),
            lambda: g.op(operator, y, axes=[along], keepdims=0).unsqueeze(along),
        )
        return g.Expand(found, g.Shape(x)) if g.maybe(0.2) else found

    if axis == 2 and g.maybe(0.3):
        flat = g.Flatten(x, axis=g.unless(2, 1))
        return g.Reshape(g.Softmax(flat, axis=g.unless(1, 0)), g.Shape(x))
    powers = g.Exp(x - reduced("ReduceMax", _twin(g, x)) if g.maybe(0.8) else x)
    return g.maybe_read(powers) / reduced(g.unless("ReduceSum", "ReduceMean"), g.Exp(x * 0.5) if g.flawed() else powers)


FAMILIES = [softmax, gelu, fast_gelu, quick_gelu, hard_sigmoid, bias_split_gelu, gated_mlp]
