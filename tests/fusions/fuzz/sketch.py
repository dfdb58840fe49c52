"""A draft whose inputs' axes get their lengths one by one, whatever they are called."""

import numpy as np

from fusions.backends import BACKENDS
from fusions.recipe import precisions_of
from tests.fusions.drafts import Draft, general_recipes

RECIPES = [recipe for name in BACKENDS for kind in precisions_of(name) for recipe in general_recipes(name, kind)]
TRIALS = ("equal", "unequal", "one", "empty name", "empty axis")


class Sketch(Draft):
    def __init__(self, seed):
        super().__init__(f"sketch {seed}")
        self.recipe, self.dtype, self.static = RECIPES[seed % len(RECIPES)], np.dtype(np.float32), False
        self.resizings = {}
        """For some names, what is done along that axis to each input that has it."""
        self.resized = {}

    def promise_right_padding(self):
        """No promise is made: the result must be right by default."""

    def input(self, *dims, **options):
        x = given = super().input(*dims, **options)
        for axis, dim in enumerate(dims):
            x = self.resizings[dim](x, axis) if dim in self.resizings else x
        self.resized[given.name] = x
        return x

    def measure(self, x, axis):
        return super().measure(self.resized.get(x.name, x), axis)

    def axes(self):
        """The name of each (input, axis) that has one."""
        named = ((x, axis, dim) for x, (dims, _) in self.makers.items() for axis, dim in enumerate(dims))
        return {(x, axis): dim for x, axis, dim in named if isinstance(dim, str)}

    def lengths(self, trial):
        """The length of each (input, axis) in a trial."""
        axes, sizes = self.axes(), dict(self.sizes[trial])
        if not axes:
            return {}
        chosen = self.pick(*axes)
        if TRIALS[trial] == "one":
            sizes = dict(self.pick(self.sizes[0], sizes))
        if TRIALS[trial] == "empty name":
            sizes[axes[chosen]] = 0
            sizes["total"] = sizes["past"] + sizes["length"]
        lengths = {place: sizes[name] for place, name in axes.items()}
        match TRIALS[trial]:
            case "unequal":
                lengths[chosen] += self.pick(1, 2, lengths[chosen])
            case "one":
                lengths[chosen] = 1 if lengths[chosen] > 1 else 3
            case "empty axis":
                lengths[chosen] = 0
        return lengths

    def feed(self, lengths, trial):
        rng, feed = np.random.default_rng(trial), {}
        for name, (dims, make) in self.makers.items():
            shape = [lengths.get((name, axis), dim) for axis, dim in enumerate(dims)]
            data = np.zeros(shape) if 0 in shape else make(rng, shape, trial)
            feed[name] = np.array(data, self.tensors[name].dtype, order="C")
        return feed
