import click

from workflow.cli import json_option, zoo_argument


@click.command()
@zoo_argument
@click.argument("model", required=False)
@click.option("--detail", is_flag=True, help="Everything, however long. The default fits a screen.")
@json_option
def command(where: str, model: str | None, detail: bool, as_json: bool) -> None:
    """Show the current manifest, or one model's story.

    MODEL is a model's id, the end of one, or a pattern. Its story gives the outcome, how each candidate fared, and
    what would make it faster.
    """
    from workflow.client import open_zoo
    from workflow.report import terminal
    from workflow.report.standing import narrow, standings

    zoo, _ = open_zoo(where)
    manifest = zoo.published()
    if model is not None:
        manifest = narrow(manifest, model)
    if as_json:
        click.echo(manifest.model_dump_json(indent=2, ensure_ascii=True))
        return
    found = standings(manifest)
    if model is None or (len({one.model for one in found}) > 1 and not detail):
        terminal.print_manifest(manifest, detail)
    else:
        for standing in found:
            terminal.print_standing(standing, detail)
            terminal.print_line()
