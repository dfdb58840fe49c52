"""What onnxruntime's CUDA kernels refuse, or do in their own way. `check` also runs each case on the real provider."""

import numpy as np
import onnx
import pytest

import fusions
from tests.fusions import provider
from tests.fusions.graphs import Graph, padded
from tests.fusions.models import encoder, layer_norm, save
from tests.fusions.running import RUN_ERRORS, assert_close, check, check_graph, has_cuda, runner
from tests.fusions.traps.parts import heads, tokens

pytestmark = pytest.mark.gpu
FP16 = fusions.Recipe("cuda", "fp16")


def on_cuda(function, *arguments):
    return function(*arguments) if has_cuda() else provider.on_the_mock(function, *arguments)


def built(model, folder, recipe=FP16):
    fusions.build(save(model, folder / "source.onnx"), folder / "result.onnx", recipe)
    return folder / "result.onnx"


def masked_attention(g, keys):
    """Over a memory, or over a cache and the new tokens."""
    x = tokens(g)
    if keys == "memory":
        memory = g.input("batch", "memory", 16)
        k, v = heads(g, memory), heads(g, memory)
    else:
        k, v = (g.Concat(g.input("batch", 2, "past", 8), heads(g, x), axis=2) for _ in "kv")
    mask = g.input("batch", keys, name="mask", dtype=np.int64, make=padded)
    scores = heads(g, x) @ k.permute(0, 1, 3, 2) + (1.0 - mask.unsqueeze(1, 2).to(np.float32)) * -1e9
    return [g.Softmax(scores, axis=-1) @ v, *([k, v] if keys == "total" else [])]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("keys", ["memory", "total"])
def test_aligned_queries_meet_unaligned_keys(keys, precision):
    g = Graph()
    lengths = [(16, 5), (8, 1), (256, 77), (8, 4), (1, 0)]
    g.sizes = [{"batch": 2, "length": n, "past": m, "memory": m, "total": n + m} for n, m in lengths]
    model = g.model(*masked_attention(g, keys))
    assert check(model, g.feeds(), fusions.Recipe("cuda", precision)).counts["attention"] == 1


@pytest.mark.parametrize("keys", ["memory", "total"])
def test_padded_attention_can_be_replayed(keys, tmp_path):
    g = Graph()
    model = g.model(*masked_attention(g, keys))
    on_cuda(provider.replay, built(model, tmp_path), g.feeds()[0])


def test_the_safeguards_of_an_encoder_can_be_replayed(tmp_path):
    model, feeds = encoder()
    result = built(model, tmp_path)
    assert {"Pad", "Equal"} <= {node.op_type for node in onnx.load(result).graph.node}
    on_cuda(provider.replay, result, feeds[0])


@pytest.mark.parametrize(("channels", "fused"), [(512, 1), (514, 0), (1024, 0)])
def test_a_group_has_at_most_512_channels(channels, fused):
    g = Graph(21)
    x = g.input("batch", channels, "height", "width")
    y = g.GroupNormalization(x, g.weight(channels), g.weight(channels), num_groups=1)
    assert check_graph(g, y, provider="cuda").counts["group_norm"] == fused


@pytest.mark.parametrize("offset_by", ["caller", "bias"])
def test_a_group_norm_keeps_its_variance_beside_a_large_mean(offset_by):
    g = Graph(17)
    x = g.input(
        "batch", 8, "height", "width", make=lambda rng, shape, _: rng.normal(200 * (offset_by == "caller"), 1, shape)
    )
    if offset_by == "bias":
        x = g.Conv(x, g.weight(8, 8, 1, 1), g.weight(8, mean=200))
    grouped = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), g.constant([1.0, 1.0]), g.constant([0.0, 0.0]))
    assert check_graph(g, g.Reshape(grouped, g.Shape(x)), provider="cuda").counts["group_norm"] == 1


def test_a_row_of_minus_infinity_is_not_told_from_its_peak(tmp_path):
    """cuDNN reduces such a row to the lowest float, which is above minus infinity."""

    def make(rng, shape, trial):
        return np.where(padded(rng, (shape[0], shape[3]), trial), 0, -np.inf)[:, None, None]

    g = Graph()
    x, bias = tokens(g), g.input("batch", 1, 1, "length", name="bias", make=make)
    weights = g.Softmax(heads(g, x) @ heads(g, x).permute(0, 1, 3, 2) + bias, axis=-1)
    model = g.model(g.Where(g.IsNaN(weights), 0.0, weights) @ heads(g, x))
    result = onnx.load(built(model, tmp_path, fusions.Recipe("cuda")))
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.array(np.finfo(np.float32).min), "lowest"))
    for node in [node for node in result.graph.node if node.op_type == "ReduceMax"]:
        name, node.output[0] = node.output[0], f"{node.output[0]}:peak"
        place = list(result.graph.node).index(node) + 1
        result.graph.node.insert(place, onnx.helper.make_node("Max", [node.output[0], "lowest"], [name]))
    feed = g.feeds()[-1]
    (wanted,), (got,) = (
        runner(tmp_path / "source.onnx")(feed),
        runner(save(result, tmp_path / "cudnn.onnx"), "cuda")(feed),
    )
    assert not wanted[-1].any()
    assert_close(got, wanted, 1e-4)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_bad_id_does_in_the_fused_embedding_what_it_does_in_a_gather(target, tmp_path):
    """That is an error on a CPU, and a row of zeros on CUDA."""
    g = Graph()
    ids = g.input(
        "batch", "length", name="ids", dtype=np.int64, make=lambda rng, shape, _: rng.integers(-50, 50, shape)
    )
    places = g.Range(0, g.Gather(g.Shape(ids), 1), 1)
    model = g.model(layer_norm(g, g.Gather(g.weight(50, 16), ids) + g.Gather(g.weight(16, 16), places), 16))
    assert check(model, g.feeds(), fusions.Recipe(target)).counts["embed_layer_norm"] == 1
    run = runner(built(model, tmp_path, fusions.Recipe(target)), target)
    for bad in (50, -51, 2**32 + 3):
        feed = {"ids": np.array([[3, bad]])}
        if target == "cuda" and has_cuda():
            assert_close(run(feed)[0], runner(tmp_path / "source.onnx", "cuda")(feed)[0], 1e-4)
        else:
            with pytest.raises(RUN_ERRORS, match="out of data bounds"):
                run(feed)


@pytest.mark.parametrize("fmod", [0, 1])
def test_a_mod_by_a_size_can_be_replayed(fmod, tmp_path):
    g = Graph()
    ids = g.input("batch", "length", dtype=np.int64, make=lambda rng, shape, _: rng.integers(-40, 40, shape))
    model = g.model(g.Mod(ids, g.Gather(g.Shape(ids), 1), fmod=fmod))
    assert check(model, g.feeds(), FP16).counts["device_sizes"] == 1
    on_cuda(provider.replay, built(model, tmp_path), g.feeds()[0])
