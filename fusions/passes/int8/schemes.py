"""The roles that a layer can have, and the names of the ways to quantize it. `fitting/` fits each to samples."""

from dataclasses import dataclass

import numpy as np

from fusions.calibration import Arrays

PRODUCT, TABLE, SUM, CLIP = "product", "table", "sum", "clip"
TOKEN_PRODUCT = "product that mostly gets one token"
CONVOLUTION = "convolution"
PATCH_PRODUCT = "convolution that is one product of its patches"

STATIC, ROWS = "static", "rows"
WEIGHTS_ONLY = {"8-bit weights": 8, "4-bit weights": 4}


@dataclass(frozen=True)
class Dynamic:
    """A product whose input is quantized as the model runs, with a float result. `dynamic.py` has the formulas."""

    per_token: bool = True
    """If False, the input has a constant scale from the calibration. No scale is ever computed across tokens."""
    rotates: bool = False
    keeps_loud: bool = False
    twice: bool = False

    def reach(self, zero: int) -> tuple[int, int]:
        """The steps below and above the zero point that a token may take."""
        room = ROOM if self.twice else 0
        return zero - max(room, RESERVED_LEVELS), TOP - zero - room


DYNAMIC = {
    "per token": Dynamic(),
    "rotated": Dynamic(rotates=True),
    "loud features in float": Dynamic(keeps_loud=True),
    "rotated with loud features in float": Dynamic(rotates=True, keeps_loud=True),
    "twice per token": Dynamic(twice=True),
    "twice rotated": Dynamic(rotates=True, twice=True),
    "static input": Dynamic(per_token=False),
    "rotated static input": Dynamic(per_token=False, rotates=True),
    "twice static input": Dynamic(per_token=False, twice=True),
}

TOP, LEAST_STEP = 255, 1e-20
FIRST_SHARE = 8 / 9
"""What the first of two products contributes. More leaves the second less to round, but magnifies eE."""
ROOM = 4
"""The steps by which the second product's input may stray beyond the first's."""
RESERVED_LEVELS = 1
"""No finite element of a token is quantized to 0, which is what QuantizeLinear returns for NaN."""
CLIPPED_FRACTION = 0.02
"""The fraction of the samples' patches that exceed a static input range, at each of its ends."""
GROUP = 16
ROTATION = (-1.0) ** np.bitwise_count(np.arange(GROUP)[:, None] & np.arange(GROUP)).astype(np.float32) / GROUP**0.5
"""Hadamard's matrix, which spreads a loud feature evenly over its group, and is its own inverse."""


def get_input_range(fitted: Arrays) -> tuple[float, float]:
    """Return the lowest and the highest value that a layer's constant input scale represents."""
    step, zero = float(fitted["input step"]), int(fitted["input zero"])
    return -zero * step, (TOP - zero) * step
