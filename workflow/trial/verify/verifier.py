"""Decides whether a file is right: the same interface as the original, and the same outputs on every case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from fusions import ModelError
from fusions.graph.files import read_skeleton
from fusions.precisions import FULL, PRECISIONS
from fusions.recipe import precision_on
from workflow.spec.trial import Score, TrialSettings
from workflow.trial.child import ChildError
from workflow.trial.device import GPU_MEMORY
from workflow.trial.edits.graph import Graph
from workflow.trial.errors import TrialError
from workflow.trial.inputs.cases import Case
from workflow.trial.inputs.signature import interface_change, read_signature
from workflow.trial.load import Load
from workflow.trial.redaction import redact_callback_error, redact_runtime_error
from workflow.trial.spool import Spool, Ticket
from workflow.trial.verify.budget import MIN_AGREEMENT_ROWS, Budget, Losses
from workflow.trial.verify.comparison import ChaosError, Comparison, WrongError
from workflow.trial.verify.evidence import Evidence
from workflow.trial.verify.noise import Noise
from workflow.trial.verify.reference import Reference
from workflow.trial.verify.value_checks import ValueChecker


@dataclass(frozen=True)
class Finding:
    outcome: Literal["right", "wrong", "broken", "not shown"]
    reason: str = ""
    error: float | None = None
    tolerance: float | None = None
    allowances: tuple[str, ...] = ()
    """What was excused by the original's own noise."""
    scores: tuple[Score, ...] = ()
    """The task's measures, on the held-out samples."""
    lacked_memory: bool = False
    """It is `broken` because the GPU had no room, which says nothing against its rewrites."""
    case: Case | None = None
    """The one on which its error was too large."""
    may_exceed_limit: bool = False
    """It is inconclusive, with a score under its limit. A more conservative candidate may pass."""

    @property
    def right(self) -> bool:
        return self.outcome == "right"

    @property
    def is_faulty(self) -> bool:
        return self.may_exceed_limit or (self.outcome in ("wrong", "broken") and not self.lacked_memory)

    @classmethod
    def broken(cls, error: ChildError, when: str = "") -> Finding:
        return cls("broken", f"{when}{error}", lacked_memory=error.kind == GPU_MEMORY)


