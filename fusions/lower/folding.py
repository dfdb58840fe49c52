"""What folds into a convolution or a matrix product: batch norms, padding, and constant scales and shifts."""

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known, parameter
from fusions.algebra.dims import padded, shape, static
from fusions.catalog import Fusion
from fusions.graph.facts import Fact
from fusions.graph.floats import is_short, safe_limit
from fusions.graph.nodes import (
    RESHAPES,
    attribute,
    constant,
    dtype_of,
    either_order,
    is_float,
    kind,
    made_by,
    only_reader,
    operands,
    optional,
    scalar,
    settings,
    tensor,
    weights,
)
from fusions.lower.builder import Builder
from fusions.lower.linear import add_bias, matrix_of
from fusions.recognise.linear import is_vector, recognise_linear
from fusions.report import Refusal

LARGEST_OFFSET = 16
"""In standard deviations. A 16-bit float rounds a number of this size by a hundredth."""
MAX_FOLDS = 8
"""Each fold is one more pass over the weights as they are saved."""
_FOLDS = Fact[ir.Value, int]("folds")


def fold_batch_norm(norm: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """batch_norm(x) is x * scale + shift, with one of each for every channel of x, which is [batch, channel, ...].

    x = conv(u, W, b)    becomes conv(u, W * scale, b * scale + shift)
    x = u @ W + b        becomes u @ (W * scale) + (b * scale + shift)
    any other x          becomes a Mul and an Add, where launches cost most
    """
    if attribute(norm, "training_mode") or len(norm.outputs) > 1 or not attribute(norm, "spatial", 1):
        raise Refusal("the BatchNormalization is in training mode, or is not per channel")
    vectors = [data.astype(np.float64) for value in norm.inputs[1:] if (data := constant(value)) is not None]
    if len(vectors) < 4:
        raise Refusal("its parameters are not constants")
    gamma, beta, mean, variance = vectors
    scale = gamma / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
    x, shift = operands(norm)[0], beta - mean * scale
    if result := _into_conv(x, scale, shift, build) or _into_product(x, scale, shift, build):
        return {norm.outputs[0]: result}
    if not build.backend.launch_bound or len(known(x)) < 2:
        raise Refusal("it does not follow a convolution or a product that has constant weights and no other reader")
    dtype = build.kernel_type(x)
    is_extreme = np.abs(mean * scale).max() > LARGEST_OFFSET or np.abs(scale).max() > safe_limit(dtype)
    if is_short(dtype) and is_extreme:
        raise Refusal(
            f"its mean is so far from zero, or its scale so large, that {dtype.numpy()} would lose the result"
        )
    # The kernel takes a launch to cast each of its parameters, and would keep the Transposes around it from cancelling.
    factor, addend = (build.constant(c.reshape(-1, *[1] * (len(known(x)) - 2)), dtype_of(x)) for c in (scale, shift))
    return {norm.outputs[0]: build.op("Add", build.op("Mul", x, factor), addend)}


def _into_conv(x: ir.Value, scale: np.ndarray, shift: np.ndarray, build: Builder) -> ir.Value | None:
    if (bias := made_by(x, "Add")) and only_reader(x):
        x = (fold_scale(bias, build) or {}).get(x, x)
    conv = made_by(x, "Conv")
    return _rescaled_conv(conv, scale, shift, build) if conv else None


def _into_product(x: ir.Value, scale: np.ndarray, shift: np.ndarray, build: Builder) -> ir.Value | None:
    """The channels must be the product's columns. Its rows may have been flattened on the way."""
    flatten = made_by(x, *RESHAPES) if only_reader(x) else None
    y = operands(flatten)[0] if flatten else x
    if len(dims := shape(x) or ()) != 2 or (shape(y) or ())[-1:] != dims[1:]:
        return None
    product = _rescaled_product(y, scale, build, shift)
    return build.reshape(product, dims, x) if product else None


def _rescaled_conv(conv: ir.Node, scale: np.ndarray, shift: np.ndarray, build: Builder) -> ir.Value | None:
    x, filters = operands(conv)[:2]
    bias = np.zeros(()) if optional(conv, 2) is None else constant(conv.inputs[2])
    if bias is None or tensor(filters) is None or len(conv.outputs[0].consumers()) > 1:
        return None
    dims, dtype = static(shape(filters)) or (), dtype_of(filters)
    per_filter = scale.astype(np.promote_types(dtype.numpy(), np.float32)).reshape(-1, *[1] * (len(dims) - 1))
    scaled = build.weight(lambda: weights(filters) * per_filter, dtype, dims)
    added = build.constant(np.broadcast_to(bias * scale + shift, dims[:1]), dtype)
    return build.op("Conv", x, scaled, added, **settings(conv))


def fold_pad(conv: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """conv(pad(x, zeros around the image), pads=p) becomes conv(x, pads=p + those). x is [batch, channel, ...]."""
    pad = made_by(conv.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or optional(pad, 3):
        return None
    filler = attribute(pad, "value", 0) if optional(pad, 2) is None else scalar(pad.inputs[2])
    amounts = np.reshape(fixed(parameter(pad, "pads", 1) or ()), (2, -1))
    if filler != 0 or amounts[:, :2].any() or (amounts < 0).any() or attribute(conv, "auto_pad", "")[:4] == "SAME":
        return None
    pads = (amounts[:, 2:].ravel() + attribute(conv, "pads", 0)).tolist()
    attributes = settings(conv) | {"pads": pads, "auto_pad": None}
    return {conv.outputs[0]: build.op("Conv", pad.inputs[0], *conv.inputs[1:], **attributes)}


def fold_scale(node: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """For a constant c with one number, or one for each channel or column, and likewise for a division:

    conv(x, W, b) * c    becomes conv(x, W * c, b * c)
    conv(x, W, b) + c    becomes conv(x, W, b + c)
    (x @ W + b) * c      becomes x @ (W * c) + b * c
    """
    for y, other in list(either_order(node))[: 1 + (kind(node) != "Div")]:
        if (folds := _FOLDS.of(y) or 0) == MAX_FOLDS:
            continue
        data = constant(other)
        if data is None or not is_float(y) or shape(y) is None or shape(y) != shape(node.outputs[0]):
            continue
        with np.errstate(divide="ignore"):
            numbers = (1 / data.astype(np.float64) if kind(node) == "Div" else data.astype(np.float64)).ravel()
        if not np.isfinite(numbers).all():
            continue
        conv, result = made_by(y, "Conv"), None
        if conv and data.size in (1, padded(data.shape, len(known(y)))[1]):
            scale, shift = (np.ones(1), numbers) if kind(node) == "Add" else (numbers, np.zeros(1))
            result = _rescaled_conv(conv, scale, shift, build)
        elif kind(node) != "Add" and (data.size == 1 or is_vector(other, y)):
            result = _rescaled_product(y, numbers, build)
        if result is not None:
            _FOLDS.set(result, folds + 1)
            return {node.outputs[0]: result}
    return None


def _rescaled_product(y: ir.Value, scale: np.ndarray, build: Builder, shift: np.ndarray | float = 0) -> ir.Value | None:
    linear = recognise_linear(y)
    if linear is None or not all(only_reader(node.outputs[0]) for node in linear.nodes):
        return None
    if sum(reader.graph is linear.nodes[0].graph for reader in linear.weight.consumers()) > 1:
        return None  # such as an embedding table that is also the output layer
    dtype = dtype_of(linear.weight)
    per_column = scale.astype(np.promote_types(dtype.numpy(), np.float32))
    key = (linear.weight, linear.transposed, per_column.tobytes())
    matrix = build.derive(lambda rows: rows * per_column, [matrix_of(linear, build)], linear.dims, key)
    return add_bias(build.op("MatMul", linear.x, matrix), linear.bias * scale + shift, build)


BATCH_NORM = Fusion(
    "A BatchNormalization, folded into its convolution or product. Failing that, on CUDA, a Mul and an Add.",
    ("BatchNormalization",),
    fold_batch_norm,
)
CONV_PAD = Fusion("Zero padding, folded into the convolution after it.", ("Conv",), fold_pad)
FOLD_SCALE = Fusion(
    "A constant scale after a product or a convolution, or a shift after a convolution, folded into the weights.",
    ("Mul", "Div", "Add"),
    fold_scale,
    after=("batch_norm", "hard_sigmoid", "attention"),
)
