"""Traps for the fusions: scopes, other readers, broadcasting and masks."""

import numpy as np

from tests.fusions.graphs import padded
from tests.fusions.traps.parts import attend, heads, mask, scores, sizes_of, tanh_gelu, tokens, trap

# Other readers, and scopes


@trap()
def norm_scale_computed_from_the_sum(g):
    total = tokens(g) + tokens(g)
    return g.LayerNormalization(total, g.ReduceMax(total, axes=[0, 1], keepdims=0))


@trap()
def sum_outside_and_norm_inside_a_branch(g):
    total = tokens(g) + tokens(g)
    return g.branch(lambda: [g.LayerNormalization(total, g.weight(16))], lambda: [-total])


@trap()
def softmax_outside_and_values_inside_a_branch(g):
    x = tokens(g)
    weights = g.Softmax(scores(g, x), axis=-1)
    return g.branch(lambda: [weights @ heads(g, g.Tanh(x))], lambda: [heads(g, x)])


@trap()
def gate_outside_and_product_inside_a_branch(g):
    x = tokens(g)
    gate = x * g.Sigmoid(x)
    return g.branch(lambda: [gate * g.Tanh(x)], lambda: [-x])


@trap()
def cache_joined_outside_a_branch(g):
    x = tokens(g)
    k, v = (g.Concat(g.input("batch", 2, "past", 8), heads(g, x), axis=2) for _ in "kv")
    y = g.branch(lambda: [g.Softmax(heads(g, x) @ k.permute(0, 1, 3, 2), axis=-1) @ v], lambda: [heads(g, x)])
    return [*y, k, v]


@trap()
def one_cache_for_keys_and_values(g):
    x = tokens(g)
    both = g.Concat(g.input("batch", 2, "past", 8), heads(g, x), axis=2)
    return [g.Softmax(heads(g, x) @ both.permute(0, 1, 3, 2), axis=-1) @ both, both]


@trap()
def one_tensor_for_queries_keys_and_values(g):
    x = heads(g, tokens(g))
    return g.Softmax(x @ x.permute(0, 1, 3, 2), axis=-1) @ x


@trap()
def bias_computed_from_the_scores(g):
    return attend(g, tokens(g), lambda s: s + g.Tanh(s))


@trap()
def values_computed_from_the_scores(g):
    s = scores(g, tokens(g))
    return g.Softmax(s, axis=-1) @ (g.ReduceMean(s, axes=[3]) * g.weight(8))


@trap()
def sum_of_a_value_with_itself(g):
    y = tokens(g) @ g.matrix(16, 16) + g.weight(16)
    return g.LayerNormalization(y + y, g.weight(16), epsilon=1.0)


@trap()
def statistics_of_a_norm_are_read(g):
    return g.LayerNormalization(tokens(g) @ g.matrix(16, 16) + tokens(g), g.weight(16), outputs=3)


# Broadcasting and ranks


@trap()
def gelu_of_a_scalar(g):
    x = g.input()
    return [tanh_gelu(g, x), x * 0.5 * (1.0 + g.Erf(x * 0.5**0.5)), x * g.Sigmoid(x)]


@trap()
def norm_whose_mean_loses_its_axis(g):
    x = g.input(4, 4)
    deviation = x - g.ReduceMean(x, axes=[-1], keepdims=0)
    return deviation / g.Sqrt(g.ReduceMean(deviation**2, axes=[-1], keepdims=0) + 1e-5)


@trap()
def norm_whose_mean_gets_the_wrong_axis_back(g):
    x = g.input(4, 4, 4)
    deviation = x - g.ReduceMean(x, axes=[2], keepdims=0).unsqueeze(0)
    return deviation / g.Sqrt(g.ReduceMean(deviation**2, axes=[2], keepdims=0).unsqueeze(0) + 1e-5)


@trap()
def transpose_that_moves_nothing(g):
    return g.input(4, 4).permute(0, 1) @ g.matrix(4, 4) + g.weight(4)


@trap()
def lower_rank_addend_between_transposes(g):
    a, b = (g.input(3, 3, 3).permute(0, 2, 1) for _ in "ab")
    return (a + b + g.Relu(g.input(3, 3))).permute(0, 2, 1)


@trap()
def addend_of_unknown_rank_between_transposes(g):
    other = g.Squeeze(g.input("batch", 3, 3).cut(0, 0, 1))
    return (g.Relu(g.input(3, 3, 3).permute(0, 2, 1)) + other).permute(0, 2, 1)


@trap()
def product_after_the_batch_axis_moves(g):
    """onnxruntime crashes as it loads a Transpose of the batch axis, a Cast and then a product with a matrix."""
    x = tokens(g).permute(1, 0, 2)
    return [x @ g.matrix(16, 16), g.Softmax(x, axis=0)]


@trap()
def one_transpose_feeds_two_layouts(g):
    x = g.Relu(g.input(3, 3, 3).permute(1, 2, 0))
    y = g.Abs(x.permute(2, 0, 1))
    return [y + x, (x * 2.0).permute(2, 0, 1), y.permute(1, 2, 0)]


@trap()
def mask_stretches_the_batch(g):
    visible = mask(g).to(bool).unsqueeze(1, 2)
    return attend(g, g.input(1, "length", 16), lambda s: g.Where(visible, s, -1e9))


