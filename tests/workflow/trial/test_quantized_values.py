"""No quantization scheme makes an output depend on an input that the source ignores, or hides a NaN or an outlier."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import fusions
from fusions.calibration import file_of
from fusions.passes.int8.fitting import costs, fit
from fusions.passes.int8.fitting.weights_only import weights_only
from fusions.passes.int8.schemes import DYNAMIC, PRODUCT, STATIC, WEIGHTS_ONLY
from tests.workflow.trial.graphs import reference_of, save
from workflow.runtime import Model
from workflow.trial.calibrate.observe import observe
from workflow.trial.calibrate.survey import Survey

LARGE_VALUES = (999, -9999, 65535, 1e20, -1e20)
NONFINITE_VALUES = (np.nan, np.inf, -np.inf)
UNCALIBRATED_RECIPES = [*fusions.recipes("cpu", "int8"), *fusions.recipes("cpu", "int4")]
PER_TOKEN_SCHEMES = [name for name, scheme in DYNAMIC.items() if scheme.per_token]
PRODUCT_SCHEMES = [*PER_TOKEN_SCHEMES, *WEIGHTS_ONLY, *(f"{r.precision}-{r.variant}" for r in UNCALIBRATED_RECIPES)]
CONVOLUTION_SCHEMES = [STATIC, *(name for name, scheme in DYNAMIC.items() if not scheme.keeps_loud), "alternating"]
WIDTH, UNUSED_FEATURE = 128, 100

MLP = """(float[n, s, 128] x) => (float[n, s, 128] y, float[n, s, 128] z, float[n, s, 128] r) {
    a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2)
    normed = LayerNormalization(x, gain)  c = MatMul(normed, w2)  d = com.microsoft.Gelu(c)  z = MatMul(d, w3)
    e = SimplifiedLayerNormalization(x, gain)  r = MatMul(e, w3) }"""
RESIDUAL_BLOCK = """(float[n, 3, h, w] x) => (float[n, 16, a, b] y) {
    stem = Conv<pads = [2, 2, 2, 2], strides = [2, 2]>(x, w0, bias)  skip = Relu(stem)
    first = Conv(skip, w1, bias)  clipped = Clip(first, zero, limit)
    second = Conv<pads = [1, 1, 1, 1]>(clipped, w2, bias)  active = Relu(second)
    third = Conv(active, w3)  y = Add(third, skip) }"""
CAUSAL_CONVOLUTION = "(float[n, 16, t] x) => (float[n, 16, t] y) { y = Conv<pads = [2, 2]>(x, filters) }"


def get_relative_error(actual, expected):
    return np.linalg.norm(actual.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def fit_schemes(source, sample_shape):
    """Return a function that builds `source` from a scheme name for each layer, and each layer's scheme names."""
    directory, rng = source.parent, np.random.default_rng(0)
    for index in range(4):
        np.savez(directory / f"{index}.npz", x=rng.normal(size=sample_shape).astype("f"))
    calibration_directory = directory.with_name("calibration")
    recipe = fusions.Recipe(precision="int8", fusions=(), schemes=(), calibration=str(calibration_directory))
    calibration_directory.mkdir()
    fusions.build(source, calibration_directory / "survey.onnx", recipe)
    scheme_names = {}
    with pytest.MonkeyPatch.context() as patch, reference_of(source) as reference:
        for cost in ("INT8_PRODUCT", "ELEMENTWISE", "ROTATED", "GATHERED", "COPIED_BYTE", "COPIED_RUN"):
            patch.setattr(costs, cost, 0)
        survey = Survey(calibration_directory / "survey.onnx", reference)
        for layer, observed in observe(survey, reference.cases.samples, calibration_directory, is_real=True):
            schemes = list(fit(observed))
            if layer.role == PRODUCT:
                schemes += [*weights_only(observed, 8, 1), *weights_only(observed, 4, 1)]
            for scheme in schemes:
                np.savez(calibration_directory / file_of(layer.id, scheme.name), **scheme.arrays)
            scheme_names[layer.id] = [scheme.name for scheme in schemes]

    def build_model(schemes, destination):
        report = fusions.build(source, destination, replace(recipe, schemes=tuple(schemes.items())))
        assert len(report.lowered) >= sum(layer.nodes[0].op_type != "Add" for layer in survey.layers)
        return Model(destination)

    return build_model, scheme_names


