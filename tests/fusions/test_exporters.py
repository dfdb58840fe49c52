"""Spellings in the manner of particular exporters and libraries. Each must be right, and get the fusions named.

Those that name none are known gaps, which docs/fusions.md lists.
"""

import numpy as np
import pytest
from onnx import numpy_helper

import fusions
from tests.fusions.graphs import PADDINGS, Graph, padded
from tests.fusions.running import check

SPELLINGS = []
RECIPES = [fusions.recipes(*target)[0] for target in (("cpu", "fp32"), ("cuda", "fp16"))]
SWAP = (0, 2, 1, 3)
LOWEST = float(np.finfo(np.float32).min)


def spelling(*fused, opset=14):
    return lambda write: SPELLINGS.append(pytest.param(write, opset, fused, id=write.__name__))


def tokens(g):
    return g.input("batch", "length", 16)


def mask(g, dtype=np.int64):
    return g.input("batch", "length", name="mask", dtype=dtype, make=padded)


def dense(g, x):
    return x @ g.matrix(16, 16) + g.weight(16)


def by_token(g, x):
    return g.Reshape(dense(g, x), [0, 0, 2, 8])


def heads(g, x):
    return by_token(g, x).permute(*SWAP)


def scores(g, x):
    return heads(g, x) @ by_token(g, x).permute(0, 2, 3, 1) / 8**0.5


def finish(g, weights, x):
    return g.Reshape((weights @ heads(g, x)).permute(*SWAP), [0, 0, 16])


def triangle(g, x, dtype):
    length = g.Shape(x).cut(0, 1, 2)
    return g.constant(np.tri(16, dtype=dtype)[None, None]).cut(2, length - length, length).cut(3, 0, length)


def penalty(g, fill):
    return (1.0 - mask(g).unsqueeze(1, 2).to(np.float32)) * fill


def forget_names(g):
    """As tf2onnx and Paddle do, name no two axes alike."""
    for index, dim in enumerate(dim for value in g.inputs for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param:
            dim.dim_param = f"unk__{index}"


def standardized(g, x, axes):
    deviation = x - g.ReduceMean(x, axes=axes)
    return deviation / g.Sqrt(g.ReduceMean(deviation * deviation, axes=axes) + 1e-5)


# Older versions of transformers and diffusers


@spelling()
def gpt2_multiplying_by_its_triangle(g):
    visible = triangle(g, x := tokens(g), np.float32)
    return finish(g, g.Softmax(scores(g, x) * visible - 1e4 * (1.0 - visible), axis=3), x)


@spelling()
def gpt2_overwriting_with_ten_thousand(g):
    visible = triangle(g, x := tokens(g), np.uint8).to(bool)
    return finish(g, g.Softmax(g.Where(visible, scores(g, x), -1e4) + penalty(g, -1e4), axis=3), x)


@spelling("attention")
def distilbert_expanding_its_mask(g):
    s = scores(g, x := tokens(g))
    hidden = g.Expand(g.Equal(mask(g), 0).unsqueeze(1, 2), g.Shape(s))
    return finish(g, g.Softmax(g.Where(hidden, LOWEST, s), axis=3), x)


@spelling()
def deberta_zeroing_hidden_weights(g):
    x, real = tokens(g), mask(g)
    hidden = (1 - real.unsqueeze(1, 2) * real.unsqueeze(1, 3)).to(bool)
    return finish(g, g.Where(hidden, 0.0, g.Softmax(g.Where(hidden, LOWEST, scores(g, x)), axis=3)), x)


@spelling("attention")
def dynamo_shifting_a_decoders_tokens(g):
    ids = g.input("batch", "length", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 9, shape))
    g.sizes = [sizes | {"length": sizes["length"] + 1} for sizes in g.sizes]
    x, places = g.Gather(g.weight(9, 16), ids).cut(1, 1), g.Range(0, g.Gather(g.Shape(ids), 1) - 1, 1)
    return finish(g, g.Softmax(g.Where(g.Less(places.unsqueeze(1), places), LOWEST, scores(g, x)), axis=3), x)


