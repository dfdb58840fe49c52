"""16-bit floats with float32's range, for a model that overflows fp16. They round eight times as coarsely."""

from fusions.precisions import ROUNDING_ONLY, Precision

PRECISION = Precision(
    apply="fusions.passes.fp16:to_halves",
    computes_in="BFLOAT16",
    tolerance=ROUNDING_ONLY,
    rounding=2**-7,
    stored_as=("BFLOAT16",),
)