@pytest.fixture(scope="module")
def build_mlp(tmp_path_factory):
    w1, w2, w3 = np.random.default_rng(0).normal(0, WIDTH**-0.5, (3, WIDTH, WIDTH)).astype("f")
    w1[UNUSED_FEATURE] = 0
    source = save(tmp_path_factory.mktemp("mlp") / "in/model.onnx", MLP, w1=w1, w2=w2, w3=w3, gain=np.ones(WIDTH, "f"))
    build_calibrated, scheme_names = fit_schemes(source, (4, 64, WIDTH))

    def build_models(name, destination):
        for recipe in UNCALIBRATED_RECIPES:
            if name == f"{recipe.precision}-{recipe.variant}":
                assert len(fusions.build(source, destination, recipe).lowered) == 5
                return Model(source), Model(destination)
        return Model(source), build_calibrated(dict.fromkeys(scheme_names, name), destination)

    return build_models


@pytest.fixture(scope="module")
def build_residual_block(tmp_path_factory):
    rng = np.random.default_rng(0)
    shapes = {"w0": (16, 3, 5, 5), "w1": (16, 16, 1, 1), "w2": (16, 16, 3, 3), "w3": (16, 16, 1, 1)}
    weights = {name: rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype("f") for name, shape in shapes.items()}
    path = tmp_path_factory.mktemp("block") / "in/model.onnx"
    source = save(path, RESIDUAL_BLOCK, zero=0.0, limit=6.0, bias=(16,), **weights)
    build_calibrated, scheme_names = fit_schemes(source, (4, 3, 24, 24))

    def build_models(name, destination):
        schemes = {layer: name if name in names else STATIC for layer, names in scheme_names.items()}
        if name == "alternating":  # The sum joins two stages of static layers.
            schemes["second"] = "static input"
        return Model(source), build_calibrated(schemes, destination)

    return build_models


@pytest.mark.parametrize("scheme", PRODUCT_SCHEMES)
def test_a_product_keeps_tokens_independent_and_nan_visible(build_mlp, tmp_path, scheme):
    source, quantized = build_mlp(scheme, tmp_path / "model.onnx")
    rng, tolerance = np.random.default_rng(1), 0.25 if "4" in scheme else 0.05
    for value in (0, 5, *LARGE_VALUES, *NONFINITE_VALUES) * 4:
        x = rng.normal(size=(*rng.integers(1, 5, 2), WIDTH)).astype("f")
        baseline, token = quantized.run({"x": x}), tuple(rng.integers(x.shape[:2]))
        x[token][rng.choice(WIDTH, rng.choice([1, 1, 3, WIDTH]), replace=False)] = value
        expected, actual = source.run({"x": x}), quantized.run({"x": x})
        is_other_token = np.ones(x.shape[:2], bool)
        is_other_token[token] = False
        for name in expected:
            np.testing.assert_array_equal(actual[name][is_other_token], baseline[name][is_other_token])
            assert np.isnan(actual[name][token][~np.isfinite(expected[name][token])]).all(), (name, value)
        if np.isfinite(value) and expected["y"][token].any():
            assert get_relative_error(actual["y"][token], expected["y"][token]) < tolerance, value
    for empty in (x[:0], x[:, :0]):
        assert {y.shape for y in quantized.run({"x": empty}).values()} == {empty.shape}


@pytest.mark.parametrize("scheme", PRODUCT_SCHEMES)
def test_a_fill_value_in_an_unused_feature_changes_nothing(build_mlp, tmp_path, scheme):
    _, quantized = build_mlp(scheme, tmp_path / "model.onnx")
    x = np.random.default_rng(1).normal(size=(2, 3, WIDTH)).astype("f")
    expected = quantized.run({"x": x})["y"]
    x[..., UNUSED_FEATURE] = 1e20
    np.testing.assert_array_equal(quantized.run({"x": x})["y"], expected)


def test_smoothing_after_a_gate_or_a_relu_adds_no_node(tmp_path):
    text = """(float[n, 128] x) => (float[n, 128] y) {
        gate = Sigmoid(x)  up = MatMul(x, w1)  gated = Mul(gate, up)
        hidden = MatMul(gated, w1)  active = Relu(hidden)  z = MatMul(active, w2)  y = Neg(z) }"""
    w1, w2 = np.random.default_rng(0).normal(0, WIDTH**-0.5, (2, WIDTH, WIDTH)).astype("f")
    outlier_scales = np.where(np.arange(WIDTH) % 50 == 7, 10, 1).astype("f")
    source = save(tmp_path / "in/model.onnx", text, w1=w1 * outlier_scales, w2=w2 / outlier_scales[:, None])
    build_model, scheme_names = fit_schemes(source, (64, WIDTH))
    feeds = {"x": np.random.default_rng(1).normal(size=(64, WIDTH)).astype("f")}
    for scheme in ("rotated", "8-bit weights"):
        actual = build_model(dict.fromkeys(scheme_names, scheme), tmp_path / f"{scheme}.onnx").run(feeds)["y"]
        assert get_relative_error(actual, Model(source).run(feeds)["y"]) < 0.03
        graph = onnx.load(tmp_path / f"{scheme}.onnx").graph
        vectors = {tensor.name for tensor in graph.initializer if tensor.dims == [WIDTH]}
        smoothed = [node.input[0] for node in graph.node if node.op_type == "Mul" and node.input[1] in vectors]
        assert smoothed in ([], ["x"])