@trap()
def fill_stretches_the_batch(g):
    visible = g.constant(np.tri(4, dtype=bool))
    return attend(g, g.input(1, 4, 16), lambda s: g.Where(visible, s, np.full((3, 1, 1, 1), -1e9)))


@trap()
def mask_stretches_the_heads(g):
    x = g.Reshape(tokens(g), [0, 1, -1, 16])
    return g.Softmax(x @ x.permute(0, 1, 3, 2) * 0.1 + g.weight(3, 1, 1) * g.input("length"), axis=-1) @ x


@trap()
def mask_adds_an_axis(g):
    return attend(g, tokens(g), lambda s: s + g.input(1, 1, 1, 1, "length"))


@trap()
def mask_of_rank_two_hides_whole_rows(g):
    return attend(g, g.input(4, 4, 16), lambda s: g.Where(mask(g, (4, 4)).to(bool), s, -1e9))


@trap()
def attention_with_no_heads(g):
    x = tokens(g)
    s = x @ g.matrix(16, 8) @ (x @ g.matrix(16, 8)).permute(0, 2, 1)
    return g.Softmax(g.Where(mask(g).to(bool).unsqueeze(1), s, -1e9), axis=-1) @ (x @ g.matrix(16, 24))


@trap()
def attention_over_windows(g):
    q, k, v = (g.input("batch", 3, 2, 4, 8) for _ in "qkv")
    return g.Softmax(q @ k.permute(0, 1, 2, 4, 3) * 0.2 + g.weight(3, 1, 4, 4), axis=-1) @ v


@trap()
def odd_and_unequal_head_sizes(g):
    q, k, v = g.input("batch", 3, "length", 5), g.input("batch", 3, "memory", 5), g.input("batch", 3, "memory", 7)
    # Only the positive scale fuses.
    return [g.Softmax(q @ k.permute(0, 1, 3, 2) * scale, axis=-1) @ v for scale in (0.3, -0.3)]


@trap(11)
def old_softmax_flattens_its_axes(g):
    x = tokens(g)
    return g.Softmax(scores(g, x)) @ heads(g, x)


# Masks and fills


@trap()
def lowest_float_over_a_whole_row(g):
    hidden = (1.0 - mask(g, dtype=np.float32)) * float(np.finfo(np.float32).min)
    return g.Softmax(g.input("batch", "length") @ g.input("length", "length") - 20.0 + hidden, axis=-1)


@trap()
def fill_scaled_down_afterwards(g):
    visible = mask(g).to(bool).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: g.Where(visible, s * 5e3, -1e4) * 2e-4)


@trap()
def fill_made_positive_afterwards(g):
    visible = mask(g).to(bool).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: -g.Where(visible, s, -1e9))


@trap()
def bias_added_after_a_moderate_fill(g):
    visible = mask(g).to(bool).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: g.Where(visible, s, -1e4) + g.weight(2, 1, 1))


@trap()
def boolean_mask_compared_with_two(g):
    hidden = g.Equal(mask(g, dtype=bool).to(np.int64), 2).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: g.Where(hidden, -1e9, s))


@trap()
def integer_mask_compared_with_a_fraction(g):
    hidden = g.Equal(mask(g).to(np.float32), 0.5).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: g.Where(hidden, -1e9, s))


@trap()
def mask_as_a_logarithm(g):
    hidden = g.Log(mask(g, dtype=np.float32)).unsqueeze(1, 2)
    return attend(g, tokens(g), lambda s: s + hidden)


def _callers_mask(g):
    def make(rng, shape, trial):
        return ~padded(rng, (shape[0], shape[3]), trial)[:, None, None] * np.finfo(np.float32).min

    return g.input("batch", 1, 1, "length", make=make)


@trap()
def additive_mask_from_the_caller(g):
    return attend(g, tokens(g), lambda s: s + _callers_mask(g))


@trap()
def fp16_scores_that_a_mask_overwrites(g):
    g.dtype = np.dtype(np.float16)
    return attend(g, tokens(g), lambda s: g.Where(mask(g).unsqueeze(1, 2).to(bool), s, -65504.0))


@trap()
def attention_with_a_negative_scale(g):
    return attend(g, tokens(g), lambda s: s * -20.0)


@trap()
def callers_mask_on_scores_that_do_not_fuse(g):
    return attend(g, tokens(g), lambda s: g.Sin(s) + _callers_mask(g))


@trap()
def mask_whose_axis_has_the_wrong_name(g):
    """Hand-written `dynamic_axes` often call both lengths `sequence`, and onnxruntime does not object."""
    x, past = tokens(g), g.input("batch", 2, "past", 8)
    visible = mask(g, ("batch", "total")).to(bool).unsqueeze(1, 2)
    g.inputs[-1].type.tensor_type.shape.dim[1].dim_param = "length"
    k, v = (g.Concat(past, heads(g, x), axis=2) for _ in "kv")
    return g.Softmax(g.Where(visible, heads(g, x) @ k.permute(0, 1, 3, 2), -1e9), axis=-1) @ v


@trap()
def two_axes_of_one_input_share_a_name(g):
    x = g.input("height", "width")
    g.inputs[-1].type.tensor_type.shape.dim[1].dim_param = "height"
    return sizes_of(g, g.Relu(x))
