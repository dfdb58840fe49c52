"""A choice among kernels that compute the same. Which is fastest depends on the machine, so they are raced."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    avoids_slow_kernels: bool = False
    """On a CPU these take longer than their parts: SkipLayerNormalization, and attention on a repeated cache."""
    projects_inside_attention: bool = False
    """The attention kernel computes Q, K and V itself, which puts them out of a quantizer's reach."""
    group_query: bool = False
    """A cache with grouped heads goes to GroupQueryAttention: fewer launches, but with a bias no fused arithmetic."""
    winograd: bool = False
    """Convolve with fewer multiplications, and larger weights."""
    weight_bits: int | None = None
    """Quantize only the weights, to this many bits."""
