"""Fits the schemes that suit a layer to what was observed of it. Each says what it saves, and can be emulated."""

from collections.abc import Iterator
from dataclasses import replace

from fusions.calibration import Observed, Scheme
from fusions.passes.int8.fitting import static
from fusions.passes.int8.fitting.costs import BLOCK_PRODUCT
from fusions.passes.int8.fitting.dynamic import dynamic_schemes
from fusions.passes.int8.fitting.weights_only import in_rows, weights_only
from fusions.passes.int8.schemes import CONVOLUTION, PATCH_PRODUCT, PRODUCT, SUM, TABLE, TOKEN_PRODUCT, WEIGHTS_ONLY


def fit(layer: Observed) -> Iterator[Scheme]:
    if layer.role == TOKEN_PRODUCT:
        # For one token, the kernel for blocks takes a quarter less time than the others.
        by_blocks = list(weights_only(layer, 8, (1 - BLOCK_PRODUCT) * layer.count * layer.weights.size))
        yield from by_blocks or dynamic_schemes(layer)
    if layer.role in (PRODUCT, PATCH_PRODUCT):
        yield from dynamic_schemes(layer)
    if layer.role in (CONVOLUTION, PATCH_PRODUCT) and layer.is_real:
        yield static.convolution(layer)
    if layer.role == SUM and layer.is_real:
        yield static.residual_sum(layer)
    if layer.role == TABLE:
        yield in_rows(layer)


def fit_4_bits(layer: Observed) -> Iterator[Scheme]:
    """Who asks for 4 bits is bound by memory, so these schemes' savings are in bytes."""
    if layer.role in (PRODUCT, TOKEN_PRODUCT):
        for bits in WEIGHTS_ONLY.values():
            yield from weights_only(layer, bits, layer.weights.nbytes - layer.weights.size * bits / 8)
    elif layer.role == TABLE:
        yield replace(in_rows(layer), saving=layer.weights.nbytes - layer.weights.size)
