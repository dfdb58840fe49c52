"""Quantizes the products with constant matrices: as in `dynamic.py`, or only their weights, as in `blocks.py`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import shape
from fusions.calibration import Arrays
from fusions.graph.edit import redirect, remove_unused
from fusions.graph.nodes import FLOAT, FLOAT16, attribute, dtype_of, kind, made_by, names, operands, optional, weights
from fusions.lower.builder import Builder
from fusions.passes.int8.blocks import BLOCK_KERNEL, block_size, multiply_by_blocks
from fusions.passes.int8.dynamic import LEAST_OPSET, InputTraits, multiply, per_token, prepare, product
from fusions.passes.int8.layers import INT8, Plan, is_weight, typed
from fusions.passes.int8.nonfinite import add_nan_to_nonfinite_rows, find_uniform_values, is_nonnegative
from fusions.passes.int8.rounding import column_scales, round_to_nearest
from fusions.passes.int8.schemes import DYNAMIC, PRODUCT, TOKEN_PRODUCT, WEIGHTS_ONLY, Dynamic
from fusions.passes.int8.smoothing import apply_smoothing
from fusions.recognise.caches import continues_a_cache

_MOSTLY_POSITIVE = names("Gelu Relu ms::BiasGelu ms::FastGelu ms::Gelu ms::QuickGelu")


def quantize_products(plan: Plan, build: Builder) -> None:
    has_blocks = build.has(BLOCK_KERNEL)
    role = TOKEN_PRODUCT if has_blocks and continues_a_cache(build.model.graph) else PRODUCT
    for nodes, traits in _layers(plan, build, lambda node: is_weight(operands(node)[1], 2)):
        x = typed(operands(nodes[0])[0], FLOAT)
        build.begin(nodes[0], "int8")
        if build.recipe.schemes is None:
            results = _uncalibrated(x, nodes, traits, build)
        elif (scheme := plan.scheme(role, *nodes)) in WEIGHTS_ONLY and has_blocks:
            results = _fitted_blocks(x, nodes, plan.fitted(nodes[0], scheme), WEIGHTS_ONLY[scheme], traits, build)
        elif scheme in DYNAMIC and build.opset >= LEAST_OPSET:
            results = _calibrated(x, nodes, plan.fitted(nodes[0], scheme), DYNAMIC[scheme], traits, build)
        else:
            continue
        for node, result in zip(nodes, results, strict=True):
            plan.replace(node, result)


def quantize_weights(plan: Plan, bits: int, build: Builder) -> None:
    """Only the weights, each to the nearest. See `blocks.py`."""

    def is_wanted(node: ir.Node) -> bool:
        matrix = operands(node)[1]
        if not build.has(BLOCK_KERNEL) or not is_weight(matrix, 2, (FLOAT, FLOAT16)):
            return False
        return block_size(fixed(known(matrix))[attribute(node, "transB", 0)]) is not None

    for nodes, traits in _layers(plan, build, is_wanted):
        build.begin(nodes[0], "blocks")
        x = typed(operands(nodes[0])[0], dtype_of(operands(nodes[0])[1]))
        if not build.backend.on_gpu:  # A GPU does not quantize the input.
            x = _spread_nan_over_rows(_mask_unused_features(x, nodes, traits, build), traits, build)
        for node in nodes:
            build.begin(node, "blocks")
            plan.replace(node, multiply_by_blocks(x, node, bits, build))


def _layers(
    plan: Plan, build: Builder, is_wanted: Callable[[ir.Node], bool]
) -> list[tuple[list[ir.Node], InputTraits]]:
    by_input, traits = defaultdict(list), {}
    uniform_values = set() if build.backend.on_gpu else find_uniform_values(build.model.graph)
    products = [node for node in plan.nodes("MatMul", "Gemm") if is_wanted(node) and not _is_triangular(node)]
    uniform_products = {node for node in products if node.inputs[0] in uniform_values}
    for node in products:
        is_uniform = node in uniform_products and not attribute(node, "transA", 0)
        matmul = _as_matmul(node, build) if kind(node) == "Gemm" else node
        x, matrix = operands(matmul)
        by_input[matmul.graph, x].append(matmul)
        traits[matmul] = InputTraits(fixed(known(matrix))[0], is_nonnegative(x), is_uniform)
    return [(nodes, traits[nodes[0]]) for nodes in by_input.values()]


def _is_triangular(product: ir.Node) -> bool:
    """A triangular matrix mixes time steps causally, and one input scale would make the past read the future."""
    matrix = operands(product)[1]
    row_count, column_count = fixed(known(matrix))
    if row_count != column_count or row_count == 1:
        return False
    data = weights(matrix)
    return any(not side[0, 1:].any() and not np.triu(side, 1).any() for side in (data, data.T))


def _spread_nan_over_rows(x: ir.Value, traits: InputTraits, build: Builder) -> ir.Value:
    """A CPU's MatMulNBits returns NaN for a row that is entirely NaN, but quantizes a single NaN to a number."""
    return x if traits.is_uniform else add_nan_to_nonfinite_rows(x, x, traits.feature_count, build)


