"""Gather(table [V, H], ids) as Cast(Gather(whole, ids)) * Gather(scales [V, 1], ids): a quarter of the size."""

from collections import defaultdict

import onnx_ir as ir

from fusions.graph.nodes import FLOAT, attribute, operands, tensor
from fusions.lower.builder import Builder
from fusions.passes.int8.layers import Plan, is_weight
from fusions.passes.int8.schemes import TABLE

SMALLEST = 2**19
"""Elements. A smaller table is not worth an error."""


def quantize_tables(plan: Plan, build: Builder) -> None:
    readers = defaultdict(list)
    for node in plan.nodes("Gather"):
        data = tensor(table := operands(node)[0])
        if data is not None and data.size >= SMALLEST and attribute(node, "axis", 0) == 0:
            readers[table].append(node)
    for table, nodes in readers.items():
        # If anything else reads it, the float table stays in the file.
        if set(table.consumers()) != set(nodes) or not is_weight(table, 2):
            continue
        if (scheme := plan.scheme(TABLE, *nodes)) is None:
            continue
        fitted = plan.fitted(nodes[0], scheme)
        for node in nodes:
            build.begin(node, "int8")
            whole, scales = build.constant(fitted["whole"], ir.DataType.INT8), build.constant(fitted["scales"], FLOAT)
            rows, factors = (build.op("Gather", data, operands(node)[1]) for data in (whole, scales))
            plan.replace(node, build.op("Mul", build.cast(rows, FLOAT), factors))
