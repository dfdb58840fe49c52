"""`padding="right"` is a promise about callers. It says nothing of a model that reads its own padded tokens."""

import numpy as np
import onnx
import pytest

import fusions
from tests.fusions.graphs import Graph, padding_mask
from tests.fusions.running import check_graph, runner


def first_token(g, y):
    return g.Gather(y, 0, axis=1)


def masked_mean(g, y):
    real = g.tensors["mask"].to(np.float32).unsqueeze(2)
    return g.ReduceSum(y * real, axes=[1]) / g.ReduceSum(real, axes=[1])


MIXING = {
    "mean": lambda g, y: g.ReduceMean(y, axes=[1]),
    "last_token": lambda g, y: g.Gather(y, -1, axis=1),
    "flattened": lambda g, y: g.Flatten(y) @ g.matrix(5 * 16, 4),
    "convolution": lambda g, y: g.Conv(y.permute(0, 2, 1), g.weight(2, 16, 5)),
    "product_over_tokens": lambda g, y: first_token(g, (y.permute(0, 2, 1) @ g.matrix(5, 5)).permute(0, 2, 1)),
    "norm_over_all_tokens": lambda g, y: first_token(g, g.LayerNormalization(y, g.weight(5, 16), axis=1)),
    "norm_after_a_transpose": lambda g, y: first_token(
        g, g.LayerNormalization(y.permute(0, 2, 1), g.weight(5)).permute(0, 2, 1)
    ),
    "reversed": lambda g, y: first_token(g, y.cut(1, -1, -99, -1)),
    "reshaped_across_tokens": lambda g, y: first_token(g, g.Reshape(y, [2, 16, 5]).permute(0, 2, 1)),
    "inverted_mask": lambda g, y: g.ReduceSum(y * (1 - g.tensors["mask"]).to(np.float32).unsqueeze(2), axes=[1]),
}


def check_head(head, causal, provider):
    g = Graph()
    x = g.Tanh(g.input(2, 5, 16))  # a causal Where is fused only on bounded data
    mask = g.input(2, 5, name="mask", dtype=np.int64, make=lambda rng, shape, _: padding_mask("right", shape))
    visible = mask.to(bool).unsqueeze(1, 2)
    if causal:
        visible = g.And(visible, g.Not(g.Trilu(np.ones((5, 5), bool), 1)))
    q, k, v = (g.Reshape(x @ g.matrix(16, 16), [0, 0, 2, 8]).permute(0, 2, 1, 3) for _ in "qkv")
    context = g.Softmax(g.Where(visible, q @ k.permute(0, 1, 3, 2), -1e9), axis=-1) @ v
    y = head(g, g.Reshape(context.permute(0, 2, 1, 3), [0, 0, 16]) @ g.matrix(16, 16))
    return check_graph(g, y, provider=provider, padding="right").counts


@pytest.mark.parametrize(("causal", "provider"), [(False, "cpu"), (True, "cuda")])
@pytest.mark.parametrize("name", MIXING)
def test_padded_tokens_that_the_model_reads_keep_their_values(name, causal, provider):
    assert check_head(MIXING[name], causal, provider)["attention"] == 1


@pytest.mark.parametrize("head", [first_token, masked_mean])
def test_padded_tokens_that_the_model_drops_are_left_out(head):
    assert check_head(head, False, "cpu")["remove_padding"] == 1


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
@pytest.mark.parametrize("opset", [11, 17])
def test_no_tokens_at_all_give_an_empty_result(tmp_path, precision, tokens, opset):
    g = Graph(opset)
    x = g.input("batch", "length", 16)
    visible = g.input("batch", "length", name="mask", dtype=np.int64).to(bool).unsqueeze(1, 2)
    q, k, v = (g.Reshape(x @ g.matrix(16, 16), [0, 0, 2, 8]).permute(0, 2, 1, 3) for _ in "qkv")
    context = g.Softmax(g.Where(visible, q @ k.permute(0, 1, 3, 2), -1e9), axis=-1) @ v
    y = g.Relu(g.Reshape(context.permute(0, 2, 1, 3), [0, 0, 16]) @ g.matrix(16, 16)) @ g.matrix(16, 16)
    onnx.save(g.model(g.Transpose(y, perm=[0, 1, 2])), tmp_path / "source.onnx")
    recipe = fusions.Recipe(precision=precision, padding="right")
    assert fusions.build(tmp_path / "source.onnx", tmp_path / "result.onnx", recipe).counts["remove_padding"] == 1
    feed = {"x": np.zeros((*tokens, 16), np.float32), "mask": np.zeros(tokens, np.int64)}
    assert runner(tmp_path / "result.onnx")(feed)[0].shape == (*tokens, 16)


