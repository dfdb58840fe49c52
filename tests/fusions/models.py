"""Whole models for the example tests."""

import numpy as np
import onnx

from tests.fusions.graphs import Graph, padded


def layer_norm(g, x, width):
    deviation = x - g.ReduceMean(x, axes=[-1])
    normal = deviation / g.Sqrt(g.ReduceMean(deviation**2, axes=[-1]) + 1e-12)
    return normal * g.weight(width, mean=1, spread=0.1) + g.weight(width, spread=0.1)


def encoder(layers=2, width=32):
    """A BERT as the TorchScript exporter writes it, and feeds with every kind of padding."""
    g = Graph(14)
    ids = g.input("batch", "length", name="ids", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 50, shape))
    mask = g.input("batch", "length", name="mask", dtype=np.int64, make=padded)
    penalty = (1.0 - mask.unsqueeze(1, 2).to(np.float32)) * float(np.finfo(np.float32).min)
    places = g.constant(np.arange(16)[None]).cut(1, 0, g.Shape(ids).cut(0, 1, 2))
    x = layer_norm(g, g.Gather(g.weight(50, width), ids) + g.Gather(g.weight(16, width), places), width)

    def dense(x, rows=width, columns=width):
        return g.weight(columns, spread=0.1) + x @ g.matrix(rows, columns)

    for _ in range(layers):
        q, k, v = (g.Reshape(dense(x), [0, 0, width // 8, 8]).permute(0, 2, 1, 3) for _ in "qkv")
        context = g.Softmax(q @ k.permute(0, 1, 3, 2) / 8**0.5 + penalty, axis=-1) @ v
        x = layer_norm(g, dense(g.Reshape(context.permute(0, 2, 1, 3), [0, 0, width])) + x, width)
        hidden = dense(x, columns=2 * width)
        x = layer_norm(g, dense(hidden * (g.Erf(hidden / 2**0.5) + 1.0) * 0.5, rows=2 * width) + x, width)
    return g.model(x), g.feeds()


def two_products(width=80):
    """Each weight is large enough to be left on disk while the model is read."""
    g = Graph()
    return g.model(g.Relu(g.input("batch", width) @ g.matrix(width, width)) @ g.matrix(width, width)), g.feeds()


def save(model, path, **options):
    """Leaves the model in memory as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.ModelProto.FromString(model.SerializeToString()), path, **options)
    return path


def point_at(tensor, location, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": location} | entries).items():
        tensor.external_data.add(key=key, value=str(value))


def decoder(layers=2, width=64, heads=4, shared_heads=2, cuts_mask=False, empty_rows="even"):
    """A Llama with a cache and grouped heads. The feeds have every padding, and batches that add several tokens.

    A row with no visible key attends evenly, gives `zero`, or is `impossible`, since the mask is only causal.
    """
    g, size = Graph(18), width // heads
    ids = g.input("batch", "length", name="ids", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 50, shape))
    mask = g.input("batch", "total", name="mask", dtype=np.int64, make=padded)
    places = g.input(
        "batch", "length", name="places", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 9, shape)
    )
    pasts = [g.input("batch", shared_heads, "past", size, name="past") for _ in range(2 * layers)]
    past, length = (g.Gather(g.Shape(x), axis) for x, axis in ((pasts[0], 2), (ids, 1)))
    causal = g.LessOrEqual(g.Range(0, past + length, 1), g.Range(past, past + length, 1).unsqueeze(1))
    visible = causal.unsqueeze(0, 1)
    if empty_rows != "impossible":
        real = mask.to(bool).unsqueeze(1, 2)
        if cuts_mask:  # as transformers writes it
            rows = g.Range(0, g.Gather(g.Shape(ids), 0), 1).unsqueeze(1, 2, 3) * g.Gather(g.Shape(mask), 1)
            real = g.Gather(g.Reshape(mask.to(bool), [-1]), rows + g.Range(0, past + length, 1))
        visible = g.And(causal, real)
    fill = g.constant(-np.inf if empty_rows == "zero" else np.finfo(np.float32).min)
    angles = places.to(np.float32).unsqueeze(1, 3) * g.constant(np.tile(0.5 ** np.arange(size // 2), 2))
    cos, sin = g.Cos(angles), g.Sin(angles)

    def norm(x):
        return x / g.Sqrt(g.ReduceMean(x**2, axes=[-1]) + 1e-6) * g.weight(width, mean=1, spread=0.1)

    def split(x, count):
        return g.Reshape(x @ g.matrix(width, count * size), [0, 0, count, size]).permute(0, 2, 1, 3)

    def rotate(x):
        return x * cos + g.Concat(-x.cut(3, size // 2), x.cut(3, 0, size // 2), axis=3) * sin

    def repeat(x):
        return g.Reshape(g.Tile(x.unsqueeze(2), [1, 1, heads // shared_heads, 1, 1]), [0, heads, -1, size])

    x, presents = g.Gather(g.weight(50, width), ids), []
    for past_keys, past_values in zip(pasts[::2], pasts[1::2], strict=True):
        normal = norm(x)
        k = g.Concat(past_keys, rotate(split(normal, shared_heads)), axis=2)
        v = g.Concat(past_values, split(normal, shared_heads), axis=2)
        own = visible.cut(3, 0, g.Shape(k).cut(0, 2, 3)) if cuts_mask else visible
        scores = rotate(split(normal, heads)) @ repeat(k).permute(0, 1, 3, 2) / size**0.5
        weights = g.Softmax(scores + g.Where(own, g.constant(0.0), fill), axis=-1)
        weights = g.Where(g.IsNaN(weights), 0.0, weights) if empty_rows == "zero" else weights
        context = (weights @ repeat(v)).permute(0, 2, 1, 3)
        x = x + g.Reshape(context, [0, 0, width]) @ g.matrix(width, width)
        normal = norm(x)
        gate = normal @ g.matrix(width, 2 * width)
        x = x + (gate * g.Sigmoid(gate) * (normal @ g.matrix(width, 2 * width))) @ g.matrix(2 * width, width)
        presents += [k, v]
    return g.model(norm(x) @ g.matrix(width, 50), *presents), g.feeds()
