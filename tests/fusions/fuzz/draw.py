"""From a seed to a model: a random program, now and then after one of the fusions' own families."""

import numpy as np
import onnx

from tests.fusions.fuzz.program import Program, Value, eighths
from tests.fusions.fuzz.sketch import Sketch
from tests.fusions.spellings import FAMILIES

_LEFT_OUT = ("remove_padding", "winograd", "random_program")
"""The first needs a promise, the second is slow to build, and the third fixes its sizes."""
_COVERED = ("attention_in_groups", "group_query", "shared_rotary")
"""`cached_attention` and `grouped_heads` draw their graphs too."""
BLOCKS = [family for family in FAMILIES.elements() if family.__name__ not in (*_LEFT_OUT, *_COVERED)]


def draw(seed):
    """The sketch, which holds the recipe and makes the inputs, and its model."""
    g = Sketch(seed)
    program, outputs = Program(g), []
    if g.maybe(0.25):
        outputs = _family(g)
        if outputs[0].dtype == np.float32:
            bounded = g.Tanh(g.Flatten(outputs[0], axis=0) * 0.1)
            program.values.append(Value(bounded, (1, program.label())))
    for _ in range(1 if outputs else g.pick(1, 2, 2, 3)):
        program.add_input()
    given = len(program.values)
    program.grow(g.pick(1, 2) if outputs else g.pick(3, 5, 8))
    made = program.values[given:] or program.values
    outputs += [made[-1].tensor, g.pick(*made).tensor, g.spell(program.arithmetic, lambda: g.Shape(made[-1].tensor))]
    model = g.model(*dict.fromkeys(outputs))
    return g, onnx.shape_inference.infer_shapes(model) if g.maybe(0.3) else model


def _family(g):
    """Its batch may be what a detector kept, or what a slice left."""
    if g.maybe(0.4):
        keep = g.Greater(g.input("batch", name="score", make=eighths), 0.0)
        g.resizings["batch"] = g.pick(lambda x, axis: g.Compress(x, keep, axis=axis), lambda x, axis: x.cut(axis, 1))
        (score,) = g.makers
        g.resized[score] = g.resizings["batch"](g.tensors[score], 0)
    outputs = g.pick(*BLOCKS)(g)
    g.resizings.clear()
    return outputs if isinstance(outputs, list) else [outputs]
