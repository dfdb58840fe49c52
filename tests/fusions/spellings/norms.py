"""Layer norm and RMS norm, and the sums before them."""

import numpy as np

WIDTH = 16


def _mean(g, x, axes, count):
    axes = g.unless(axes, [-2], [0], [-2, -1])
    return g.spell(
        lambda: g.ReduceMean(x, axes=axes),
        lambda: g.ReduceMean(x, axes=axes),
        lambda: g.ReduceMean(x, axes=axes, keepdims=0).unsqueeze(*axes),
        lambda: g.scaled(g.ReduceSum(x, axes=axes), 1 / g.unless(count, count - 1)),
    )


def _over_root(g, x, statistic):
    epsilon = g.pick(1e-2, 1e-3, 1e-5)
    if g.flawed():
        return g.spell(lambda: x / (g.Sqrt(statistic) + 0.1), lambda: x * g.Sqrt(statistic + epsilon))
    under = g.total(statistic, g.unless(epsilon, np.reshape([0.01, 0.1], (2, 1, 1, 1, 1, 1))))
    return g.spell(
        lambda: x / g.Sqrt(under),
        lambda: x / under**0.5,
        lambda: g.product(x, g.Reciprocal(g.Sqrt(under))),
        lambda: g.product(x, 1.0 / g.Sqrt(under)),
        lambda: g.product(x, under ** g.unless(-0.5, -0.4)),
        lambda: g.product(x, g.Sqrt(g.Reciprocal(under))),
    )


def _affine(g, y, sizes, shift):
    if g.maybe(0.8):
        y = g.product(y, g.weight(*g.unless(sizes, (1,), (2, 1, 1, 1, 1, WIDTH)), mean=1, dtype=y.dtype))
    return g.total(y, g.weight(*g.unless(sizes, (2, 1, 1, 1, 1, WIDTH)), dtype=y.dtype)) if shift else y


def spelled_out(g, x, centred, sizes=(WIDTH,)):
    axes, count = list(range(-len(sizes), 0)), int(np.prod(sizes))
    wide = x.to(np.float32) if x.dtype == np.float16 and g.maybe() else x
    if not centred:
        y = _over_root(g, wide + 1.0 if g.flawed() else wide, _mean(g, g.square(wide), axes, count))
    else:
        mean = g.maybe_read(_mean(g, wide, axes, count))
        deviation = wide + mean if g.flawed() else wide - mean
        variance = g.spell(
            lambda: _mean(g, g.square(deviation), axes, count),
            lambda: _mean(g, g.square(wide - mean), axes, count),
            lambda: _mean(g, g.square(mean - wide), axes, count),
            lambda: g.Relu(_mean(g, g.square(wide), axes, count) - g.square(mean)),
        )
        if g.maybe(0.2):  # TensorFlow's batch_normalization
            inverse = g.Reciprocal(g.Sqrt(variance + 1e-3)) * g.weight(*sizes, mean=1, dtype=wide.dtype)
            y = wide * inverse + (g.weight(*sizes, dtype=wide.dtype) - g.unless(mean, wide) * inverse)
            return y if wide is x else y.to(x.dtype)
        y = _over_root(g, g.unless(deviation, wide), variance)
    return _affine(g, y if wide is x else y.to(x.dtype), sizes, centred and g.maybe(0.8))


def any_norm(g, x, centred, width=WIDTH):
    if g.opset < (17 if centred else 23) or g.maybe():
        return spelled_out(g, x, centred, (width,))
    vectors = [g.weight(*g.unless((width,), (1, width)), mean=1) for _ in range(1 + (centred and g.maybe()))]
    options = g.pick({}, {"epsilon": 1e-2}) | g.unless({}, {"axis": 1})
    return g.op("LayerNormalization" if centred else "RMSNormalization", x, *vectors, **options)


def layer_norm(g):
    lead, sizes = g.pick(("batch", "length"), ("batch",), ("batch", "length", 2)), g.pick((WIDTH,), (3, WIDTH))
    x = g.input(*lead, *sizes)
    g.expect("Sqrt Pow ReduceMean ReduceSum", layer_norm=1)
    return spelled_out(g, x @ g.matrix(WIDTH, WIDTH) if g.maybe() else x, g.maybe(0.6), sizes)


def channel_norm(g):
    x = g.input("batch", 4, "height", "width")
    deviation = x - _mean(g, x, [1], 4)
    y = _over_root(g, deviation, _mean(g, g.square(deviation), [1], 4))
    g.expect("Sqrt Pow ReduceMean ReduceSum", layer_norm=1)
    return y * g.weight(*g.unless((4, 1, 1), (1,), (2, 1, 1, 1, 1)), mean=1) + g.weight(4, 1, 1)


def skip_layer_norm(g):
    lead = g.unless(g.pick(("batch", "length"), ("batch",)), ("batch", 2, "length"))
    x = g.input(*lead, WIDTH) @ g.matrix(WIDTH, WIDTH)
    skips = [lead, (1, "length"), ("length",)] if len(lead) == 2 else [lead]
    skip = g.input(*g.unless(g.pick(*skips), (*lead[:-1], 1), (1,), (1, 1, 1)), WIDTH)
    bias = [g.weight(*g.unless((WIDTH,), (1,), (1, 1, 1, WIDTH)))] if g.maybe() else []
    one_operator = g.maybe(0.3)
    total = x - skip if g.flawed() else g.Sum(x, skip) if one_operator else g.total(x, skip, *bias)
    y = any_norm(g, total, g.maybe(0.6))
    if g.recipe.variant == "lean":
        g.expect(residual_sum=int(not one_operator))
    else:
        g.expect("LayerNormalization RMSNormalization SimplifiedLayerNormalization Sqrt", skip_layer_norm=1)
    return g.spell(lambda: y, lambda: [y, total], lambda: g.linear(y, WIDTH, WIDTH) + total)


def embed_layer_norm(g):
    def ids(rows, *dims):
        dtype = g.pick(np.int64, np.int32)
        return g.input(*dims, name="ids", dtype=dtype, make=lambda rng, shape, _: rng.integers(-rows, rows, shape))

    def table(rows):
        return g.weight(rows, g.unless(WIDTH, 1) if rows != 50 else WIDTH)

    words = g.Gather(table(50), ids(50, "batch", "length"))
    start, step = g.unless(g.pick(0, 2), -8), g.unless(1, 2)
    places = g.spell(
        lambda: g.constant(np.arange(start, start + 12 * step, step)[None]).cut(1, 0, g.size("length")),
        lambda: g.Range(start, g.count("length") * step + start, step),
        lambda: g.Range(start, g.count("length") * step + start, step).unsqueeze(0),
        lambda: ids(32, *g.unless(("batch", "length"), ("batch", 1))),
    )
    addends = [words, g.Gather(table(32), places)]
    if g.maybe():
        zeros = lambda: g.Expand(g.constant([[g.unless(0, 1, -1)]]), g.shape("batch", "length"))  # noqa: E731
        segments = g.spell(zeros, lambda: ids(2, *g.unless(("batch", "length"), (1, "length"), ("batch", 1))))
        addends.append(g.Gather(table(2), segments))
    if g.flawed():
        addends[0] = words * 2.0
    total = g.maybe_read(g.total(*addends))
    g.expect("LayerNormalization Sqrt", embed_layer_norm=1)
    return any_norm(g, total, not g.flawed())


FAMILIES = [layer_norm, channel_norm, skip_layer_norm, embed_layer_norm]
