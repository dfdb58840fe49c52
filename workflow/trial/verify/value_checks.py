"""Checks that an unusual value reaches the same output positions in a candidate as in the original.

1. A position that does not depend on the value in the original does not depend on it in the candidate.
2. A NaN or an infinity that reaches the original's output is not turned into a finite answer.
3. At full precision, the positions that do depend on the value have the original's result.
"""

import math
from collections.abc import Mapping
from dataclasses import astuple
from functools import cache

import numpy as np

from fusions.precisions import FULL, PRECISIONS, ROUNDING_ONLY
from workflow.trial.child import ChildError
from workflow.trial.device import GPU_MEMORY
from workflow.trial.inputs.cases import Case, tensors
from workflow.trial.load import Load
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.comparison import WrongError, describe_run_error
from workflow.trial.verify.dependence import find_changes, is_finite
from workflow.trial.verify.difference import Difference, MismatchError, excess, widest
from workflow.trial.verify.noise import DRAWS, MARGIN, UNBOUNDED, Noise
from workflow.trial.verify.reference import Reference
from workflow.trial.verify.value_cases import PerturbedCase

MAX_COMPARED_MAGNITUDE = math.sqrt(np.finfo(np.float32).max)
"""The square of a larger value overflows, so the original's own result is no standard where it depends on one."""
MAX_HALF_PRECISION_CACHE_VALUE = 1000
"""A cache holds what the model returned, so a 16-bit candidate never receives a finite value beyond its range."""
MISSING_VALUE_OPS = {"Imputer", "IsInf", "IsNaN"}

Outputs = Mapping[str, np.ndarray]


class ValueChecker:
    def __init__(self, reference: Reference, noise: Noise) -> None:
        self._reference, self._noise, self._device = reference, noise, reference.device
        self._get_reliable_positions = cache(self._find_reliable_positions)
        self._is_unstable = cache(self._measure_instability)

    def check_candidate(self, load: Load, budget: Budget, *, computes_in_16_bits: bool) -> None:
        """Raise WrongError or ChildError if `load` fails a check. The error has no `case`: none suits calibration."""
        base, base_outputs = None, dict[str, np.ndarray]()
        float_limit = self._get_float_limit(budget, computes_in_16_bits=computes_in_16_bits)
        for perturbed in self._reference.value_cases.perturbed:
            if computes_in_16_bits and self._overflows_cache(perturbed):
                continue
            try:
                if perturbed.base is not base:
                    base, base_outputs = perturbed.base, self._run(load, perturbed.base)
                outputs = self._run(load, perturbed.case)
            except ChildError as error:
                if error.kind != GPU_MEMORY and self._noise.is_unreliable(perturbed.case):
                    base = None
                    continue
                raise describe_run_error(self._reference, perturbed.case, error) from None
            for name in perturbed.dependence:
                check = _OutputCheck(self._reference, perturbed, name, base_outputs.get(name), outputs.get(name))
                if violation := self._find_violation(check, budget, float_limit):
                    raise WrongError(f"on `{perturbed.case.name}`, `{name}` {violation}")

    def _find_violation(self, check: _OutputCheck, budget: Budget, float_limit: Difference) -> str | None:
        """The original's default session is run only to excuse a violation, since that costs time."""
        perturbed, allows_noise = check.perturbed, budget.precision.rounding is not None and not budget.is_given
        compares_dependent = self._compares_dependent_positions(perturbed, check.name, budget)

        def apply_checks(positions: np.ndarray) -> str | None:
            if violation := check.check_independent(positions, float_limit, allows_noise=allows_noise):
                return violation
            if violation := check.check_non_finite(positions):
                return violation
            # Rounding errors grow with an outlier, so each limit holds only where the original is stable within it.
            for limit in (budget.widest, widest(self._noise.loudest, budget.widest)) if compares_dependent else ():
                violation = check.check_dependent(positions, limit)
                if not violation or not self._is_unstable(perturbed, check.name, limit):
                    return violation
            return None

        if apply_checks(np.array(True)) is None:
            return None
        return apply_checks(self._get_reliable_positions(perturbed).get(check.name, np.array(False)))

    def _get_float_limit(self, budget: Budget, *, computes_in_16_bits: bool) -> Difference:
        """Return the limit for rounding alone. Quantization error does not excuse a dependence."""
        if budget.precision.rounding is not None:
            return budget.widest
        return ROUNDING_ONLY if computes_in_16_bits else self._reference.floats.tolerance

    def _overflows_cache(self, perturbed: PerturbedCase) -> bool:
        has_cache = not set(perturbed.input_names).isdisjoint(self._reference.maker.having("cache"))
        return has_cache and MAX_HALF_PRECISION_CACHE_VALUE < abs(perturbed.fill_value or 0) < math.inf

    def _compares_dependent_positions(self, perturbed: PerturbedCase, output_name: str, budget: Budget) -> bool:
        value, is_full_precision = perturbed.fill_value, budget.precision is PRECISIONS[FULL]
        if value is None:
            return False
        if math.isfinite(value):
            return is_full_precision and abs(value) < MAX_COMPARED_MAGNITUDE
        readers = (node for name in perturbed.input_names for node, _ in self._reference.graph.readers[name])
        handles_missing_values = math.isnan(value) and any(node.op_type in MISSING_VALUE_OPS for node in readers)
        is_float = perturbed.case.outputs[output_name].glimpse.dtype.kind == "f"  # the argmax of NaNs is arbitrary
        return handles_missing_values or (is_full_precision and is_float)

    def _find_reliable_positions(self, perturbed: PerturbedCase) -> dict[str, np.ndarray]:
        """Return where the original behaves at onnxruntime's default optimization level as it does without it."""
        try:
            before, after = (self._run(self._reference.as_loaded, case) for case in (perturbed.base, perturbed.case))
        except ChildError as error:
            if error.kind in (GPU_MEMORY, "crash", "hang"):
                raise
            return {}
        expected, positions = tensors(perturbed.case.reference), {}
        for name, dependence in perturbed.dependence.items():
            if all(name in outputs and outputs[name].shape == expected[name].shape for outputs in (before, after)):
                leaks = dependence.is_independent & find_changes(before[name], after[name])
                positions[name] = ~leaks & (is_finite(after[name]) == is_finite(expected[name]))
        return positions

    def _measure_instability(self, perturbed: PerturbedCase, output_name: str, candidate_limit: Difference) -> bool:
        """Whether the optimizer or rounding noise moves the dependent positions by 1 / MARGIN of `candidate_limit`."""
        limit = Difference(*(value / MARGIN for value in astuple(candidate_limit)))
        positions = self._get_reliable_positions(perturbed).get(output_name, np.array(True))
        for load in (self._reference.as_loaded, *[self._noise.get_jittered_load(self._reference.floats)] * DRAWS):
            try:
                actual = self._run(load, perturbed.case).get(output_name)
            except ChildError:
                continue
            if _OutputCheck(self._reference, perturbed, output_name, None, actual).check_dependent(positions, limit):
                return True
        return False

    def _run(self, load: Load, case: Case) -> dict[str, np.ndarray]:
        return tensors(self._device.native.run(load, case.request))


