"""Calls a config's `accept` and `measure` functions, in a subprocess of the Python that has the user's packages."""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

import numpy as np

from workflow.trial.spool import Ticket, read_all


def accept(function: str, *arguments: list[Ticket]) -> bool:
    answer = _load_function(function)(*map(read_all, arguments))
    if not isinstance(answer, bool | np.bool_):
        raise TypeError(f"it must return True or False, and returned {answer!r:.100} (a score is for `measure`)")
    return bool(answer)


def score(function: str, *arguments: list[Ticket]) -> float:
    answer = np.asarray(_load_function(function)(*map(read_all, arguments)))
    if answer.dtype.kind not in "fiu" or answer.size != 1 or not np.isfinite(answer):
        raise TypeError(f"it must return one finite number, and returned {answer.tolist()!r:.100}")
    return float(answer.item())


@functools.cache
def _load_function(function: str) -> Callable[..., Any]:
    source, _, name = function.rpartition(":")
    return runpy.run_path(source)[name] if source.endswith(".py") else pkgutil.resolve_name(function)
