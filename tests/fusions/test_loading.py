"""`zoofuse fuse` ends well only if its result loads."""

import faulthandler
import os
import signal

import numpy as np
import onnx
import pytest
from onnx import helper

import fusions
from fusions import Fusion
from fusions.graph.nodes import walk
from tests.fusions.drafts import draw
from tests.fusions.graphs import Graph
from tests.fusions.models import encoder, save, two_products
from tests.fusions.running import check, runner
from tests.fusions.spellings import FAMILIES
from tests.fusions.test_command import fuse, operators
from tests.fusions.test_faults import plug_in  # noqa: F401
from workflow import load_check

EVERY_TARGET = [recipe for precision in ("fp32", "fp16", "int8") for recipe in fusions.recipes("cpu", precision)[:1]]


@pytest.mark.parametrize("recipe", EVERY_TARGET, ids=lambda recipe: recipe.precision)
@pytest.mark.parametrize("axis", [0, 1], ids=["varying", "fixed"])
def test_a_range_to_a_vector_loads(recipe, axis):
    g = Graph(13)
    x = g.input("batch", 8)
    check(g.model(g.Range(0, g.Gather(g.Shape(x), [axis]), 1).to(np.float32)), g.feeds(), recipe)


def test_a_computed_target_of_minus_one_and_zero_loads():
    g = Graph(18)
    _, nothing = g.Split(g.input("batch", 8), split=[8, 0], axis=1, outputs=2)
    target = g.Concat(g.constant([-1]), g.Shape(nothing, start=1), axis=0)
    check(g.model(g.Reshape(nothing, target, allowzero=1)), g.feeds())


@pytest.mark.parametrize("recipe", fusions.recipes("cpu", "int8"), ids=lambda recipe: recipe.variant)
def test_a_norm_inside_a_branch_loads_in_int8(recipe):
    g = Graph()
    x, gain, matrix = g.input("batch", "length", 64), g.weight(64, mean=1), g.matrix(64, 64)

    def then():
        return [g.Relu(x / g.Sqrt(g.ReduceMean(x**2, axes=[-1]) + 1e-6) * gain @ matrix)]

    report = check(g.model(*g.branch(then, lambda: [g.Tanh(x)])), g.feeds(), recipe, tolerances=[0.1] * 5)
    assert report.counts["layer_norm"] == len(report.lowered) == 1


