"""The ways in which models hide keys from queries."""

import numpy as np
from onnx import numpy_helper

from tests.fusions.graphs import PADDINGS, padding_mask


class Masking:
    """One mask, for all the layers of a model. Keys are counted by the size named `keys`."""

    def __init__(self, g, keys, causal, padded):
        self.g, self.keys, self.causal = g, keys, causal
        self.window = g.pick(2, 3) if causal and g.maybe(0.3) else None
        g.masking = self if causal or padded else None
        lowest = float(np.finfo(g.dtype).min)
        self.fill = g.pick(lowest, -np.inf, *[-1e4, -1e9, -1e30] if g.dtype == np.float32 else [])
        self.guarded = self.fill == -np.inf and g.maybe(0.7)
        self.reshaped = False
        self.overwrites_by_query = False  # whether a Where hides keys that other queries see
        self.adds_after_overwrite = False
        self.mask = self._padding_input() if padded else None
        self.plain = True  # whether the spelling shows what the mask means, so that padded tokens can be left out
        if self.mask and self.fill > -1e8:
            # In a row with no visible key, the source itself rounds each score to the fill's last place.
            rounding = 4 * float(np.spacing(g.dtype.type(-self.fill / 2)))
            g.tolerances = [0 if padding == "right" and not self.window else rounding for padding in PADDINGS]
        if g.recipe.padding == "right" and self.mask and keys != "memory":
            masks = (padding_mask("right", (sizes["batch"], sizes[keys])) for sizes in g.sizes)
            g.compared = [mask[:, -sizes["length"] :, None] for mask, sizes in zip(masks, g.sizes, strict=True)]
        if g.flawed():
            self.fill, self.guarded = g.pick(-5.0, -100.0), False

    def _padding_input(self):
        g = self.g
        if g.maybe(0.25):
            g.promise_right_padding()
        # In fp16 a finite fill leaves nothing of an empty row's scores but their rounding.
        only_right = g.recipe.padding == "right" or (g.dtype == np.float16 and self.fill != -np.inf)
        self.window = None if only_right and g.dtype == np.float16 else self.window
        factor = 2 if g.recipe.padding == "any" and g.flawed() else 1

        def make(rng, shape, trial):
            return padding_mask("right" if only_right else PADDINGS[trial], shape) * factor

        return g.input(
            "batch", self.keys, name="mask", dtype=g.pick(np.int64, np.int64, np.int32, bool, g.dtype), make=make
        )

    def writer(self):
        """A function that masks scores of [batch, head, query, key]."""
        g, fill = self.g, self.fill
        parts = [*([self._unpadded()] if self.mask else []), *(self._ordered() if self.causal else [])]
        if not parts:
            return lambda scores: scores
        if len(parts) == 2 and fill in (-1e4, -1e9) and self.window is None and g.maybe(0.3):
            first, second = (self._addend(part) for part in parts)
            return lambda scores: scores + first + second
        if len(parts) == 2 and -np.inf < fill < -1e20 and g.maybe(0.3):  # GPT-2 overwrites, and then adds
            addend, filled = self._addend(parts[0]), g.constant(fill)
            self.overwrites_by_query = self.adds_after_overwrite = True
            return lambda scores: g.Where(parts[1], scores, filled) + addend
        visible = parts[0]
        for part in parts[1:]:
            visible = g.And(*g.random.sample([visible, part], 2))
        if is_expanded := g.maybe(0.3):
            visible = g.Expand(visible, g.shape("batch", 1, "length", self.keys))
        if g.maybe(0.3) and fill != -1e4:  # scores could rival a moderate fill
            self.overwrites_by_query = self.causal or is_expanded
            hidden, filled = g.Not(visible), g.constant(fill)
            return g.pick(lambda s: g.Where(visible, s, filled), lambda s: g.Where(hidden, filled, s))
        addend = self._addend(visible)
        if self.mask and not self.causal and fill != -np.inf and g.maybe(0.4):
            addend = g.product(1.0 - self.mask.unsqueeze(1, 2).to(g.dtype), fill)
        return lambda scores: g.total(scores, addend)

    def _addend(self, visible):
        g, fill = self.g, self.fill

        def inverted():
            hidden = 1.0 - visible.to(g.dtype)
            return g.Where(hidden.to(bool), fill, hidden)

        return g.spell(
            inverted,
            lambda: g.Where(visible, 0.0, fill),
            lambda: g.Where(g.Not(visible), fill, g.unless(0.0, 1.0)),
            fill != -np.inf and (lambda: g.product(g.Not(visible).to(g.dtype), fill)),
            fill != -np.inf and (lambda: self._obscure(g.product(visible.to(g.dtype) - 1.0, -fill))),
        )

    def _obscure(self, value):
        self.plain = False
        return value

    def _unpadded(self):
        g, mask = self.g, self.mask
        if self.keys == "length" and g.flawed():
            return mask.to(bool).unsqueeze(1, 3)  # hides queries
        whole = mask.dtype.kind == "i"
        real = g.spell(
            lambda: mask.to(bool),
            whole and (lambda: g.Equal(mask, 1)),
            whole and (lambda: g.Not(g.Equal(mask, 0))),
            whole and (lambda: self._obscure(g.Greater(mask, 0))),
        )

        def flat_lookup():
            rows, keys = g.Range(0, g.count("batch"), 1), g.Range(0, g.count(self.keys), 1)
            return g.Gather(g.Reshape(real, [-1]), rows.unsqueeze(1, 2, 3) * g.count(self.keys) + keys)

        def reshaped():
            self.reshaped = True
            return g.reshape(real, "batch", 1, 1, self.keys)

        return g.spell(
            flat_lookup,
            lambda: real.unsqueeze(1, 2),
            lambda: real.unsqueeze(1).unsqueeze(2),
            reshaped,
        )

    def _ordered(self):
        g, ahead = self.g, self.g.unless(0, 1, -1)
        start = g.count("past") if self.keys == "total" and not g.flawed() else g.constant(0)
        keys = g.Range(0, g.count(self.keys), 1)
        queries = g.Range(start + ahead, start + g.count("length") + ahead, 1).unsqueeze(1)

        def triangle():
            ones = g.ConstantOfShape(g.shape("length", self.keys), value=numpy_helper.from_array(np.ones(1, np.int64)))
            if g.maybe():
                return g.Trilu(ones, start + ahead, upper=0).to(bool)
            return g.Not(g.Trilu(ones, start + (ahead + 1)).to(bool))

        def buffer():
            first = start.unsqueeze(0)
            rows = g.constant(np.tri(16, k=ahead, dtype=bool)[None, None]).cut(2, first, first + g.size("length"))
            return rows.cut(3, 0, g.size(self.keys))

        causal = g.spell(
            buffer,
            lambda: g.Not(g.Greater(keys, queries)),
            lambda: g.Less(keys, queries + 1),
            g.opset >= 12 and (lambda: g.LessOrEqual(keys, queries)),
            g.opset >= 14 and triangle,
        )
        return [causal, g.Greater(keys, queries - self.window)] if self.window else [causal]

    def guard(self, weights):
        return self.g.Where(self.g.IsNaN(weights), self.g.unless(0.0, 0.25), weights) if self.guarded else weights
