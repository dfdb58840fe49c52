import click

from workflow.cli import echo_json, json_option, zoo_argument


@click.command()
@zoo_argument
@json_option
def command(where: str, as_json: bool) -> None:
    """List the manifests, newest first."""
    from itertools import chain, pairwise

    from workflow.client import open_zoo
    from workflow.records.manifest import Manifest
    from workflow.report.terminal import print_line, print_table
    from workflow.zoo.history import changed_models

    zoo, _ = open_zoo(where)
    rows = [
        manifest.model_dump(mode="json", include={"id", "created", "command", "restores"})
        | {name: len(getattr(manifest, name)) for name in ("entries", "failures", "held")}
        | {"changed": len(changed_models(manifest, parent))}
        for manifest, parent in pairwise(chain(zoo.history(), [Manifest.empty()]))
    ]
    if as_json:
        echo_json(rows)
    elif rows:
        shown = ("id", "command", "entries", "changed", "failures", "held", "restores")
        print_table([name.title() for name in shown], [[row[name] or "-" for name in shown] for row in rows])
    else:
        print_line("Nothing is published yet.")