@pytest.mark.parametrize("scheme", CONVOLUTION_SCHEMES)
def test_a_convolution_confines_a_pixel_to_its_receptive_field(build_residual_block, tmp_path, scheme):
    source, quantized = build_residual_block(scheme, tmp_path / "model.onnx")
    rng = np.random.default_rng(1)
    for value in (0, 3, *LARGE_VALUES, *NONFINITE_VALUES) * 2:
        x = rng.normal(size=(3, 3, *rng.integers(14, 20, 2))).astype("f")
        baseline, pixel = quantized.run({"x": x})["y"], tuple(rng.integers(x.shape))
        rows, columns = (abs(2 * np.arange(baseline.shape[axis]) - pixel[axis]) <= 4 for axis in (2, 3))
        is_affected = np.zeros(baseline.shape, bool)
        is_affected[pixel[0]] = rows[:, None] & columns
        x[pixel] = value
        expected, actual = source.run({"x": x})["y"], quantized.run({"x": x})["y"]
        np.testing.assert_array_equal(actual[~is_affected], baseline[~is_affected])
        if np.isfinite(value):
            assert get_relative_error(actual[is_affected], expected[is_affected]) < 0.06, value
        else:
            assert not np.isfinite(actual[~np.isfinite(expected)]).any(), value
    assert quantized.run({"x": x[:0]})["y"].shape == (0, *baseline.shape[1:])
    float_tensors = (t for t in onnx.load(tmp_path / "model.onnx").graph.initializer if t.data_type == t.FLOAT)
    assert max(np.prod(tensor.dims) for tensor in float_tensors) <= 16 * 16  # the rotation matrix, and no weights


def test_a_masked_causal_convolution_reads_no_later_time_step(tmp_path):
    rng = np.random.default_rng(0)
    filters = rng.normal(size=(16, 16, 5)).astype("f") * (np.arange(5) <= 2)
    source = save(tmp_path / "in/model.onnx", CAUSAL_CONVOLUTION, filters=filters)
    build_model, scheme_names = fit_schemes(source, (4, 16, 64))
    [(layer, schemes)] = scheme_names.items()
    assert {"static", "static input"} <= set(schemes)
    for scheme in schemes:
        quantized, x = (
            build_model({layer: scheme}, tmp_path / f"{scheme}.onnx"),
            rng.normal(size=(2, 16, 20)).astype("f"),
        )
        expected = quantized.run({"x": x})["y"][..., :10]
        for value in (3, *LARGE_VALUES):
            x[..., 10:] = value
            np.testing.assert_array_equal(quantized.run({"x": x})["y"][..., :10], expected, scheme)


@pytest.mark.parametrize("recipe", UNCALIBRATED_RECIPES, ids=lambda recipe: f"{recipe.precision}-{recipe.variant}")
def test_a_causal_mixing_matrix_stays_in_float(tmp_path, recipe):
    matrix = np.triu(np.random.default_rng(0).normal(size=(64, 64))).astype("f")
    source = save(tmp_path / "in/model.onnx", "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=matrix)
    assert fusions.build(source, tmp_path / "model.onnx", recipe).lowered == []


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12, 13, 21])
def test_one_request_does_not_change_its_batch_at_any_opset(tmp_path, opset):
    text = "(float[n, 64] x) => (float[n, 16] y) { a = MatMul(x, w1)  b = Relu(a)  y = MatMul(b, w2) }"
    model = onnx.load(source := save(tmp_path / "source.onnx", text, w1=(64, 64), w2=(64, 16)))
    model.opset_import[0].version = opset
    onnx.save(model, source)
    assert len(fusions.build(source, tmp_path / "model.onnx", fusions.Recipe(precision="int8")).lowered) == 2
    quantized, x = Model(tmp_path / "model.onnx"), np.random.default_rng(1).normal(size=(32, 64)).astype("f")
    baseline = quantized.run({"x": x})["y"]
    assert get_relative_error(baseline, Model(source).run({"x": x})["y"]) < 0.03
    for value in (*LARGE_VALUES, *NONFINITE_VALUES):
        x[0, 5] = value
        actual = quantized.run({"x": x})["y"]
        np.testing.assert_array_equal(actual[1:], baseline[1:])
        assert np.isnan(actual[0]).all() == (not np.isfinite(value))
