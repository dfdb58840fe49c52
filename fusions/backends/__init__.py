"""What zoofuse knows about each of onnxruntime's providers. Every module here describes one, and is named for it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

from fusions.registry import Registry
from fusions.variant import Variant

Options = Mapping[str, str]
Version = tuple[int, int]
OLDEST_RUNTIME: Version = (1, 20)


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One operator's limits and quirks on one backend. Types go by ONNX's names, such as `FLOAT16`."""

    since: Version = OLDEST_RUNTIME
    """The first onnxruntime that has it, and computes it right."""
    takes_empty_since: Version | None = OLDEST_RUNTIME
    """The first in which it takes a tensor with no elements, or None if none does. See `passes/safeguards/`."""
    types: tuple[str, ...] = ()
    """The only floats that it takes, where those are fewer than the backend's."""
    widths: tuple[int, ...] | None = None
    """The only sizes that it takes for its input's last axis."""
    largest_group: float = math.inf
    """The most channels that it normalises together."""
    largest_head: float = math.inf
    """The most features in one head."""

    # Attention. See `lower/attention_lengths.py` and `lower/masks.py`.
    fewest_keys: int = 0
    key_alignment: int = 1
    """With a bias, the keys must be a multiple of this wherever the queries are one of `query_alignment`."""
    query_alignment: Mapping[str, int] = field(default_factory=dict)
    """For each type."""
    overflows_on_huge_bias: bool = False
    """It scales its bias, so a fill near the lowest float may become minus infinity."""
    shares_bias_since: Version = OLDEST_RUNTIME
    """The first onnxruntime that reads a bias [batch, 1, query, key] right. Earlier ones need it for each head."""
    packed_head_multiple: Mapping[str, int] = field(default_factory=dict)
    """The types in which it takes Q, K and V as one tensor, each with what the head size must be a multiple of."""

    # Rotary embeddings.
    takes_short_tables: bool = False
    """Its tables may have fewer rows than there are positions, as those of an empty batch do."""

    def takes_empty(self, runtime: Version | None = None) -> bool:
        return self.takes_empty_since is not None and (runtime is None or self.takes_empty_since <= runtime)

    def takes_width(self, width: object) -> bool:
        return isinstance(width, int) and (self.widths is None or width in self.widths)


@dataclass(frozen=True, kw_only=True)
class PartialType:
    """A type of float for which only some operators have a kernel."""

    since: Version
    """The first onnxruntime that is known to have them all."""
    first_opsets: Mapping[str, int]
    """For each of those operators."""

    def has(self, operator: str, opset: int, runtime: Version | None) -> bool:
        return self.first_opsets.get(operator, math.inf) <= opset and (runtime is None or self.since <= runtime)


@dataclass(frozen=True, kw_only=True)
class Backend:
    # Where it runs.
    ort_provider: str
    runtime_package: str = "onnxruntime"
    """What pip installs to get another version of it."""
    on_gpu: bool = False
    """Its trial takes one of the cluster's GPUs."""

    # What it can run.
    kernels: Mapping[str, Kernel] = field(default_factory=dict)
    """Its operators beyond the ONNX standard's. `ms::` stands for the com.microsoft domain."""
    float_types: tuple[str, ...] = ("FLOAT", "FLOAT16")
    """Those that its fused kernels take."""
    partial_types: Mapping[str, PartialType] = field(default_factory=dict)
    """Others that a precision may compute in."""
    checks_indices: bool = True
    """Whether a look-up outside its table is an error."""

    # What costs time.
    launch_bound: bool = False
    """Starting a kernel costs more than a small one's work, so fewer kernels win, even if they do more."""
    plans_per_shape: bool = False
    """The first run at each new shape may take far longer than the next."""
    fast_halves: bool = False
    """It computes in 16-bit floats faster than in float32."""

    # What to race.
    variants: Mapping[str, Variant] = field(default_factory=lambda: {"default": Variant()})
    """First choice first. A precision may bring its own instead."""
    switches: tuple[str, ...] = ()
    """Fields of `Variant`. Each gives every precision one more variant, of that name: its first, with the field set."""
    tuning_options: tuple[Mapping[str, Options], ...] = ()
    """The choices of provider options. Each gives those to set for each operator that a candidate may have."""
    replay_option: str | None = None
    """The provider option that captures a run, and replays it with no launches."""
    exact_options: Options = field(default_factory=dict)
    """The provider options that turn its own approximations off, for the reference."""

    def has(self, operator: str, runtime: Version | None = None) -> bool:
        """`runtime` is a version of onnxruntime, and None the latest."""
        kernel = self.kernels.get(operator)
        return kernel is not None and (runtime is None or kernel.since <= runtime)


BACKENDS = Registry[Backend](__name__, "BACKEND")


@cache
def is_described(operator: str) -> bool:
    """Whether any backend lists this operator, so that one that does not list it lacks it."""
    return any(operator in backend.kernels for backend in BACKENDS.values())


def version_of(runtime: str) -> Version:
    """Raises ValueError for text that names no version that zoofuse can build for."""
    if not (found := re.fullmatch(r"(\d+)\.(\d+)(\.\d+)?", runtime)):
        raise ValueError("expected a version of onnxruntime, such as 1.23")
    if (version := (int(found[1]), int(found[2]))) < OLDEST_RUNTIME:
        raise ValueError("the oldest onnxruntime that zoofuse builds for is {}.{}".format(*OLDEST_RUNTIME))
    return version
