"""Convolutions, the norms between them, and layouts."""

from dataclasses import replace

import numpy as np

from tests.fusions.drafts import cuda_only
from tests.fusions.spellings.activations import swish

CHANNELS = 8
IMAGE = ("batch", CHANNELS, "height", "width")


def _conv(g, x, same_size=True, rank=2):
    kernel, group = g.pick(1, 3), g.pick(1, 1, 2, CHANNELS)
    options = g.pick({"pads": [kernel // 2] * 2 * rank}, {"auto_pad": "SAME_UPPER"})
    if not same_size:
        options = g.pick(
            options | {"strides": [2] * rank},
            {"pads": [2] * 2 * rank, "dilations": [2] * rank},
            {"pads": [1] * rank + [2] * rank, "strides": [2] * rank},
            {"auto_pad": "SAME_LOWER", "strides": [2] * rank},
        )
    filters = g.weight(CHANNELS, CHANNELS // group, *[kernel] * rank, spread=(group / CHANNELS / kernel**rank) ** 0.5)
    return g.Conv(x, filters, *[g.weight(CHANNELS)] * g.maybe(), group=group, **options)


def conv_batch_norm(g):
    rank = g.pick(1, 2, 2)
    y = _conv(g, g.input(*IMAGE[: 2 + rank]), g.maybe(), rank)
    if g.flawed():
        g.also.append(y)
    vectors = [g.weight(CHANNELS, mean=1), g.weight(CHANNELS), g.weight(CHANNELS)]
    if g.flawed():
        vectors[g.pick(0, 1, 2)] = g.input(CHANNELS)
    variance = g.constant(g.rng.uniform(0.1, 2, CHANNELS))
    g.expect("BatchNormalization", batch_norm=1)
    return g.BatchNormalization(g.Relu(y) if g.flawed() else y, *vectors, variance, **g.pick({}, {"epsilon": 0.1}))


def batch_norm_without_a_convolution(g):
    x, after_product = g.input("batch", "length", CHANNELS), g.maybe() or not g.on_cuda
    if after_product:
        y = g.linear(x, CHANNELS, CHANNELS)
        g.also += [y] * g.flawed()
        y = g.Reshape(y, g.unless([-1, CHANNELS], [-1, CHANNELS, 1]))
    else:
        y = g.Relu(_conv(g, g.input(*IMAGE)))
    vectors = [g.weight(CHANNELS, mean=1), g.weight(CHANNELS), g.weight(CHANNELS)]
    y = g.BatchNormalization(g.Abs(y) if g.flawed() else y, *vectors, g.constant(g.rng.uniform(0.1, 2, CHANNELS)))
    g.expect("BatchNormalization", batch_norm=1)
    return y if after_product else _conv(g, y)


def conv_scale(g):
    y = _conv(g, g.input("batch", CHANNELS, CHANNELS, CHANNELS))
    for _ in range(g.pick(1, 2)):
        dims = g.unless(g.pick((), (CHANNELS, 1, 1), (1, CHANNELS, 1, 1)), (CHANNELS,), (CHANNELS, 1), (1,) * 5)
        y = g.pick(g.product, g.total, lambda a, b: a / b)(y, g.weight(*dims, mean=2, spread=0.2))
    g.expect("Mul Div Add", fold_scale=1)
    return y


def conv_pad(g):
    before, after = ([0, 0, *g.random.choices([1, 2], k=2)] for _ in range(2))
    pads = np.array(g.unless(before, [1, 0, 1, 1], [0, 0, -1, 2]) + after)
    fill = [g.constant(g.unless(0.0, 1.0))] * g.maybe()
    x = g.Pad(g.input("batch", CHANNELS, 4, "width"), pads, *fill, **g.unless({}, {"mode": "edge"}))
    options = g.unless(g.pick({}, {"pads": [1, 0, 0, 1]}, {"auto_pad": "VALID"}), {"auto_pad": "SAME_UPPER"})
    g.expect("Pad", conv_pad=1)
    return g.Conv(x, g.weight(4, CHANNELS, 3, 3, spread=0.1), strides=[g.pick(1, 2)] * 2, **options)


def winograd(g):
    g.recipe, g.dtype = replace(g.recipe, provider="cpu", precision="fp32", variant="lean"), np.dtype(np.float32)
    g.sizes = [sizes | {"height": 2 * sizes["height"] + 1, "width": sizes["width"] + 6} for sizes in g.sizes]
    inputs, outputs = g.pick(128, 130), g.pick(128, 136)
    x = g.input("batch", inputs, "height", "width")
    if g.maybe(0.3):
        x = g.MaxPool(x, kernel_shape=[1, 2], strides=[1, 2], pads=[0, 1, 0, 1], ceil_mode=g.unless(0, 1))
    options = g.pick({}, {"pads": [1] * 4}, {"pads": [2, 0, 1, 3]}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"})
    options = g.unless(options, {"strides": [1, 2]}, {"dilations": [2, 1]}, {"group": 2})
    filters = g.weight(outputs, inputs // options.get("group", 1), *g.unless((3, 3), (3, 1)), spread=0.03)
    g.expect(winograd=int(not g.static))  # a fixed image may be too small
    return g.Relu(g.Conv(x, filters, *[g.weight(outputs)] * g.maybe(), **options))


def _between_convolutions(g, y):
    if g.flawed():
        return g.spell(
            lambda: g.Softmax(y, axis=1),
            lambda: g.PRelu(y, g.weight(CHANNELS, 1, 1)),
            lambda: y * g.ReduceMean(y, axes=[1]),
            lambda: y + g.Range(0.0, g.Gather(g.Shape(y), 3).to(np.float32), 1.0).to(y.dtype),
            lambda: g.Concat(y, y, axis=g.pick(0, 2, -1)),
            lambda: g.Resize(y, np.zeros(0), g.constant([1, 1, 2, 1], np.float32), mode="linear"),
        )
    return g.spell(
        lambda: g.Relu(y),
        lambda: g.Clip(y, 0.0, 1.0),
        lambda: g.Relu(y) * g.weight(CHANNELS, 1, 1),
        lambda: g.Relu(y) + _conv(g, y),
        lambda: g.Resize(y, np.zeros(0), g.constant([1, 1, 2, 1], np.float32)),
    )


@cuda_only
def channels_last(g):
    y = _between_convolutions(g, g.maybe_read(_conv(g, g.input(*IMAGE), g.maybe())))
    g.expect("Conv", channels_last=2)
    return _conv(g, y, g.maybe())


def _group_norm(g, x):
    groups, epsilon = g.unless(g.pick(1, 2), CHANNELS // 2 + 4), g.pick(1e-5, 1e-2)
    if g.opset >= 21 and g.maybe():
        y = g.GroupNormalization(x, g.weight(CHANNELS, mean=1), g.weight(CHANNELS), num_groups=groups, epsilon=epsilon)
    else:
        inner = g.pick((np.ones(groups), np.zeros(groups)), (g.weight(groups, mean=1), g.weight(groups)))
        y = g.InstanceNormalization(g.Reshape(x, g.unless([0, groups, -1], [1, groups, -1])), *inner, epsilon=epsilon)
        y = g.Reshape(y, g.Shape(x))
        y = g.product(y, g.weight(*g.unless((CHANNELS, 1, 1), (1,), (1, 1, 1, 1)), mean=1))
        y = g.total(y, g.weight(CHANNELS, 1, 1))
    return swish(g, g.maybe_read(y), g.unless(1.0, 1.702)) if g.maybe() else y


@cuda_only
def group_norm(g):
    x = g.input(*IMAGE)
    g.expect("InstanceNormalization GroupNormalization", group_norm=1)
    return _group_norm(g, _conv(g, x) if g.maybe() else x)


@cuda_only
def skip_group_norm(g):
    x = g.input(*IMAGE)
    if g.maybe():
        skip = _conv(g, x)
    else:
        row = g.Gemm(g.input(g.unless("batch", 1), 4), g.matrix(4, CHANNELS), g.weight(CHANNELS))
        skip = row.unsqueeze(2, 3) if g.maybe() else row.unsqueeze(-1).unsqueeze(-1)
    total = g.total(g.maybe_read(_conv(g, x)), skip)
    y = _conv(g, _group_norm(g, total))
    g.expect("InstanceNormalization GroupNormalization GroupNorm", skip_group_norm=1)
    return y + total if g.maybe() else y


def transpose(g):
    rank = g.pick(2, 3, 4, 5)
    square = g.maybe()
    dims = [3] * rank if square else g.random.sample(["batch", "length", 1, 3, 2], rank)
    x, perm = g.Tanh(g.input(*dims)), g.random.sample(range(rank), rank)
    y = g.maybe_read(x.permute(*perm))
    if g.flawed():
        y = g.spell(lambda: g.Softmax(y, axis=-1), lambda: g.CumSum(y.to(np.float32), np.array(0)).to(x.dtype))
    for _ in range(g.pick(0, 1, 2)):
        last = dims[perm[-1]]
        y = g.spell(
            lambda y=y: y.to(np.float64).to(x.dtype),
            lambda y=y: g.Abs(y),
            lambda y=y: y * 0.5,
            lambda y=y: y + g.input(*dims).permute(*perm),
            lambda y=y: g.Where(g.Less(y, 0.1), y, 1.0 - y) if g.recipe.precision == "fp32" else -y,
            isinstance(last, int) and (lambda y=y, last=last: y + g.weight(last)),
        )
    if g.maybe(0.2):
        y = g.Concat(y, -y, axis=g.random.randrange(-rank, rank))
    g.expect("Transpose")
    return g.Neg(y.permute(*g.unless(np.argsort(perm), perm, g.random.sample(range(rank), rank))))


def layout_chain(g):
    """Reshapes and Transposes at random. However they combine, each element must end up where it did."""
    y, primes = g.Tanh(g.input("batch", 24)), [2, 2, 2, 3]
    for _ in range(g.pick(2, 3, 4)):
        g.random.shuffle(primes)
        cuts = sorted(g.random.choices(range(5), k=g.pick(1, 2, 3)))
        dims = [int(np.prod(primes[a:b])) for a, b in zip([0, *cuts], [*cuts, 4], strict=True)]
        dims.insert(g.random.randint(0, len(dims)), -1)
        y = g.Reshape(g.Abs(y) if g.flawed() else y, dims).permute(*g.random.sample(range(len(dims)), len(dims)))
    return y


FAMILIES = [conv_batch_norm, conv_scale, conv_pad, winograd, channels_last, group_norm, skip_group_norm]
FAMILIES += [batch_norm_without_a_convolution, transpose, layout_chain]
