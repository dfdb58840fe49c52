"""The model's own types."""

from fusions.precisions import Precision, Tolerance

PRECISION = Precision(tolerance=Tolerance(1e-4, 1e-4, 0.0), rounding=2**-22)
