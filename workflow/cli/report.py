from pathlib import Path

import click

from workflow.cli import zoo_argument


@click.command()
@zoo_argument
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True
)
@click.option(
    "--history", "count", type=click.IntRange(min=2), default=10, show_default=True, help="How many manifests."
)
def command(where: str, output: Path, count: int) -> None:
    """Write one self-contained page on the published zoo.

    It has the failures, what changed since the manifest before, and each model's speed-up, story and history.
    """
    from itertools import chain, islice

    from workflow.client import open_zoo
    from workflow.report.page import render
    from workflow.report.terminal import print_line
    from workflow.report.timeline import timelines

    zoo, _ = open_zoo(where)
    manifest = zoo.published()
    previous = zoo.parent(manifest)
    earlier = islice(zoo.history(previous), count - 1) if previous else ()
    page = render(manifest, previous, timelines(chain([manifest], earlier)))
    output.parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(output, "w", encoding="utf-8", atomic=True) as file:
        file.write(page)
    print_line(f"Wrote {output}, on manifest {manifest.id}.")
