"""Each scheme, built for one layer: it computes what its emulation says, on any shape."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

import fusions
from fusions.calibration import Observed, file_of
from fusions.passes.int8.fitting import costs, fit
from fusions.passes.int8.schemes import DYNAMIC
from tests.workflow.trial.graphs import save
from workflow.runtime import Model
from workflow.trial.calibrate.layers import features_last, layers_of, rows_of, taps_of
from workflow.trial.edits.graph import Graph


@pytest.fixture(autouse=True)
def every_scheme_pays(monkeypatch):
    for cost in ("ELEMENTWISE", "ROTATED", "GATHERED", "COPIED_BYTE", "COPIED_RUN"):
        monkeypatch.setattr(costs, cost, 0)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def product_of_patches(layer, pixels, matrix):
    return rows_of(layer, pixels, pixels.size) @ matrix


def each_scheme(model, matrix, bias, samples):
    """The name, the emulation and the built model of each scheme that is fitted to the model's one layer."""
    folder, survey = model.parent, fusions.Recipe(precision="int8", fusions=(), schemes=())
    fusions.build(model, folder / "survey.onnx", survey)
    [layer] = layers_of(Graph(onnx.load(folder / "survey.onnx")))
    x, y = features_last(layer.nodes[0], samples), Model(model).run({"x": samples})["y"]
    ranges = ((2 * values.min(), 2 * values.max()) for values in (x, y))
    observed = Observed(layer.role, True, matrix, taps_of(layer), bias, rows_of(layer, x, 4096), 1, 1, 1, *ranges)
    for number, scheme in enumerate(fit(observed)):
        np.savez(folder / file_of(layer.id, scheme.name), **scheme.arrays)
        recipe = replace(survey, schemes=((layer.id, scheme.name),), calibration=str(folder))
        fusions.build(model, folder / f"{number}.onnx", recipe)
        yield scheme.name, scheme.emulate, layer, Model(folder / f"{number}.onnx")


