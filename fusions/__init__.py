"""Rewrites an ONNX model so that onnxruntime runs it faster: `build(source, destination, Recipe())`."""

import importlib
from typing import TYPE_CHECKING, Any

from fusions.catalog import Fusion, available
from fusions.recipe import Recipe, recipes
from fusions.report import Fault, ModelError, Refusal, Report

if TYPE_CHECKING:
    from fusions.building import build
    from fusions.graph.files import weight_files, with_weights_as_inputs
    from fusions.graph.storage import load

__all__ = [
    "Fault",
    "Fusion",
    "ModelError",
    "Recipe",
    "Refusal",
    "Report",
    "available",
    "build",
    "load",
    "recipes",
    "weight_files",
    "with_weights_as_inputs",
]

# These import onnx, which callers that only plan work should not have to wait for.
_ON_FIRST_USE = {
    "build": "building",
    "load": "graph.storage",
    "weight_files": "graph.files",
    "with_weights_as_inputs": "graph.files",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"fusions.{_ON_FIRST_USE[name]}"), name)
