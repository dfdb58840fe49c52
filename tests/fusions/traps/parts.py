"""What the traps are made of."""

import numpy as np
import pytest

from tests.fusions.graphs import padded

TRAPS = []
END = 2**63 - 1


def trap(opset=17):
    return lambda write: TRAPS.append(pytest.param(write, opset, id=write.__name__))


def tokens(g, width=16):
    return g.input("batch", "length", width)


def heads(g, x):
    return g.Reshape(x @ g.matrix(16, 16), [0, 0, 2, 8]).permute(0, 2, 1, 3)


def scores(g, x):
    return heads(g, x) @ heads(g, x).permute(0, 1, 3, 2) * 0.3


def attend(g, x, masked):
    return g.Softmax(masked(scores(g, x)), axis=-1) @ heads(g, x)


def mask(g, dims=("batch", "length"), dtype=np.int64):
    return g.input(*dims, name="mask", dtype=dtype, make=padded)


def tanh_gelu(g, x):
    return 0.5 * x * (1.0 + g.Tanh(0.7978845608 * (x + 0.044715 * x**3)))


def sizes_of(g, x):
    """Shows the inferred shape, which takes the place of a Shape node."""
    return [x, g.Shape(x)]
