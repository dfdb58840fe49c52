from pathlib import Path
from typing import Any

import click

from fusions.precisions import PRECISIONS
from workflow.cli import choice, json_option
from workflow.cli._rewriting import padding_option, provider_option

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
POSITIVE = click.FloatRange(min=0, min_open=True)


def _parse_shapes(text: str) -> dict[str, int | tuple[int, ...]]:
    shapes: dict[str, int | tuple[int, ...]] = {}
    for part in text.split(","):
        name, _, size = part.strip().rpartition("=")
        sizes = size.strip().split("x")
        if not name or not all(size.isdecimal() for size in sizes):
            raise click.BadParameter(f"{part!r} is not like batch=8 or pixels=1x3x224x224")
        shape = int(size) if len(sizes) == 1 else tuple(map(int, sizes))
        if shapes.setdefault(name.strip(), shape) != shape:
            raise click.BadParameter(f"{text!r} gives {name.strip()!r} two sizes; repeat --shapes for each")
    return shapes


@click.command()
@click.argument("original", metavar="A", type=FILE)
@click.argument("other", metavar="B", type=FILE)
@provider_option
@click.option(
    "--precision",
    type=choice(PRECISIONS),
    help="Whose tolerance B is held to. The default is the precision that B computes in.",
)
@click.option("--tolerance", type=POSITIVE, help="The relative error allowed, in place of the precision's.")
@click.option("--min-speedup", type=click.FloatRange(min=0), help="The gain that counts as faster (default 1.05).")
@padding_option
@click.option(
    "--shapes",
    type=_parse_shapes,
    multiple=True,
    metavar="SIZES",
    help="A size to time, as in batch=8,sequence=128 or pixels=1x3x224x224. May be repeated.",
)
@click.option("--custom-ops", type=FILE, multiple=True, help="A custom-operator library. May be repeated.")
@json_option
def command(
    original: Path,
    other: Path,
    precision: str | None,
    tolerance: float | None,
    custom_ops: tuple[Path, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Verify B against A, and time the two, as a run would.

    The samples are those beside A. The exit status is 0 if B is right, faster or not, and 1 if it is wrong or
    cannot be shown to be right.
    """
    from workflow import trial
    from workflow.report import terminal
    from workflow.spec.stored import stored
    from workflow.spec.trial import TrialSettings

    settings = TrialSettings(
        tolerance=dict.fromkeys(PRECISIONS, tolerance) if tolerance else {},
        custom_ops=tuple(str(library.absolute()) for library in custom_ops),
        **{name: value for name, value in options.items() if value is not None},
    )
    verdict = trial.compare(original, other, settings, precision)
    entry = verdict.entries[0] if verdict.entries else None
    is_right = entry is not None and entry.outcome in ("won", "right")
    if as_json:
        click.echo(verdict.model_dump_json(indent=2, ensure_ascii=True))
    else:
        if entry is None:
            terminal.print_line(f"failed: {verdict.reason}", "bold")
        elif entry.outcome == "won":
            terminal.print_line(f"{other} is right and faster: {entry.speedup:.2f}x", "bold")
        else:
            outcome = "right, but no faster" if is_right else entry.outcome
            terminal.print_line(f"{other} is {outcome}: {entry.reason}", "bold")
        timed = verdict.model_copy(update={"timings": entry.timings, "traffic": entry.traffic}) if entry else verdict
        terminal.print_story(stored(timed), with_advice=False)  # there is no config to change
    raise SystemExit(0 if is_right else 1)
