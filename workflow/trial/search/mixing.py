"""Finds the fastest mix of quantization schemes, layer by layer, that stays within the budget.

No timing enters the choice, so the same inputs give the same mix on a busy machine.
"""

import heapq
import itertools
import logging
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from threadpoolctl import threadpool_limits

from fusions.precisions import PRECISIONS
from fusions.recipe import Recipe
from workflow.trial.calibrate.harm import Calibrator, Option
from workflow.trial.calibrate.survey import Survey
from workflow.trial.child import OutOfTimeError
from workflow.trial.inputs.cases import Case, elements
from workflow.trial.redaction import redact_runtime_error
from workflow.trial.search.evaluate import Evaluator, Measurement, Proposal

LOG = logging.getLogger(__name__)
MOST_FITTED, MOST_PROBES, MOST_HARD = 32, 2, 2
MOST_BUILDS, MOST_PROPOSALS = 6, 5
AIM, CLOSE_ENOUGH = 0.88, 0.78
"""Shares of the budget on the worst sample. What is left is a margin for inputs that were not seen."""
HARD = 1.3
"""Samples are hard if a build spends so many times as much with them as without."""
LEAST_SCALE = 0.4
"""One token that tips over can spend any amount, so no build cuts the next one's harm to less than this."""
FLOAT = Option("", 0.0, 0.0)


@dataclass(frozen=True)
class Mix:
    schemes: tuple[tuple[str, str], ...]
    harm: float
    """The sum over its layers, each measured alone."""
    saving: float


def mixes(options: Mapping[str, Sequence[Option]]) -> list[Mix]:
    """From nothing quantized to the fastest. Each takes the step that saves the most time for its harm."""
    chosen, found = dict.fromkeys(options, FLOAT), [Mix((), 0.0, 0.0)]
    steps = [step for layer in options if (step := _best_step(layer, FLOAT, options[layer]))]
    heapq.heapify(steps)
    while steps:
        _, layer, place = heapq.heappop(steps)
        chosen[layer] = options[layer][place]
        schemes = tuple((name, option.scheme) for name, option in chosen.items() if option is not FLOAT)
        taken = chosen.values()
        found.append(Mix(schemes, sum(option.harm for option in taken), sum(option.saving for option in taken)))
        if step := _best_step(layer, chosen[layer], options[layer]):
            heapq.heappush(steps, step)
    return found


def _best_step(layer: str, current: Option, options: Sequence[Option]) -> tuple[float, str, int] | None:
    faster = ((n, other) for n, other in enumerate(options) if other.saving > current.saving)
    prices = (((other.harm - current.harm) / (other.saving - current.saving), layer, n) for n, other in faster)
    return min(prices, default=None)


