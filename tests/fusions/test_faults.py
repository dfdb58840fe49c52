"""A fault in one fusion costs that rewrite alone."""

import sys
from importlib.metadata import EntryPoint

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import fusions
from fusions import Fusion, catalog
from fusions.graph.nodes import FLOAT, SMALL
from tests.fusions.graphs import Graph
from tests.fusions.models import encoder, save
from tests.fusions.running import check
from tests.fusions.test_command import fuse

MODEL, FEEDS = encoder()
SOFTMAXES = [node.output[0] for node in MODEL.graph.node if node.op_type == "Softmax"]


@pytest.fixture
def plug_in(monkeypatch):
    """Installs a plug-in called `mine`: a Fusion, or the place that its entry point names."""

    def install(fusion):
        monkeypatch.setattr(sys.modules["fusions"], "MINE", fusion, raising=False)
        entry = EntryPoint("mine", fusion if isinstance(fusion, str) else "fusions:MINE", catalog.GROUP)
        entries = {"mine": entry} | catalog._entries()
        monkeypatch.setattr(catalog, "_entries", lambda: entries)

    return install


def plus_weight(x, build, compute):
    return build.op("Add", x, build.op("ReduceMax", build.weight(compute, FLOAT, [SMALL + 1])))


FAULTS = {
    "raises": (lambda x, y, build: [build.op("Relu", x)][1], "IndexError"),
    "exits": (lambda x, y, build: sys.exit(3), "SystemExit"),
    "no_mapping": (lambda x, y, build: [build.op("Relu", x)], "AttributeError"),
    "no_value": (lambda x, y, build: {y: None}, "NoneType"),
    "value_from_nowhere": (lambda x, y, build: {y: ir.Value(name="z")}, "nothing in the graph"),
    "other_type": (lambda x, y, build: {y: build.op("Less", x, 0)}, "bool"),
    "other_shape": (lambda x, y, build: {y: build.op("Flatten", x)}, "shape"),
    "cycle": (lambda x, y, build: {y: build.op("Relu", y)}, "cycle"),
    "weight_that_raises": (lambda x, y, build: {y: plus_weight(x, build, lambda: 1 / 0)}, "division by zero"),
    "weight_of_other_size": (lambda x, y, build: {y: plus_weight(x, build, lambda: np.zeros(3))}, "shape"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_rewrite_is_left_out_and_the_rest_applied(plug_in, name):
    go_wrong, cause = FAULTS[name]

    def rewrite(node, build):
        x, y = node.inputs[0], node.outputs[0]
        return go_wrong(x, y, build) if y.name == SOFTMAXES[1] else {y: build.op("Softmax", x, axis=3)}

    wanted = check(MODEL, FEEDS[:1])
    plug_in(Fusion("Goes wrong once.", ("Softmax",), rewrite))
    report = check(MODEL, FEEDS[:1], faults=1)
    (fault,) = report.faults
    assert (fault.fusion, fault.at) == ("mine", SOFTMAXES[1]) and cause in fault.traceback
    assert report.counts == wanted.counts | {"mine": 1} and report.operators_after == wanted.operators_after


@pytest.mark.parametrize(
    ("place", "cause"), [("no_such_package:MINE", "ModuleNotFoundError"), ("fusions:available", "not a Fusion")]
)
def test_a_plug_in_that_cannot_be_imported_is_left_out(plug_in, place, cause):
    plug_in(place)
    report = check(MODEL, FEEDS[:1], faults=1)
    assert cause in report.faults[0].error and (report.counts["mine"], report.counts["attention"]) == (0, 2)


def test_a_fusion_that_keeps_spoiling_the_file_is_left_out_whole(plug_in):
    g = Graph()
    plug_in(Fusion("Cycles.", ("Tanh",), lambda node, build: {node.outputs[0]: build.op("Abs", node.outputs[0])}))
    report = check(g.model(*(g.Tanh(g.input(3)) for _ in range(20))), g.feeds(), faults=3)
    assert report.operators_after == {"Tanh": 20}


def test_the_command_names_the_fusion_and_the_node(plug_in, tmp_path):
    plug_in(Fusion("Raises.", ("Softmax",), lambda node, build: node.inputs[7]))
    source, result = save(MODEL, tmp_path / "a.onnx"), tmp_path / "b.onnx"
    done = fuse(source, result)
    assert done.exit_code == 0 and f"mine failed and was left out at {SOFTMAXES[0]} and 1 more: Index" in done.stderr
    assert "Traceback" not in done.stderr and "node.inputs[7]" in fuse(source, result, "--explain").stderr
    assert "Softmax" not in {node.op_type for node in onnx.load(result).graph.node}


def test_a_check_that_always_fails_leaves_nothing_behind(tmp_path):
    source = save(MODEL, tmp_path / "a.onnx")
    with pytest.raises(fusions.ModelError, match="ZeroDivisionError"):
        fusions.build(source, tmp_path / "out" / "b.onnx", fusions.Recipe(), check=lambda path: 1 / 0)
    assert list(tmp_path.iterdir()) == [source]
