"""Matrix products: which of them can be one, and where their biases go."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import shape
from fusions.catalog import Fusion
from fusions.graph.nodes import dtype_of, kind, only_reader, operands
from fusions.lower.builder import Builder
from fusions.lower.norms import residual
from fusions.recognise.linear import Linear, recognise_linear

Columns = Sequence[tuple[Linear, np.ndarray]]
"""Which columns to take from each projection. The arrays are joined along their last axis, then flattened."""

SHARED_WEIGHT_ELEMENTS = 1 << 25
"""Joining products saves kernel launches and costs a copy. Past this size the launches no longer matter."""


def matrix_of(linear: Linear, build: Builder) -> ir.Value:
    return build.transpose(linear.weight, (1, 0)) if linear.transposed else linear.weight


def joined_matrix(parts: Columns, build: Builder) -> ir.Value:
    """The chosen columns side by side, as one weight of the shape [rows, all of them]."""
    matrices, picks = [matrix_of(linear, build) for linear, _ in parts], [columns for _, columns in parts]
    rows, width = parts[0][0].dims[0], sum(columns.size for columns in picks)
    if len(parts) == 1 and np.array_equal(picks[0], range(parts[0][0].dims[1])):
        return matrices[0]

    def join(*blocks: np.ndarray) -> np.ndarray:
        return np.concatenate(list(map(_take, blocks, picks, strict=False)), -1).reshape(-1, width)

    key = (*matrices, *((columns.shape, columns.tobytes()) for columns in picks))
    return build.derive(join, matrices, (rows, width), key)


def _take(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    first = int(columns.flat[0])
    if np.array_equal(columns.ravel(), np.arange(first, first + columns.size)):  # a view, where `take` would copy
        return matrix[:, first : first + columns.size].reshape(-1, *columns.shape)
    return matrix.take(columns, axis=1)


def joined_bias(parts: Columns) -> np.ndarray:
    return np.concatenate([linear.bias[columns] for linear, columns in parts], -1).ravel()


def project(x: ir.Value, parts: Columns, build: Builder) -> ir.Value:
    """x @ (the chosen columns) + (their biases)"""
    return add_bias(build.op("MatMul", x, joined_matrix(parts, build)), joined_bias(parts), build)


def add_bias(value: ir.Value, bias: np.ndarray, build: Builder) -> ir.Value:
    return build.op("Add", value, build.constant(bias, dtype_of(value))) if bias.any() else value


def unflatten_gemm(gemm: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """reshape(gemm(x, W, b), [*lead, columns]) becomes reshape(x, [*lead, rows]) @ W + b. W is [rows, columns]."""
    reshape, linear = only_reader(gemm.outputs[0], "Reshape"), recognise_linear(gemm.outputs[0])
    if reshape is None or linear is None or len(dims := shape(reshape.outputs[0]) or ()) < 3:
        return None
    rows, width = linear.dims
    if dims[-1] != width:
        return None
    x = build.reshape(linear.x, (*dims[:-1], rows))
    return {reshape.outputs[0]: project(x, [(linear, np.arange(width))], build)}


def fuse_bias_add(add: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """x + bias + skip becomes BiasAdd(x, bias, skip). x and skip are [batch, length, width], the bias [width]."""
    dims = shape(add.outputs[0]) or ()
    if not build.has("ms::BiasAdd") or len(dims) != 3 or not build.require("ms::BiasAdd").takes_width(dims[2]):
        return None
    match residual(add.outputs[0], build):
        case x, skip, ir.Value() as bias if shape(x) == shape(skip) == dims:
            build.require_float(x)
            return {add.outputs[0]: build.op("ms::BiasAdd", x, build.reshape(bias, dims[2:]), skip)}
    return None


def share_matmuls(anchor: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """x @ W1, x @ W2, x @ W3, ... become split(x @ [W1 W2 W3 ...]). x is [..., rows], and each W [rows, its own]."""
    if not build.backend.launch_bound or recognise_linear(anchor.outputs[0]) is None:
        return None
    x = operands(anchor)[0]
    siblings = [node.outputs[0] for node in x.consumers() if node.graph is anchor.graph and kind(node) == kind(anchor)]
    group = {y: linear for y in siblings if (linear := recognise_linear(y)) and linear.x is x}
    widths = [linear.dims[1] for linear in group.values()]
    if len(group) < 3 or sum(widths) * group[anchor.outputs[0]].dims[0] > SHARED_WEIGHT_ELEMENTS:
        return None
    joined = project(x, [(linear, np.arange(linear.dims[1])) for linear in group.values()], build)
    pieces = build.node("Split", [joined], {"axis": len(known(joined)) - 1, "split": widths}, len(group))
    return dict(zip(group, pieces, strict=True))


GEMM = Fusion(
    "A Gemm between two Reshapes becomes a MatMul on the tensor as it was, which frees its bias to be fused.",
    ("Gemm",),
    unflatten_gemm,
)
BIAS_ADD = Fusion(
    "A bias and a residual sum with no norm after them. CUDA only.", ("Add",), fuse_bias_add, after=("skip_layer_norm",)
)
SHARED_MATMUL = Fusion(
    "Three or more products of the same input, as one product and a Split. CUDA only.",
    ("MatMul", "Gemm"),
    share_matmuls,
    after=("attention", "gated_mlp", "shared_rotary"),
)
