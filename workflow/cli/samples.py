from pathlib import Path

import click

from workflow.cli import config_argument, echo_json, json_option, only_option


@click.command()
@config_argument
@only_option
@json_option
def command(config_path: Path, only: tuple[str, ...] | None, as_json: bool) -> None:
    """List the samples, each with the alias that stands for it in manifests."""
    from workflow.planning.plan import make_plan
    from workflow.report.terminal import print_table
    from workflow.spec.config import load_config
    from workflow.spec.errors import WorkflowError
    from workflow.zoo import Zoo
    from workflow.zoo.selection import is_selected

    config = load_config(config_path)
    plan = make_plan(config, Zoo.at(config.published), only=only)
    jobs = [job for job in plan.named.values() if is_selected(job.model, only)]
    rows = sorted({(job.model, path, alias) for job in jobs for path, alias in job.compute_sample_aliases().items()})
    if as_json:
        echo_json([{"model": model, "path": path, "alias": alias} for model, path, alias in rows])
    else:
        print_table(("Model", "Path", "Alias"), rows)
    if unlisted := [store for store in config.sources if store not in plan.listings]:
        raise WorkflowError(f"cannot list store '{unlisted[0]}'; `zoofuse plan` gives the cause")
