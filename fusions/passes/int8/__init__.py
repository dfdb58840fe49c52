"""Quantizes a model's layers to 8 bits or 4, each by the scheme that the recipe names for it.

A layer is a convolution, a table, or all the products of one tensor with constant matrices. `fitting/` fits the
schemes to samples. With no calibration, only the products are quantized, in the way that the variant says.
"""

import onnx_ir as ir

from fusions.lower.builder import Builder
from fusions.passes.fp16 import to_halves
from fusions.passes.int8.convolutions import quantize_convolutions
from fusions.passes.int8.layers import Plan
from fusions.passes.int8.products import quantize_products, quantize_weights
from fusions.passes.int8.tables import quantize_tables
from fusions.report import Report


def quantize(model: ir.Model, build: Builder, report: Report) -> None:
    model.graph.sort()
    plan = Plan(model, build.recipe, report)
    if build.recipe.schemes is not None:
        quantize_products(plan, build)
        quantize_convolutions(plan, build)
        quantize_tables(plan, build)
    elif build.variant.weight_bits:
        quantize_weights(plan, build.variant.weight_bits, build)
    else:
        quantize_products(plan, build)


def quantize_in_fp16(model: ir.Model, build: Builder, report: Report) -> None:
    to_halves(model, build, report)
    quantize(model, build, report)
    report.lowered = list(dict.fromkeys(report.lowered))
