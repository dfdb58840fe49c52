"""Holds one candidate's outputs to their limits, case by case.

The original's own noise never raises a limit outright. A difference over the limit is a *doubt* if noise could explain
it, and wrong otherwise. A doubt is settled in one of two ways:

1. The candidate is within the limit when it is loaded exactly, as the reference was. So the excess came from
   onnxruntime's optimizer or from TF32, which move the original too.
2. The original magnifies its own rounding errors as much on that case. The case is then set aside, provided that most
   of the cases which tell anything about that output are within the limit.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from workflow.trial.child import ChildError
from workflow.trial.device import GPU_MEMORY
from workflow.trial.inputs.cases import Case
from workflow.trial.load import Load
from workflow.trial.redaction import redact_runtime_error
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.difference import Difference, MismatchError, excess, widest
from workflow.trial.verify.noise import UNBOUNDED, Noise
from workflow.trial.verify.reference import Reference


class WrongError(Exception):
    def __init__(
        self, reason: str, error: float | None = None, tolerance: float | None = None, case: Case | None = None
    ) -> None:
        super().__init__(reason)
        self.error, self.tolerance, self.case = error, tolerance, case


class ChaosError(Exception):
    """The candidate differs where the original is no standard for anything."""


class Comparison:
    def __init__(self, reference: Reference, noise: Noise, load: Load, budget: Budget) -> None:
        """A tolerance that the user has given makes no allowance for noise."""
        self._reference, self._noise, self._device, self._load = reference, noise, reference.device, load
        self._precision, self._is_strict = budget.precision, budget.is_given
        self._budget, self._held_out = budget, set(reference.cases.held_out)
        self._doubts: list[Case] = []
        self._mask_cases = reference.value_cases.masks
        self.error, self.tolerance = 0.0, budget.widest.overall
        """The largest error, and what was allowed where it arose. A quantized model's is that on held-out samples."""
        self.allowances: list[str] = []

    def run(self, case: Case) -> dict[str, Any] | None:
        """The candidate's outputs, unless the case does not count. Raises WrongError, ChaosError or ChildError."""
        try:
            outputs = self._device.native.run(self._load, case.request)
        except ChildError as error:
            is_refusal = error.kind not in ("crash", "hang", GPU_MEMORY)
            if (case.may_refuse and is_refusal) or (error.kind != GPU_MEMORY and self._noise.is_unreliable(case)):
                return None
            raise describe_run_error(self._reference, case, error) from None
        if case.violates_padding and self._device.backend.on_gpu:
            outputs = _replace_nans(case, outputs)
        try:
            for name, (found, what) in self._differences(case, self._as_empty(case, outputs)).items():
                self._hold(case, name, found, what)
        except WrongError:
            if self._noise.is_unreliable(case):
                self.allowances.append(f"`{case.name}` is set aside: as users load it, the original fails on it too")
            elif case is self._reference.cases.kept[0] and (chaos := self._noise.chaos(case)):
                raise ChaosError(
                    f"the original does not agree with itself: with rounding errors of float32's size, on "
                    f"`{case.name}`, {chaos}. If real inputs are tamer, put a sample beside the model"
                ) from None
            else:
                raise
        return outputs

    def settle_doubts(self) -> None:
        exact, unstable = self._device.exact(self._load), defaultdict(list)
        unexplained = defaultdict[str, list[WrongError]](list)
        for case in dict.fromkeys(self._doubts):
            for name, (found, what) in self._differences(case, self._device.native.run(exact, case.request)).items():
                if not excess(found, limit := self._budget.limit(case, name)):
                    continue
                wrong = self._wrong(case, name, found, what, limit)
                if excess(found, widest(limit, self._noise.from_rounding(case, name, self._precision, found))):
                    forced = self._noise.from_rounding(case, name, self._precision, found, forces_steps=True)
                    unexplained[name].append(wrong)
                    # A step that no usual draw causes is a rare event. On most cases, it is the candidate's error.
                    are_rare = 2 * len(unexplained[name]) < _telling(name, self._reference.cases.kept)
                    if excess(found, widest(limit, forced)) or not are_rare:
                        raise wrong
                unstable[name].append((case, wrong))
        for name, doubts in unstable.items():
            # A quantized original turns any rounding into a whole step, on every case.
            are_few = 2 * len(doubts) < _telling(name, self._reference.cases.kept)
            if not are_few and not self._reference.is_quantized:
                wrong = doubts[0][1]
                cause = "the original magnifies its own rounding errors on most inputs, so it may need a `tolerance`"
                raise WrongError(f"{wrong}; {cause}", wrong.error, wrong.tolerance, wrong.case)
        if aside := list(dict.fromkeys(case.name for doubts in unstable.values() for case, _ in doubts)):
            more = f" and {len(aside) - 1} more" if aside[1:] else ""
            self.allowances.append(
                f"`{aside[0]}`{more} set aside: there the original magnifies its own rounding errors"
            )
        elif self._doubts:
            self.allowances.append(
                f"the original's own noise raised the limit to {self.tolerance:.2g}; with onnxruntime's optimizer "
                f"and TF32 off, the error is within {self._budget.widest.overall:.2g}"
            )

    def _as_empty(self, case: Case, outputs: dict[str, Any]) -> dict[str, Any]:
        """onnxruntime reads a computed 0 in a Reshape as "keep", so what is empty anyway may differ in its axes."""
        reshaped = {}
        for name, value in outputs.items() if case.kind == "irregular" else ():
            shape = case.outputs[name].shape if name in case.outputs else ()
            is_empty = isinstance(value, np.ndarray) and value.size == 0 and 0 in shape
            if is_empty and value.ndim == len(shape) and value.shape != shape:
                reshaped[name] = value.reshape(shape)
                self.allowances.append(
                    f"on `{case.name}`, `{name}` is {list(value.shape)}, not {list(shape)}: both are empty"
                )
        return outputs | reshaped

    def _differences(self, case: Case, outputs: dict[str, Any]) -> dict[str, tuple[Difference, str | None]]:
        """For each output, how far it is off and, if it cannot be measured, in what way."""
        try:
            return {name: (found, None) for name, found in self._budget.differences(case, outputs).items()}
        except MismatchError as mismatch:
            return {mismatch.output: (UNBOUNDED, str(mismatch))}

    def _hold(self, case: Case, name: str, found: Difference, what: str | None) -> None:
        allowed = self._budget.limit(case, name)
        if excess(found, allowed):
            allowed = self._with_noise(case, name, found)
            if excess(found, allowed):
                raise self._wrong(case, name, found, what, allowed)
            self._doubts.append(case)
        if self._is_reported(case, name) and self.error < found.overall and allowed.overall < UNBOUNDED.overall:
            self.error, self.tolerance = found.overall, allowed.overall

    def _is_reported(self, case: Case, name: str) -> bool:
        if not self._budget.rests_on_samples:
            return True
        return case in self._held_out and (self._is_strict or self._reference.kinds.get(name) != "cache")

    def _with_noise(self, case: Case, name: str, found: Difference) -> Difference:
        """Each kind of noise costs a load and some runs, so it is measured only if it could explain the difference."""
        allowed, is_gross = self._budget.limit(case, name), excess(found, self._noise.loudest)
        if self._is_strict or (is_gross and case.is_plausible):
            return allowed
        if not is_gross:
            allowed = widest(allowed, self._noise.from_loading(case, name))
        if excess(found, allowed):
            allowed = widest(allowed, self._noise.from_rounding(case, name, self._precision, found, forces_steps=True))
        return allowed

    def _wrong(self, case: Case, name: str, found: Difference, what: str | None, allowed: Difference) -> WrongError:
        if what:
            return WrongError(f"on `{case.name}`, {what}")
        reason = f"on `{case.name}`, `{name}` {excess(found, allowed)}"
        if self._reference.parts.get(name):
            reason += ", with each of its parts held to its own scale"
        # The mixed-precision search calibrates on the failing case, which a case with an unusual mask does not suit.
        return WrongError(reason, found.overall, allowed.overall, None if case in self._mask_cases else case)


def describe_run_error(reference: Reference, case: Case, error: ChildError) -> ChildError:
    """Return a candidate's error on `case`. Where there are samples, the other cases are cut from one."""
    message = redact_runtime_error(error, case.name) if reference.inputs == "samples" else error
    return ChildError(f"on `{case.name}`, {message}", error.kind)


def _replace_nans(case: Case, outputs: dict[str, Any]) -> dict[str, Any]:
    """Replace NaNs by the original's values. A GPU kernel cannot raise an error, so a NaN takes its place."""
    replaced, expected = dict(outputs), case.reference
    for name, value in outputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape == np.shape(expected[name]):
            replaced[name] = np.where(np.isnan(value), expected[name], value)
    return replaced


def _telling(output: str, cases: list[Case]) -> int:
    """How many different values an output takes on these cases, if it is not empty."""
    summaries = (case.outputs.get(output) for case in cases)
    return len({summary.checksum for summary in summaries if summary and summary.glimpse.any()})