@pytest.mark.parametrize(
    ("provider", "width", "operator"),  # A width of 1500 puts the weights apart, and BiasGelu is an input short.
    [
        ("cpu", 8, "ms::NoSuchOperator"),
        ("cpu", 1500, "ms::BiasGelu"),
        ("cuda", 8, "ms::BiasGelu"),
        ("cuda", 1500, "ms::NoSuchOperator"),
    ],
)
def test_a_rewrite_that_does_not_load_is_left_out(plug_in, tmp_path, provider, width, operator):  # noqa: F811
    def spoil(node, build):
        return {node.outputs[0]: build.op(operator, node.inputs[0])}

    plug_in(Fusion("Spoils the file.", ("MatMul",), spoil))
    model, feeds = two_products(width)
    done = fuse(save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", "--provider", provider)
    assert done.exit_code == 0 and "mine failed and was left out at matmul" in done.stderr
    assert "onnxruntime does not load the result" in done.stderr
    np.testing.assert_allclose(runner(tmp_path / "b.onnx")(feeds[0]), runner(model)(feeds[0]), atol=1e-4)


def test_a_clean_up_that_does_not_load_is_left_out(monkeypatch, tmp_path):
    def spoil(model, build):
        next(node for node in walk(model.graph) if node.op_type == "MatMul").op_type = "Unheard"

    monkeypatch.setattr("fusions.passes.order.simplify", spoil)
    model, feeds = encoder(layers=1)
    done = fuse(save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert done.exit_code == 0 and "simplify failed and was left out" in done.stderr
    np.testing.assert_allclose(runner(tmp_path / "b.onnx")(feeds[0]), runner(model)(feeds[0]), atol=1e-4)


def load_only_the_source(model, level):
    if isinstance(model, bytes):
        faulthandler.disable()
        os.kill(os.getpid(), signal.SIGSEGV)
    return ""


def test_a_result_that_crashes_onnxruntime_fails_and_leaves_the_earlier_one(monkeypatch, tmp_path):
    monkeypatch.setattr(load_check, "_load", load_only_the_source)
    (tmp_path / "b.onnx").write_text("earlier")
    done = fuse(save(two_products()[0], tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert done.exit_code == 1 and "crashed" in done.stderr and (tmp_path / "b.onnx").read_text() == "earlier"


@pytest.mark.parametrize("provider", ["cpu", "cuda"])
@pytest.mark.parametrize(("operator", "domain"), [("Add", ""), ("Unheard", ""), ("Unheard", "com.microsoft")])
def test_a_source_that_does_not_load_is_refused(tmp_path, provider, operator, domain):
    g = Graph()
    model = g.model(g.op(operator, g.input(4), g.input(4, dtype=np.int64), domain=domain))
    done = fuse(save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", "--provider", provider)
    assert done.exit_code == 1 and "does not load a.onnx, fused or not" in done.stderr and operator in done.stderr
    assert not (tmp_path / "b.onnx").exists()


def test_a_model_with_a_custom_operator_is_fused_and_says_what_it_needs(tmp_path):
    g = Graph()
    x = g.input(4)
    model = g.model(g.Mine(x * g.Sigmoid(x), domain="org.example"))
    model.opset_import.append(helper.make_opsetid("org.example", 1))
    done = fuse(save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert done.exit_code == 0 and "only with a library of custom operators" in done.stderr
    assert operators(tmp_path / "b.onnx") == {"QuickGelu", "Mine"}


@pytest.mark.parametrize("family", [family for family in FAMILIES if getattr(family, "cuda_only", False)])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.gpu
def test_kernels_that_only_cuda_has_pass(tmp_path, family, precision):
    source = save(draw(family, "respelling", 0)[1], tmp_path / "a.onnx")
    done = fuse(source, tmp_path / "b.onnx", "--provider", "cuda", "--precision", precision)
    fusions.build(source, tmp_path / "c.onnx", fusions.Recipe("cuda", precision))
    assert done.exit_code == 0 and onnx.load(tmp_path / "b.onnx") == onnx.load(tmp_path / "c.onnx")


@pytest.mark.parametrize("recipe", EVERY_TARGET, ids=lambda recipe: recipe.precision)
def test_onnxruntime_reuses_no_buffer_between_namesakes(recipe, tmp_path):
    g = Graph()
    towers = [g.input("batch", 8) for _ in range(2)]
    model = g.model(*(g.ReduceMax(g.Tanh(g.Tanh(x @ g.matrix(8, 8)) @ g.matrix(8, 8))) for x in towers))
    fusions.build(save(model, tmp_path / "a.onnx"), tmp_path / "b.onnx", recipe)
    for dim in (x.type.tensor_type.shape.dim[0] for x in model.graph.input):
        dim.ClearField("dim_param")
    for lengths in ((2, 5), (5, 2)):
        feed = {x.name: np.ones((rows, 8), np.float32) for x, rows in zip(towers, lengths, strict=True)}
        np.testing.assert_allclose(runner(tmp_path / "b.onnx")(feed), runner(model)(feed), atol=0.05)


def test_a_type_that_only_the_target_has_kernels_for_passes_the_check(tmp_path):
    source, result = save(encoder()[0], tmp_path / "source.onnx"), tmp_path / "result.onnx"
    report = fusions.build(source, result, fusions.Recipe("cuda", "bf16"), load_check.LoadCheck(source, "cuda", "bf16"))
    assert report.lowered and not report.faults
