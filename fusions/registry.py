"""Finds the backends and the precisions: each is a module of its folder, or an entry point of another package."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import TypeVar

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """`fusions.backends` gives the entry points `zoofuse.backends`. A built-in module holds its value as `constant`."""

    def __init__(self, package: str, constant: str) -> None:
        self._package, self._constant = package, constant

    @cached_property
    def _places(self) -> dict[str, str]:
        group = self._package.replace("fusions.", "zoofuse.")
        plugged = {entry.name: entry.value for entry in entry_points(group=group)}
        modules = pkgutil.iter_modules(importlib.import_module(self._package).__path__)
        built_in = {module.name: f"{self._package}.{module.name}:{self._constant}" for module in modules}
        return built_in | dict(sorted(plugged.items())) | built_in

    def __getitem__(self, name: str) -> T:
        return pkgutil.resolve_name(self._places[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
