"""What zoofuse knows about each precision. Every module here describes one, and is named for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fusions.registry import Registry
from fusions.variant import Variant

FULL = "fp32"
"""The precision that leaves a model's own types as they are."""


@dataclass(frozen=True, order=True)
class Tolerance:
    overall: float = 0.0
    """The relative L2 error of a whole output."""
    local: float = 0.0
    """That of its worst row (one token, say) or column (one feature)."""
    unequal: float = 0.0
    """The share of integers, truth values or strings that differ."""


ROUNDING_ONLY = Tolerance(2e-2, 2e-1, 0.01)
"""A larger difference is more than the rounding of floats, however short."""


@dataclass(frozen=True, kw_only=True)
class DefaultBudget:
    """What quantization may cost on the samples of a user who has not said."""

    error: float = 0.05
    """The relative L2 error, on each sample, of an output of no known kind."""
    measured_error: float = 0.08
    """That of an embedding, or of a classifier's answer, for which the following count too."""
    cosine: float = 0.9975
    """The least mean cosine between an embedding and the original's."""
    divergence: float = 0.01
    """The most mean KL divergence from the original's distribution, in nats."""
    agreement: float = 0.9
    """The least share of rows with the original's likeliest class or token."""


@dataclass(frozen=True, kw_only=True)
class Precision:
    # How to build it.
    apply: str | None = None
    """`module:function` of the pass, which is called as `function(model, builder, report)` after the fusions."""
    fit: str | None = None
    """`module:function` that gives a layer's schemes, if the precision is calibrated. See `calibration.py`."""
    computes_in: str = "FLOAT"
    """ONNX's name for the type that the fused kernels will get."""
    needs: tuple[str, ...] = ()
    """The kernels that a backend must have."""
    variants: Mapping[str, Variant] | None = None
    """Those to race, in place of the backend's."""
    races_variants: bool = True
    """False to take only the backend's first."""
    with_fast_halves: Precision | None = None
    """How to build it instead on a backend whose 16-bit floats are fast."""

    # How to judge it.
    tolerance: Tolerance
    rounding: float | None = None
    """The relative error of a long sum. None where values move in whole steps."""
    budget: DefaultBudget = DefaultBudget()
    """Where they do, this holds on the samples, and `tolerance` only tells a working model from a broken one."""

    # How to tell that a model has it already.
    stored_as: tuple[str, ...] = ()
    """ONNX's names for the types of its tensors."""
    operator_marks: tuple[str, ...] = ()
    """Parts of its operators' names."""


def weights_only_in_fp16(precision: Precision, bits: int) -> Precision:
    """A quantized precision for a backend that has no integer products, and on which nothing is calibrated."""
    return replace(
        precision,
        apply="fusions.passes.int8:quantize_in_fp16",
        fit=None,
        computes_in="FLOAT16",
        needs=("ms::MatMulNBits",),
        variants={"default": Variant(weight_bits=bits)},
    )


PRECISIONS = Registry[Precision](__name__, "PRECISION")
