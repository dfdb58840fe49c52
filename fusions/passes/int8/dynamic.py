"""y = x @ W, for x [..., K] and W [K, N], as a product of 8-bit numbers with x quantized as the model runs.

    a = x * factors          factors [K] even out the features; W is divided by them
    rotated:     a = a @ R   for each group of 16 features; W is turned back by the same R
    static:      y = dequantized(quantized(a) @ whole), with a constant step from the calibration
    per token:   step = max(max(a) / (255 - zero), -min(a) / (zero - 1)), over each token's features
                 y = (quantized(a / step + zero) - zero) @ whole * scales * step
    with loud features, whose factors are next to 0:  y += a[..., loud] @ W[loud] / factors[loud]

Twice: where rounding gives a + e and W + E, a second product is made of a - 8e and W - 8E. Then

    8/9 (a + e)(W + E) + 1/9 (a - 8e)(W - 8E) = aW + 8eE

and the second's own rounding counts for a ninth. So two products are about eight times as accurate as one.

No step is computed from more than one token, so tokens that are independent in the source stay independent.
The products of one x share everything up to the quantized tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import shape
from fusions.calibration import Arrays
from fusions.graph.nodes import BOOL, FLOAT, INT64
from fusions.lower.builder import Builder
from fusions.passes.int8.layers import INT8, UINT8, Quantized, typed
from fusions.passes.int8.nonfinite import add_nan_to_nonfinite_rows
from fusions.passes.int8.schemes import FIRST_SHARE, GROUP, LEAST_STEP, ROTATION, Dynamic

KERNEL, LEAST_OPSET = "ms::MatMulIntegerToFloat", 11


@dataclass(frozen=True)
class Input:
    """An input, ready for its products."""

    terms: tuple[Quantized, ...]
    token_step: ir.Value | None = None
    loud: ir.Value | None = None

    def arranged(self, arrange: Callable[[Quantized], ir.Value]) -> Input:
        return replace(self, terms=tuple(term._replace(whole=arrange(term)) for term in self.terms))


@dataclass(frozen=True)
class InputTraits:
    """What is proven about a product's input. Each property saves one pass over it."""

    feature_count: int
    is_nonnegative: bool
    is_uniform: bool = False
    """Each row is bounded or entirely NaN."""


def prepare(evened: ir.Value, scheme: Dynamic, fitted: Arrays, traits: InputTraits, build: Builder) -> Input:
    loud = build.op("Gather", evened, build.constant(fitted["loud"], INT64), axis=-1) if scheme.keeps_loud else None
    x = rotate_features(evened, traits.feature_count, build) if scheme.rotates else evened
    return replace(per_token(x, scheme, int(fitted["zero"]), traits, build), loud=loud)


def multiply(x: Input, fitted: Arrays, columns: slice, build: Builder) -> ir.Value:
    """The product with some columns of a layer's fitted weights."""
    matrices = [(fitted["whole"], fitted["scales"])]
    if len(x.terms) == 2:
        matrices = [
            (fitted["whole"], FIRST_SHARE * fitted["scales"]),
            (fitted["second whole"], fitted["second scales"]),
        ]
    constants = [
        (build.constant(whole[:, columns], INT8), build.constant(scales[columns], FLOAT)) for whole, scales in matrices
    ]
    y = product(x, constants, build, build.constant(fitted["bias"][columns], FLOAT) if "bias" in fitted else None)
    if x.loud is None:
        return y
    return build.op("Add", y, build.op("MatMul", x.loud, build.constant(fitted["loud weights"][:, columns], FLOAT)))


def product(
    x: Input, matrices: list[tuple[ir.Value, ir.Value]], build: Builder, bias: ir.Value | None = None
) -> ir.Value:
    """`matrices` has the whole numbers and their columns' scales for each of the input's terms."""
    terms, late_step = x.terms, x.token_step
    if late_step is not None and len(terms) == 1:
        terms, late_step = (terms[0]._replace(step=late_step),), None
    # The kernel would add its bias before it applies the tokens' steps.
    early_bias, late_bias = (bias, None) if x.token_step is None else (None, bias)
    parts: list[ir.Value] = []
    for term, (whole, scales) in zip(terms, matrices, strict=True):
        inputs = (term.whole, whole, term.step, scales, term.zero, None, None if parts else early_bias)
        parts.append(typed(build.op(KERNEL, *inputs), FLOAT))
    y = build.op("Add", *parts) if len(parts) == 2 else parts[0]
    y = y if late_step is None else build.op("Mul", y, late_step)
    return y if late_bias is None else build.op("Add", y, late_bias)


