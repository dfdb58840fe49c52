from pathlib import Path

import click

from workflow.cli import config_argument, only_option
from workflow.report.text import counted, printable_name


@click.command()
@config_argument
@only_option
def command(config_path: Path, only: tuple[str, ...] | None) -> None:
    """Let runs update the models that a rollback holds."""
    from workflow.report.terminal import print_line
    from workflow.spec.config import load_config
    from workflow.zoo import Zoo
    from workflow.zoo.history import release

    models = release(Zoo.at(load_config(config_path).published), only)
    for model in models:
        print_line(printable_name(model))
    print_line(f"Released {counted(len(models), 'model')}.", "bold")
