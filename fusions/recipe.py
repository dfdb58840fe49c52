"""What to build: a frozen value that, with the source model, decides every byte of the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from fusions.backends import BACKENDS
from fusions.precisions import FULL, PRECISIONS, Precision
from fusions.variant import Variant

Padding = Literal["any", "right"]
DEFAULT_PROVIDER = "cpu"


@dataclass(frozen=True)
class Recipe:
    provider: str = DEFAULT_PROVIDER
    precision: str = FULL
    """`fp32` keeps the model's own types."""
    fusions: tuple[str, ...] | None = None
    """Names of the fusions to apply; None means all of them."""
    padding: Padding = "any"
    """`right` promises that callers pad on the right only, and ignore the outputs at padded positions."""
    variant: str = "default"
    """Which of the target's sets of kernels to use; `recipes` lists those worth racing."""
    skip: tuple[str, ...] = ()
    """Ids from `Report.applied` of the rewrites to leave out."""
    keep_fp32: tuple[str, ...] = ()
    """Ids from `Report.lowered` of the nodes that stay at the model's own precision."""
    runtime: str | None = None
    """The version of onnxruntime that will run it, such as `1.23`. None is the latest."""
    schemes: tuple[tuple[str, str], ...] | None = None
    """The layers to quantize, each with its scheme. None leaves that to the variant. See `calibration.py`."""
    calibration: str | None = None
    """The folder with what those schemes were fitted to."""


def precision_on(provider: str, precision: str) -> Precision:
    """How the precision is built for that provider."""
    described = PRECISIONS[precision]
    return (BACKENDS[provider].fast_halves and described.with_fast_halves) or described


def precisions_of(provider: str) -> list[str]:
    """Those that the provider has the kernels for."""
    if (backend := BACKENDS.get(provider)) is None:
        return []
    types = (*backend.float_types, *backend.partial_types)
    described = {name: precision_on(provider, name) for name in PRECISIONS}
    return [name for name, one in described.items() if one.computes_in in types and all(map(backend.has, one.needs))]


def variants(provider: str, precision: str) -> Mapping[str, Variant]:
    """Raises ValueError for a precision that the provider has no kernels for."""
    if precision not in (offered := precisions_of(provider)):
        takes = ", ".join(offered) or "nothing"
        raise ValueError(f"onnxruntime has no {provider} kernels for {precision}; that provider takes {takes}")
    described = precision_on(provider, precision)
    found = described.variants or BACKENDS[provider].variants
    raced, first = dict(islice(found.items(), None if described.races_variants else 1)), next(iter(found.values()))
    return raced | {name: replace(first, **{name: True}) for name in BACKENDS[provider].switches}


def recipes(
    provider: str, precision: str, fusions: Sequence[str] | None = None, padding: Padding = "any"
) -> list[Recipe]:
    """The candidates worth racing on a target, first choice first."""
    names = None if fusions is None else tuple(fusions)
    return [Recipe(provider, precision, names, padding, variant) for variant in variants(provider, precision)]
