"""Traps for inference and clean-up: sizes, types and names."""

import numpy as np
import onnx

from tests.fusions.graphs import MS
from tests.fusions.traps.parts import END, attend, mask, sizes_of, tanh_gelu, tokens, trap

# Sizes


@trap()
def backward_slice_to_the_largest_integer(g):
    return [g.input(5).cut(0, -1, END, -1), g.input(1) + g.weight(5).cut(0, -1, END, -1)]


@trap()
def slices_past_both_ends(g):
    x = g.input("length", 6)
    bounds = [(-9, 3, 1), (2, 99, 1), (4, 2, 1), (-1, -END, -1), (-9, -END, -1), (99, 1, -2), (1, -1, 1), (-2, END, 1)]
    return [g.Shape(x.cut(axis, *cut)) for cut in bounds for axis in (0, 1)]


@trap()
def size_of_zero_divided_towards_zero(g):
    return (g.Shape(g.input("past")) - 1) / 2


@trap()
def negative_size_divided_towards_zero(g):
    return [(g.Shape(g.input("length")) - 6) / 4, g.Shape(g.input("length")) / -2]


@trap()
def last_none_of_a_cache_is_all_of_it(g):
    past = g.input("batch", "past", 16)
    joined = g.Concat(past, tokens(g), axis=1)
    return sizes_of(g, joined.cut(1, -g.Shape(past).cut(0, 1, 2)))


@trap()
def last_none_of_the_tokens_is_all_of_them(g):
    ids = g.input("batch", "length", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 9, shape))
    return sizes_of(g, g.Gather(g.weight(9, 2), ids).cut(1, 1 - g.Shape(ids).cut(0, 1, 2)))


@trap()
def slice_that_starts_past_the_end_of_a_table(g):
    rows = g.weight(4).cut(0, 6, g.Shape(g.input("length")) + 6)
    return g.Equal(g.Shape(rows), 0)


@trap()
def reshape_to_a_size_that_is_zero_or_minus_one(g):
    length = g.Shape(x := g.input("length"))
    halves, rest = g.Concat(length / 2, np.array([-1]), axis=0), g.Concat(length / 9 - 1, np.array([1]), axis=0)
    return [g.Shape(g.Reshape(g.Tile(x, g.Max(length / 2, np.array([1]))), halves)), g.Shape(g.Reshape(x, rest))]


@trap()
def strides_within_strides(g):
    x = g.input("batch", 2, "length")
    for _ in range(40):
        x = g.Concat(x, g.Conv(x, g.weight(2, 2, 1), strides=[64]), axis=2)
    return sizes_of(g, x)


@trap()
def batch_norm_of_a_constant_channel(g):
    x = g.Relu(g.Conv(g.input("batch", 2, "length"), g.constant(np.zeros((2, 2, 1))), g.constant([3.0, 256.0])))
    return g.BatchNormalization(x, *map(g.constant, ([1.0, 1.0], [0.5, 0.5], [3.0, 256.0], [0.0, 0.0])))


@trap()
def cache_without_its_ends(g):
    past = g.input("batch", "past", 16)
    counted = g.Range(0, g.Gather(g.Shape(past), 1) - 1, 1)
    return [g.Shape(x) for x in (past.cut(1, 1), past.cut(1, 0, -1), past.cut(1, -1, -END, -1), counted)]


@trap()
def sizes_at_the_limits_of_a_table(g):
    length, table = g.Shape(g.input("batch", "length")).cut(0, 1), g.weight(6)
    shorter, spare = g.Min(length, np.array([6])), g.Max(6 - length, np.array([0]))
    cuts = table.cut(0, 0, shorter), table.cut(0, spare), table.cut(0, 0, length).cut(0, -length)
    return [shorter, spare, g.Max(length, np.array([2]), shorter), *map(g.Shape, cuts)]


@trap()
def convolution_in_a_branch_that_a_short_input_skips(g):
    x, filters = g.input("batch", 2, "length"), g.weight(2, 2, 5)
    branches = {"then_branch": g.body(lambda: [g.Conv(x, filters)]), "else_branch": g.body(lambda: [x])}
    chosen = g.If(g.Greater(g.Gather(g.Shape(x), 2), 4), **branches)
    chosen.dtype = x.dtype
    return [chosen, g.Shape(x.cut(2, 3))]


@trap()
def empty_cache_through_two_reshapes(g):
    x = g.input("batch", "past", 8)
    return g.Reshape(
        g.Flatten(x, axis=2),
        g.Concat(g.Shape(x, start=1, end=2), g.Shape(x, end=1), np.array([8]), axis=0),
        allowzero=1,
    )