@spelling("attention")
def dynamo_counting_a_convolutions_frames(g):
    g.sizes = [sizes | {"samples": 4 * sizes["length"] + 7} for sizes in g.sizes]
    sound = g.input("batch", 1, "samples")
    x = g.Tanh(g.Conv(sound, g.weight(16, 1, 10), strides=[4])).permute(0, 2, 1)
    places = g.Range(0, (g.Gather(g.Shape(sound), 2) - 10) / 4 + 1, 1)
    return finish(g, g.Softmax(g.Where(g.Less(places.unsqueeze(1), places), LOWEST, scores(g, x)), axis=3), x)


@spelling("attention")
def mpt_taking_the_end_of_its_alibi_table(g):
    start = g.Max(16 - g.Shape(x := tokens(g)).cut(0, 1, 2), np.array([0]))
    return finish(g, g.Softmax(scores(g, x) + g.weight(2, 1, 16).cut(2, start), axis=3), x)


@spelling("attention")
def mpnet_adding_ten_thousand_to_a_learned_bias(g):
    places = g.Range(0, g.Gather(g.Shape(x := tokens(g)), 1), 1)
    learned = g.Gather(g.weight(16, 2), places - places.unsqueeze(1) + 8).permute(2, 0, 1)
    return finish(g, g.Softmax(scores(g, x) + learned + penalty(g, -1e4), axis=3), x)


@spelling("attention")
def llama_clamping_its_scores(g):
    x = tokens(g)
    both = g.Where(triangle(g, x, bool), 0.0, LOWEST) + penalty(g, LOWEST)
    return finish(g, g.Softmax(g.Max(scores(g, x) + both, LOWEST), axis=3), x)


@spelling("attention")
def t5_adding_the_mask_to_its_bias(g):
    x = tokens(g)
    return finish(g, g.Softmax(scores(g, x) + (g.input(1, 2, "length", "length") + penalty(g, LOWEST)), axis=3), x)


@spelling("attention")
def diffusers_with_an_empty_addend(g):
    x = tokens(g)
    q, k, v = (
        g.Reshape(heads(g, x), g.Concat(np.array([-1]), g.Shape(x).cut(0, 1, 2), np.array([8]), axis=0)) for _ in "qkv"
    )
    sizes = g.Concat(g.Shape(q).cut(0, 0, 2), g.Shape(k).cut(0, 1, 2), axis=0)
    empty = g.ConstantOfShape(sizes, value=numpy_helper.from_array(np.zeros(1, np.float32)))
    return g.Softmax(q @ k.permute(0, 2, 1) * 0.3 + empty * 0.0, axis=2) @ v


@spelling("attention")
def swin_masking_each_window(g):
    x = g.Reshape(g.input("batch", 3, 4, 16), [-1, 4, 16])
    shifted = (
        g.Reshape(scores(g, x) + g.weight(1, 2, 4, 4), [-1, 3, 2, 4, 4]) + g.rng.integers(-1, 1, (3, 1, 4, 4)) * 100.0
    )
    return finish(g, g.Softmax(g.Reshape(shifted, [-1, 2, 4, 4]), axis=3), x)


@spelling("attention")
def scores_times_one_scale_for_each_head(g):
    x = tokens(g)
    return finish(g, g.Softmax(scores(g, x) * g.weight(2, 1, 1, mean=1), axis=3), x)


def angles(g, x, columns):
    places = g.Range(0, g.Gather(g.Shape(x), 1), 1)
    return [
        g.Gather(g.constant(f(np.arange(16)[:, None] * 0.5 ** np.array(columns))), places) for f in (np.cos, np.sin)
    ]


@spelling("rotary")
def llama_rotating_complex_numbers(g):
    x = tokens(g)
    cos, sin = (table.unsqueeze(0, 2) for table in angles(g, x, range(4)))
    pairs = g.Reshape(by_token(g, x), [0, 0, 2, 4, 2])
    real, imaginary = (g.Gather(pairs, index, axis=4) for index in (0, 1))
    parts = real * cos - imaginary * sin, real * sin + imaginary * cos
    return g.Reshape(g.Concat(*(part.unsqueeze(4) for part in parts), axis=4), [0, 0, 2, 8])


@spelling("rotary")
def chatglm_keeping_the_pair_axis(g):
    x = tokens(g)
    cos, sin = (table.unsqueeze(0, 2, 4) for table in angles(g, x, range(4)))
    real, imaginary = g.Split(g.Reshape(by_token(g, x), [0, 0, 2, 4, 2]), axis=4, outputs=2)
    return g.Reshape(g.Concat(real * cos - imaginary * sin, real * sin + imaginary * cos, axis=4), [0, 0, 2, 8])


