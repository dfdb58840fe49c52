"""Measures one proposal: verifies it and, if it is right, races it."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fusions.backends import Options
from fusions.graph.files import read_skeleton
from fusions.precisions import FULL
from fusions.recipe import Recipe
from workflow.spec.trial import Candidate, Change, Culprit, Port, Timing, TrialSettings
from workflow.trial.build import build_as_given, build_one
from workflow.trial.child import ChildError
from workflow.trial.device import Device
from workflow.trial.edits.graph import Graph
from workflow.trial.inputs.cases import Case
from workflow.trial.load import Load, Replay
from workflow.trial.measure.footprint import footprint
from workflow.trial.measure.race import Race, objection
from workflow.trial.measure.traffic import Workload
from workflow.trial.redaction import redact_runtime_error
from workflow.trial.search.captures import Captures
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.difference import MismatchError
from workflow.trial.verify.reference import Reference
from workflow.trial.verify.verifier import Finding, Verifier

LOG = logging.getLogger(__name__)
PROBE = "probe"
Ports = tuple[tuple[Port, ...], ...]
"""A model's inputs, and its outputs."""


@dataclass(frozen=True)
class Proposal:
    """A candidate, and how to load it."""

    candidate: Candidate
    options: Options = field(default_factory=dict)
    captures: Captures | None = None
    culprits: tuple[Culprit, ...] = ()
    """What was undone to make it right."""
    path: Path | None = None
    """Its file, if that is not among the trial's builds."""
    has_siblings_to_come: bool = False
    """Its race may wait for their heats, since only the best of them need be proven."""

    def __str__(self) -> str:
        return " with ".join(filter(None, [self.candidate.name, ", ".join(self.options)]))

    @property
    def replay(self) -> Replay:
        return self.captures.replay if self.captures else Replay()


@dataclass(frozen=True)
class Measurement:
    proposal: Proposal
    finding: Finding
    timings: tuple[Timing, ...] = ()
    traffic: tuple[Timing, ...] = ()
    ports: Ports = ()
    unfinished: Race | None = None
    """Its race, unless it was lost in the heat or has been finished."""

    @property
    def candidate(self) -> Candidate:
        return self.proposal.candidate


class Evaluator:
    """Only the original and one contestant are kept in memory from one call to the next."""

    def __init__(self, model: Path, out: Path, device: Device, settings: TrialSettings, *, alone: bool) -> None:
        self._model, self._out, self.device, self.settings = model, out, device, settings
        self.device_name = device.name()
        self.reference = Reference(model, device, settings, alone=alone)
        self._verifier = Verifier(self.reference, settings)
        self.reference.try_as_users_load_it()
        self.original_ports = self._ports(self.reference.baseline)
        self._workload = Workload(self.reference, settings.race_seconds) if device.backend.plans_per_shape else None

    def evaluate(self, proposal: Proposal) -> Measurement:
        if proposal.candidate.failure:
            return Measurement(proposal, Finding("broken", proposal.candidate.failure))
        load, baseline = self._load(proposal), self.reference.baseline
        extra = proposal.captures.cases if proposal.captures else ()
        LOG.info("verifying %s", proposal)
        self.device.close(baseline)
        try:
            finding = self._verifier.check(load, proposal.candidate.recipe.precision, extra)
            if not finding.right:
                LOG.info("%s is %s: %s", proposal, finding.outcome, finding.reason)
                return Measurement(proposal, finding)
            LOG.info("racing %s", proposal)
            self.device.close(baseline, load)
            race = Race(self.device, baseline, load, self.reference.cases.timed, self.settings)
            timings = race.heat()
            traffic = self._workload.measure(load) if self._workload else []
            unfinished = None if race.is_over() and objection(timings, self.settings.min_speedup) else race
            return Measurement(proposal, finding, timings, tuple(traffic), self._ports(load), unfinished)
        except ChildError as error:
            return _broken_in_race(proposal, error)

    def finish_race(self, tried: Measurement, to_beat: float) -> Measurement:
        assert tried.unfinished
        if tried.unfinished.is_over(to_beat):
            return replace(tried, unfinished=None)
        LOG.info("racing %s", tried.proposal)
        self.device.close(self.reference.baseline, self._load(tried.proposal))
        try:
            return replace(tried, timings=tried.unfinished.finish(to_beat), unfinished=None)
        except ChildError as error:
            return _broken_in_race(tried.proposal, error)

    def build(self, name: str, recipe: Recipe) -> Candidate:
        return build_one(self.device.child, self._model, self._out, name, recipe)

    def probe(self, recipe: Recipe) -> tuple[Candidate, Finding]:
        """Build and verify a recipe, without timing it or keeping its files."""
        with self._probing(recipe) as candidate:
            if candidate.failure:
                return candidate, Finding("broken", candidate.failure)
            precision = recipe.precision if candidate.report.lowered else FULL
            return candidate, self._verifier.check(self._load(Proposal(candidate)), precision)

    def budget(self, precision: str) -> Budget:
        return self._verifier.budget(precision)

    def spent(self, recipe: Recipe, budget: Budget, cases: Sequence[Case]) -> dict[Case, dict[str, float]] | None:
        """The share of each limit that a build takes on each of these cases. None if it is beyond measuring."""
        try:
            with self.built(recipe) as path:
                load = self.reference.with_same_draws(self.device.load(path), Graph(read_skeleton(path)))
                return {case: budget.spent(case, self.device.native.run(load, case.request)) for case in cases}
        except ChildError, MismatchError:
            return None

    @contextmanager
    def built(self, recipe: Recipe) -> Iterator[Path]:
        """The file of a recipe, for the while. Raises ChildError if it cannot be built."""
        with self._probing(recipe) as candidate:
            if candidate.failure:
                raise ChildError(candidate.failure, "build")
            yield self._out / candidate.files[0]

    @contextmanager
    def _probing(self, recipe: Recipe) -> Iterator[Candidate]:
        """A build whose sessions and files are gone afterwards."""
        candidate = build_as_given(self.device.child, self._model, self._out, PROBE, recipe)
        try:
            yield candidate
        finally:
            if not candidate.failure:
                self.device.close(self.reference.baseline)
                shutil.rmtree(self._out / PROBE)

    def _load(self, proposal: Proposal) -> Load:
        path = proposal.path or self._out / proposal.candidate.files[0]
        load = self.device.load(path, rival=proposal.path is not None)
        return load.with_options(proposal.options, proposal.replay)

    def footprint(self, proposal: Proposal) -> dict[str, Change | None]:
        return footprint(self.reference, self._load(proposal))

    def _ports(self, load: Load) -> Ports:
        return tuple(tuple(Port(**port) for port in side) for side in self.device.native.ports(load))


def _broken_in_race(proposal: Proposal, error: ChildError) -> Measurement:
    redacted = ChildError(redact_runtime_error(error, "a timed input"), error.kind)
    return Measurement(proposal, Finding.broken(redacted, "while it was timed, "))