def quantize_with_constant_scale(x: ir.Value, scheme: Dynamic, fitted: Arrays, build: Builder) -> Input:
    """The caller corrects the result where `x` saturates: see `clipped_patches.py`."""
    step, zero = build.constant(fitted["input step"], FLOAT), build.constant(fitted["input zero"], UINT8)
    first = Quantized.of(x, step, zero, build)
    if not scheme.twice:
        return Input((first,))
    second_step = build.constant(fitted["input step"] * (1 - FIRST_SHARE), FLOAT)
    return Input((first, Quantized.of(_rest(x, first, build), second_step, zero, build)))


def per_token(x: ir.Value, scheme: Dynamic, zero: int, traits: InputTraits, build: Builder) -> Input:
    """Quantize each row of `x` by its own range. The step of a row with a NaN or an infinity is NaN."""
    below, above = scheme.reach(zero)
    # Before 1.32, onnxruntime gives an empty tensor the wrong shape for an axis that is counted from the end.
    axes = [len(shape(x) or ()) - 1]
    step = build.op("Mul", build.op("ReduceMax", x, axes=axes), 1 / above)
    if scheme.rotates or not traits.is_nonnegative:
        step = build.op("Max", step, build.op("Mul", build.op("ReduceMin", x, axes=axes), -1 / below))
    step = build.op("Add", step, LEAST_STEP)
    one, offset = build.constant(1, FLOAT), build.constant(zero, UINT8)
    if not scheme.twice and build.opset >= 14:
        terms = [Quantized(_quantized_by_row(x, step, offset, build), one, offset)]
    else:
        in_steps = build.op("Mul", x, build.op("Reciprocal", step))
        terms = [Quantized.of(in_steps, one, offset, build)]
        if scheme.twice:
            second_step = build.constant(1 - FIRST_SHARE, FLOAT)
            terms.append(Quantized.of(_rest(in_steps, terms[0], build), second_step, offset, build))
    if traits.is_uniform:
        return Input(tuple(terms), step)
    if build.opset < 12:  # ReduceMin takes no uint8.
        return Input(tuple(terms), add_nan_to_nonfinite_rows(step, x, traits.feature_count, build))
    # An infinity divided by its step is NaN too. Reading bytes takes a fifth of the time of a check of the floats.
    is_finite = build.cast(build.op("ReduceMin", terms[0].whole, axes=axes), BOOL)
    return Input(tuple(terms), build.op("Where", is_finite, step, np.nan))


def _quantized_by_row(x: ir.Value, step: ir.Value, zero: ir.Value, build: Builder) -> ir.Value:
    """In one pass, which only a matrix can have."""
    steps = build.op("Reshape", step, build.constant([-1], INT64))
    zeros = build.op("Expand", zero, build.op("Shape", steps))
    rows = typed(build.op("QuantizeLinear", build.op("Flatten", x, axis=-1), steps, zeros, axis=0), UINT8)
    return build.op("Reshape", rows, build.op("Shape", x), dims=shape(x), allowzero=1)


def _rest(x: ir.Value, first: Quantized, build: Builder) -> ir.Value:
    taken = first._replace(step=build.op("Mul", first.step, FIRST_SHARE))
    return build.op("Sub", x, taken.real(build))


def rotate_features(x: ir.Value, features: int, build: Builder) -> ir.Value:
    if (dims := shape(x)) is not None:
        kept = build.constant([0] * (len(dims) - 1), INT64)
    else:
        kept = build.op("Mul", build.op("Slice", build.op("Shape", x), starts=[0], ends=[-1]), 0)

    def ending_in(value: ir.Value, *sizes: int) -> ir.Value:
        return build.op("Reshape", value, build.op("Concat", kept, build.constant(sizes, INT64), axis=0))

    groups = ending_in(x, features // GROUP, GROUP)
    return ending_in(build.op("MatMul", groups, build.constant(ROTATION, FLOAT)), features)
