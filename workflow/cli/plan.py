from collections import Counter
from pathlib import Path
from typing import Any

import click

from workflow.cli import (
    adopt_option,
    config_argument,
    echo_json,
    force_option,
    interface_option,
    json_option,
    only_option,
    prune_option,
)

FIELDS = ("model", "target", "action", "reason")


@click.command()
@config_argument
@json_option
@force_option
@only_option
@prune_option
@interface_option
@adopt_option
def command(config_path: Path, as_json: bool, prune: bool, **options: Any) -> None:
    """Say what `run` would do, and why. Writes nothing."""
    from workflow.planning.plan import HELD, MISSING, make_plan
    from workflow.records.manifest import Entry
    from workflow.report.terminal import print_line, print_table
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo

    config = load_config(config_path)
    plan = make_plan(config, Zoo.at(config.published), prune=prune or config.publish.prune, **options)
    jobs = [(*job.slot, "run", job.why) for job in plan.jobs]
    others = [(*slot, "remove", "it has left its source or the config") for slot in plan.removed]
    others += [(*slot, "keep", "this config does not name it; --prune drops it") for slot in plan.unnamed]
    others += [(*slot, "keep", MISSING) for slot in plan.missing]
    for result in plan.finished:
        previous = plan.base.entry_at.get(result.slot)
        reason = plan.find_regression(previous, result) if isinstance(result, Entry) else result.reason
        others.append((*result.slot, *(("failed", reason) if reason else ("publish", "an earlier run finished it"))))
    others += [
        (one.model, one.target, "held" if one.reason == HELD else one.status, one.reason) for one in plan.settled
    ]
    others = [
        (model, target, action, plan.restore_sample_names((model, target), reason))
        for model, target, action, reason in others
    ]
    if as_json:
        to_run, rest = ([dict(zip(FIELDS, step, strict=True)) for step in steps] for steps in (jobs, others))
        messages = {"problems": plan.problems, "warnings": plan.warnings}
        echo_json({"manifest": plan.base.id or None, "jobs": to_run, "others": rest} | messages)
    else:
        print_table([name.title() for name in FIELDS], [step for step in jobs + others if step[2] != "unchanged"])
        for message in (*plan.warnings, *plan.problems):
            print_line(message)
        tally = {"run": len(jobs)} | Counter(action for _, _, action, _ in others)
        print_line(", ".join(f"{action}: {count:,}" for action, count in tally.items()), "bold")
    click.get_current_context().exit(int(bool(plan.problems)))
