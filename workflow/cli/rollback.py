from pathlib import Path
from typing import TYPE_CHECKING

import click

from workflow.cli import config_argument, only_option
from workflow.report.text import counted, format_job, printable_name

if TYPE_CHECKING:
    from workflow.spec.config import Config
    from workflow.zoo import Zoo


@click.command()
@config_argument
@click.option("--to", metavar="MANIFEST", help="An id from `history`. The default is one step back.")
@click.option("--original", is_flag=True, help="Publish the source's files as they are now, with no fusion.")
@only_option
@click.option("--prune", is_flag=True, help="Allow unpublishing a model that the earlier manifest lacks.")
@click.option("--force", is_flag=True, help="With --original: publish a source even if `run` would reject it.")
@click.option("--dry-run", is_flag=True, help="Say what would change and be removed, and do nothing.")
def command(
    config_path: Path,
    to: str | None,
    original: bool,
    only: tuple[str, ...] | None,
    prune: bool,
    force: bool,
    dry_run: bool,
) -> None:
    """Go back to an earlier manifest, and hold the models that this changes.

    Graphs that work together go back as one.
    """
    from workflow.planning.restoring import create_entry_filter
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo
    from workflow.zoo.history import rollback

    if to and original:
        raise click.UsageError("--to and --original exclude each other")
    if force and not original:
        raise click.UsageError("--force needs --original")
    config = load_config(config_path)
    zoo = Zoo.at(config.published)
    if original:
        _to_originals(config, zoo, only, prune, force, dry_run)
        return
    results = rollback(zoo, to, only, dry_run, prune, create_entry_filter(config))
    for done in results:
        _tell(done.models, done.removed, f"manifest {done.goal}", None if dry_run else done.manifest.id)
    if any(done.removed for done in results):
        click.echo("To keep such a model in service, `rollback --original` publishes its source as it is.")
        if not prune:
            click.echo("Without --prune, this rollback is refused.")


def _to_originals(
    config: Config, zoo: Zoo, only: tuple[str, ...] | None, prune: bool, force: bool, dry_run: bool
) -> None:
    from workflow.originals import plan_originals, publish_originals
    from workflow.records.manifest import Failure
    from workflow.records.summary import Outcome
    from workflow.report.terminal import print_line
    from workflow.zoo.history import by_model

    plan = plan_originals(config, zoo, only, prune, force)
    manifest, results = (None, [*plan.jobs, *plan.finished]) if dry_run else publish_originals(zoo, plan)
    failures = [*plan.settled, *(Outcome.of(result) for result in results if isinstance(result, Failure))]
    for problem in plan.problems:
        print_line(problem)
    for one in failures:
        print_line(f"{format_job(one.model, one.target)}: failed: {one.reason}")
    removed = by_model(slot for slot in plan.removed if not manifest or slot not in manifest.entry_at)
    models = {*removed, *(result.model for result in results if not isinstance(result, Failure))}
    _tell(sorted(models), removed, "the source", manifest.id or "none" if manifest else None)
    click.get_current_context().exit(int(bool(failures or plan.problems)))


def _tell(models: list[str], removed: dict[str, list[str]], goal: str, manifest: str | None) -> None:
    """With no manifest, it was a dry run."""
    from workflow.report.terminal import print_line

    for model in models:
        fate = f": removed from {', '.join(removed[model])}, as {goal} lacks it" if model in removed else ""
        print_line(printable_name(model) + fate)
    done = f"{'Rolled' if manifest else 'Would roll'} back {counted(len(models), 'model')} to {goal}"
    print_line(f"{done}, held until `zoofuse release`.", "bold")
    if removed:
        print_line(f"The next pull deletes {counted(len(removed), 'model')} from its host.", "bold")
    if manifest:
        print_line(f"The current manifest is {manifest}.")
