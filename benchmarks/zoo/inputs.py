"""The zoo's sample inputs, and requests like a server's."""

import numpy as np

from benchmarks.zoo.catalog import Kind

Feeds = dict[str, np.ndarray]
SIZES = ("small", "large")
MOST_ROWS, MOST_TOKENS = 8, 256


def samples(kind: Kind) -> dict[str, Feeds]:
    """One input of each of `SIZES`."""
    random = np.random.default_rng(0)
    if kind in ("text encoder", "text decoder"):
        return {"small": _tokens(random, 2, 32), "large": _tokens(random, MOST_ROWS, MOST_TOKENS)}
    if kind == "latent":
        return {"small": _latents(random, 2, 16), "large": _latents(random, 2, 32)}
    name, shape = ("pixel_values", (3, 224, 224)) if kind == "image" else ("input_features", (80, 3000))
    return {"small": {name: _normal(random, 2, *shape)}, "large": {name: _normal(random, 4, *shape)}}


def dynamic_axes(name: str) -> dict[int, str]:
    if name in ("input_ids", "attention_mask"):
        return {0: "batch", 1: "sequence"}
    return {0: "batch", 2: "height", 3: "width"} if name == "sample" else {0: "batch"}


def text_requests(count: int) -> list[Feeds]:
    """Of any batch and length up to the large sample's."""
    random = np.random.default_rng(1)
    shapes = random.integers(1, (MOST_ROWS, MOST_TOKENS), size=(count, 2), endpoint=True)
    return [_tokens(random, batch, length) for batch, length in shapes.tolist()]


def _tokens(random: np.random.Generator, batch: int, length: int) -> Feeds:
    """Padded on the right, as a tokenizer would give them."""
    lengths = random.integers((length + 1) // 2, length, size=(batch, 1), endpoint=True)
    lengths[0] = length
    mask = (np.arange(length) < lengths).astype(np.int64)
    return {"input_ids": random.integers(1000, 20000, mask.shape) * mask, "attention_mask": mask}


def _latents(random: np.random.Generator, batch: int, side: int) -> Feeds:
    return {
        "sample": _normal(random, batch, 4, side, side),
        "timestep": np.full(batch, 500, np.float32),
        "encoder_hidden_states": _normal(random, batch, 77, 768),
    }


def _normal(random: np.random.Generator, *shape: int) -> np.ndarray:
    return random.standard_normal(shape, np.float32)