@spelling("rotary")
def gptj_repeating_its_tables(g):
    x = tokens(g)
    tables = (g.Tile(table.unsqueeze(0, 2, 4), [1, 1, 1, 1, 2]) for table in angles(g, x, range(4)))
    (cos, sin), q = (g.Reshape(table, [0, 0, 0, 8]) for table in tables), by_token(g, x)
    turned = g.Concat((-q.cut(3, 1, step=2)).unsqueeze(4), q.cut(3, 0, step=2).unsqueeze(4), axis=4)
    return q * cos + g.Reshape(turned, [0, 0, 0, 8]) * sin


@spelling("rotary")
def paddle_negating_by_a_scale(g):
    (cos, sin), q = angles(g, x := tokens(g), [0, 1, 2, 3] * 2), heads(g, x)
    return q * cos + g.Concat(q.cut(3, 4) * [-1.0] + [0.0], q.cut(3, 0, 4), axis=3) * sin


@spelling("rotary")
def llama_slicing_its_cached_tables(g):
    q = heads(g, x := tokens(g))
    places = g.input("batch", "length", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, shape[1], shape))
    cached = (f(np.arange(16)[:, None] * 0.5 ** np.array([0, 1, 2, 3] * 2))[None, None] for f in (np.cos, np.sin))
    cut = (g.constant(table).cut(2, 0, g.Shape(x).cut(0, 1, 2)) for table in cached)
    cos, sin = (g.Gather(g.Squeeze(g.Squeeze(table, axes=[1]), axes=[0]), places).unsqueeze(1) for table in cut)
    return q * cos + g.Concat(-q.cut(3, 4), q.cut(3, 0, 4), axis=3) * sin


# TensorFlow and Keras through tf2onnx, and JAX


@spelling("attention")
def keras_with_einsums(g):
    x = tokens(g)
    q, k, v = (g.Einsum(x, g.weight(16, 2, 8, spread=0.25), equation="abc,cde->abde") + g.weight(2, 8) for _ in "qkv")
    weights = g.Softmax(g.Einsum(k, q * 0.3, equation="aecd,abcd->acbe") + penalty(g, -1e9), axis=-1)
    return g.Einsum(g.Einsum(weights, v, equation="acbe,aecd->abcd"), g.weight(2, 8, 16), equation="abcd,cde->abe")


@spelling("attention")
def einops_with_einsums(g):
    q, k, v = (heads(g, x) for x in [tokens(g)] * 3)
    weights = g.Softmax(g.Einsum(q, k, equation="b h i d, b h j d -> b h i j") * 0.3, axis=-1)
    return g.Einsum(weights, v, equation="...ij,...jd->...id")


@spelling("attention")
def jax_spelling_out_its_softmax(g):
    s = scores(g, x := tokens(g))
    powers = g.Exp(s - g.Max(g.ReduceMax(s, axes=[3], keepdims=0), -np.inf).unsqueeze(3))
    return finish(g, powers / g.ReduceSum(powers, axes=[3], keepdims=0).unsqueeze(3), x)


@spelling("attention", "skip_layer_norm")
def bert_whose_inputs_share_no_names(g):
    x = tokens(g)
    y = finish(g, g.Softmax(scores(g, x) + penalty(g, -1e9), axis=3), x)
    forget_names(g)
    return standardized(g, dense(g, y) + x, [-1])


@spelling("embed_layer_norm")
def embeddings_whose_inputs_share_no_names(g):
    words, segments = (g.Gather(g.weight(rows, 16), mask(g, np.int32)) for rows in (50, 2))
    places = g.Range(0, g.Gather(g.Shape(words), 1), 1).unsqueeze(0)
    forget_names(g)
    return standardized(g, words + g.Gather(g.weight(16, 16), places) + segments, [-1])


