"""Layer norm and RMS norm, alone and with the residual sum before them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Shape, as_asked, may_stretch, shape
from fusions.catalog import Fusion
from fusions.graph.floats import widest_type
from fusions.graph.nodes import dtype_of, either_order, is_float, kind, made_by, only_reader, operands, optional
from fusions.lower.builder import Builder
from fusions.recognise.linear import is_vector, split_bias
from fusions.recognise.norms import NORM_OPERATORS, ROOTS, Norm, recognise_norm
from fusions.report import Refusal

SKIP_OPERATORS = {True: "ms::SkipLayerNormalization", False: "ms::SkipSimplifiedLayerNormalization"}


def fuse_layer_norm(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """A norm that is spelled out becomes one operator, with x transposed if the axes are not its last:

    (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + shift    LayerNormalization
    x / sqrt(mean(x²) + epsilon) * scale                           RMSNormalization, or onnxruntime's before opset 23

    The scale and the shift have the shape of the axes.
    """
    if (norm := recognise_norm(anchor)) is None:
        return None
    build.require_float(norm.x)
    build.require_float(norm.y)
    norm = _with_variable_affine(norm)
    dtype = widest_type(norm.x, norm.y)
    rms = "RMSNormalization" if build.opset >= 23 else "SimplifiedLayerNormalization"
    # The kernels normalise the last axes. Two Transposes cost less than the dozen passes that they replace.
    rank = len(known(norm.x))
    perm = sorted(range(rank), key=lambda axis: axis - rank in norm.axes)
    inputs = [build.transpose(build.cast(norm.x, dtype), perm), *affine(norm, dtype, build)]
    operator = "LayerNormalization" if norm.centred else rms
    result = build.op(operator, *inputs, axis=-len(norm.axes), epsilon=norm.epsilon)
    return {norm.y: build.cast(build.transpose(result, np.argsort(perm).tolist()), dtype_of(norm.y))}


def affine(norm: Norm, dtype: ir.DataType, build: Builder) -> list[ir.Value | None]:
    return [build.constant(c, dtype) if isinstance(c, np.ndarray) else c for c in (norm.scale, norm.shift)]


def _with_variable_affine(norm: Norm) -> Norm:
    """Take in a scale and a shift that are not constants, such as weights that the caller may override."""

    def vector(operator: str) -> tuple[ir.Value, ir.Value] | None:
        node = only_reader(norm.y, operator) if norm.axes == (-1,) and norm.x.dtype == norm.y.dtype else None
        for y, other in either_order(node) if node else ():
            if node and y is norm.y and other.is_graph_input() and shape(other) == known(y)[-1:]:
                return node.outputs[0], other
        return None

    if norm.shift is None and np.all(norm.scale == 1) and (found := vector("Mul")):
        norm = replace(norm, y=found[0], scale=found[1])
    if norm.shift is None and norm.centred and (found := vector("Add")):
        norm = replace(norm, y=found[0], shift=found[1])
    return norm


def fuse_skip_layer_norm(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """norm(x + skip + bias) becomes Skip(Simplified)LayerNormalization, which can also return the sum.

    x is [batch, length, width] or [rows, width]. The skip is the same, or is shared by the batch. The bias is [width].
    """
    if kind(anchor) in SKIP_OPERATORS.values():
        return _fold_loose_bias(anchor, build)
    if kind(anchor) in ROOTS and "layer_norm" in (build.recipe.fusions or ["layer_norm"]):
        return None  # what is still spelled out has been declined, with its reason
    if (norm := recognise_norm(anchor)) is None or (parts := residual(norm.x, build)) is None:
        return None
    if build.variant.avoids_slow_kernels:
        raise Refusal("this recipe keeps the sum apart, since the fused CPU kernel is slow")
    x, skip, bias = parts
    build.require_float(norm.x)
    dims = known(norm.x)
    if len(dims) not in (2, 3):
        raise Refusal(f"the fused kernel takes rank 2 or 3, not {len(dims)}")

    def in_the_sum(addend: ir.Value) -> Shape:
        """A Reshape that did not give the size asked for could not have been added to one that has it."""
        return tuple(as_asked(dim) if as_asked(dim) in dims else dim for dim in known(addend))

    if shape(x) is None or in_the_sum(x) != dims:
        x, skip = skip, x
    if len(known(skip)) == len(dims) and may_stretch(known(skip)[0], dims[0]):  # inputs whose axes share no names
        skip = build.expand(skip, dims, x)
    shared_by_the_batch = (dims[1:], (1, *dims[1:])) if len(dims) == 3 else ()
    if in_the_sum(x) != dims or in_the_sum(skip) not in (dims, *shared_by_the_batch):
        raise Refusal("the addends are not shown to have the same shape, but for a batch of one")
    scale, shift = affine(norm, dtype_of(x), build)
    if norm.axes != (-1,) or not all(
        is_vector(c, x) and c.dtype == x.dtype == norm.y.dtype for c in (scale, shift) if c
    ):
        raise Refusal("the fused kernel normalises the last axis, with one scale and shift for each column")
    vectors = [c and build.reshape(c, dims[-1:]) for c in ((scale, shift, bias) if norm.centred else (scale, bias))]
    return build.norm_of_sum(SKIP_OPERATORS[norm.centred], [x, skip, *vectors], norm.y, norm.x, 3, epsilon=norm.epsilon)


def fuse_residual_sum(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """norm(x + skip + bias) becomes norm(Sum(x, skip, bias)), where the skip kernel is slow or is not to be used."""
    keeps_apart = build.variant.avoids_slow_kernels or not build.has(
        SKIP_OPERATORS[kind(anchor) == "LayerNormalization"]
    )
    if not keeps_apart or made_by(total := operands(anchor)[0], "Add") is None:
        return None
    if (parts := residual(total, build)) is None:
        return None
    # Unlike an Add, a Sum is not turned into SkipLayerNormalization when onnxruntime loads the model.
    return {total: build.op("Sum", *parts)}


def residual(total: ir.Value, build: Builder) -> tuple[ir.Value, ir.Value, ir.Value | None] | None:
    """Read a value as `x + skip + bias`, however the three are grouped."""
    inner, bias = split_bias(total)
    if bias is not None and only_reader(inner) is None:
        return None
    node = made_by(inner, "Add", "Sum")
    if node is None or len(node.inputs) != 2:
        return None
    for x, skip in either_order(node) if bias is None else ():
        if found := _loose_bias(x, build):
            return found[0], skip, found[1]
    return operands(node)[0], operands(node)[1], bias


def _loose_bias(value: ir.Value, build: Builder) -> tuple[ir.Value, ir.Value] | None:
    """Take the bias off a value that nothing else reads, also through a Cast."""
    cast = made_by(value, "Cast")
    inner = operands(cast)[0] if cast else value
    x, bias = split_bias(inner)
    if bias is None or not is_float(inner) or only_reader(value) is None or only_reader(inner) is None:
        return None
    return build.cast(x, dtype_of(value)), build.cast(bias, dtype_of(value))


def _fold_loose_bias(node: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """SkipLayerNormalization(x + bias, skip) becomes SkipLayerNormalization(x, skip, bias)."""
    place = 4 if kind(node) == SKIP_OPERATORS[True] else 3
    if optional(node, place) is not None or any(output.uses() for output in node.outputs[1:3]):
        return None
    for side in (0, 1):
        if found := _loose_bias(operands(node)[side], build):
            inputs = [*(optional(node, index) for index in range(place)), build.reshape(found[1], known(found[0])[-1:])]
            inputs[side] = found[0]
            return {old: new for old, new in zip(node.outputs, build.copy(node, inputs), strict=True) if old.uses()}
    return None


LAYER_NORM = Fusion("Layer norm and RMS norm, however the variance is spelled.", ROOTS, fuse_layer_norm)
RESIDUAL_SUM = Fusion(
    "The residual sum before a norm and its bias, as one Sum: in `lean`, and where `skip_layer_norm` has no kernel.",
    NORM_OPERATORS,
    fuse_residual_sum,
    after=("layer_norm", "embed_layer_norm"),
)
SKIP_LAYER_NORM = Fusion(
    "A residual sum, its bias and the norm after it, as one kernel that can also return the sum.",
    (*NORM_OPERATORS, *ROOTS, *SKIP_OPERATORS.values()),
    fuse_skip_layer_norm,
    after=("layer_norm", "embed_layer_norm"),
)
