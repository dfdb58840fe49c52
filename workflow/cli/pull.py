from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from workflow.cli import echo_json, json_option, only_option, zoo_argument

if TYPE_CHECKING:
    from workflow.client import PullResult


@click.command()
@zoo_argument
@click.argument("dest", type=click.Path(file_okay=False, path_type=Path))
@click.option("--target", metavar="NAME", help="Which target's models. Needed if there are several.")
@click.option("--layout", type=click.Choice(["plain", "triton"]), default="plain", show_default=True)
@only_option
@click.option("--manifest", metavar="ID", help="An id from `history`. The default is the current one.")
@click.option("--runtime", metavar="VERSION", help="The onnxruntime that will serve. The default is the one installed.")
@click.option("--triton", metavar="RELEASE", help="The Triton that will serve, as in 25.11. The default is the oldest.")
@click.option("--architecture", metavar="NAME", help="The serving CPU, as in aarch64. The default is this machine's.")
@json_option
def command(where: str, dest: Path, as_json: bool, **options: Any) -> None:
    """Download the published zoo, and check its hashes.

    Only what changed is fetched. Models that left the zoo are removed from DEST, and other files are left alone.
    A model that was optimized for a newer onnxruntime than will serve it is not pulled, nor is a quantized one that
    was verified on another CPU architecture.
    """
    from workflow.client import PullError, pull

    try:
        result = pull(where, dest, progress=True, **options)
    except PullError as error:
        result = error.result
    if as_json:
        echo_json(vars(result))
    else:
        _print(result, dest)
    if result.failed:
        raise SystemExit(1)


def _print(result: "PullResult", dest: Path) -> None:
    from workflow.report.terminal import print_line
    from workflow.report.text import printable_name

    lines = [f"{model}: absent, as it has never been published; `zoofuse show` says why" for model in result.absent]
    lines += [f"{model}: updated" for model in result.updated]
    lines += [f"{model}: removed" for model in result.removed]
    lines += [f"{model}: failed: {reason}" for model, reason in result.failed.items()]
    if lines:
        print_line("\n".join(map(printable_name, lines)))
    counts = {what: len(getattr(result, what)) for what in ("updated", "unchanged", "removed", "failed", "absent")}
    tally = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    print_line(f"{tally} in {dest}, from manifest {result.manifest}.", "bold")
