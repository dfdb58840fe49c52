"""Chooses provider options by coordinate search: each once for each precision, on top of the best so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fusions.backends import Backend, Options
from workflow.spec.trial import Candidate
from workflow.trial.measure.traffic import loss
from workflow.trial.search.captures import Captures, plan_captures
from workflow.trial.search.evaluate import Evaluator, Measurement, Proposal
from workflow.trial.search.select import get_fastest, unmet


def propose_provider_options(history: Sequence[Measurement], evaluator: Evaluator) -> Iterator[Proposal]:
    """Propose each verified build with replay, and with the options that no earlier build has decided.

    Timings without replay cannot choose among the builds: they are bound by launches, which replay removes. Only an
    unfused build is skipped, if a fused one of its precision has been replayed.
    """
    backend = evaluator.device.backend
    builds = [m.candidate for m in history if m.finding.right and not unmet(m.candidate, evaluator.settings)]
    plans = plan_captures(evaluator.reference, evaluator.settings) if builds and backend.replay_option else []
    evaluator.device.close(evaluator.reference.baseline)
    decisions: dict[str, dict[int, bool]] = defaultdict(dict)
    for candidate in builds:
        precision = candidate.recipe.precision
        replayed = {m.candidate.recipe.precision for m in history if m.proposal.captures and m.finding.right}
        if candidate.recipe.fusions != () or precision not in replayed:
            yield from _OptionSearch(candidate, history, backend).propose(plans, decisions[precision])


def get_option_choices(backend: Backend, candidate: Candidate) -> dict[int, Options]:
    """Return the options that apply to the operators of `candidate`, by their index in `backend.tuning_options`."""
    operators = candidate.report.operators_after
    choices = {
        index: {key: value for name, options in choice.items() if name in operators for key, value in options.items()}
        for index, choice in enumerate(backend.tuning_options)
    }
    return {index: options for index, options in choices.items() if options}


class _OptionSearch:
    """The search for one build. `history` has grown by each proposal when its generator is resumed."""

    def __init__(self, candidate: Candidate, history: Sequence[Measurement], backend: Backend) -> None:
        self._candidate, self._history, self._backend = candidate, history, backend

    def propose(self, plans: Sequence[Captures], decisions: dict[int, bool]) -> Iterator[Proposal]:
        """`decisions` says, by a choice's index, whether it was faster. This adds the missing ones."""
        choices = get_option_choices(self._backend, self._candidate)
        options = {key: value for index in choices if decisions.get(index) for key, value in choices[index].items()}
        yield from self._propose_replay_plans(options, plans)
        if options and plans and not any(m.proposal.captures for m in self._get_verified()):
            yield from self._propose_replay_plans({}, plans)  # An option can move a node to the CPU, which bars replay.
        plans = self._drop_failed_plans(plans)
        for index, choice in choices.items():
            if index not in decisions:
                yield from self._propose_replay_plans(self._get_best_options() | dict(choice), plans)
                decisions[index] = choice.items() <= self._get_best_options().items()

    def _propose_replay_plans(self, options: Options, plans: Sequence[Captures]) -> Iterator[Proposal]:
        """Replay with padding; failing that, replay alone; failing that, no replay."""
        for captures in plans:
            yield Proposal(self._candidate, {**options, str(self._backend.replay_option): "1"}, captures)
            last = self._history[-1]
            if last.finding.right and not loss(last.traffic[:1]):
                return
            if _cannot_be_captured(last):
                break
        if options:
            yield Proposal(self._candidate, options)

    def _drop_failed_plans(self, plans: Sequence[Captures]) -> list[Captures]:
        """No option repairs a replay that is wrong, or that cannot be captured, without options."""
        replays = [m for m in self._history if m.candidate is self._candidate and m.proposal.captures]
        if not any(m.finding.right for m in replays):
            return []
        failed = [m.proposal.captures for m in replays if not m.finding.right and len(m.proposal.options) == 1]
        return [captures for captures in plans if captures not in failed]

    def _get_verified(self) -> list[Measurement]:
        return [m for m in self._history if m.candidate is self._candidate and m.finding.right]

    def _get_best_options(self) -> dict[str, str]:
        verified = self._get_verified()
        options = get_fastest(verified).proposal.options if verified else {}
        return {key: value for key, value in options.items() if key != self._backend.replay_option}


def _cannot_be_captured(measurement: Measurement) -> bool:
    return measurement.finding.outcome == "broken" and not measurement.finding.lacked_memory
