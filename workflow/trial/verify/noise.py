"""How far the original's own outputs move without any fault. It is measured only where a candidate is in doubt."""

import math
from dataclasses import astuple
from functools import cache

import numpy as np

from fusions.precisions import FULL, PRECISIONS, ROUNDING_ONLY, Precision
from workflow.trial.child import ChildError
from workflow.trial.edits.jitter import with_jitter
from workflow.trial.inputs.cases import Case
from workflow.trial.load import Load
from workflow.trial.verify.difference import Difference, MismatchError, excess, widest
from workflow.trial.verify.reference import Reference

MARGIN = 4
"""A candidate may differ from the reference this many times as much as the original does."""
DRAWS = 4
STEP_FORCING_FACTORS = (64, 64, 4096, 4096)
UNBOUNDED = Difference(math.inf, math.inf, math.inf)


class Noise:
    def __init__(self, reference: Reference) -> None:
        self._reference, self._device = reference, reference.device
        self.loudest = max(ROUNDING_ONLY, PRECISIONS[reference.precision].tolerance)
        """What is larger than this is no rounding."""
        self._moved, self._jittered = cache(self._move), cache(self._jitter)

    def from_loading(self, case: Case, output: str) -> Difference:
        """The allowance for onnxruntime's optimizer and TF32. Rounding is luck, so no case is quieter than most."""
        heard = [self._as_loaded(other, output) for other in self._reference.cases.regular[:7]]
        usual = np.median([astuple(noise) for noise in heard], axis=0)
        return _allowance(np.maximum(usual, astuple(self._as_loaded(case, output))), self.loudest)

    def from_rounding(
        self, case: Case, output: str, precision: Precision, wanted: Difference, *, forces_steps: bool = False
    ) -> Difference:
        """The allowance for a case on which the original magnifies its own rounding errors.

        One draw of those may be lucky, so there are more while the allowance is less than `wanted`. In a quantized
        original an error moves a value by a whole step or not at all. With `forces_steps`, further draws have larger
        errors, to show what such a step does on a case where none of the usual draws happened to cause one.
        """
        allowed, most = Difference(), self.loudest if case.is_plausible else UNBOUNDED
        factors = (1,) * DRAWS + (STEP_FORCING_FACTORS if forces_steps and self._reference.is_quantized else ())
        for draw, size in enumerate([precision.rounding * factor for factor in factors] if precision.rounding else []):
            moved = self._moved(self._jittered(size), case, draw)
            noise = Difference() if moved is None else moved.get(output, UNBOUNDED)
            allowed = widest(allowed, _allowance(np.array(astuple(noise)), most))
            if not excess(wanted, allowed):
                break
        return allowed

    def get_jittered_load(self, precision: Precision) -> Load:
        """Return the original with rounding errors of `precision`, which differ from run to run."""
        return self._jittered(precision.rounding)

    def chaos(self, case: Case) -> str | None:
        """How the original fails to agree with itself, if the least rounding errors change its answer outright."""
        moved = self._moved(self._jittered(PRECISIONS[FULL].rounding), case, 0)
        if moved == {}:
            return "its outputs change their shapes"
        changes = ((name, excess(found, self.loudest)) for name, found in (moved or {}).items())
        return next((f"`{name}` {change.partition(' (')[0]}" for name, change in changes if change), None)

    def is_unreliable(self, case: Case) -> bool:
        """Whether the original itself, as users load it, refuses a made-up case, or garbles an irregular one."""
        if case.timed or case.kind == "sample":
            return False
        moved = self._moved(self._reference.as_loaded, case)
        if moved is None:
            return True
        return case.kind == "irregular" and any(
            excess(moved.get(name, UNBOUNDED), self.loudest) for name in case.outputs
        )

    def _as_loaded(self, case: Case, output: str) -> Difference:
        """A difference that is too large to be rounding is a fault of the original, and excuses no candidate."""
        noise = (self._moved(self._reference.as_loaded, case) or {}).get(output, Difference())
        return Difference() if excess(noise, self.loudest) else noise

    def _move(self, load: Load, case: Case, draw: int = 0) -> dict[str, Difference] | None:
        """None if it does not run, and empty if its outputs cannot even be compared. `draw` tells repeats apart."""
        try:
            return self._reference.differences(case, self._device.native.run(load, case.request))
        except MismatchError:
            return {}
        except ChildError:
            return None

    def _jitter(self, size: float) -> Load:
        return self._device.edited(self._reference.exact, with_jitter(self._reference.graph, size))


def _allowance(noise: np.ndarray, most: Difference) -> Difference:
    return Difference(*np.minimum(MARGIN * noise, astuple(most)).tolist())
