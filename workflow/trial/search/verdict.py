"""Writes down what a trial found."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version

from fusions.precisions import PRECISIONS
from workflow.spec.trial import Attempt, Change, RunOptions, Timing, TrialSettings, Verdict
from workflow.trial.inputs.sizes import Axes
from workflow.trial.measure.race import overall
from workflow.trial.search.evaluate import Evaluator, Measurement
from workflow.trial.search.select import beaten, select
from workflow.trial.verify.budget import Budget
from workflow.trial.verify.degeneracy import find_degenerate_outputs


def conclude(history: Sequence[Measurement], evaluator: Evaluator) -> Verdict:
    """The verdict as if the original were published, with the winner's figures laid over it if there is one."""
    reference, settings = evaluator.reference, evaluator.settings
    selection = select(history, settings, original_loads=reference.baseline.optimized)
    winner = selection.best if selection.status == "optimized" else None
    report, (takes, gives) = selection.best.candidate.report, winner.ports if winner else evaluator.original_ports
    libraries = {name: version(name) for name in ("onnx", "onnx-ir", "numpy")}
    verdict = Verdict(
        status=selection.status,
        reason="; ".join([selection.reason, *_advice(history, evaluator)]),
        lasting=selection.lasting,
        run=RunOptions(provider=reference.baseline.provider),
        takes=takes,
        gives=gives,
        degenerate_outputs=find_degenerate_outputs(reference),
        counts=report.counts,
        declined=tuple(report.declined),
        faults=tuple(
            {(fault.fusion, fault.at): fault for tried in history for fault in tried.candidate.report.faults}.values()
        ),
        culprits=tuple(culprit for tried in history for culprit in tried.proposal.culprits),
        inputs=reference.inputs,
        cases=(*(case.name for case in reference.cases.kept), *reference.value_cases.names),
        notes=tuple(reference.cases.notes),
        padding=settings.padding,
        entries=tuple(_attempt(tried, settings, won=tried is winner) for tried in history),
        device=evaluator.device_name,
        architecture=platform.machine(),
        threads=settings.threads,
        versions={"onnxruntime": evaluator.device.native.runtime_version(), **libraries},
    )
    return _with_winner(verdict, winner, history, evaluator) if winner else verdict


def _advice(history: Sequence[Measurement], evaluator: Evaluator) -> list[str]:
    """Asks for samples, if for lack of them a precision was held to a limit that is not its own."""
    reference, settings = evaluator.reference, evaluator.settings
    tried = dict.fromkeys([*settings.precisions, *(one.candidate.recipe.precision for one in history)])
    budgets = {name: Budget(reference, PRECISIONS[name], settings.tolerance.get(name)) for name in tried}
    return [
        f"with no samples, {name} may have an error of only {budget.widest.overall:g}: to allow what your task can "
        "spare, put real samples beside the model, or name them in `samples`"
        for name, budget in budgets.items()
        if budget.wants_samples
    ][:1]


def _with_winner(
    verdict: Verdict, winner: Measurement, history: Sequence[Measurement], evaluator: Evaluator
) -> Verdict:
    assert verdict.run is not None
    proposal, precision = winner.proposal, winner.candidate.recipe.precision
    plain = [tried for tried in history if tried.finding.right and not tried.proposal.options]
    unfused = (t for t in plain if (t.candidate.recipe.precision, t.candidate.recipe.fusions) == (precision, ()))
    run = RunOptions(
        provider=verdict.run.provider,
        provider_options=dict(proposal.options),
        shapes=tuple(map(dict, proposal.replay.shapes)),
        padded_axes=tuple(map(asdict, proposal.replay.padded_axes)),
    )
    figures = {
        "winner": winner.candidate,
        "run": run,
        "error": winner.finding.error,
        "tolerance": winner.finding.tolerance,
        "scores": winner.finding.scores,
        "allowances": winner.finding.allowances,
        "speedup": _speedup(winner),
        "plain_speedup": next((_speedup(tried) for tried in plain if tried.candidate is winner.candidate), None),
        "unfused_speedup": next(map(_speedup, unfused), None),
        "timings": winner.timings,
        "traffic": winner.traffic,
        "tokens_per_second": _tokens_per_second(winner.timings, evaluator.reference.maker.axes),
    }
    return verdict.model_copy(update=figures | evaluator.footprint(proposal))


def _tokens_per_second(timings: Sequence[Timing], axes: Axes) -> Change | None:
    steps = [timing for timing in timings if axes.is_step(timing.shapes)]
    if not steps:
        return None
    step = max(steps, key=lambda timing: axes.past_length(timing.shapes))
    tokens = 1000 * axes.batch_size(step.shapes)
    return Change(before=tokens / step.original_ms, after=tokens / step.ms)


def _attempt(tried: Measurement, settings: TrialSettings, *, won: bool) -> Attempt:
    reason = beaten(tried, settings) if tried.finding.right and not won else tried.finding.reason
    return Attempt(
        name=tried.candidate.name,
        recipe=tried.candidate.recipe,
        provider_options=dict(tried.proposal.options),
        padded=bool(tried.proposal.replay.padded_axes),
        outcome="won" if won else tried.finding.outcome,
        reason=reason,
        error=tried.finding.error,
        tolerance=tried.finding.tolerance,
        speedup=_speedup(tried),
        timings=tried.timings,
        traffic=tried.traffic,
    )


def _speedup(tried: Measurement) -> float | None:
    return overall(tried.timings).middle if tried.timings else None
