"""Attention blocks, and the rotary embeddings in them."""

from dataclasses import replace

import numpy as np

from tests.fusions.drafts import cuda_only
from tests.fusions.models import layer_norm
from tests.fusions.spellings.activations import erf_gelu
from tests.fusions.spellings.masks import Masking

MODEL = 16
SWAP = (0, 2, 1, 3)


class Rotation:
    """Rotates [batch, head, length, size] by tables that all the layers share."""

    def __init__(self, g, size, cached=False):
        self.g, self.size, self.interleaved = g, size, g.maybe(0.4)
        self.width = g.pick(size, size, size // 2)
        self.pairwise = g.maybe(0.3)
        frequencies = 100.0 ** -np.linspace(0, 1, self.width // 2)
        if not self.pairwise:
            interleaved = self.interleaved != g.flawed()
            frequencies = np.repeat(frequencies, 2) if interleaved else np.tile(frequencies, 2)
        if g.maybe():
            places = g.input(
                "batch", "length", name="places", dtype=np.int64, make=lambda r, s, _: r.integers(0, 16, s)
            )
        else:
            start = g.count("past") if cached else g.constant(0)
            places = g.Range(start, start + g.count("length"), 1).unsqueeze(0)
        if g.maybe():
            angles = np.arange(16)[:, None] * frequencies
            tables = [g.Gather(g.constant(function(angles)), places) for function in (np.cos, np.sin)]
        else:
            halves = not self.pairwise and not interleaved
            angles = places.to(np.float32).unsqueeze(2) * frequencies[: self.width // 2 if halves else None]
            angles = g.Concat(angles, angles, axis=-1) if halves else angles
            tables = [function(angles).to(g.dtype) for function in (g.Cos, g.Sin)]
        self.cos, self.sin = (table.unsqueeze(1) for table in tables)

    def __call__(self, x):
        g, width, half = self.g, self.width, self.width // 2
        part = x if width == self.size else x.cut(3, 0, width)
        if self.interleaved:
            a, b = part.cut(3, 0, width, 2), part.cut(3, 1, width, 2)
        else:
            a, b = g.spell(
                lambda: (part.cut(3, 0, half), part.cut(-1, half)),
                lambda: g.Split(part, axis=-1, split=[half, half], outputs=2),
            )
        a, b = g.unless((a, b), (b, a), (a, a))
        if self.pairwise:
            first = g.product(a, self.cos) - g.product(b, self.sin)
            y = self._join(first, g.total(g.product(b, self.cos), g.product(a, g.unless(self.sin, self.cos))))
        else:
            turned = self._join(b, -a) if g.flawed() else self._join(-b, a)
            y = g.total(g.product(part, self.cos), g.product(turned, self.sin))
        if width == self.size:
            return y
        return g.Concat(*g.unless((y, x.cut(3, width)), (x.cut(3, width), y), (y, part)), axis=-1)

    def _join(self, a, b):
        if self.interleaved:
            return self.g.Reshape(self.g.Concat(a.unsqueeze(4), b.unsqueeze(4), axis=-1), [0, 0, 0, self.width])
        return self.g.Concat(a, b, axis=-1)


def rotary(g):
    heads, size = g.pick(1, 2, 4), g.pick(8, 16)
    x = g.spell(
        lambda: g.input("batch", heads, "length", size),
        lambda: g.reshape(g.input("batch", "length", heads * size), "batch", "length", heads, size).permute(*SWAP),
    )
    g.expect("Neg" if g.on_cuda else "Neg Sub", rotary=1)  # on CUDA, sizes are subtracted
    return Rotation(g, size)(x)


class Block:
    """What the layers of one model have in common."""

    def __init__(self, g, keys="length", causal=False, merged=False, padded=False, grouped=False):
        self.g, self.keys, self.merged = g, keys, merged
        self.heads, self.size = g.pick(1, 2, 4, 4), g.pick(4, 8, 8, 16)
        self.kv_heads = g.pick(4, 2, 1) if self.heads == 4 else self.heads
        if grouped:
            self.heads, self.kv_heads = g.pick((4, 2), (6, 2), (6, 3), (4, 1))
        self.folded = self.may_decline = False
        self.x = g.input("batch", "length", MODEL)
        self.memory = g.input("batch", "memory", MODEL) if keys == "memory" else None
        self.pasts = [self._past() for _ in range(2 * (keys == "total"))]
        self.masking = Masking(g, keys, causal, padded or g.maybe(0.75))
        self.mask = self.masking.writer()
        # On unbounded data, masked attention stays in float32, and is not fused where a Where varies by query.
        self.is_bounded = bool(g.opset % 3) and (g.recipe.precision != "fp32" or self.masking.overwrites_by_query)
        self.x = g.Tanh(self.x) if self.is_bounded else self.x
        self.rotation = Rotation(g, self.size, keys == "total") if not self.memory and g.maybe(0.4) else None
        self.bias = self._position_bias() if g.maybe(0.25) else None

    def _past(self):
        return self.g.input("batch", self.kv_heads, "past", self.size, name="past")

    def _position_bias(self):
        g = self.g
        keys, queries = (g.Range(0, g.count(name), 1) for name in (self.keys, "length"))
        return g.spell(
            lambda: g.Gather(g.weight(32, self.heads), keys - queries.unsqueeze(1) + 16).permute(2, 0, 1).unsqueeze(0),
            lambda: keys.to(g.dtype) * g.weight(self.heads, 1, 1, spread=0.2),
            lambda: g.input(g.pick(1, "batch"), g.pick(1, self.heads), "length", self.keys, name="bias"),
        )

    def layer(self, x, pasts=()):
        """The result, and the keys and values to cache."""
        g, scale = self.g, self.g.pick(self.size**-0.5, self.size**-0.5, 0.2)
        q, k, v = self._project(x)
        if self.rotation:
            q, k = self.rotation(q), self.rotation(k)
        if pasts:
            k, v = (g.Concat(*g.unless(pair, pair[::-1]), axis=2) for pair in zip(pasts, (k, v), strict=True))
        presents, keys = [k, v], self.keys if pasts or self.memory else "length"
        if pasts and not g.flawed():  # else it is measured on the mask, which only a run shows to be as long
            keys = g.measure(k, 2)
        k, v = self._repeat(k, keys), self._repeat(v, keys)
        place = g.pick("scores", "query", "key", "both")
        q = g.scaled(q, scale if place == "query" else scale**0.5) if place in ("query", "both") else q
        k = g.scaled(k, scale if place == "key" else scale**0.5) if place in ("key", "both") else k
        folded = self.kv_heads != 1 and g.maybe(0.2)
        self.folded |= folded
        scores = self._product(q, k.permute(0, 1, 3, 2), folded, ("length", self.size, keys))
        scores = g.scaled(scores, scale) if place == "scores" else scores
        context = self._product(self._weights(scores), v, folded, ("length", keys, self.size))
        merged = g.reshape(context.permute(*g.unless(SWAP, (0, 2, 3, 1))), "batch", "length", self.heads * self.size)
        return g.linear(merged, self.heads * self.size, MODEL), presents

    def _project(self, x):
        g, size, counts = self.g, self.size, (self.heads, self.kv_heads, self.kv_heads)
        lengths = ("length", *["memory" if self.memory else "length"] * 2)
        packing = "none" if self.memory else g.pick("none", "none", "columns", "first", "last")
        if packing in ("first", "last") and self.heads == self.kv_heads:
            packed = g.linear(x, MODEL, 3 * self.heads * size)
            if packing == "first":
                stacked = g.reshape(packed, "batch", "length", 3, self.heads, size).permute(2, 0, 3, 1, 4)
                return [g.Gather(stacked, index) for index in g.unless((0, 1, 2), (1, 0, 2), (0, 0, -1))]
            per_head = g.reshape(packed, "batch", "length", self.heads, 3 * size).permute(*SWAP)
            return [per_head.cut(3, index * size, (index + 1) * size) for index in range(3)]
        if packing == "none":
            sources = (x, *[self.memory or x] * 2)
            parts = [g.linear(source, MODEL, n * size) for source, n in zip(sources, counts, strict=True)]
        else:
            widths = [count * size for count in counts]
            parts = g.Split(g.linear(x, MODEL, sum(widths)), axis=2, split=widths, outputs=3)
        return [self._split_heads(*each) for each in zip(parts, lengths, counts, strict=True)]

    def _split_heads(self, x, length, heads):
        g = self.g
        if g.flawed():
            return g.spell(
                lambda: g.reshape(x, "batch", heads, length, self.size),
                lambda: g.reshape(x, "batch", length, self.size, heads).permute(0, 3, 1, 2),
            )
        split = g.Reshape(x, [0, 0, heads, self.size]) if g.maybe() else g.reshape(x, "batch", length, heads, self.size)
        return split.permute(*SWAP)

    def _repeat(self, x, keys):
        g, times = self.g, self.heads // self.kv_heads
        if times == 1 or (self.kv_heads == 1 and g.maybe()):
            return x
        if g.flawed():
            return g.Tile(x, [1, times, 1, 1])
        repeated = g.spell(
            lambda: g.Expand(x.unsqueeze(2), g.shape("batch", self.kv_heads, times, keys, self.size)),
            lambda: g.Tile(x.unsqueeze(2), [1, 1, times, 1, 1]),
        )
        return g.reshape(repeated, "batch", self.heads, keys, self.size)

    def _product(self, a, b, folded, sizes):
        """`folded` puts the heads into the batch, as `torch.bmm` needs."""
        if not folded:
            return a @ b
        g, (rows, inner, columns) = self.g, sizes
        y = g.Reshape(a, g.shape(-1, rows, inner)) @ g.Reshape(b, g.shape(-1, inner, columns))
        return g.reshape(y, "batch", self.heads, rows, columns)

    def _weights(self, scores):
        g = self.g
        scores = g.Tanh(scores) * 2.0 if g.flawed() else scores
        scores = self.mask(g.total(scores, self.bias) if self.bias else scores)
        scores = scores * 0.5 if g.flawed() else scores
        wide = scores.to(np.float32) if g.dtype == np.float16 else scores
        weights = self.masking.guard(g.Softmax(wide, axis=g.unless(g.pick(-1, 3), 2, 1)))
        if not self.merged and g.flawed():
            g.also.append(weights)
        weights = weights * g.weight(self.heads, 1, 1, dtype=weights.dtype) if g.flawed() else weights
        return g.Dropout(weights.to(g.dtype)) if g.maybe(0.2) else weights.to(g.dtype)

    def expect(self, layers):
        self.g.expect(rotary=2 * layers * bool(self.rotation))
        masking, has_caller_bias = self.masking, self.bias and self.bias.name in self.g.makers
        has_competing_fills = masking.overwrites_by_query and (masking.adds_after_overwrite or has_caller_bias)
        may_overflow = masking.overwrites_by_query and (not self.is_bounded or (masking.window and self.pasts))
        if may_overflow or (has_competing_fills and masking.fill > np.finfo(np.float32).min):
            self.may_decline = True  # adding that fill would not absorb every score
            return
        # A known gap: heads folded into the batch, with a mask that is not shown to be as long as the keys.
        if self.g.static or not (self.folded and (self.pasts or self.masking.reshaped)):
            may_fold_groups = self.pasts and self.kv_heads < self.heads and self.g.recipe.variant == "lean"
            self.g.expect("" if may_fold_groups else "Softmax", attention=layers)


def self_attention(g):
    block, layers = Block(g, causal=g.maybe()), g.pick(1, 1, 1, 2)
    y = block.x
    for _ in range(layers):
        y = g.Tanh(block.layer(y)[0]) if layers > 1 else block.layer(y)[0]
    block.expect(layers)
    return y


def remove_padding(g):
    g.promise_right_padding()
    block = Block(g, padded=True)
    y = block.x
    for _ in range(2):
        y = layer_norm(g, block.layer(y)[0] + y, MODEL)
        y = y + g.ReduceMean(y, axes=[1]) if g.flawed() else y  # real tokens now depend on padded ones
        y = y + g.linear(erf_gelu(g, g.linear(y, MODEL, 8)), 8, MODEL) * 0.5
    block.expect(2)
    understood = block.masking.plain and not (block.bias or block.folded) and block.kv_heads == block.heads
    g.expect(remove_padding=int(understood and not block.may_decline and not g.on_cuda and not g.in_subgraph))
    return y


def cross_attention(g):
    block = Block(g, "memory")
    y, _ = block.layer(block.x)
    block.expect(1)
    return y


def cached_attention(g):
    block = Block(g, "total", causal=g.maybe(0.8))
    y, presents = block.layer(block.x, block.pasts)
    block.expect(1)
    return [y, *presents]


def grouped_heads(g):
    g.recipe = replace(g.recipe, provider="cpu", precision="fp32", variant="lean")
    block = Block(g, "total", causal=g.maybe(0.8), grouped=True)
    y, presents = block.layer(block.x, block.pasts)
    block.expect(1)
    if "attention" in g.fused:
        # A -1 for V's heads beside K's length may stand for any number, until a run ties the two caches.
        g.expect(grouped_heads=int(g.static and not block.folded))
    return [y, *presents]


@cuda_only
def attention_in_groups(g):
    block = Block(g, "total", causal=g.maybe(0.8), grouped=True)
    y, presents = block.layer(block.x, block.pasts)
    block.expect(1)
    return [y, *presents]


@cuda_only
def group_query(g):
    """Most masks have a finite fill or a bias of their own, and go to `attention`."""
    precision = "fp32" if g.dtype == np.float16 else "fp16"
    g.recipe = replace(g.recipe, provider="cuda", precision=precision, variant="group_query")
    block = Block(g, "total", causal=g.maybe(0.9), grouped=True)
    y, presents = block.layer(block.x, block.pasts)
    may_decline = block.masking.overwrites_by_query and bool(block.masking.window)  # a cached key may be NaN
    g.expect("" if block.folded or may_decline else "Softmax")
    return [y, *presents]


def shared_rotary(g):
    size, x = g.pick(8, 16), g.input("batch", "length", MODEL)
    counts = g.pick((4, 2, 2), (2, 2, 2), (6, 3, 3))
    pasts = [g.input("batch", counts[1], "past", size, name="past") for _ in "kv"]
    rotation = Rotation(g, size, cached=True)
    products = [g.linear(x, MODEL, count * size) for count in counts]
    q, k, v = (g.Reshape(y, [0, 0, n, size]).permute(*SWAP) for y, n in zip(products, counts, strict=True))
    q, k = rotation(q), (Rotation(g, size, cached=True) if g.flawed() else rotation)(k)
    presents = [g.Concat(*pair, axis=2) for pair in zip(pasts, (k, v), strict=True)]
    g.expect(rotary=2, shared_rotary=int(not g.in_subgraph))
    return [g.Tanh(q), *presents, *products[: g.flawed()]]


def merged_decoder(g):
    """A first step and a step with a cache, as the branches of an If."""
    block = Block(g, "total", causal=True, merged=True)

    def with_cache():
        y, presents = block.layer(block.x, block.pasts)
        return [y, *presents]

    def first_step():
        block.keys, block.bias = "length", None
        g.measures_anywhere = False  # this branch does not combine the cache with anything
        block.masking.keys, block.masking.mask = "length", None
        block.mask = block.masking.writer()
        y, presents = block.layer(block.x)
        return [y, *presents]

    outputs = g.branch(with_cache, first_step)
    block.expect(2)
    return outputs


FAMILIES = [rotary, *[self_attention] * 4, remove_padding, cross_attention, *[cached_attention] * 2, merged_decoder]
FAMILIES += [*[grouped_heads] * 2, attention_in_groups, group_query, shared_rotary]
