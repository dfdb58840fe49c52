"""Each family writes one fusion's pattern into a draft, in a spelling that the draft picks."""

from collections import Counter

from tests.fusions.spellings import activations, attention, linear, norms, programs, vision

_MODULES = activations, norms, linear, vision, attention, programs
FAMILIES = Counter(family for module in _MODULES for family in module.FAMILIES)
"""A family that is listed several times gets as many cases for each seed."""
