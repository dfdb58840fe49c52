"""What a type of float can be trusted with."""

import onnx_ir as ir

from fusions.graph.nodes import FLOAT, dtype_of

SHORT_LIMIT = 6e4
"""Every 16-bit float holds this, with room to add an ordinary number or to scale it."""


def is_short(dtype: ir.DataType) -> bool:
    """Whether it has less range, or fewer digits, than float32."""
    return dtype.bitwidth < FLOAT.bitwidth


def safe_limit(dtype: ir.DataType) -> float:
    """The largest number to give a kernel that computes in this type."""
    return SHORT_LIMIT if is_short(dtype) else float(FLOAT.max)


def widest_type(*values: ir.Value) -> ir.DataType:
    return max(map(dtype_of, values), key=lambda dtype: dtype.bitwidth)