@spelling("attention", "gelu", "skip_layer_norm")
def keras_flattening_for_each_dense_layer(g):
    def tensordot(x, *tail):
        lead = g.Gather(g.Shape(x).to(np.int32), [0, 1])
        flat = g.Concat(g.ReduceProd(lead, keepdims=0).unsqueeze(0), np.array([16], np.int32), axis=0)
        whole = g.Concat(lead, np.array([16], np.int32), axis=0)
        y = g.Reshape(g.Reshape(x, flat.to(np.int64)) @ g.matrix(16, 16), whole.to(np.int64)) + g.weight(16)
        return g.Reshape(y, g.Concat(lead.cut(0, 0, 1), np.array(tail, np.int32), axis=0).to(np.int64)) if tail else y

    x = tokens(g)
    q, k, v = (tensordot(x, -1, 2, 8).permute(*SWAP) for _ in "qkv")
    y = g.Reshape((g.Softmax(q @ k.permute(0, 1, 3, 2) * 0.3, axis=3) @ v).permute(*SWAP), [0, -1, 16])
    y = tensordot(standardized(g, tensordot(y) + x, [-1]))
    return 0.5 * y * (1.0 + g.Erf(y * 0.70710677))


@spelling("layer_norm")
def tf2onnx_taking_means_by_pooling(g):
    x = tokens(g)
    mean = g.GlobalAveragePool(x)
    inverse = g.Reciprocal(g.Sqrt(g.GlobalAveragePool((x - mean) * (x - mean)) + 1e-5)) * g.weight(16, mean=1)
    return x * inverse + (g.weight(16) - mean * inverse)


@spelling(opset=15)
def keras_normalising_by_a_batch_norm(g):
    """With an epsilon over 1e-5, Keras makes each token a channel of a batch norm in training mode."""
    x = tokens(g)
    flat = g.Reshape(x, [1, -1, 16, 1])
    count = g.Shape(flat).cut(0, 1, 2)
    mean = g.ReduceMean(flat, axes=[0, 2, 3])
    variance = g.ReduceSumSquare(flat - mean, axes=[0, 2, 3], keepdims=0) / 16.0
    y = g.BatchNormalization(
        flat, g.Expand(1.0, count), g.Expand(0.0, count), g.Squeeze(mean, axes=[0, 2, 3]), variance
    )
    return g.Reshape(y, g.Shape(x)) * g.weight(16, mean=1) + g.weight(16)


@spelling("layer_norm")
def flax_with_its_fast_variance(g):
    x = tokens(g)
    mean, square = (g.ReduceSum(y, axes=[2], keepdims=0) * (1 / 16) for y in (x, x * x))
    inverse = g.Reciprocal(g.Sqrt(g.Max(0.0, square - mean * mean).unsqueeze(2) + 1e-6))
    deviation = x - g.Expand(mean.unsqueeze(2), g.Shape(x))
    return deviation * (inverse * g.Reshape(g.weight(16, mean=1), [1, 1, 16])) + g.Reshape(g.weight(16), [1, 1, 16])


@spelling()
def norm_over_a_width_that_only_its_scale_tells(g):
    x = g.Reshape(tokens(g), g.input(3, dtype=np.int64, make=lambda *_: [1, -1, 16]))
    return standardized(g, x, [-1]) * g.weight(16, mean=1) + g.weight(16)


@spelling()
def norm_of_a_tensor_of_unknown_rank(g):
    x = g.Squeeze(g.input("batch", "length", 1, 16)) @ g.matrix(16, 16)
    return standardized(g, x, [-1]) * g.weight(16, mean=1) + g.weight(16)


@spelling("fast_gelu")
def gelu_of_a_tensor_of_unknown_rank(g):
    x = g.Squeeze(g.input("batch", "length", 1, 16))
    return 0.5 * x * (1.0 + g.Tanh(0.7978845608 * (x + 0.044715 * x**3)))


@spelling("layer_norm")
def convnext_normalising_its_channels(g):
    return standardized(g, g.input("batch", 16, "height", "width"), [1]) * g.weight(16, 1, 1) + g.weight(16, 1, 1)


@spelling()
def rms_by_the_length_of_a_vector(g):
    x = tokens(g)
    return x / g.Sqrt(g.ReduceL2(x, axes=[-1]) ** 2 / 16.0 + 1e-6) * g.weight(16)


@spelling("layer_norm")
def torch_var_counting_its_elements(g):
    x = tokens(g)
    count = g.ReduceProd(g.Gather(g.Shape(x), [-1]), keepdims=0).to(np.float32)
    deviation = x - g.ReduceMean(x, axes=[-1])
    return deviation / g.Sqrt(g.ReduceMean(deviation * deviation, axes=[-1]) * count / (count - 1.0) + 1e-5)


@spelling()
def silu_by_an_exponential(g):
    x = tokens(g)
    return x / (1.0 + g.Exp(-x))


