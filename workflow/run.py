"""The main job: plan, do the work on Ray, and publish."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from workflow import cluster
from workflow.planning.plan import HELD, Plan
from workflow.records.manifest import Entry, Failure, Manifest
from workflow.records.summary import Activity, Outcome, Summary
from workflow.spec.config import Config
from workflow.zoo import Zoo
from workflow.zoo.pointer import require_conditional_writes, unlocked_pointer
from workflow.zoo.publish import publish

SAME = "it was built again, and came out byte for byte the same"


def carry_out(
    config: Config,
    zoo: Zoo,
    plan: Plan,
    on_outcome: Callable[[Outcome], None] = lambda outcome: None,
    watch: Callable[[Sequence[Activity]], None] = lambda activities: None,
) -> tuple[Summary, Manifest]:
    """Returns what was done, and the manifest that is current afterwards."""
    manifest, results = plan.base, list(plan.finished)
    if plan.jobs or plan.finished or plan.removed or plan.recovered or plan.cleaned:
        require_conditional_writes(zoo.store)
        unlocked_pointer(zoo)  # Here the wait can be seen, unlike on a worker.
        if plan.jobs:
            deadline = plan.started.timestamp() + (config.limits.deadline or math.inf)
            with cluster.connect(config.cluster) as scheduler:
                for result in scheduler.run(plan.jobs, deadline, watch):
                    results.append(result)
                    on_outcome(_restore_sample_names(_predict_outcome(result, plan), plan))
        manifest, refused = publish(zoo, plan, results)
        results = [refused.get(result.slot, result) for result in results]
    outcomes = [*plan.settled, *(_outcome(result, plan, manifest) for result in results)]
    outcomes = [_restore_sample_names(outcome, plan) for outcome in outcomes]
    outcomes = [outcome.add_figures(manifest.entry_at.get((outcome.model, outcome.target))) for outcome in outcomes]
    summary = Summary(
        manifest=manifest.id or None,
        jobs=tuple(sorted(outcomes, key=lambda outcome: (outcome.model, outcome.target))),
        removed=tuple(slot for slot in plan.removed if slot not in manifest.entry_at),
        missing=tuple(plan.missing),
        problems=tuple(plan.problems),
        warnings=tuple(plan.warnings),
        seconds=time.time() - plan.started.timestamp(),
    )
    return summary, manifest


def _predict_outcome(result: Entry | Failure, plan: Plan) -> Outcome:
    """Return the outcome of a job that has just ended, before anything is published."""
    if isinstance(result, Entry) and (reason := plan.find_regression(plan.base.entry_at.get(result.slot), result)):
        result = Failure(**result.inputs, reason=reason, lasting=False)
    return _outcome(result, plan, plan.base)


def _restore_sample_names(outcome: Outcome, plan: Plan) -> Outcome:
    restore = partial(plan.restore_sample_names, (outcome.model, outcome.target))
    verdict = outcome.verdict
    if verdict and (verdict.notes or verdict.allowances):
        messages = {name: tuple(map(restore, getattr(verdict, name))) for name in ("notes", "allowances")}
        verdict = verdict.model_copy(update=messages)
    return outcome.model_copy(update={"reason": restore(outcome.reason), "verdict": verdict})


def _outcome(result: Entry | Failure, plan: Plan, manifest: Manifest) -> Outcome:
    if result.model in manifest.held:  # A rollback came during the run.
        return Outcome(model=result.model, target=result.target, status="unchanged", reason=HELD)
    before = plan.base.entry_at.get(result.slot)
    # No two trials give the same timings, so an equal verdict is one that was taken over.
    if (
        isinstance(result, Entry)
        and before
        and before.digest
        and (result.digest, result.verdict) == (before.digest, before.verdict)
    ):
        return Outcome.of(result).model_copy(update={"status": "unchanged", "reason": SAME})
    return Outcome.of(result)
