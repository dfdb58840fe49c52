"""`rollback --original`: publishes the source's files as they are. It runs no model, so it needs no cluster."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from fusions.backends import BACKENDS
from fusions.graph.files import read_skeleton
from workflow import job as stages
from workflow.planning import fingerprint
from workflow.planning.plan import Plan, make_plan
from workflow.planning.regressions import have_same_source
from workflow.records.manifest import Entry, Failure, Manifest
from workflow.spec.config import Config
from workflow.spec.job import Job
from workflow.spec.trial import Port, RunOptions, Verdict
from workflow.store import in_parallel
from workflow.zoo import Zoo
from workflow.zoo.families import with_relatives
from workflow.zoo.pointer import require_conditional_writes, unlocked_pointer
from workflow.zoo.publish import publish

REASON = "`rollback --original` published the source as it is"


def plan_originals(config: Config, zoo: Zoo, only: Sequence[str] | None, prune: bool, force: bool) -> Plan:
    """With `force`, a source is published even if it would break the published version's callers."""
    plan = make_plan(config, zoo, force=True, only=only, prune=prune, despite_holds=True, allow_regressions=force)
    # `prune` removes only the models that are in a group with one that is published here.
    relatives = with_relatives({job.model for job in plan.jobs}, [*plan.base.entries, *plan.jobs])
    plan.removed = [slot for slot in plan.removed if slot[0] in relatives]
    return plan


def publish_originals(zoo: Zoo, plan: Plan) -> tuple[Manifest, list[Entry | Failure]]:
    require_conditional_writes(zoo.store)
    unlocked_pointer(zoo)

    def copy(job: Job) -> Entry | Failure:
        untried = job.model_copy(update={"verification": 0})
        stage = partial(_copy, plan.base.entry_at.get(job.slot), plan.base.failure_at.get(job.slot))
        result, _ = stages.perform(stage, stages.Progress(untried), {})
        assert not isinstance(result, stages.Progress)
        return result

    results = [*plan.finished, *in_parallel(copy, plan.jobs)]
    manifest, refused = publish(zoo, plan, results, hold=True)
    return manifest, [refused.get(result.slot, result) for result in results]


def _copy(entry: Entry | None, failure: Failure | None, progress: stages.Progress, folder: Path) -> stages.Step:
    job = stages.fetch(progress.job, folder)
    if isinstance(job, Failure):
        return job
    hashes = fingerprint.hash_source_files(job, folder / stages.SOURCE)
    job = job.model_copy(update={"source_digest": fingerprint.compute_source_digest(job, hashes)})
    # Nothing is run here, but an earlier job may have run this source.
    verdicts = (one.verdict for one in (entry, failure) if one and one.verdict and have_same_source(one, job))
    degenerate_outputs: Any = next((verdict.degenerate_outputs for verdict in verdicts), None)
    takes, gives = read_declared_ports(folder / stages.SOURCE / job.source.graph.path)
    verdict = Verdict(
        status="original",
        reason=REASON,
        run=RunOptions(provider=BACKENDS[job.trial.provider].ort_provider),
        takes=takes,
        gives=gives,
        degenerate_outputs=degenerate_outputs,
    )
    return stages.upload(replace(progress, job=job, verdict=verdict), folder)


def read_declared_ports(path: Path) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """Return the inputs and the outputs that the graph at `path` declares."""
    graph = read_skeleton(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    return tuple(_port(value) for value in graph.input if value.name not in constants), tuple(map(_port, graph.output))


def _port(value: onnx.ValueInfoProto) -> Port:
    """As the graph declares it, in onnxruntime's words."""
    if not value.type.HasField("tensor_type"):
        return Port(name=value.name, type=str(value.type.WhichOneof("value")).removesuffix("_type"), shape=())
    tensor = value.type.tensor_type
    element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = tuple(axis.dim_value if axis.HasField("dim_value") else axis.dim_param or None for axis in tensor.shape.dim)
    return Port(name=value.name, type=f"tensor({element})", shape=shape)
