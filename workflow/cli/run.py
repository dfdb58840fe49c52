import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from workflow.cli import (
    adopt_option,
    config_argument,
    force_option,
    interface_option,
    json_option,
    only_option,
    prune_option,
)
from workflow.report.text import counted


@click.command()
@config_argument
@json_option
@force_option
@only_option
@prune_option
@interface_option
@adopt_option
def command(config_path: Path, as_json: bool, prune: bool, **options: Any) -> None:
    """Fuse, verify, time and publish every model that has changed."""
    from workflow.planning.plan import make_plan
    from workflow.report.progress import Display
    from workflow.report.terminal import print_outcomes
    from workflow.run import carry_out
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo

    config = load_config(config_path)
    zoo = Zoo.at(config.published)
    plan = make_plan(config, zoo, prune=prune or config.publish.prune, **options)
    with redirect_stdout(sys.stderr), Display(len(plan.jobs)) as display:  # whatever Ray prints goes there too
        summary, manifest = carry_out(config, zoo, plan, display.ended, display.working)
    if as_json:
        click.echo(summary.model_dump_json(indent=2, ensure_ascii=True))
    else:
        print_outcomes(summary)
    if plan.unnamed:
        stay = counted(len(plan.unnamed), "published model")
        click.echo(f"This config does not name {stay}; `plan` lists them, and --prune drops them.", err=True)
    if config.publish.metrics:
        from workflow.report.metrics import write_metrics

        write_metrics(config.publish.metrics, summary, manifest)
    click.get_current_context().exit(int(summary.failed))
