"""Activations, with the bias before them and the gating after them."""

from functools import partial

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, fixed, known
from fusions.algebra.dims import shape
from fusions.algebra.layout import View, trace
from fusions.catalog import Fusion
from fusions.graph.floats import widest_type
from fusions.graph.nodes import dtype_of, either_order, kind, made_by, names, only_reader, operands
from fusions.lower.builder import Builder
from fusions.lower.linear import project
from fusions.recognise.activations import GELU_OPERATORS, recognise_gelu, recognise_hard_sigmoid, recognise_swish
from fusions.recognise.linear import recognise_linear, split_bias
from fusions.report import Refusal

_CUTS = names("Slice Split")


def fuse_gelu(approximate: str, anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """factor * gelu(x + bias) becomes BiasGelu(x, bias), Gelu(x) or, in the tanh form, FastGelu(x, bias), times factor.

    x is [..., width], and the bias, which may be missing, [width].
    """
    if (gelu := recognise_gelu(anchor)) is None or gelu.approximate != approximate:
        return None
    x, bias = split_bias(gelu.x)
    if bias is None and kind(anchor) in GELU_OPERATORS:
        return None
    build.require_float(gelu.x)
    build.require_float(gelu.y)
    if shape(x) == ():
        raise Refusal("the fused kernel does not take a scalar")
    dtype = widest_type(gelu.x, gelu.y)
    inputs = [x] if bias is None else [x, build.reshape(bias, known(x)[-1:])]
    operator = "ms::FastGelu" if approximate == "tanh" else "ms::Gelu" if bias is None else "ms::BiasGelu"
    result = build.op(operator, *(build.cast(value, dtype) for value in inputs))
    result = result if gelu.factor == 1 else build.op("Mul", result, gelu.factor)
    return {gelu.y: build.cast(result, dtype_of(gelu.y))}


def fuse_bias_split_gelu(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """h[..., :half] * gelu(h[..., half:]), where h = x + bias, becomes BiasSplitGelu(x, bias).

    x is [batch, length, 2 * half], and the bias, which may be missing, [2 * half].
    """
    try:
        gelu = recognise_gelu(anchor, _other_halves)
    except Refusal:
        return None  # `gelu` reports it
    if gelu is None or gelu.partner is None or (halves := _halves(gelu.partner, gelu.x)) is None:
        return None
    kernel = build.require("ms::BiasSplitGelu")
    build.require_float(whole := halves[0])
    x, bias = split_bias(whole)
    dims = known(whole)
    if gelu.approximate != "none" or gelu.factor != 1 or not halves[1] or whole.dtype != gelu.y.dtype:
        raise Refusal("the kernel gates the left half with the erf GELU of the right half")
    if len(dims) != 3 or not kernel.takes_width(dims[2]):
        raise Refusal(f"the kernel takes rank 3 and a width in {kernel.widths}")
    bias = build.reshape(bias, dims[2:]) if bias else build.constant(np.zeros(fixed(dims[2:])), dtype_of(x))
    return {gelu.y: build.op("ms::BiasSplitGelu", x, bias)}


def _other_halves(half: ir.Value) -> list[ir.Value]:
    cut = made_by(half, *_CUTS)
    cuts = [node for node in operands(cut)[0].consumers() if kind(node) in _CUTS] if cut else []
    return [piece for node in cuts for piece in node.outputs if piece is not half and _halves(piece, half)]


def _gating(gate: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    """The tensor of the same shape that the gate multiplies, and their product."""
    node = only_reader(gate, "Mul")
    for value, other in either_order(node) if node else ():
        if node and value is gate and other is not gate and shape(other) == shape(gate):
            return other, node.outputs[0]
    return None


def _halves(a: ir.Value, b: ir.Value) -> tuple[ir.Value, bool] | None:
    """The tensor whose last axis the two divide evenly between them, and whether `a` is on the left."""
    try:
        views = [trace(value, _CUTS) for value in (a, b)]
        whole = View.of(views[0].root)
        if not isinstance(half := known(a)[-1], int) or whole.shape[-1] != 2 * half:
            return None
        sides = [whole.cut(len(whole.axes) - 1, slice(start, start + half)) for start in (0, half)]
    except Unknown, IndexError:
        return None
    found, wanted = ([(view.root, view.axes, view.offset) for view in group] for group in (views, sides))
    return (whole.root, found == wanted) if found in (wanted, wanted[::-1]) else None


def fuse_quick_gelu(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """x * sigmoid(alpha * x) becomes QuickGelu(x), for x of any shape."""
    if (swish := recognise_swish(anchor)) is None:
        return None
    build.require_float(swish.x)
    return {swish.y: build.op("ms::QuickGelu", swish.x, alpha=swish.alpha)}


def fuse_hard_sigmoid(clip: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """clip(a * x + b, 0, top) / top becomes HardSigmoid(x), and x times that x * HardSigmoid(x). x has any shape."""
    if (found := recognise_hard_sigmoid(clip)) is None:
        return None
    build.require_float(found.x)
    gate = build.op("HardSigmoid", found.x, alpha=found.alpha, beta=found.beta)
    return {found.y: build.op("Mul", found.x, gate) if found.gates_x else gate}


def fuse_gated_mlp(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """swish(g) * u becomes SwiGLU(g, u), where both are [..., width].

    If they are the halves of one tensor, or two products of one x, it takes them side by side as [..., 2 * width].
    """
    if (swish := recognise_swish(anchor)) is None or (found := _gating(swish.y)) is None:
        return None
    build.require("ms::SwiGLU")
    build.require_float(swish.x)
    up, y = found
    inputs = [swish.x, up]
    first, second = recognise_linear(swish.x), recognise_linear(up)
    if (halves := _halves(swish.x, up)) and halves[1]:
        inputs = [halves[0]]
    elif first and second and first.x is second.x and only_reader(up):
        inputs = [project(first.x, [(linear, np.arange(linear.dims[1])) for linear in (first, second)], build)]
    return {y: build.op("ms::SwiGLU", *inputs, activation_alpha=swish.alpha)}


GELU = Fusion(
    "The erf GELU in any spelling, with its bias.",
    ("Erf", *GELU_OPERATORS),
    partial(fuse_gelu, "none"),
    after=("gemm", "bias_split_gelu"),
)
FAST_GELU = Fusion(
    "The tanh GELU in any spelling, with its bias.",
    ("Tanh", "Sigmoid", "Gelu"),
    partial(fuse_gelu, "tanh"),
    after=("gemm",),
)
BIAS_SPLIT_GELU = Fusion(
    "A bias, a split into halves, and one half gated by the GELU of the other. CUDA only.",
    ("Erf", *GELU_OPERATORS),
    fuse_bias_split_gelu,
)
QUICK_GELU = Fusion(
    "SiLU and QuickGelu: x * sigmoid(alpha * x).",
    ("Sigmoid",),
    fuse_quick_gelu,
    after=("group_norm", "fast_gelu", "gated_mlp"),
)
GATED_MLP = Fusion(
    "The gate and up projections of a SiLU-gated MLP as one product, and the gating as one kernel. CUDA only.",
    ("Sigmoid", "ms::QuickGelu"),
    fuse_gated_mlp,
)
HARD_SIGMOID = Fusion("Hard sigmoid and hard swish, spelled out with a Clip.", ("Clip",), fuse_hard_sigmoid)
