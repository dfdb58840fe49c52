from pathlib import Path

import click

from workflow.cli import config_argument
from workflow.report.text import counted


@click.command()
@config_argument
@click.option("--keep", metavar="N", type=click.IntRange(min=1), required=True, help="How many manifests to keep.")
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
def command(config_path: Path, keep: int, dry_run: bool) -> None:
    """Delete what none of the last N manifests names."""
    from pydantic import ByteSize

    from workflow.report.terminal import print_line
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo, garbage

    found = (garbage.find if dry_run else garbage.collect)(Zoo.at(load_config(config_path).published), keep)
    for key in (*found.artifacts, *found.records) if dry_run else ():
        print_line(key)
    for key in found.doubtful:
        print_line(f"{key} stays: it is damaged or outside the history, and cannot be shown to be unneeded")
    if found.retained:
        kept = counted(len(found.retained), "deleted file")
        print_line(f"The bucket keeps old versions of {kept}: Object Lock, or a policy, forbids deleting them")
    files, size = counted(len(found.artifacts), "artifact file"), ByteSize(sum(found.artifacts.values()))
    records = counted(len(found.records), "old record")
    print_line(f"{'Would delete' if dry_run else 'Deleted'} {files} ({size.human_readable()}) and {records}.", "bold")
