"""Fits each layer's schemes on some cases, and measures on others what each scheme alone does to the outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from fusions.calibration import Emulate, Multiply, Observed, Scheme, file_of
from workflow.trial.calibrate.layers import Layer, data_of, features_last
from workflow.trial.calibrate.observe import observe
from workflow.trial.calibrate.survey import Survey
from workflow.trial.calibrate.weighing import limit_weights
from workflow.trial.inputs.cases import Case
from workflow.trial.spool import Spool, Ticket
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.difference import MismatchError

Fit = Callable[[Observed], Iterable[Scheme]]
LEAST_SIZE = 1e-12
RUINOUS = 1e6
"""The share of a limit that stands for any beyond it."""
Values = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Option:
    """One way to quantize one layer."""

    scheme: str
    saving: float
    harm: float
    """The shares of the limits that it spends, in a mean where those that bind count most."""


@dataclass(frozen=True)
class _Fitted:
    name: str
    saving: float
    emulate: Ticket
    shares: dict[tuple[Case, str], float] = field(default_factory=dict)
    """Of each limit, on each case that was probed."""


class Calibrator:
    def __init__(self, budget: Budget, folder: Path) -> None:
        self._budget, self._folder = budget, folder
        self._emulations = Spool(folder / "emulations")
        self._fitted: dict[str, list[_Fitted]] = {}

    def fit(self, survey: Survey, fit: Fit, cases: Sequence[Case], *, is_real: bool) -> None:
        """The arrays of every scheme are left in the folder."""
        for layer, observed in observe(survey, cases, self._folder, is_real=is_real):
            survey.check_time()
            for scheme in fit(observed):
                if scheme.saving > 0:
                    np.savez(self._folder / file_of(layer.id, scheme.name), allow_pickle=False, **scheme.arrays)
                    fitted = _Fitted(scheme.name, scheme.saving, self._emulations.put(scheme.emulate))
                    self._fitted.setdefault(layer.id, []).append(fitted)

    def probe(self, survey: Survey, cases: Sequence[Case]) -> None:
        for case in cases:
            values = survey.watch(case)
            for layer in survey.layers:
                if schemes := self._fitted.get(layer.id):
                    for fitted, shares in zip(schemes, self._shares(survey, layer, case, values), strict=True):
                        fitted.shares.update({(case, limit): share for limit, share in shares.items()})

    def options(self, aim: float) -> dict[str, list[Option]]:
        """By layer. `aim` is the share of each limit that a mix is meant to spend."""
        if not self._fitted:
            return {}
        layers = self._fitted.values()
        limits = list(dict.fromkeys(limit for schemes in layers for one in schemes for limit in one.shares))
        shares = [np.array([[one.shares.get(limit, 0) for limit in limits] for one in schemes]) for schemes in layers]
        weights = limit_weights([np.array([one.saving for one in schemes]) for schemes in layers], shares, aim)
        options = {}
        for (layer, schemes), spent in zip(self._fitted.items(), shares, strict=True):
            harms = (spent @ weights).tolist()
            options[layer] = [Option(one.name, one.saving, harm) for one, harm in zip(schemes, harms, strict=True)]
        return options

    def _shares(self, survey: Survey, layer: Layer, case: Case, values: Values) -> list[dict[str, float]]:
        """For each of a layer's schemes.

        Errors of one size in one layer do much the same harm, whichever scheme made them. So the model is only run for
        the fastest scheme and a middling one, and the harm of the others goes by the size of their errors.
        """
        schemes, multiply = self._fitted[layer.id], partial(survey.multiply, layer)
        changes = [_changes(layer, fitted.emulate.read(), multiply, values) for fitted in schemes]
        sizes = [_size(layer, change, values, survey.bounds(layer)) for change in changes]
        places = range(len(schemes))
        fastest = max(places, key=lambda place: schemes[place].saving)
        others = sorted((place for place in places if place != fastest), key=sizes.__getitem__)
        tried = [fastest, *others[len(others) // 2 :][:1]]
        measured = {place: self._spent(survey, case, changes[place]) for place in tried}
        limits = list(dict.fromkeys(limit for spent in measured.values() for limit in spent))
        rates = {place: np.array([measured[place].get(name, 0) for name in limits]) / sizes[place] for place in tried}
        usual = np.mean(list(rates.values()), axis=0)
        estimates = (size * (rates.get(place, usual) + usual) / 2 for place, size in enumerate(sizes))
        return [dict(zip(limits, estimate.tolist(), strict=True)) for estimate in estimates]

    def _spent(self, survey: Survey, case: Case, changes: Values) -> dict[str, float]:
        try:
            spent = self._budget.spent(case, survey.nudge(case, changes))
        except MismatchError:
            spent = {"NaNs and shapes": RUINOUS}
        return {limit: min(RUINOUS, share) for limit, share in spent.items()}


def _changes(layer: Layer, emulate: Emulate, multiply: Multiply, values: Values) -> Values:
    """What a scheme adds to the output of each of a layer's nodes."""
    first, exact = layer.nodes[0], {node.output[0]: values[node.output[0]] for node in layer.nodes}
    if not all(one.size for one in exact.values()):
        return {}
    if first.op_type == "MatMul":
        ends = np.cumsum([one.shape[-1] for one in exact.values()])
        results = np.split(emulate(values[data_of(first)], multiply), ends[:-1], axis=-1)
    elif first.op_type == "Conv":
        results = [np.moveaxis(emulate(features_last(first, values[data_of(first)]), multiply), -1, 1)]
    else:
        results = [emulate(values[data_of(node)], multiply) for node in layer.nodes]
    return {name: (result - exact[name]).astype(np.float32) for name, result in zip(exact, results, strict=True)}


def _size(layer: Layer, changes: Values, values: Values, bounds: tuple[float, float]) -> float:
    """The mean over tokens of their squared relative errors, after the clip. A small token counts as a usual one."""
    if not changes:
        return LEAST_SIZE
    node, errors, sizes = layer.nodes[0], np.zeros(()), np.zeros(())
    for name in changes if node.op_type == "MatMul" else node.output:
        exact = values[name].clip(*bounds)
        error = (values[name] + changes[name]).clip(*bounds) - exact
        errors = errors + np.square(features_last(node, error), dtype=float).sum(axis=-1)
        sizes = sizes + np.square(features_last(node, exact), dtype=float).sum(axis=-1)
    return max(LEAST_SIZE, float(np.nanmean(errors / np.maximum(sizes, max(np.nanmedian(sizes), LEAST_SIZE)))))
