"""Multiplies a layer's input by its per-feature smoothing factors, in the constants of an earlier node if possible."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import shape
from fusions.graph.nodes import FLOAT, constant, kind, made_by, names, operands, optional, tensor, weights
from fusions.lower.builder import Builder
from fusions.passes.int8.blocks import BLOCK_KERNEL
from fusions.passes.int8.dynamic import KERNEL
from fusions.passes.int8.layers import typed

_NORMS = names("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
_SCALE_AND_BIAS_INDICES = {KERNEL: (3, 6), BLOCK_KERNEL: (2, 5)}


def apply_smoothing(x: ir.Value, factors: np.ndarray, consumers: Sequence[ir.Node], build: Builder) -> ir.Value:
    """Return `x` * `factors`, which are not negative. That is free only if `consumers` are all that `x` has."""
    if (factors == 1).all():
        return x
    is_exclusive = set(x.consumers()) <= set(consumers)
    if is_exclusive and (folded := _fold_into_norm(x, factors, build) or _fold_into_product(x, factors, build)):
        return folded
    return build.op("Mul", x, build.constant(factors, FLOAT))


def _fold_into_norm(x: ir.Value, factors: np.ndarray, build: Builder) -> ir.Value | None:
    if (norm := made_by(x, *_NORMS)) is None or len(norm.outputs) > 1:
        return None
    affine = [constant(value) for value in norm.inputs[1:]]
    if not all(data is not None and data.shape == factors.shape for data in affine):
        return None
    scaled = (build.constant(factors * data, FLOAT) for data in affine if data is not None)
    return build.copy(norm, [norm.inputs[0], *scaled])[0]


def _fold_into_product(x: ir.Value, factors: np.ndarray, build: Builder) -> ir.Value | None:
    """Scale the columns of a quantized product that reaches `x` through a ReLU or a gate."""
    if (activation := made_by(x, "Relu", "Mul")) is None:
        return None
    for index, operand in enumerate(operands(activation)):
        product = made_by(operand, *_SCALE_AND_BIAS_INDICES)
        if product is None or len(operand.uses()) > 1:
            continue
        scale_index, bias_index = _SCALE_AND_BIAS_INDICES[kind(product)]
        scales = operands(product)[scale_index]
        if tensor(scales) is None or optional(product, bias_index) or _get_column_count(product) != len(factors):
            continue
        product_inputs, activation_inputs = list(product.inputs), list(activation.inputs)
        scaled = weights(scales).reshape(len(factors), -1) * factors[:, None]
        product_inputs[scale_index] = build.constant(scaled.ravel(), FLOAT)
        activation_inputs[index] = typed(build.copy(product, product_inputs)[0], FLOAT)
        return build.op(kind(activation), *activation_inputs, dims=shape(x))
    return None


def _get_column_count(product: ir.Node) -> int:
    """MatMulNBits stores its weights column by column."""
    return fixed(known(operands(product)[1]))[0 if kind(product) == BLOCK_KERNEL else 1]