@pytest.mark.parametrize("declared", ["float[b, s, 128]", "float[]"], ids=["known rank", "any rank"])
def test_a_product_is_built_as_it_is_emulated(tmp_path, declared):
    rng = np.random.default_rng(0)
    matrix, loudness = rng.normal(size=(128, 48)).astype("f"), np.where(np.arange(128) % 100 == 7, 30, 1)
    samples, x = (rng.normal(0.2, 1, (2, 8, 50, 128)) * loudness).astype("f")
    model = save(
        tmp_path / "model.onnx",
        f"({declared} x) => ({declared.replace('128', '48')} y) {{ y = MatMul(x, w) }}",
        w=matrix,
    )
    errors = {}
    for name, emulate, _, built in each_scheme(model, matrix, None, samples):
        actual = built.run({"x": x})["y"]
        errors[name] = error(actual, x @ matrix)
        assert error(actual, emulate(x, np.matmul)) < errors[name] / 5, name
        for empty in (x[:0], x[:, :0]):
            assert built.run({"x": empty})["y"].shape == (*empty.shape[:2], 48)
        spoilt = built.run({"x": np.where(np.arange(50)[:, None] == 49, np.nan, x).astype("f")})["y"]
        assert error(spoilt[:, :49], x[:, :49] @ matrix) < 1.5 * errors[name], name
    assert errors.keys() == {name for name, scheme in DYNAMIC.items() if scheme.per_token}
    assert max(errors.values()) < 0.03
    assert errors["twice per token"] < errors["per token"] / 6
    assert errors["loud features in float"] < errors["per token"] / 2


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_of_any_geometry_is_built_as_it_is_emulated(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rank, channels = int(rng.integers(1, 3)), int(rng.choice([3, 16, 32]))
    kernel, strides, dilations = (
        rng.integers(1, 4, (3, rank)) if seed % 4 else (np.ones(rank, int), [2] * rank, [1] * rank)
    )
    pads = rng.integers(0, 3, 2 * rank) * (seed % 3 > 0)
    filters, bias = rng.normal(size=(24, channels, *kernel)).astype("f"), rng.normal(size=24).astype("f")
    geometry = {"strides": strides, "dilations": dilations, "pads": pads}
    settings = ", ".join(f"{name} = {list(map(int, sizes))}" for name, sizes in geometry.items())
    axes = "h, w" if rank == 2 else "w"
    text = f"(float[n, {channels}, {axes}] x) => (float[] y) {{ y = Conv<{settings}>(x, filters, bias) }}"
    model = save(tmp_path / "model.onnx", text, filters=filters, bias=bias)
    samples = rng.normal(0.5, 1, (16, channels, *[24] * rank)).astype("f")
    x = rng.normal(0.5, 1, (2, channels, *rng.integers(9, 14, rank))).astype("f")
    matrix, pixels = np.moveaxis(filters, 1, -1).reshape(24, -1).T, np.moveaxis(x, 1, -1)
    expected, errors = Model(model).run({"x": x})["y"], {}
    for name, emulate, layer, built in each_scheme(model, matrix, bias, samples):
        actual = built.run({"x": x})["y"]
        errors[name] = error(actual, expected)
        # The emulation's rows come in another order than the pixels, so only their errors' size is compared.
        multiply = partial(product_of_patches, layer)
        emulated = error(emulate(pixels, multiply), multiply(pixels, matrix) + bias)
        assert emulated == pytest.approx(errors[name], rel=0.5), name
    assert {"static", "static input", "per token", "twice static input", "twice per token"} <= errors.keys()
    assert max(errors.values()) < 0.05
    assert errors["twice static input"] < errors["static input"] / 4


@pytest.mark.parametrize(("kernel", "pads"), [((7, 7), [3, 3, 3, 3]), ((5, 7), [0, 1, 2, 0])])
def test_a_stem_takes_images_of_even_and_odd_sizes(tmp_path, kernel, pads):
    rng = np.random.default_rng(0)
    filters = rng.normal(size=(8, 3, *kernel)).astype("f")
    text = f"(float[n, 3, h, w] x) => (float[] y) {{ y = Conv<strides = [2, 2], pads = {pads}>(x, filters) }}"
    model = save(tmp_path / "model.onnx", text, filters=filters)
    matrix, samples = np.moveaxis(filters, 1, -1).reshape(8, -1).T, rng.normal(0.5, 1, (16, 3, 24, 24)).astype("f")
    [built] = [built for name, *_, built in each_scheme(model, matrix, None, samples) if name == "static"]
    assert any(b"SpaceToDepth" in path.read_bytes() for path in tmp_path.glob("*.onnx"))
    for size in ((12, 12), (13, 12), (12, 13), (7, 7)):
        feeds = {"x": rng.normal(0.5, 1, (2, 3, *size)).astype("f")}
        assert error(built.run(feeds)["y"], Model(model).run(feeds)["y"]) < 0.05


@pytest.mark.parametrize("channels", [1, 2, 3, 16])
def test_no_built_convolution_saturates_a_processor_without_vnni(tmp_path, channels):
    rng = np.random.default_rng(0)
    filters = rng.normal(0.5, 1, (24, channels, 5, 5)).astype("f")
    text = f"(float[n, {channels}, h, w] x) => (float[] y) {{ y = Conv<strides = [2, 2]>(x, filters) }}"
    model = save(tmp_path / "model.onnx", text, filters=filters)
    matrix = np.moveaxis(filters, 1, -1).reshape(24, -1).T
    built = list(each_scheme(model, matrix, None, rng.normal(size=(8, channels, 24, 24)).astype("f")))
    tensors = (one for n in range(len(built)) for one in onnx.load(tmp_path / f"{n}.onnx").graph.initializer)
    weights = [
        onnx.numpy_helper.to_array(one) for one in tensors if one.data_type == onnx.TensorProto.INT8 and one.dims
    ]
    assert len(weights) >= len(built)
    for whole in weights:
        rows = whole if whole.ndim == 2 else np.moveaxis(whole, 1, -1).reshape(24, -1).T
        pairs = rows[: len(rows) // 2 * 2].astype(int).reshape(-1, 2, 24)
        assert np.abs(pairs.sum(axis=1)).max() <= 128