@spelling("gelu")
def megatron_with_six_digits(g):
    x = dense(g, tokens(g))
    return x * 0.5 * (g.Erf(x / 1.41421) + g.Expand(1.0, g.Shape(x)))


@spelling("gelu")
def megatron_with_ones_like(g):
    x = dense(g, tokens(g))
    ones = g.ConstantOfShape(g.Shape(x), value=numpy_helper.from_array(np.ones(1, np.float32)))
    return x * 0.5 * (g.Erf(x / g.Sqrt(2.0)) + ones)


# PyTorch's own layers, and graphs that it has not optimized


@spelling("attention")
def multihead_attention_with_the_sequence_first(g):
    x = tokens(g)
    by_position, (batch, length) = x.permute(1, 0, 2), (g.Shape(x).cut(0, axis, axis + 1) for axis in (0, 1))
    folded = g.Concat(length, batch * 2, np.array([8]), axis=0)
    q, k, v = (g.Reshape(dense(g, by_position), folded).permute(1, 0, 2) for _ in "qkv")
    context = (g.Softmax(q * 0.3 @ k.permute(0, 2, 1), axis=-1) @ v).permute(1, 0, 2)
    y = g.Gemm(g.Reshape(context, [-1, 16]), g.matrix(16, 16), g.weight(16), transB=1)
    return g.Reshape(y, g.Shape(by_position)).permute(1, 0, 2)


@spelling("fast_gelu", "layer_norm", opset=18)
def constants_cast_like_their_neighbours(g):
    x = tokens(g)
    half, one, outer, cubic, tiny = (g.CastLike(g.constant(c), x) for c in (0.5, 1.0, 0.7978845608, 0.044715, 1e-6))
    y = half * x * (one + g.Tanh(outer * (x + cubic * x**3)))
    return y * g.Reciprocal(g.Sqrt(g.ReduceMean(y**2, axes=[-1]) + tiny))


@spelling("rotary", "attention", opset=18)
def chunks_as_a_sequence(g):
    x = tokens(g)
    cos, sin = angles(g, x, [0, 1, 2, 3] * 2)
    halves = g.SplitToSequence(q := heads(g, x), g.constant(4), axis=3)
    q = q * cos + g.Concat(-g.SequenceAt(halves, g.constant(1)), g.SequenceAt(halves, g.constant(0)), axis=3) * sin
    return finish(g, g.Softmax(q @ by_token(g, x).permute(0, 2, 3, 1), axis=3), x)


@spelling("layer_norm")
def squeeze_under_an_if_on_its_size(g):
    x = g.input("batch", 1, 16)
    then, otherwise = g.body(lambda: [g.Squeeze(x, axes=[1])]), g.body(lambda: [x])
    y = g.If(g.Equal(g.Shape(x).cut(0, 1, 2), 1), then_branch=then, else_branch=otherwise)
    y.dtype = x.dtype
    return standardized(g, y, [-1]) * g.weight(16)


@spelling("attention", opset=11)
def softmax_of_flattened_scores(g):
    s = scores(g, x := tokens(g))
    return finish(g, g.Reshape(g.Softmax(g.Flatten(s, axis=3), axis=1), g.Shape(s)), x)


@spelling()
def batch_norm_after_a_transposed_convolution(g):
    y = g.ConvTranspose(g.input("batch", 4, "height", "width"), g.weight(4, 3, 2, 2), strides=[2, 2], group=2)
    return g.BatchNormalization(y, *(g.weight(6, mean=2, spread=0.2) for _ in range(4)))


@spelling("batch_norm")
def batch_norm_after_a_separate_bias(g):
    y = g.Conv(g.input("batch", 4, "height", "width"), g.weight(6, 4, 1, 1)) + g.Reshape(g.weight(6), [1, 6, 1, 1])
    return g.BatchNormalization(y, *(g.weight(6, mean=2, spread=0.2) for _ in range(4)))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.provider)
@pytest.mark.parametrize(("write", "opset", "fused"), SPELLINGS)
def test_spelling(write, opset, fused, recipe):
    g = Graph(opset)
    # With a fill of -1e4, the source rounds the scores of a row that has no visible key to a thousandth.
    rounding = [2e-3 * (padding != "right" and "ten_thousand" in write.__name__) for padding in PADDINGS]
    report = check(g.model(write(g)), g.feeds(), recipe, tolerances=rounding)
    assert all(report.counts[name] for name in fused), report.declined