@trap()
def reshape_by_a_size_that_is_zero(g):
    """A size of zero means "as it was"."""
    x = g.input(12, 1)
    return sizes_of(g, g.Reshape(x, g.Concat(g.Shape(g.input("past")), np.array([-1]), axis=0)))


@trap()
def pooling_that_rounds_up(g):
    x = g.input(1, 1, "height", "width")
    options = [{"ceil_mode": 1}, {"auto_pad": "SAME_LOWER"}, {"auto_pad": "VALID"}, {"pads": [1, 0, 0, 1]}]
    return [g.Shape(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], **each)) for each in options]


@trap()
def window_larger_than_the_image(g):
    return sizes_of(g, g.MaxPool(g.input(1, 1, "height", 4), kernel_shape=[3, 3], strides=[2, 2]))


@trap()
def concat_with_an_empty_tensor_of_other_sizes(g):
    return sizes_of(g, g.Concat(g.constant(np.zeros((0, 1))), g.input("batch", "length"), axis=0))


@trap()
def loop_that_grows_its_value(g):
    def step(_, going, y):
        return [going, g.Concat(y, y, axis=0), g.Shape(y)]

    body = g.body(step, step=(np.int64, []), going=(bool, []), y=(np.float32, None))
    grown, sizes = g.Loop(g.constant(3), g.constant(True), g.input("batch", 2), body=body, outputs=2)
    grown.dtype = np.dtype(np.float32)
    return [*sizes_of(g, grown), sizes]


@trap()
def sizes_that_depend_on_data(g):
    x = g.input("length")
    found = [g.NonZero(g.Greater(x, limit)) for limit in (0.0, 1.0)]
    for each in found:
        each.dtype = np.dtype(np.int64)
    return [g.Shape(each) for each in found]


@trap()
def empty_batch(g):
    total = g.input("past", 3, 16) @ g.matrix(16, 16) + g.input("past", 3, 16)
    return tanh_gelu(g, g.LayerNormalization(total, g.weight(16)) + g.weight(16))


@trap()
def empty_sequence(g):
    total = g.input("batch", "past", 16) + g.input("batch", "past", 16)
    return g.LayerNormalization(total, g.weight(16))


# Types


@trap()
def doubles(g):
    g.dtype = np.dtype(np.float64)
    x = tokens(g)
    x = g.LayerNormalization(x + x @ g.matrix(16, 16) * 0.5, g.weight(16))
    return attend(g, tanh_gelu(g, x), lambda s: s)


@trap()
def integer_product_and_quotient(g):
    x = g.input("batch", 4, dtype=np.int32, make=lambda rng, shape, _: rng.integers(-9, 9, shape))
    return [x @ g.constant(g.rng.integers(-5, 5, (4, 4)), np.int32) / 2 for _ in range(3)]


@trap()
def gelu_through_integers(g):
    x = tokens(g)
    return 0.5 * x * (1.0 + g.Erf((x * 0.5**0.5).to(np.int32).to(np.float32)))


@trap()
def constants_that_are_strings(g):
    labels = g.Reshape(g.constant(np.array(["a", "b", "c", "d"], object)), [2, 2]).permute(1, 0)
    index = g.input(2, dtype=np.int64, make=lambda *_: [1, 0])
    return g.Gather(labels, index)


@trap(21)
def constants_of_four_bits(g):
    four_bits = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    packed = g.constant(g.rng.integers(-8, 8, (3, 5)).astype(four_bits))
    matrix = g.DequantizeLinear(packed, g.constant(0.5))
    matrix.dtype = g.dtype
    return (g.input(3, 5) + matrix).permute(1, 0)


@trap()
def large_integers_that_differ_in_the_last_place(g):
    return g.input(1, dtype=np.int64) + (g.constant([2**62 + 1]) - 2**62) / g.constant([1])


@trap()
def integer_cast_to_float_and_scaled(g):
    return mask(g).to(np.float32) * 0.5 @ g.input("length", 4)


@trap(11)
def resize_after_a_convolution(g):
    y = g.Conv(g.input("batch", 2, "height", "width"), g.weight(4, 2, 1, 1))
    return g.Resize(y, np.zeros(0), g.constant([1, 1, 1.5, 2], np.float32), mode="linear")


@trap()
def table_of_numbers_that_become_indices(g):
    ids = g.input("batch", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 4, shape))
    return g.Gather(g.constant([4097.0, 5001.0, 3.0, 9999.0]), ids).to(np.int64)


