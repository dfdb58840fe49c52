"""8-bit products, convolutions and tables. On a GPU, 8-bit weights in an fp16 model."""

from dataclasses import replace

from fusions.precisions import Precision, Tolerance, weights_only_in_fp16
from fusions.variant import Variant

_IN_FLOAT32 = Precision(
    apply="fusions.passes.int8:quantize",
    fit="fusions.passes.int8.fitting:fit",
    needs=("ms::MatMulIntegerToFloat",),
    variants={
        "default": Variant(avoids_slow_kernels=True),
        "weights_only": Variant(avoids_slow_kernels=True, weight_bits=8),
    },
    tolerance=Tolerance(2e-1, 6e-1, 0.01),
    operator_marks=("Quantize", "Dequantize", "Integer", "QLinear", "NBits", "QAttention", "QGemm"),
)
PRECISION = replace(_IN_FLOAT32, with_fast_halves=weights_only_in_fp16(_IN_FLOAT32, bits=8))