class Verifier:
    def __init__(self, reference: Reference, settings: TrialSettings) -> None:
        self.reference, self._device, self._settings = reference, reference.device, settings
        self._evidence, self._noise = Evidence(reference), Noise(reference)
        self._value_checker = ValueChecker(reference, self._noise)
        shown = {case: case.stored_reference for case in reference.cases.kept if self._is_shown(case)}
        if refusal := self._refusal(shown):
            raise TrialError(f"{refusal}, even for the original's own outputs: correct `accept`")
        try:
            self._own_scores(shown)
        except ChildError as error:
            failure = self._describe_failure("measure", error)
            raise TrialError(f"{failure}, even for the original's own outputs: correct `measure`") from None

    def budget(self, precision: str) -> Budget:
        """The limits for a candidate of that precision."""
        level = self.reference.floats if precision == FULL else PRECISIONS[precision]
        return Budget(self.reference, level, self._settings.tolerance.get(precision))

    def check(self, load: Load, precision: str, extra: Sequence[Case] = ()) -> Finding:
        """`extra` are cases for this load alone. They run last."""
        try:
            skeleton = read_skeleton(load.path)
        except ModelError as error:
            return Finding("broken", str(error))
        if change := interface_change(self.reference.signature, read_signature(skeleton)):
            return Finding("wrong", change)
        graph = Graph(skeleton)
        finding = self._check_values(load, graph, precision, extra)
        if finding.lacked_memory:  # the process is new by now, and the original no longer takes its share
            finding = self._check_values(load, graph, precision, extra)
        if finding.right and (gap := self._evidence.gap(graph, load.path.parent)):
            return Finding("not shown", gap)
        return finding

    def _check_values(self, load: Load, graph: Graph, precision: str, extra: Sequence[Case]) -> Finding:
        budget, held_out, losses = self.budget(precision), set(self.reference.cases.held_out), list[Losses]()
        shown, spool = dict[Case, Ticket](), Spool(self._device.scratch / "candidate")
        try:
            self._device.native.open(load)
            checked = self.reference.with_same_draws(load, graph)
            comparison = Comparison(self.reference, self._noise, checked, budget)
            for case in (*self.reference.cases.kept, *extra):
                outputs = comparison.run(case)
                if outputs is not None and self._is_shown(case) and case not in extra:
                    shown[case] = spool.put(outputs)
                if outputs is not None and case in held_out:
                    losses.append(budget.losses(case, outputs))
            for case in self.reference.value_cases.masks:
                comparison.run(case)
            comparison.settle_doubts()
            self._value_checker.check_candidate(checked, budget, computes_in_16_bits=self._uses_16_bits(precision))
            losses += budget.departures(partial(self._run_generation_step, checked))
        except WrongError as wrong:
            is_finite = wrong.error is not None and math.isfinite(wrong.error)  # JSON has no infinity
            return Finding("wrong", str(wrong), wrong.error if is_finite else None, wrong.tolerance, case=wrong.case)
        except ChaosError as chaos:
            return Finding("not shown", str(chaos))
        except ChildError as error:
            return Finding.broken(error)
        try:
            scores = (*self._own_scores(shown), *budget.scores(losses))
        except ChildError as error:
            return Finding("wrong", self._describe_failure("measure", error))
        finding = Finding("right", "", comparison.error, comparison.tolerance, tuple(comparison.allowances), scores)
        uncertain = budget.find_uncertain_agreement(losses)
        certain_scores = (score for score in scores if not uncertain or score != uncertain.score)
        if refusal := next(filter(None, map(_shortfall, certain_scores)), None) or self._refusal(shown):
            return replace(finding, outcome="wrong", reason=refusal)
        if uncertain is None:
            return finding
        score, row_count = uncertain
        reason = (
            f"`{score.output}` scores {score.value:.4g} by {score.measure} on {row_count} held-out rows, which are too "
            f"few to show that it reaches {score.least:.4g}: add samples"
        )
        return replace(finding, outcome="not shown", reason=reason, may_exceed_limit=row_count >= MIN_AGREEMENT_ROWS)

    def _uses_16_bits(self, precision: str) -> bool:
        float_types = precision_on(self._settings.provider, precision).computes_in, self.reference.floats.computes_in
        return not {"FLOAT16", "BFLOAT16"}.isdisjoint(float_types)

    def _run_generation_step(self, load: Load, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return self._device.native.run(load, request)
        except ChildError as error:
            raise ChildError(redact_runtime_error(error, "a sample's generated tokens"), error.kind) from None

    def _is_shown(self, case: Case) -> bool:
        """Whether the user's own check or measure sees this case."""
        wanted = case.kind == "sample" if self.reference.inputs == "samples" else case.kind != "irregular"
        return wanted and bool(self._settings.accept or self._settings.measure)

    def _own_scores(self, shown: dict[Case, Ticket]) -> list[Score]:
        held_out = {case: outputs for case, outputs in shown.items() if not case.calibrates}
        return [own.score(held_out)] if (own := self.reference.own_measure) and held_out else []

    def _refusal(self, shown: dict[Case, Ticket]) -> str | None:
        """What the user's own check has against these outputs."""
        if not shown or self._settings.accept is None:
            return None
        inputs, original = [case.stored_request for case in shown], [case.stored_reference for case in shown]
        try:
            accepted = self._device.native.accept(self._settings.accept, inputs, original, list(shown.values()))
        except ChildError as error:
            return self._describe_failure("acceptance check", error)
        return None if accepted else "the acceptance check said no"

    def _describe_failure(self, callback: str, error: ChildError) -> str:
        message = redact_callback_error(error) if self.reference.inputs == "samples" else error
        return f"the {callback} failed with {error.kind}: {message}"


def _shortfall(score: Score) -> str | None:
    found = f"{f'`{score.output}`' if score.output else 'it'} scores {score.value:.4g} by {score.measure}"
    if score.most is not None and not score.value <= score.most:
        return f"{found} (allowed: {score.most:.4g})"
    if score.least is not None and not score.value >= score.least:
        return f"{found} (needed: {score.least:.4g})"
    return None