def _mask_unused_features(x: ir.Value, nodes: Sequence[ir.Node], traits: InputTraits, build: Builder) -> ir.Value:
    """A feature whose weights are all 0 may hold any fill value, which must not set the scale of the others."""
    if traits.is_uniform:
        return x
    is_used = np.any([weights(operands(node)[1]).any(axis=1) for node in nodes], axis=0)
    return x if is_used.all() else build.op("Mul", x, build.constant(is_used, dtype_of(x)))


def _as_matmul(gemm: ir.Node, build: Builder) -> ir.Node:
    """Spell out alpha * A @ B + beta * C. The MatMul takes the Gemm's name, which is its id."""
    build.begin(gemm, "int8")
    (a, b), c, y = operands(gemm)[:2], optional(gemm, 2), gemm.outputs[0]
    a, b = (build.transpose(v, (1, 0)) if attribute(gemm, flag) else v for v, flag in ((a, "transA"), (b, "transB")))
    matmul = ir.node("MatMul", [a, b], outputs=[ir.Value(name=y.name, type=b.type)], graph=gemm.graph)
    result = matmul.outputs[0]
    if (alpha := attribute(gemm, "alpha", 1)) != 1:
        result = build.op("Mul", result, alpha)
    if c is not None and (beta := attribute(gemm, "beta", 1)) != 0:
        result = build.op("Add", result, c if beta == 1 else build.op("Mul", c, beta))
    redirect(y, result)
    remove_unused([gemm])
    return matmul


def _uncalibrated(x: ir.Value, nodes: Sequence[ir.Node], traits: InputTraits, build: Builder) -> list[ir.Value]:
    matrices = [_rounded(operands(node)[1], build) for node in nodes]
    zero = 16 if made_by(x, *_MOSTLY_POSITIVE) else 128
    given = per_token(_mask_unused_features(x, nodes, traits, build), Dynamic(), zero, traits, build)
    return [product(given, [matrix], build) for matrix in matrices]


def _rounded(matrix: ir.Value, build: Builder) -> tuple[ir.Value, ir.Value]:
    scales, dims = column_scales(weights(matrix)), fixed(known(matrix))
    whole = build.weight(lambda: round_to_nearest(weights(matrix), scales), INT8, dims, (matrix, "int8"))
    return whole, build.constant(scales, FLOAT)


def _calibrated(
    x: ir.Value, nodes: Sequence[ir.Node], fitted: Arrays, scheme: Dynamic, traits: InputTraits, build: Builder
) -> list[ir.Value]:
    x = x if scheme.twice else _with_quicker_gelu(x, nodes, build)
    given = prepare(apply_smoothing(x, fitted["factors"], nodes, build), scheme, fitted, traits, build)
    return [multiply(given, fitted, columns, build) for columns in _columns(nodes)]


def _fitted_blocks(
    x: ir.Value, nodes: Sequence[ir.Node], fitted: Arrays, bits: int, traits: InputTraits, build: Builder
) -> list[ir.Value]:
    evened = _spread_nan_over_rows(apply_smoothing(x, fitted["factors"], nodes, build), traits, build)
    results = []
    for node, columns in zip(nodes, _columns(nodes), strict=True):
        own = {"block": fitted["block"], "whole": fitted["whole"][:, columns], "scales": fitted["scales"][:, columns]}
        results.append(multiply_by_blocks(evened, node, bits, build, own))
    return results


def _columns(nodes: Sequence[ir.Node]) -> list[slice]:
    """Where each product lies in its layer's joined weights."""
    ends = accumulate((fixed(known(operands(node)[1]))[1] for node in nodes), initial=0)
    return [slice(*bounds) for bounds in pairwise(ends)]


def _with_quicker_gelu(x: ir.Value, readers: Sequence[ir.Node], build: Builder) -> ir.Value:
    """The tanh form takes a third less time. It is at most 5e-4 from the erf form, which rounding to 8 bits hides."""
    gelu = made_by(x, "ms::Gelu", "ms::BiasGelu")
    if gelu is None or not set(x.consumers()) <= set(readers):
        return x
    return build.op("ms::FastGelu", *gelu.inputs, dims=shape(x))
