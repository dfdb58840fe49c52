"""What passes between a precision that needs data and whoever runs the model to get it.

1. A recipe with `schemes=()` builds a *survey*: the model in floats, with a label on each node of each layer.
2. The caller runs it, and hands what it `Observed` of each layer to the precision's `fit`, which gives `Scheme`s.
3. The caller saves their arrays in a folder, and names that folder and a scheme for each layer in the next recipe.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

Arrays = Mapping[str, "np.ndarray"]
Multiply = Callable[["np.ndarray", "np.ndarray"], "np.ndarray"]
"""What a layer gives, without its bias, for an input and for weights that are laid out like the observed ones."""
Emulate = Callable[["np.ndarray", Multiply], "np.ndarray"]
"""A quantized layer's result for an input, both with their features last. A sum is given its exact result."""
MARK = "zoofuse layer"


@dataclass(frozen=True)
class Observed:
    role: str
    is_real: bool
    """Whether the inputs were samples that may be fitted to."""
    weights: np.ndarray
    """[features, outputs]. Those of several products are joined along the columns."""
    taps: int
    """A convolution's features are the channels of so many pixels, one pixel after another. Otherwise 1."""
    bias: np.ndarray | None
    rows: np.ndarray
    """Some of a product's input vectors, or of a convolution's patches unless it has groups or pads itself."""
    input_count: float
    """How many tokens or pixels it gets in a run."""
    count: float
    """How many it gives."""
    size: float
    """How many numbers."""
    input_range: tuple[float, float]
    """With room for inputs that were not seen."""
    output_range: tuple[float, float]
    """After the clip that follows it, if one does."""


@dataclass(frozen=True)
class Scheme:
    name: str
    arrays: Arrays
    """What the build needs."""
    saving: float
    """The time that it saves, in any unit that all of a precision's schemes share."""
    emulate: Emulate
    """It is pickled, to wait on disk."""


def label(role: str, layer: str, place: int) -> str:
    """`place` is the node's among those of its layer, which is the order in which their weights are joined."""
    return f"{MARK}:{role}:{place}:{layer}"


def read_label(doc_string: str) -> tuple[str, str, int] | None:
    """The role, the layer's id and the place."""
    if not doc_string.startswith(f"{MARK}:"):
        return None
    _, role, place, layer = doc_string.split(":", 3)
    return role, layer, int(place)


def file_of(layer: str, scheme: str) -> str:
    return f"{hashlib.sha1(f'{layer}:{scheme}'.encode()).hexdigest()}.npz"
