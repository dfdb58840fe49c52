"""Builds the candidates for one model, then verifies and races them on the target's device.

Native code runs in a child process, so no model can crash or hang the caller. The child imports this package too, in
an environment that may have only numpy and onnxruntime, which is why the imports here are inside the functions.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from workflow.environments import Interpreter
    from workflow.spec.trial import Candidate, TrialSettings, Verdict
    from workflow.trial.child import Child
    from workflow.trial.search.evaluate import Evaluator, Measurement, Proposal

Strategy = Callable[[Sequence["Measurement"], "Evaluator"], Iterable["Proposal"]]

LOG = logging.getLogger(__name__)
LAST_SECONDS = 20
"""What a trial that was cut short may still spend on its verdict."""
LARGEST_FOR_REUSE = 32 * 2**20
"""Bytes. After a larger model the child is ended, to hand its memory back."""


def build_candidates(model: Path, out: Path, settings: TrialSettings, until: float = math.inf) -> list[Candidate]:
    """The CPU stage. Raises `fusions.ModelError` for a file that is no model, or that lacks its weights.

    `until` is a time as `time.time` gives it. Then this raises OutOfTimeError. It raises MachineFaultError if a build
    is killed in every attempt.
    """
    from workflow.trial.build import build_all

    with _child(model, settings, until, runs_it=False) as child:
        return build_all(child, model, out, settings)


def judge(
    model: Path,
    out: Path,
    candidates: list[Candidate],
    settings: TrialSettings,
    alone: bool = True,
    until: float = math.inf,
) -> Verdict:
    """The device stage. It may build more candidates under `out`.

    `alone` says that no other model shares the model's folder in its store, so that every sample there is its own.
    At `until` the trial ends with what it has proven, in a verdict that is not `lasting`, or raises OutOfTimeError.
    """
    from workflow.trial.search.propose import propose

    verdict = _search(model, out, settings, partial(propose, candidates), alone, until)
    if any(candidate.interrupted for candidate in candidates):
        verdict = verdict.model_copy(update={"interrupted": True})
    if not verdict.entries and verdict.lasting and all(candidate.failure for candidate in candidates):
        # The rewriter says more plainly than onnxruntime what is wrong with a file.
        return verdict.model_copy(update={"reason": f"{candidates[0].failure}; {verdict.reason}"})
    return verdict


def compare(original: Path, other: Path, settings: TrialSettings, precision: str | None = None) -> Verdict:
    """Judge any file as a candidate. Its precision, which sets the tolerance, is read from it unless given."""
    from fusions.graph.files import read_skeleton
    from fusions.precisions import FULL
    from fusions.recipe import Recipe
    from workflow.spec.trial import Candidate
    from workflow.trial.inputs.signature import own_precision
    from workflow.trial.search.evaluate import Proposal

    def only_that_file(_: Sequence[Measurement], evaluator: Evaluator) -> Iterable[Proposal]:
        seen = own_precision(read_skeleton(other))
        lowered = precision or (FULL if seen == evaluator.reference.precision else seen)
        yield Proposal(Candidate(name=other.name, recipe=Recipe(settings.provider, lowered)), path=other)

    return _search(original, other.parent, settings, only_that_file, alone=True, until=math.inf)


def _search(model: Path, out: Path, settings: TrialSettings, strategy: Strategy, alone: bool, until: float) -> Verdict:
    from fusions.report import ModelError
    from workflow.scratch import scratch
    from workflow.spec.trial import Verdict
    from workflow.trial.child import MachineFaultError
    from workflow.trial.device import Device
    from workflow.trial.errors import DeviceError, TrialError
    from workflow.trial.search.evaluate import Evaluator

    children: Sequence[Child] = ()
    try:
        with _borrow_children(model, settings, until) as children, scratch() as folder:
            child, worker = children
            device = Device(child, settings, folder, worker)
            try:
                LOG.info("running the original")
                verdict = _follow(strategy, Evaluator(model, out, device, settings, alone=alone))
            finally:
                device.close()
    except (TrialError, ModelError, MachineFaultError) as error:
        has_lacked_memory = any(child.has_failed_to_allocate or child.has_lost_a_probe for child in children)
        is_machine_fault = isinstance(error, DeviceError) or has_lacked_memory
        verdict = Verdict(status="failed", reason=str(error), lasting=not is_machine_fault)
    return _record_interruptions(verdict, children)


def _record_interruptions(verdict: Verdict, children: Sequence[Child]) -> Verdict:
    """Callers that tolerate a failed call carry on after a machine fault, so only `children` know of every one."""
    if fault := next(filter(None, (child.machine_fault for child in children)), None):
        reason = verdict.reason if fault in verdict.reason else f"{verdict.reason}; {fault}"
        return verdict.model_copy(update={"reason": reason, "lasting": False, "interrupted": True})
    # What killed a subprocess may also have disturbed the timings, so a lack of speedup is not final.
    is_inconclusive = verdict.status == "original" and any(child.kill_count for child in children)
    is_interrupted = is_inconclusive or any(child.has_timed_out or child.has_lost_a_probe for child in children)
    return verdict.model_copy(update={"interrupted": is_interrupted})


def _follow(strategy: Strategy, evaluator: Evaluator) -> Verdict:
    from workflow.trial.child import MachineFaultError, OutOfTimeError
    from workflow.trial.search.verdict import conclude

    history: list[Measurement] = []
    is_whole, machine_fault = True, None
    try:
        for proposal in strategy(history, evaluator):
            history.append(_evaluate_proposal(proposal, evaluator))
            if not proposal.has_siblings_to_come:
                _finish_races(history, evaluator)
    except OutOfTimeError:
        if not history:
            raise
        is_whole = False
        evaluator.reference.cases.notes.insert(0, f"time ran out after {len(history)} of its candidates")
    except MachineFaultError as error:
        if not history:
            raise
        machine_fault = error
    evaluator.device.child.until = math.inf if is_whole else time.time() + LAST_SECONDS
    verdict = conclude(history, evaluator)
    if machine_fault and not verdict.winner:
        raise machine_fault
    return verdict.model_copy(update={"lasting": verdict.lasting and is_whole, "timed_out": not is_whole})


def _evaluate_proposal(proposal: Proposal, evaluator: Evaluator) -> Measurement:
    """After a machine fault the result is inconclusive, and the search goes on: another candidate may fit in memory."""
    from workflow.trial.child import MachineFaultError
    from workflow.trial.search.evaluate import Measurement
    from workflow.trial.verify.verifier import Finding

    try:
        return evaluator.evaluate(proposal)
    except MachineFaultError as error:
        return Measurement(proposal, Finding("not shown", str(error)))


def _finish_races(history: list[Measurement], evaluator: Evaluator) -> None:
    """Afterwards, the best so far is proven, whenever time may run out."""
    from workflow.trial.search.select import next_to_finish

    while chosen := next_to_finish(history, evaluator.settings):
        place, to_beat = chosen
        history[place] = evaluator.finish_race(history[place], to_beat)
    evaluator.device.close(evaluator.reference.baseline)


@contextmanager
def _borrow_children(model: Path, settings: TrialSettings, until: float) -> Iterator[tuple[Child, Child]]:
    """Yield a child on this interpreter, and the one for inference, which is the same unless `runtime` differs."""
    from workflow.trial.runtimes import ensure_runtime

    interpreter = ensure_runtime(settings, until)
    borrow_child = partial(_child, model, settings, until, runs_it=True)
    with ExitStack() as stack:
        child = stack.enter_context(borrow_child())
        yield child, stack.enter_context(borrow_child(interpreter=interpreter)) if interpreter else child


def _child(
    model: Path, settings: TrialSettings, until: float, *, runs_it: bool, interpreter: Interpreter | None = None
) -> AbstractContextManager[Child]:
    from fusions.backends import BACKENDS
    from workflow.trial.child import borrow
    from workflow.trial.measure.footprint import size_of

    uses_gpu = runs_it and BACKENDS[settings.provider].on_gpu
    runs_users_code = bool(settings.custom_ops or settings.accept or settings.measure)  # which would stay loaded
    reuse = size_of(model) <= LARGEST_FOR_REUSE and not uses_gpu and not runs_users_code
    return borrow(settings.timeout_seconds, reuse=reuse, until=until, interpreter=interpreter)