class _OutputCheck:
    """One output of a candidate on one perturbed case. Each check returns a violation among `positions`, or None."""

    def __init__(
        self,
        reference: Reference,
        perturbed: PerturbedCase,
        name: str,
        actual_base: np.ndarray | None,
        actual: np.ndarray | None,
    ) -> None:
        self._reference, self.perturbed, self.name = reference, perturbed, name
        self._dependence = perturbed.dependence[name]
        self._expected_base, self._expected = (tensors(one.reference)[name] for one in (perturbed.base, perturbed.case))
        self._actual_base, self._actual = (
            value if value is not None and value.shape == self._expected.shape else None
            for value in (actual_base, actual)
        )
        visible = reference.get_visible_positions(perturbed.case, name)
        self._visible = np.array(True) if visible is None else visible
        self._has_non_finite_input = not math.isfinite(perturbed.fill_value or 0)

    def check_independent(self, positions: np.ndarray, limit: Difference, *, allows_noise: bool) -> str | None:
        """The result must be the candidate's own on the base input or, as from a slower path, the original's."""
        compared = self._dependence.is_independent
        if self._has_non_finite_input and self._actual is not None:
            # The original gives NaN for 0 * NaN behind a mask. A candidate that skips the position gives the answer.
            is_recovered = ~is_finite(self._expected) & is_finite(self._actual)
            compared = compared | (self._dependence.ignores_mild_values & is_recovered)
        compared = compared & positions & self._visible
        if not compared.any() or self._actual_base is None:
            return None
        change = self._measure(self._actual_base, self._actual, compared)
        if not (violation := excess(change, limit)):
            return None
        if allows_noise:
            base_error = self._measure(self._expected_base, self._actual_base, compared)
            limit = widest(limit, Difference(*(MARGIN * value for value in astuple(base_error) if value < math.inf)))
        if not excess(self._measure(self._expected_base, self._actual, compared), limit):
            return None
        return f"changes where the original does not depend on that: it {_describe(change, violation)}"

    def check_non_finite(self, positions: np.ndarray) -> str | None:
        if not self._has_non_finite_input or self._actual is None:
            return None
        required = self._dependence.changes_with_mild_values & ~is_finite(self._expected) & positions & self._visible
        finite = is_finite(self._actual)
        # Whether an infinity survives an activation depends on the order of the sums, so one anywhere suffices.
        lost = required & (finite if math.isnan(self.perturbed.fill_value or 0) else finite.all())
        return f"is finite at {lost.sum()} positions where the original is not" if lost.any() else None

    def check_dependent(self, positions: np.ndarray, limit: Difference) -> str | None:
        compared = ~self._dependence.is_independent & is_finite(self._expected) & positions & self._visible
        if not compared.any():
            return None
        error = self._measure(self._expected, self._actual, compared)
        violation = excess(error, limit)
        return violation and _describe(error, violation)

    def _measure(self, expected: np.ndarray, actual: np.ndarray | None, compared: np.ndarray) -> Difference:
        try:
            return (
                UNBOUNDED if actual is None else self._reference.measure_output(self.name, expected, actual, compared)
            )
        except MismatchError:
            return UNBOUNDED


def _describe(error: Difference, violation: str) -> str:
    return "has a NaN, an infinity or another shape" if error == UNBOUNDED else violation
