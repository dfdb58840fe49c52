"""The facts that one fusion leaves for a later fusion or pass. A fact that only one module reads is declared there."""

from typing import NamedTuple

import onnx_ir as ir

from fusions.algebra.dims import Dim
from fusions.algebra.indices import Lookup
from fusions.graph.facts import Fact


class RotationTables(NamedTuple):
    """Each is [1 or batch, length, pairs]."""

    cos: ir.Value
    sin: ir.Value


ROTATION_TABLES = Fact[ir.Value, RotationTables]("rotation tables")
"""From `rotary`, on its kernel's result, for `attention`, which rotates Q and K at once if they share them."""

PADDING = Fact[ir.Value, Lookup]("padding")
"""From `attention`, on a self-attention's result, for `remove_padding`: only the tokens where this holds matter."""

KEYS_READ = Fact[ir.Value, Dim]("keys read")
"""From `attention`, on a mask [batch, key] that is looked up, for `safeguards/lengthening.py`: how far it is read."""

FITS_KERNEL_TYPE = Fact[ir.Value, bool]("fits kernel type")
"""From `attention`, on a bias, for the precision's pass: it has been brought into the range of `computes_in`."""

BOUNDS_HIDDEN_KEYS = Fact[ir.Node, bool]("bounds hidden keys")
"""From `attention`, on a Mod, for the precision's pass: it leaves ordinary values unchanged, and makes no index."""

SIZES_WITH_ZEROS = Fact[ir.Value, ir.Value]("sizes with zeros")
"""From the builder, on a Reshape's target that fails if two sizes are 0, for `safeguards/reshapes.py`: the sizes."""
