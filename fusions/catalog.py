"""Which fusions exist, built in or plugged in, and the order in which they run."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_ir import Node, Value

    from fusions.lower.builder import Builder

GROUP = "zoofuse.fusions"

# In running order. Each fusion's `after` says what it must follow.
BUILT_IN = {
    "einsum": "canonical:EINSUM",
    "softmax": "canonical:SOFTMAX",
    "gemm": "linear:GEMM",
    "batch_norm": "folding:BATCH_NORM",
    "conv_pad": "folding:CONV_PAD",
    "hard_sigmoid": "activations:HARD_SIGMOID",
    "layer_norm": "norms:LAYER_NORM",
    "rotary": "rotary:ROTARY",
    "group_query": "group_query:GROUP_QUERY",
    "attention": "attention:ATTENTION",
    "grouped_heads": "grouped_heads:GROUPED_HEADS",
    "embed_layer_norm": "embedding:EMBED_LAYER_NORM",
    "group_norm": "group_norm:GROUP_NORM",
    "fold_scale": "folding:FOLD_SCALE",
    "channels_last": "channels_last:CHANNELS_LAST",
    "transpose": "transpose:TRANSPOSE",
    "skip_group_norm": "group_norm:SKIP_GROUP_NORM",
    "bias_split_gelu": "activations:BIAS_SPLIT_GELU",
    "gelu": "activations:GELU",
    "fast_gelu": "activations:FAST_GELU",
    "gated_mlp": "activations:GATED_MLP",
    "quick_gelu": "activations:QUICK_GELU",
    "skip_layer_norm": "norms:SKIP_LAYER_NORM",
    "residual_sum": "norms:RESIDUAL_SUM",
    "bias_add": "linear:BIAS_ADD",
    "shared_rotary": "shared_rotary:SHARED_ROTARY",
    "shared_matmul": "linear:SHARED_MATMUL",
    "winograd": "winograd:WINOGRAD",
    "remove_padding": "padding:REMOVE_PADDING",
    "device_sizes": "device_sizes:DEVICE_SIZES",
}


@dataclass(frozen=True)
class Fusion:
    summary: str
    anchors: tuple[str, ...]
    """The operators at which a match begins. `ms::` in front of a name stands for the com.microsoft domain."""
    rewrite: Callable[[Node, Builder], Mapping[Value, Value] | None]
    """Gives the new value for each old one, or None for "not my pattern"; raises Refusal for a near miss."""
    rounds: int = 1
    """How often to go over the graph at most, for a rewrite whose result may match again."""
    after: tuple[str, ...] = ()
    """The fusions that must run first: it reads what they make, or would take a part of their pattern."""


@cache
def _entries() -> dict[str, EntryPoint]:
    """Plug-ins run first, so that they meet the operators that the exporter wrote."""
    plugged = {entry.name: entry for entry in entry_points(group=GROUP) if entry.name not in BUILT_IN}
    built_in = {name: EntryPoint(name, f"fusions.lower.{place}", GROUP) for name, place in BUILT_IN.items()}
    return dict(sorted(plugged.items())) | built_in


@cache
def _own_version() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def available() -> dict[str, str]:
    """Each fusion's version: that of its package for a plug-in, else a digest of this library's source."""
    return {name: entry.dist.version if entry.dist else _own_version() for name, entry in _entries().items()}


def select(names: Sequence[str] | None) -> list[str]:
    """The given names, or all of them, in running order."""
    if unknown := [name for name in names or () if name not in _entries()]:
        raise ValueError(f"no fusion is called {unknown[0]!r}; there are: {', '.join(_entries())}")
    return [name for name in _entries() if names is None or name in names]


def load_fusion(name: str) -> Fusion:
    """Imports a plug-in's code, which may raise anything."""
    entry = _entries()[name]
    if not isinstance(fusion := entry.load(), Fusion):
        raise TypeError(f"{entry.value} is a {type(fusion).__name__}, not a Fusion")
    earlier = set(takewhile(lambda other: other != name, _entries()))
    if late := [other for other in fusion.after if other not in earlier]:
        raise ValueError(f"{name} must run after {late[0]}, which does not come before it")
    return fusion
