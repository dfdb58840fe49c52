"""A sample's arrays, and how they are fitted to a model's inputs."""

from typing import NamedTuple

import numpy as np

from workflow.trial.inputs.signature import Port, Signature

Feeds = dict[str, np.ndarray]


class Sample(NamedTuple):
    name: str
    feeds: Feeds
    calibrates: bool | None = None
    """Whether it is for calibration or is held out, if that is settled by what it was made from."""


class MisfitError(Exception):
    """The sample is for another model."""


def fit(arrays: Feeds, signature: Signature) -> Feeds:
    feeds = {port.name: _convert(arrays[port.name], port) for port in signature.overridable if port.name in arrays}
    for position, port in enumerate(signature.inputs):
        array = arrays.get(port.name, arrays.get(f"arr_{position}"))  # arrays saved with no name go by position
        if array is None:
            raise MisfitError(f"it has no array named `{port.name}`")
        feeds[port.name] = _convert(array, port)
    return feeds


def _convert(array: np.ndarray, port: Port) -> np.ndarray:
    """numpy saves float64 and int64 unless told otherwise, so any type will do that holds the same values."""
    if port.dtype is not None and port.fits(array.shape) and (array.dtype.kind in "OSU") == (port.dtype.kind == "O"):
        if port.dtype.kind == "O":
            return array.astype(str).astype(object)
        with np.errstate(all="ignore"):
            converted = array.astype(port.dtype, order="C")
        if port.dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise MisfitError(f"it holds {array.dtype}{list(array.shape)} for `{port}`")
