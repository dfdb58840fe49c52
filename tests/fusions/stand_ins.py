"""NumPy in place of the kernels that only CUDA has. Each refuses what its kernel refuses."""

import math

import numpy as np

from tests.fusions.graphs import MS


def find(node):
    """The stand-in for a node, if the CPU provider cannot run it."""
    if node.domain != MS:
        return None
    packed = node.op_type == "MultiHeadAttention" and not any(node.input[1:3])
    return _packed_attention if packed else _BY_OPERATOR.get(node.op_type)


def _wide(x, *others):
    assert x.dtype in (np.float32, np.float16), f"no kernel takes {x.dtype}"
    assert all(other is None or other.dtype == x.dtype for other in others), "the inputs' types differ"
    return [None if array is None else array.astype(np.float64) for array in (x, *others)]


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


def _bias_split_gelu(x, bias):
    assert x.ndim == 3 and x.shape[2] in (2560, 5120, 6144, 10240, 12288) and bias.shape == x.shape[2:]
    total, half = sum(_wide(x, bias)), x.shape[2] // 2
    gate = total[..., half:]
    return [total[..., :half] * gate * 0.5 * (1 + np.frompyfunc(math.erf, 1, 1)(gate * 0.5**0.5))]


def _bias_add(x, bias, skip):
    assert x.ndim == 3 and x.shape[2] in (320, 640, 1280) and bias.shape == x.shape[2:] and skip.shape == x.shape
    return [sum(_wide(x, bias, skip))]


def _swiglu(gate, up=None, *, activation_alpha=1.0):
    gate, up = _wide(gate, up)
    if up is None:
        gate, up = np.split(gate, 2, -1)
    assert gate.shape == up.shape
    return [gate * _sigmoid(activation_alpha * gate) * up]


def _group_norm(x, gamma, beta, skip=None, bias=None, *, groups, activation, epsilon=1e-5, channels_last=1):
    images, height, width, channels = x.shape
    assert channels_last == 1 and activation in (0, 1) and channels % (2 * groups) == 0
    assert channels // groups <= 512
    assert all(vector.dtype == np.float32 and vector.shape == (channels,) for vector in (gamma, beta))
    total, skip, bias = _wide(x, skip, bias)
    if skip is not None:
        assert skip.shape in (x.shape, (images, 1, 1, channels), (images, channels))
        total += skip[:, None, None] if skip.ndim == 2 else skip
    if bias is not None:
        assert bias.shape == (channels,)
        total += bias
    grouped = total.reshape(images, height, width, groups, -1)
    mean, mean_square = (np.mean(part, (1, 2, 4), np.float32, keepdims=True) for part in (grouped, grouped**2))
    variance = mean_square - mean * mean  # in one pass and not clamped, as the kernel has it
    y = ((grouped - mean) * (variance + epsilon) ** -0.5).reshape(x.shape) * gamma + beta
    return [y * _sigmoid(y) if activation else y, total]


def _nhwc_conv(
    x, filters, bias=None, *, kernel_shape, group=1, strides=(1, 1), dilations=(1, 1), pads=(0,) * 4, auto_pad=b"NOTSET"
):
    assert x.ndim == 4 and list(filters.shape[1:]) == [*kernel_shape, x.shape[3] / group]
    x, filters, bias = _wide(x, filters, bias)
    reach = (np.array(kernel_shape) - 1) * dilations + 1
    before, after = pads[:2], pads[2:]
    if auto_pad.startswith(b"SAME"):
        missing = np.maximum(reach - 1 - (np.array(x.shape[1:3]) - 1) % strides, 0)
        before = missing // 2 if auto_pad == b"SAME_UPPER" else missing - missing // 2
        after = missing - before
    x = np.pad(x, [(0, 0), *zip(before, after, strict=True), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(x, tuple(reach), (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 3), np.split(filters, group), strict=True)
    y = np.concatenate([np.tensordot(part, own, ((4, 5, 3), (1, 2, 3))) for part, own in pairs], -1)
    return [y if bias is None else y + bias.reshape(len(filters))]


def _packed_attention(packed, key=None, value=None, bias=None, lengths=None, added=None, *, num_heads, **options):
    batch, length, heads, three, size = packed.shape
    assert (heads, three) == (num_heads, 3)
    assert options.keys() <= {"scale", "unidirectional", "mask_filter_value"}
    dtype = packed.dtype
    packed, bias, added = _wide(packed, bias, added)
    if bias is not None:
        assert bias.shape == (3 * heads * size,)
        packed += bias.reshape(3, heads, size).swapaxes(0, 1)  # not interleaved, though the data is
    q, k, v = packed.transpose(3, 0, 2, 1, 4)
    scores, fill = q @ k.swapaxes(2, 3) * (options.get("scale") or size**-0.5), options.get("mask_filter_value", -1e4)
    if added is not None:
        assert added.shape[0] in (1, batch) and added.shape[1] in (1, heads) and added.shape[2:] == (length, length)
        scores = (scores + added).astype(dtype).astype(np.float64)  # as the unfused kernel stores them
    if lengths is not None:
        assert lengths.dtype == np.int32 and lengths.shape == (batch,)
        scores += fill * (np.arange(length) >= lengths.reshape(-1, 1, 1, 1))
    if options.get("unidirectional"):
        scores += fill * ~np.tri(length, dtype=bool)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return [(weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, -1)]


_BY_OPERATOR = {
    "BiasAdd": _bias_add,
    "BiasSplitGelu": _bias_split_gelu,
    "GroupNorm": _group_norm,
    "NhwcConv": _nhwc_conv,
    "SkipGroupNorm": _group_norm,
    "SwiGLU": _swiglu,
}
