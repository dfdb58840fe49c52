from tests.fusions.traps import patterns, values  # noqa: F401 - they fill the list
from tests.fusions.traps.parts import TRAPS

__all__ = ["TRAPS"]
