"""How far a candidate's outputs may be from the original's, and how much of that it spends.

Rounding has one limit on every input. Quantization has two: on the samples, what the user can spare; on all else, a
coarse one that tells a working quantization from a broken one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fusions.precisions import FULL, PRECISIONS, ROUNDING_ONLY, Precision
from workflow.spec.trial import Score
from workflow.trial.child import ChildError
from workflow.trial.inputs.cases import Case
from workflow.trial.inputs.decoder import Run
from workflow.trial.spool import Spool
from workflow.trial.verify.difference import Difference, narrowest, tolerance_for, widest
from workflow.trial.verify.measures import MEASURES, Loss, Measure, losses
from workflow.trial.verify.reference import Reference

Losses = dict[tuple[str, Measure], Loss]
"""By output and measure."""
MIN_AGREEMENT_ROWS = 8
"""On fewer held-out rows, even a full agreement is too likely to be chance."""


class UncertainAgreement(NamedTuple):
    score: Score
    row_count: int


class Budget:
    def __init__(self, reference: Reference, precision: Precision, given: float | None) -> None:
        self._reference, self._allowed = reference, precision.budget
        self.precision, self.is_given = precision, given is not None
        has_samples, self._stated = reference.inputs == "samples", tolerance_for(precision, given)
        self.rests_on_samples = has_samples and precision.rounding is None
        """Whether the samples have limits of their own."""
        self.wants_samples = not has_samples and not self.is_given and precision.tolerance > ROUNDING_ONLY
        """Whether the limit is tighter than the precision can be expected to meet, for lack of them."""
        self.widest = self._stated
        """The limit on an input that is no sample."""
        if self.rests_on_samples:
            self.widest = widest(self._stated, precision.tolerance)
        elif self.wants_samples:
            self.widest = narrowest(self._stated, ROUNDING_ONLY)
        self._own = reference.own_measure
        is_replaced = self._own is not None and self._own.settings.replaces_l2
        self._judges_task = self.rests_on_samples and not self.is_given and not is_replaced
        self._rows: dict[tuple[Case, str], int] = {}
        """The weight of a sample under each limit that holds for a mean."""

    def limit(self, case: Case, output: str) -> Difference:
        """What one output must keep to on one input."""
        if not self.rests_on_samples or case.kind != "sample":
            return self.widest
        if not self._judges_task:
            return self._stated  # the user's, or the coarse one where their measure replaces it
        kind = self._reference.kinds.get(output, "other")
        if kind in ("tokens", "cache"):  # their errors count by what they do to the likely tokens
            return self.widest
        error = self._allowed.error if kind == "other" else self._allowed.measured_error
        return narrowest(tolerance_for(self.precision, error), self.widest)

    def differences(self, case: Case, outputs: dict[str, Any]) -> dict[str, Difference]:
        """A position that an odd mask hides may see no key. What it gives then is chance, which quantization moves."""
        real_only, is_reduced = self.rests_on_samples and case.odd_mask, self.precision is not PRECISIONS[FULL]
        return self._reference.differences(case, outputs, real_only=real_only, fill_independent_only=is_reduced)

    def spent(self, case: Case, outputs: dict[str, Any]) -> dict[str, float]:
        """For each limit, the share that is used: 1 is all of it. Raises MismatchError.

        The shares grow with the squares of errors, so those of independent errors add up. Some limits hold for a mean
        over samples, and one sample may exceed them: `overall` puts samples together as verification does.
        """
        shares = {}
        for name, found in self.differences(case, outputs).items():
            limit = self.limit(case, name)
            shares[name] = _share(found.overall, limit.overall) ** 2
            shares[f"{name}, worst row or column"] = _share(found.local, limit.local) ** 2
            shares[f"{name}, unequal values"] = _share(found.unequal, limit.unequal)
        if self._judges_task and case.kind == "sample":
            smooth = {key: loss for key, loss in self.losses(case, outputs).items() if key[1] != "agreement"}
            shares |= {", ".join(key): loss.mean / self._most(key[1]) for key, loss in smooth.items()}
            self._rows |= {(case, ", ".join(key)): loss.rows for key, loss in smooth.items()}
        if self._own and case.kind == "sample":
            with suppress(ChildError):  # a measure such as a correlation has no value for one sample
                stored = Spool(self._reference.device.scratch / "measured").put(outputs)
                shares[f"{self._own.name}()"] = self._own.share(case, stored)
                self._rows[case, f"{self._own.name}()"] = 1
        return shares

    def overall(self, spent: Mapping[Case, Mapping[str, float]]) -> dict[str, float]:
        """The shares of several cases as one: the mean over their rows for a task's measure, and else the worst."""
        worst, means = defaultdict[str, float](float), defaultdict[str, Loss](Loss)
        for case, shares in spent.items():
            for name, share in shares.items():
                if (rows := self._rows.get((case, name))) is None:
                    worst[name] = max(worst[name], share)
                else:
                    means[name] += Loss(share * rows, rows)
        return worst | {name: loss.mean for name, loss in means.items()}

    def losses(self, case: Case, outputs: dict[str, Any]) -> Losses:
        """The task's measures on one sample, at its real tokens."""
        reference, expected, found = self._reference, case.reference, Losses()
        for name, kind in reference.kinds.items():
            shape = case.outputs[name].shape if name in case.outputs else (0,)
            if kind in MEASURES and 0 not in shape and shape == np.shape(outputs[name]):
                of_output = losses(kind, expected[name], outputs[name], reference.unpadded(case, name))
                found |= {(name, measure): loss for measure, loss in of_output.items()}
        return found

    def departures(self, run: Run) -> Iterator[Losses]:
        """How often a decoder, on a cache of its own, would leave what the original wrote."""
        for written in self._reference.generations:
            yield {(written.decoder.logits, "generated tokens"): Loss(written.departures(run), len(written.tokens))}

    def scores(self, of_samples: Iterable[Losses]) -> list[Score]:
        """The task's measures over some samples, each with its limit if it has one."""
        return [self._score(output, measure, loss) for (output, measure), loss in _sum_losses(of_samples).items()]

    def find_uncertain_agreement(self, of_samples: Iterable[Losses]) -> UncertainAgreement | None:
        """Return an agreement for which the held-out rows are too few to show whether it is within its limit."""
        max_rate = 1 - self._allowed.agreement
        for (output, measure), loss in _sum_losses(of_samples).items() if self._judges_task else ():
            if measure in ("agreement", "generated tokens"):
                score = self._score(output, measure, loss)
                shortfall = self._allowed.agreement - score.value
                sampling_error = 2 * math.sqrt(max_rate * (1 - max_rate) / loss.rows)
                if shortfall <= sampling_error and (shortfall > 0 or loss.rows < MIN_AGREEMENT_ROWS):
                    return UncertainAgreement(score, loss.rows)
        return None

    def _score(self, output: str, measure: Measure, loss: Loss) -> Score:
        most = self._most(measure) if self._judges_task else None
        if measure == "KL divergence":
            return Score(measure=measure, output=output, value=loss.mean, most=most)
        least = self._allowed.cosine if measure == "cosine" else self._allowed.agreement
        value = (loss.rows - loss.total) / loss.rows
        return Score(measure=measure, output=output, value=value, least=None if most is None else least)

    def _most(self, measure: Measure) -> float:
        if measure == "KL divergence":
            return self._allowed.divergence
        return 1 - (self._allowed.cosine if measure == "cosine" else self._allowed.agreement)


def _sum_losses(of_samples: Iterable[Losses]) -> Losses:
    sums = defaultdict[tuple[str, Measure], Loss](Loss)
    for of_sample in of_samples:
        for key, loss in of_sample.items():
            sums[key] += loss
    return {key: loss for key, loss in sums.items() if loss.rows}


def _share(found: float, allowed: float) -> float:
    return found / allowed if allowed else math.inf if found else 0.0