def test_a_mask_that_is_reshaped_by_minus_one_still_has_its_padding_left_out(tmp_path):
    g = Graph()
    x = g.input("batch", "length", 16)
    rows = g.Concat(g.Shape(x).cut(0, 0, 1), np.array([-1]), axis=0)
    visible = (
        g.Reshape(g.input("batch", "length", name="mask", dtype=np.int64), rows, allowzero=1).to(bool).unsqueeze(1, 2)
    )
    q, k, v = (g.Reshape(x @ g.matrix(16, 16), [0, 0, 2, 8]).permute(0, 2, 1, 3) for _ in "qkv")
    context = g.Softmax(g.Where(visible, q @ k.permute(0, 1, 3, 2), -1e9), axis=-1) @ v
    y = g.Relu(g.Reshape(context.permute(0, 2, 1, 3), [0, 0, 16]) @ g.matrix(16, 16)) @ g.matrix(16, 16)
    source, result = tmp_path / "source.onnx", tmp_path / "result.onnx"
    onnx.save(g.model(g.Transpose(y, perm=[0, 1, 2])), source)
    report = fusions.build(source, result, fusions.Recipe(padding="right"))
    assert report.counts["remove_padding"] == 1
    real = padding_mask("right", (3, 6))
    feed = {"x": g.rng.normal(size=(3, 6, 16)).astype(np.float32), "mask": real.astype(np.int64)}
    np.testing.assert_allclose(runner(result)(feed)[0][real], runner(source)(feed)[0][real], atol=1e-4)


@pytest.mark.parametrize("opset", [11, 13, 17])
@pytest.mark.parametrize("bias_rows", [None, 1, "batch"])
def test_attention_by_row_gives_the_real_tokens_their_values(tmp_path, opset, bias_rows):
    g = Graph(opset)
    x = g.input("batch", "length", 16)
    visible = g.input("batch", "length", name="mask", dtype=np.int64).to(bool).unsqueeze(1, 2)
    bias = g.Tanh(g.input(bias_rows, 2, "length", "length", name="bias")) if bias_rows else None
    hidden = g.Where(visible, bias or g.constant(0.0), -1e9)
    for _ in range(2):
        q, k, v = (g.Reshape(x @ g.matrix(16, 16), [0, 0, 2, 8]).permute(0, 2, 1, 3) for _ in "qkv")
        context = g.Softmax(q @ k.permute(0, 1, 3, 2) + hidden, axis=3) @ v
        x = g.Relu(g.Reshape(context.permute(0, 2, 1, 3), [0, 0, 16]) @ g.matrix(16, 16))
    source, result = tmp_path / "source.onnx", tmp_path / "result.onnx"
    onnx.save(g.model(g.Transpose(x, perm=[0, 1, 2])), source)
    assert fusions.build(source, result, fusions.Recipe(padding="right", variant="lean")).operators_after["Loop"] == 2
    for lengths in ([6, 1, 4], [1, 6, 1, 3], [6]):
        real = np.arange(6) < np.array(lengths)[:, None]
        feed = {"x": g.rng.normal(size=(*real.shape, 16)).astype(np.float32), "mask": real.astype(np.int64)}
        if bias_rows:
            feed["bias"] = g.rng.normal(size=(1 if bias_rows == 1 else len(real), 2, 6, 6)).astype(np.float32)
        np.testing.assert_allclose(runner(result)(feed)[0][real], runner(source)(feed)[0][real], atol=1e-4)
