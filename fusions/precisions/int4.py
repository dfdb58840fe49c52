"""4-bit weights. On a CPU a calibration keeps those that need it in 8 bits; on a GPU the rest of the model is fp16."""

from dataclasses import replace

from fusions.precisions import Precision, Tolerance, weights_only_in_fp16
from fusions.variant import Variant

_IN_FLOAT32 = Precision(
    apply="fusions.passes.int8:quantize",
    fit="fusions.passes.int8.fitting:fit_4_bits",
    needs=("ms::MatMulNBits",),
    variants={"default": Variant(avoids_slow_kernels=True, weight_bits=4)},
    tolerance=Tolerance(4e-1, 8e-1, 0.01),
)
PRECISION = replace(_IN_FLOAT32, with_fast_halves=weights_only_in_fp16(_IN_FLOAT32, bits=4))
