"""Half-precision floats, but for the stretches that need float32's range or digits."""

from fusions.precisions import ROUNDING_ONLY, Precision

PRECISION = Precision(
    apply="fusions.passes.fp16:to_halves",
    computes_in="FLOAT16",
    races_variants=False,  # The CPU's others save arithmetic, which it does in float32 all the same.
    tolerance=ROUNDING_ONLY,
    rounding=2**-10,
    stored_as=("FLOAT16",),
)
