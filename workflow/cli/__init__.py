"""The `zoofuse` command: arguments in, messages and exit codes out.

Each command is `command` in a module of this package. It imports what is heavy inside its function, so that
`--help` is quick.
"""

import json
import os
import pkgutil
import signal
from collections.abc import Iterable
from functools import partial
from gc import get_threshold, set_threshold
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from workflow import __version__
from workflow.paths import list_directory
from workflow.report.text import printable
from workflow.spec.errors import WorkflowError, redact

STOPPED = 128 + signal.SIGINT
RUNTIME_WHEELS = ("onnxruntime", "onnxruntime_gpu", "onnxruntime_openvino")


def choice(words: Iterable[str]) -> click.Choice[str]:
    return click.Choice(list(words), case_sensitive=False)


zoo_argument = click.argument("where", metavar="CONFIG|URL")
config_argument = click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead.")
only_option = click.option(
    "--only",
    metavar="GLOB",
    multiple=True,
    callback=lambda context, parameter, globs: globs or None,
    help="Only the models whose id matches, as in 'zoo/bert*/**'. May be repeated.",
)
force_option = click.option("--force", is_flag=True, help="Redo models that have not changed. Held ones stay held.")
prune_option = click.option(
    "--prune", is_flag=True, help="Unpublish the models whose source is gone, or that this config does not name."
)
interface_option = click.option(
    "--allow-interface-change", is_flag=True, help="Publish a new source even if it breaks the model's callers."
)
adopt_option = click.option("--adopt", is_flag=True, help="A source has moved: replace what came from its old place.")


def echo_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2))


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        names = self.list_commands(ctx)
        if cmd_name not in names and "run" not in names and not ctx.resilient_parsing:
            ctx.fail(f"zoofuse-client has only {', '.join(names)}; the package zoofuse has the other commands")
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in names else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _reject_conflicting_values(command, arguments, click.Context(command, ctx, name))
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except WorkflowError as error:
            raise _failure(str(error), error.exit_code) from None
        except BrokenPipeError:
            raise  # Click ends quietly on it.
        except OSError as error:
            raise _failure(str(error), 1) from None
        except KeyboardInterrupt:
            raise _failure("stopped", STOPPED) from None


def _reject_conflicting_values(command: click.Command, arguments: list[str], context: click.Context) -> None:
    """Raise UsageError if a single-valued option has different values in `arguments`. Click would keep the last."""
    options = [option for option in command.params if isinstance(option, click.Option) and not option.is_flag]
    collector = click.Command(None, params=[click.Option([*one.opts, str(one.name)], multiple=True) for one in options])
    parsed = collector.make_context(None, list(arguments), ignore_unknown_options=True, resilient_parsing=True)
    for option in options:
        values = list(dict.fromkeys(parsed.params[str(option.name)] or ()))
        if len(values) > 1 and not option.multiple:
            raise click.UsageError(f"{option.opts[-1]} takes one value, got {', '.join(map(repr, values))}", context)


def _failure(message: str, exit_code: int) -> click.ClickException:
    # File names come from users, and must not steer the terminal.
    failure = click.ClickException(printable(redact(message)))
    failure.exit_code = exit_code  # type: ignore[misc]
    return failure


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__)
def cli() -> None:
    """Keep a zoo of ONNX models fused, verified, benchmarked and published."""
    context = click.get_current_context()
    if context.invoked_subcommand in ("run", "fuse", "compare"):
        _warn_of_two_runtimes()
    if context.invoked_subcommand not in ("fuse", "compare"):
        # A large manifest is a million objects and no garbage, and collecting would take most of the time.
        context.call_on_close(partial(set_threshold, *get_threshold()))
        set_threshold(2_000_000)


def _warn_of_two_runtimes() -> None:
    """onnxruntime's wheels have different names and the same files, so pip lets one overwrite another."""
    package = find_spec("onnxruntime")
    records = (
        list_directory(Path(package.origin).parents[1], "onnxruntime*.dist-info") if package and package.origin else ()
    )
    wheels = sorted(record.stem for record in records if record.stem.partition("-")[0] in RUNTIME_WHEELS)
    if len(wheels) > 1:
        click.echo(
            f"Warning: {' and '.join(wheels)} have overwritten each other's files. Uninstall both, and install one. "
            "Beside a service's own onnxruntime, install zoofuse-client in place of zoofuse.",
            err=True,
        )


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # A scheduler's SIGTERM gets the same clean-up as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        cli(prog_name="zoofuse")
    except SystemExit as ending:
        if ending.code == STOPPED:
            os._exit(STOPPED)  # All is cleared up, and Python would wait for the requests that are under way.
        raise
