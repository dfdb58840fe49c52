"""What a recipe asks for is what is built, and the model's interface stays as it was."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import fusions
from fusions import Recipe
from tests.fusions.drafts import draw, general_recipes
from tests.fusions.graphs import Graph, describe
from tests.fusions.models import encoder, save, two_products
from tests.fusions.running import check, check_graph, interface, runner
from tests.fusions.spellings import FAMILIES

MODEL, FEEDS = encoder()
TARGETS = [("cpu", "fp32"), ("cpu", "fp16"), ("cuda", "fp32"), ("cuda", "fp16")]
RECIPES = [recipe for target in TARGETS for recipe in general_recipes(*target)]
HALF = Recipe("cuda", "fp16")
every_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda r: f"{r.provider}-{r.precision}-{r.variant}")


def built(model, tmp_path, recipe=RECIPES[0]):
    report = fusions.build(save(model, tmp_path / "model.onnx"), tmp_path / "result.onnx", recipe)
    return report, onnx.load(tmp_path / "result.onnx")


@every_recipe
def test_an_encoder_fuses_whole_and_is_right_for_any_padding(recipe):
    report = check(MODEL, FEEDS, recipe)
    wanted = {"attention": 2, "embed_layer_norm": 1, "gelu": 2, "rotary": 0}
    wanted["skip_layer_norm"] = 0 if recipe.variant == "lean" else 4
    assert report.counts.items() >= wanted.items()
    assert list(report.counts) == list(fusions.available())
    assert not {"Softmax", "Erf", "ReduceMean", "Transpose"} & report.operators_after.keys()


@every_recipe
def test_a_result_can_be_built_again(recipe, tmp_path):
    first, result = built(MODEL, tmp_path, replace(recipe, provider="cpu", precision="fp32"))
    again = check(result, FEEDS, recipe)
    assert again.operators_before == first.operators_after
    # Given the lowest float as a bias, an attention kernel stays in float32: Q, K, V and its result are cast.
    around_attention = 4 * first.operators_after.get("MultiHeadAttention", 0) * (recipe.precision == "fp16")
    assert again.operators_after.get("Cast", 0) <= first.operators_after.get("Cast", 0) + 4 + around_attention


def test_only_the_named_fusions_run():
    assert check(MODEL, FEEDS, Recipe(fusions=("gelu", "layer_norm"))).counts == {"layer_norm": 5, "gelu": 2}
    assert check(MODEL, FEEDS, Recipe(fusions=())).operators_after["Softmax"] == 2


def test_an_unknown_fusion_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'gelo'.*gelu"):
        built(MODEL, tmp_path, Recipe(fusions=("gelo",)))


def test_a_near_miss_is_declined_with_its_reason():
    g = Graph()
    x = g.input("batch", 8)
    gate = g.Erf(x * 0.7)
    (declined,) = check_graph(g, 0.5 * x * (1.0 + gate)).declined
    assert (declined.fusion, declined.at) == ("gelu", gate.name) and "coefficients" in declined.reason


def test_skipping_a_rewrite_leaves_it_out_and_keeps_the_ids_of_the_others():
    applied = check(MODEL, FEEDS).applied
    assert len({rewrite.id for rewrite in applied}) == len(applied)
    for rewrite in applied:
        left = check(MODEL, FEEDS[:1], Recipe(skip=(rewrite.id,))).applied
        assert rewrite not in left
        assert {other for other in applied if other.fusion == rewrite.fusion} - set(left) == {rewrite}


@pytest.mark.gpu
def test_any_node_can_stay_in_fp32():
    model, feeds = encoder(layers=1)
    lowered = check(model, feeds, HALF).lowered
    assert len(set(lowered)) == len(lowered) > 5
    for name in lowered:
        assert name not in check(model, feeds[:1], replace(HALF, keep_fp32=(name,))).lowered


@pytest.mark.gpu
def test_keeping_every_node_in_fp32_gives_its_precision(tmp_path):
    report, _ = built(MODEL, tmp_path, HALF)
    report, _ = built(MODEL, tmp_path, replace(HALF, keep_fp32=tuple(report.lowered)))
    assert not report.lowered
    np.testing.assert_allclose(runner(tmp_path / "result.onnx", "cuda")(FEEDS[0]), runner(MODEL)(FEEDS[0]), atol=1e-4)


@pytest.mark.gpu
def test_a_stretch_kept_in_fp32_holds_what_fp16_cannot():
    g = Graph()
    large = g.input("batch", 8) @ g.weight(8, 8) @ g.weight(8, 8, spread=300) @ g.weight(8, 8, spread=300)
    clipped = g.Relu(large)
    small = clipped @ g.weight(8, 8, spread=1e-4)
    kept = (large.name, clipped.name, small.name)
    assert len(check_graph(g, -small, provider="cuda", precision="fp16", keep_fp32=kept).lowered) >= 2


def test_a_branch_that_reads_fp16_can_hold_a_node_in_fp32():
    g, kept = Graph(), []
    outer = g.input("batch", 8) @ g.matrix(8, 8)

    def then():
        kept.append(g.Tanh(outer))
        return [kept[0] @ g.matrix(8, 8)]

    report = check_graph(g, *g.branch(then, lambda: [outer]), precision="fp16", keep_fp32=(kept[0].name,))
    assert outer.name in report.lowered and len(report.lowered) == 2


def test_a_clamped_weight_is_reported(tmp_path):
    g, table = Graph(), np.ones((300, 300))
    table[7, 7] = 1e6
    weight = g.constant(table)
    report, result = built(g.model(g.input("batch", 300) @ weight), tmp_path, HALF)
    assert report.clamped == [weight.name]
    assert onnx.numpy_helper.to_array(result.graph.initializer[0]).max() == 65504


@pytest.mark.parametrize("opset", [11, 12])
@pytest.mark.gpu
def test_clip_moves_to_fp16_only_where_cuda_has_that_kernel(opset):
    g = Graph(opset)
    clipped = g.Clip(g.input("batch", 8) @ g.matrix(8, 8), 0.0, 6.0)
    assert (clipped.name in check_graph(g, -clipped, provider="cuda", precision="fp16").lowered) == (opset == 12)


def test_fp16_halves_the_weights(tmp_path):
    model, _ = two_products()
    report, result = built(model, tmp_path, HALF)
    assert result.ByteSize() < 0.52 * model.ByteSize() and report.operators_after["Cast"] == 2


def relative_error(path, model, feed):
    (got,), (wanted,) = runner(path, optimized=True)(feed), runner(model)(feed)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def test_int8_quantizes_every_product_but_those_kept(tmp_path):
    recipe = fusions.recipes("cpu", "int8")[0]
    report, result = built(MODEL, tmp_path, recipe)
    assert (
        len(report.lowered) == report.operators_after["MatMulIntegerToFloat"] and "MatMul" not in report.operators_after
    )
    assert interface(result) == interface(MODEL)
    assert all(0 < relative_error(tmp_path / "result.onnx", MODEL, feed) < 0.06 for feed in FEEDS)
    partly, _ = built(MODEL, tmp_path, replace(recipe, keep_fp32=tuple(report.lowered[:3])))
    assert partly.lowered == report.lowered[3:] and partly.operators_after["MatMul"] == 3


@pytest.mark.parametrize("opset", [9, 11, 17, 23])
def test_int8_handles_branches_shared_weights_and_any_opset(tmp_path, opset):
    g = Graph(opset)
    x, matrix = g.input("batch", 32), g.matrix(32, 32)
    model = g.model(
        g.branch(lambda: [x @ matrix], lambda: [g.Tanh(x) @ matrix])[0] @ g.matrix(32, 32) + matrix.unsqueeze(1)
    )
    report, result = built(model, tmp_path, Recipe(precision="int8"))
    assert len(report.lowered) == report.operators_after["MatMulIntegerToFloat"] == 3
    assert interface(result) == interface(model)
    assert all(relative_error(tmp_path / "result.onnx", model, feed) < 0.06 for feed in g.feeds())


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [(Recipe("cpu", "bf16"), "no cpu kernels for bf16"), (Recipe("cuda", variant="lean"), "no variant is called")],
)
def test_a_recipe_that_cannot_be_built_is_refused(tmp_path, recipe, cause):
    with pytest.raises(ValueError, match=cause):
        built(MODEL, tmp_path, recipe)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_names_axes_metadata_and_defaults_survive(tmp_path, precision):
    g = Graph()
    x, unused, default = g.input("batch", 2, 4), g.input(None, name="unused:0"), g.matrix(8, 8)
    logits = g.tensor("logits", np.float32)
    y = g.Reshape(x, g.Concat(g.Shape(x, end=1), np.array([-1]), axis=0)) @ default @ g.matrix(8, 8)
    g.nodes.append(helper.make_node("Identity", [y.name], ["logits"]))
    model = g.model(y, logits)
    model.graph.input.append(describe(default, [8, 8]))
    model.graph.output[1].CopyFrom(describe(logits, ["rows", 8]))
    model.doc_string, model.model_version, model.producer_name = "A model.", 7, "someone"
    helper.set_model_props(model, {"labels": "cat, 犬", "author": ""})
    _, result = built(model, tmp_path, Recipe(precision=precision))
    assert interface(result) == interface(model)
    assert (result.doc_string, result.model_version, result.producer_name) == ("A model.", 7, "someone")
    feed, run = (
        {x.name: np.ones((3, 2, 4), np.float32), unused.name: np.ones(1, np.float32)},
        runner(tmp_path / "result.onnx"),
    )
    np.testing.assert_allclose(run(feed), runner(model)(feed), atol=0.1)
    assert not np.any(run(feed | {default.name: np.zeros((8, 8), np.float32)}))


def test_outputs_that_are_not_tensors_survive(tmp_path):
    g = Graph(11)
    scores = g.Softmax(g.input("batch", 4) @ g.matrix(4, 2))
    model = g.model(g.ZipMap(scores, classlabels_int64s=[3, 5], domain="ai.onnx.ml"), g.SequenceConstruct(scores))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    number = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    for output, element in zip(model.graph.output, (helper.make_map_type_proto(7, number), number), strict=True):
        output.type.CopyFrom(helper.make_sequence_type_proto(element))
    _, result = built(model, tmp_path)
    assert interface(result) == interface(model)
    feed = g.feeds()[0]
    (labels, (listed,)), wanted = runner(result)(feed), runner(model)(feed)
    assert labels == wanted[0] and np.array_equal(listed, wanted[1][0])


def test_random_operators_are_not_shared(tmp_path):
    g = Graph()
    x = g.input(64)
    report, _ = built(g.model(g.RandomNormalLike(x) - g.RandomNormalLike(x)), tmp_path)
    assert report.operators_after["RandomNormalLike"] == 2


DIGESTS = """
import hashlib, pathlib, sys, fusions
folder = pathlib.Path(sys.argv[1])
for source in sorted(folder.glob("*.onnx")):
    for target in (("cpu", "fp32"), ("cpu", "int8"), ("cuda", "fp16")):
        result = folder / sys.argv[2] / "model.onnx"
        report = fusions.build(source, result, fusions.recipes(*target)[0])
        print(source.name, target, hashlib.sha256(result.read_bytes() + repr(report).encode()).hexdigest())
"""


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    save(MODEL, tmp_path / "encoder.onnx")
    for family in FAMILIES:
        save(draw(family, "respelling", 0)[1], tmp_path / f"{family.__name__}.onnx")

    def digests(seed):
        arguments, environment = [sys.executable, "-c", DIGESTS, tmp_path, seed], os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.check_output(arguments, env=environment, text=True).splitlines()

    first = digests("1")
    assert len(first) == 3 * (len(FAMILIES) + 1) and first == digests("2")
