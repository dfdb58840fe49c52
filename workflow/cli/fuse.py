"""`zoofuse fuse`: the rewriter alone."""

import gc
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import click

import fusions
from fusions.backends import version_of
from fusions.precisions import FULL, PRECISIONS
from fusions.recipe import Padding
from workflow.cli import choice
from workflow.cli._rewriting import padding_option, provider_option
from workflow.load_check import LoadCheck
from workflow.paths import is_directory, is_file, iter_files, resolve_path
from workflow.report.text import printable
from workflow.spec.errors import unknown


def _fusion_names(context: click.Context, parameter: click.Parameter, text: str | None) -> list[str] | None:
    if text is None or text == "default":
        return None
    names, known = [name.strip() for name in text.split(",") if name.strip()], fusions.available()
    if wrong := [name for name in names if name not in known]:
        raise click.BadParameter(unknown("fusion", wrong[0], known))
    return names


@click.command("fuse")
@click.argument("source", metavar="IN", type=click.Path(exists=True, path_type=Path))
@click.argument("destination", metavar="OUT", type=click.Path(path_type=Path))
@provider_option
@click.option("--precision", type=choice(PRECISIONS), default=FULL, show_default=True)
@click.option("--fusions", "names", metavar="A,B", callback=_fusion_names, help="Only these. The default is all.")
@padding_option
@click.option("--runtime", metavar="VERSION", help="Use only what this version of onnxruntime has, such as 1.23.")
@click.option("--variant", help="Which choice of kernels, as `show` names it. The default is the first.")
@click.option("--skip", multiple=True, metavar="ID", help="Leave out a rewrite that `show` lists as dropped.")
@click.option("--keep-fp32", multiple=True, metavar="ID", help="Keep a node that `show` lists as restored.")
@click.option("--explain", is_flag=True, help="Also say why near misses did not fuse, and give faults' tracebacks.")
def command(
    source: Path,
    destination: Path,
    provider: str,
    precision: str,
    names: list[str] | None,
    padding: Padding,
    runtime: str | None,
    variant: str | None,
    skip: tuple[str, ...],
    keep_fp32: tuple[str, ...],
    explain: bool,
) -> None:
    """Rewrite a model, or a folder of them, and check that the result loads. It is neither run nor timed.

    The *.onnx files of a folder, at any depth, go to the same relative paths under OUT.
    """
    try:
        offered = {recipe.variant: recipe for recipe in fusions.recipes(provider, precision, names, padding)}
        if runtime:
            version_of(runtime)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if variant and variant not in offered:
        raise click.UsageError(unknown("variant", variant, offered))
    recipe = replace(offered[variant or next(iter(offered))], skip=skip, keep_fp32=keep_fp32, runtime=runtime)
    gc.disable()  # importing onnx makes many objects, and no garbage
    build = fusions.build
    gc.freeze()
    gc.enable()
    failed = False
    for model, result in _pairs(source, destination):
        check = LoadCheck(model, provider, precision)
        try:
            lines = _story(build(model, result, recipe, check), explain) + check.caveats
        except fusions.ModelError as error:
            lines, failed = [f"failed: {error}"], True
        for line in lines:
            click.echo(printable(f"{model}: {line}"), err=True)
    if failed:
        raise click.exceptions.Exit(1)


def _pairs(source: Path, destination: Path) -> list[tuple[Path, Path]]:
    resolved_source, resolved_destination = resolve_path(source), resolve_path(destination)
    if resolved_source in (resolved_destination, resolve_path(destination / source.name)):
        raise click.UsageError("OUT is IN: the result is not verified, so it must not replace the original")
    if not is_directory(source):
        return [(source, destination / source.name if is_directory(destination) else destination)]
    if is_file(destination):
        raise click.UsageError("IN is a folder, so OUT must be one too")
    earlier_results = resolved_destination if resolved_destination.is_relative_to(resolved_source) else None
    found = (path for path in iter_files(source) if path.suffix.lower() == ".onnx" and not is_directory(path))
    models = [path for path in found if not (earlier_results and path.resolve().is_relative_to(earlier_results))]
    if not models:
        raise click.UsageError(f"{source} holds no *.onnx file")
    return [(model, destination / model.relative_to(source)) for model in models]


def _story(report: fusions.Report, explain: bool) -> list[str]:
    before, after = sum(report.operators_before.values()), sum(report.operators_after.values())
    fused = ", ".join(f"{count} {name}" for name, count in report.counts.items() if count) or "nothing fused"
    lines = [f"{before} -> {after} nodes; {fused}"]
    lines += [f"clamped {name} to fit fp16" for name in report.clamped]
    for (name, error), faults in _by_cause(report.faults).items():
        others = f" and {len(faults) - 1} more" if len(faults) > 1 else ""
        lines.append(f"{name} failed and was left out{f' at {faults[0].at}' if faults[0].at else ''}{others}: {error}")
        lines += faults[0].traceback.splitlines() if explain else []
    if explain:
        reasons = Counter((declined.fusion, declined.reason) for declined in report.declined)
        lines += [f"{count} {name} declined: {reason}" for (name, reason), count in reasons.items()]
    return lines


def _by_cause(faults: list[fusions.Fault]) -> dict[tuple[str, str], list[fusions.Fault]]:
    grouped = defaultdict(list)
    for fault in faults:
        grouped[fault.fusion, fault.error].append(fault)
    return grouped
