"""A build's work grows in step with a model's outputs, inputs and weights. Calls are counted, since times vary."""

import cProfile
import pstats

import pytest

import fusions
from tests.fusions.graphs import Graph
from tests.fusions.models import save


def outputs(g, count):
    y = g.input("batch", 4)
    return [y := g.Tanh(y) for _ in range(count)]


def heads(g, count):
    x = g.Tanh(g.input("batch", 4))
    return [x @ g.matrix(4, 4) for _ in range(count)]


def inputs(g, count):
    return [g.Concat(*(g.input("batch", 4) for _ in range(count)), axis=1)]


def inputs_and_outputs(g, count):
    return [g.Relu(g.input("batch", 4)) for _ in range(count)]


def joined_weights(g, count):
    return [g.Concat(g.input("batch", 4), *(g.weight(1, 4) for _ in range(count)), axis=0)]


@pytest.mark.parametrize("target", [("cuda", "fp16"), ("cpu", "int8")], ids="-".join)
@pytest.mark.parametrize("write", [outputs, heads, inputs, inputs_and_outputs, joined_weights])
@pytest.mark.slow
def test_work_is_linear(write, target, tmp_path):
    def calls(count):
        g, profile = Graph(), cProfile.Profile()
        source = save(g.model(*write(g, count)), tmp_path / "source.onnx")
        profile.runcall(fusions.build, source, tmp_path / "result.onnx", fusions.Recipe(*target))
        return pstats.Stats(profile).total_calls

    calls(3)  # imports
    assert calls(240) < 4.2 * calls(60)