@trap()
def one_large_value_in_a_spelled_out_norm(g):
    x = g.input("batch", 64, 2, make=lambda rng, shape, _: rng.normal(size=shape) + 800 * np.eye(64, 1))
    deviation = (y := x @ g.constant(np.eye(2))) - g.ReduceMean(y, axes=[1])
    return deviation / g.Sqrt(g.ReduceMean(deviation**2, axes=[1]) + 1e-12)


@trap()
def tiny_epsilon_under_zero(g):
    x, y = (g.input("batch", 4, make=lambda rng, shape, _: np.zeros(shape)) @ g.matrix(4, 4) for _ in "xy")
    return x / (y + 1e-12)


@trap()
def fused_norm_whose_sum_has_no_declared_type(g):
    x = tokens(g) @ g.matrix(16, 16)
    y, *_, total = g.SkipLayerNormalization(x, tokens(g), g.weight(16), domain=MS, outputs=4)
    return [y, total + x]


@trap()
def recurrent_layer_without_its_first_output(g):
    _, last = g.GRU(tokens(g), g.weight(1, 12, 16), g.weight(1, 12, 4), hidden_size=4, outputs=2)
    g.nodes[-1].output[0] = ""
    return last @ g.matrix(4, 4)


@trap(11)
def sequences(g):
    parts = g.SplitToSequence(tokens(g) @ g.matrix(16, 16), axis=2)
    return g.ConcatFromSequence(g.SequenceErase(parts), axis=2) @ g.matrix(15, 4)


@trap(9)
def attention_in_opset_nine(g):
    visible = mask(g, dtype=np.float32).unsqueeze(1, 2).to(bool)
    return attend(g, tokens(g), lambda s: s + g.Where(visible, 0.0, -1e9))


@trap(7)
def attention_in_opset_seven(g):
    hidden = (1.0 - mask(g, dtype=np.float32).unsqueeze(1, 2)) * -1e9
    return attend(g, g.Tanh(tokens(g)), lambda s: s + hidden)


@trap(8)
def embeddings_in_opset_eight(g):
    ids = [g.input("batch", "length", dtype=np.int64, make=lambda r, shape, _: r.integers(-8, 8, shape)) for _ in "wp"]
    x = g.Gather(g.weight(9, 16), ids[0]) + g.Gather(g.weight(8, 16), ids[1])
    deviation = x - g.ReduceMean(x, axes=[-1])
    return deviation / g.Sqrt(g.ReduceMean(deviation**2, axes=[-1]) + 1e-5)


@trap()
def dropout_whose_mask_is_read(g):
    y, kept = g.Dropout(tokens(g), outputs=2)
    kept.dtype = np.dtype(bool)
    return [y, kept]


# Names and size


@trap()
def names_that_the_rewriter_would_choose(g):
    others = [g.input("batch", name=name) for name in ("tanh/fast_gelu0", "tanh/fast_gelu0~1", "'batch'", "x[0]")]
    return [tanh_gelu(g, tokens(g)), g.Sum(*others)]


@trap()
def outputs_that_are_inputs_constants_or_twins(g):
    x = tokens(g)
    return [x, g.weight(3), g.Relu(x), g.Relu(x), g.Identity(x), g.Shape(g.weight(2))]


@trap()
def sum_of_very_many_embeddings(g):
    ids = g.input("batch", "length", dtype=np.int64, make=lambda rng, shape, _: rng.integers(0, 2, shape))
    total = g.Gather(g.weight(2, 4), ids)
    for _ in range(600):
        total = total + g.Gather(g.weight(2, 4, spread=0.02), ids)
    return g.LayerNormalization(total, g.weight(4))


@trap()
def pooling_windows_that_start_in_the_padding(g):
    def pooled(kernel, stride, pad):
        x = g.input("batch", kernel + 3 * stride, 8)  # all unalike, or onnxruntime would share their buffers
        return g.MaxPool(x, ceil_mode=1, kernel_shape=[kernel], strides=[stride], pads=[pad, pad])

    return [g.Shape(pooled(*window)) for window in ((1, 2, 0), (3, 2, 0), (2, 3, 1), (3, 3, 1))]


@trap()
def cast_there_and_back_before_a_branch(g):
    x = g.input("batch", 4)
    same = g.Identity(x.to(np.float64)).to(np.float32)
    return g.branch(lambda: [g.Tanh(same)], lambda: [-same])
