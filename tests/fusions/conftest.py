import pytest

import fusions
from fusions.backends import BACKENDS


def names_a_gpu(parameter):
    if isinstance(parameter, fusions.Recipe):
        return names_a_gpu(parameter.provider)
    if isinstance(parameter, tuple):
        return any(map(names_a_gpu, parameter))
    return isinstance(parameter, str) and parameter in BACKENDS and BACKENDS[parameter].on_gpu


def pytest_itemcollected(item):
    """A case that is given a GPU's name or recipe is marked `gpu`. Any other that runs on one says so itself."""
    if hasattr(item, "callspec") and names_a_gpu(tuple(item.callspec.params.values())):
        item.add_marker(pytest.mark.gpu)