class Mixer:
    def __init__(self, evaluator: Evaluator, recipe: Recipe) -> None:
        self._evaluator, self._recipe = evaluator, recipe
        self._budget = evaluator.budget(recipe.precision)
        self._folder = evaluator.device.scratch / f"calibration-{recipe.precision}"
        cases = evaluator.reference.cases
        self._judged = _spread(cases.samples or [case for case in cases.regular if elements(case.shapes)], MOST_FITTED)
        self._calibration = _spread(cases.for_calibration or self._judged, MOST_FITTED)
        self._calibrator = Calibrator(self._budget, self._folder)
        self._hardest: tuple[float, list[Case]] = HARD, []
        """The samples that have stood out most in any build, and by how much."""

    def propose(self, name: str, history: Sequence[Measurement]) -> Iterator[Proposal]:
        """The fastest mix that is within the budget on the samples and, while verification says no, tamer ones."""
        path = self._search(name)
        for attempt in range(1, MOST_PROPOSALS + 1):
            label = name if attempt == 1 else f"{name}{attempt}"
            yield Proposal(self._evaluator.build(label, self._with(path[-1])))
            if not (finding := history[-1].finding).is_faulty or len(path) == 1:
                return
            path = self._tamer(name, path, finding.case) if attempt < MOST_PROPOSALS - 1 else path[:1]

    def _tamer(self, name: str, path: list[Mix], failed_on: Case | None) -> list[Mix]:
        """An input that is unlike the samples may upset a layer that is harmless on them, and so first on the path."""
        if failed_on is not None and failed_on not in self._judged:
            LOG.info("calibrating %s for `%s`", name, failed_on.name)
            self._judged.append(failed_on)
            if len(again := self._with_probes([failed_on])) > 1:
                return again
        return path[: _last_below(path, path[-1].harm / 2, 0, len(path) - 1) + 1]

    def _search(self, name: str) -> list[Mix]:
        """A path, as far as the budget allows.

        Some inputs are far more easily disturbed than the rest, and by other layers. Where such samples end the search,
        it is made again with their harms counted.
        """
        LOG.info("calibrating %s", name)
        path = self._calibrate(self._fit)
        LOG.info("choosing the layers of %s", name)
        within = self._within_budget(path)
        if _are_as_fast(within[-1], path[-1]) or not (hard := self._hardest[1]):
            return within
        LOG.info("calibrating %s for its hardest samples", name)
        return max(within, self._with_probes(hard), key=lambda mixes: mixes[-1].saving)

    def _with_probes(self, cases: Sequence[Case]) -> list[Mix]:
        return self._within_budget(self._calibrate(lambda survey: self._calibrator.probe(survey, cases)))

    def _calibrate(self, step: Callable[[Survey], None]) -> list[Mix]:
        evaluator = self._evaluator
        self._folder.mkdir(exist_ok=True)
        try:
            # numpy's threads would spin beside onnxruntime's, and their number changes the last digits.
            with evaluator.built(replace(self._recipe, schemes=())) as path, threadpool_limits(1):
                step(Survey(path, evaluator.reference))
            return mixes(self._calibrator.options(AIM))
        except OutOfTimeError, OSError:
            raise
        except Exception as error:  # the other candidates do not depend on it
            LOG.warning("the calibration failed", exc_info=True)  # Warnings are not published.
            message = redact_runtime_error(error, "the calibration samples")
            evaluator.reference.cases.notes.append(f"the calibration failed: {type(error).__name__}: {message:.300}")
            return mixes({})

    def _fit(self, survey: Survey) -> None:
        """A fit that had seen the probes would look better on them than it is."""
        cases = self._calibration
        probes = _spread(cases[1:-1] or cases[:1], max(1, min(MOST_PROBES, len(cases) // 4)))
        fit = pkgutil.resolve_name(str(PRECISIONS[self._recipe.precision].fit))
        # Nothing is fitted to made-up inputs, or to a lone sample, which would leave none to judge by.
        is_real = bool(self._evaluator.reference.cases.for_calibration)
        self._calibrator.fit(survey, fit, [case for case in cases if case not in probes] or cases, is_real=is_real)
        self._calibrator.probe(survey, probes)

    def _within_budget(self, path: Sequence[Mix]) -> list[Mix]:
        """The start of a path. Harms add up nearly, so each build's real total says where to look next."""
        good, bad, aim = 0, len(path), (AIM + CLOSE_ENOUGH) / 2
        place = _last_below(path, aim, 0, bad) or min(1, bad - 1)
        for _ in range(MOST_BUILDS):
            if place == good:
                break
            spent = self._spent(path[place])
            good, bad = (place, bad) if spent <= AIM else (good, place)
            if CLOSE_ENOUGH <= spent <= AIM or _are_as_fast(path[good], path[bad - 1], share=0.002):
                break
            scale = max(aim / max(spent, 1e-9), LEAST_SCALE)
            place = _last_below(path, path[place].harm * scale, good, bad) if math.isfinite(spent) else good
            if place == good:
                place = (good + bad) // 2
        return list(path[: good + 1])

    def _spent(self, mix: Mix) -> float:
        """The largest share of any limit that its build takes."""
        if (shares := self._evaluator.spent(self._with(mix), self._budget, self._judged)) is None:
            return math.inf
        spent = max(self._budget.overall(shares).values())
        ranked = sorted(shares, key=lambda case: -max(shares[case].values()))
        if spent > AIM and (others := {case: shares[case] for case in ranked[MOST_HARD:]}):
            standing_out = spent / max(1e-9, *self._budget.overall(others).values())
            self._hardest = max(self._hardest, (standing_out, ranked[:MOST_HARD]), key=lambda found: found[0])
        LOG.debug("a mix with a harm of %.3g spends %.3g of the budget", mix.harm, spent)
        return spent

    def _with(self, mix: Mix) -> Recipe:
        return replace(self._recipe, schemes=mix.schemes, calibration=str(self._folder))


def _are_as_fast(slower: Mix, faster: Mix, share: float = 0.01) -> bool:
    return slower.saving >= (1 - share) * faster.saving


def _last_below(path: Sequence[Mix], harm: float, start: int, stop: int) -> int:
    return max([start, *(place for place in range(start, stop) if path[place].harm <= harm)])


def _spread(cases: Sequence[Case], most: int) -> list[Case]:
    return list(itertools.islice(cases, 0, None, math.ceil(len(cases) / most) or 1))
