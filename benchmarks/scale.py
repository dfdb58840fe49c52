"""Measures the workflow against a real S3 server and a local Ray: `python -m benchmarks.scale --help`."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import click
import numpy as np
import onnx
import psutil

from tests import servers
from tests.sites import Site, tiny_model
from workflow import job as stages
from workflow.client import open_zoo
from workflow.spec.config_globs import matches
from workflow.store import in_parallel
from workflow.store.s3 import S3Store
from workflow.trial.child import Child

MIB = 2**20
HERE = Path(__file__).parents[1]
FINISH_UNTRIED = """
import json, pathlib, sys
from tests.sites import Site

site = Site(pathlib.Path(sys.argv[1]), *json.loads(sys.argv[2]))
site.configure(models=[{"store": "zoo"}])
verdict = site.zoo.published().entries[0].verdict
site.upload(site.plan(), verdict.model_copy(update={"status": "original", "winner": None}))
"""
"""A program, so that another checkout can run it too."""


class Cost(NamedTuple):
    seconds: float
    peak: int
    """The most memory that the command's own process had resident."""
    cpu_seconds: float
    """That process's too."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU), {self.peak / MIB:.0f} MiB"


def python(checkout: Path, program: str, *arguments: object) -> str:
    command = [sys.executable, "-c", program, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(checkout.absolute())}
    done = subprocess.run(command, capture_output=True, text=True, cwd=checkout, env=env)
    if done.returncode:
        raise click.ClickException(done.stdout[-2000:] + done.stderr[-2000:])
    return done.stdout


def zoofuse(*arguments: object, checkout: Path = HERE) -> Cost:
    # The process reports its own peak: the figure from wait4 would cover its children too, and its parent.
    peak = r"re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1]"
    report = f"atexit.register(lambda: print({peak}, time.process_time()))"
    program = f"import atexit, re, time; {report}; from workflow.cli import main; main()"
    start = time.perf_counter()
    output, _, figures = python(checkout, program, *arguments).rstrip().rpartition("\n")
    kibibytes, cpu_seconds = figures.split()
    return Cost(time.perf_counter() - start, int(kibibytes) * 1024, float(cpu_seconds), output)


def typical(*arguments: object, runs: int = 5) -> Cost:
    return statistics.median_low(zoofuse(*arguments) for _ in range(runs))


@contextmanager
def new_site(on_s3: bool = True) -> Iterator[Site]:
    """A site with every setting at its default."""
    with tempfile.TemporaryDirectory() as name, servers.s3_server(Path(name)) as s3:
        stores = [s3.new_store() if on_s3 else {"url": f"{name}/{store}"} for store in ("models", "published")]
        site = Site(Path(name), *stores)
        site.configure(models=[{"store": "zoo"}])
        click.echo(f"{s3.kind if on_s3 else 'folders'}, {psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}")
        yield site


def fill(site: Site, count: int) -> dict[str, int]:
    seeds = {f"m{seed:05}/model.onnx": seed for seed in range(count)}
    in_parallel(site.add, seeds, seeds.values())
    return seeds


def finish_untried(site: Site, first: str, checkout: Path = HERE) -> None:
    """Try one model, and leave the others finished with its verdict."""
    zoofuse("run", site.path, "--only", f"zoo/{first}", checkout=checkout)
    python(checkout, FINISH_UNTRIED, site.folder, json.dumps([site.config["stores"][name] for name in ("zoo", "out")]))


@click.group()
def main() -> None:
    servers.use_test_credentials()


@main.command()
@click.argument("count", type=int)
@click.option("--folders", is_flag=True, help="Use folder stores in place of S3.")
@click.option("--skip-trials", is_flag=True, help="Try one model, and leave the others finished with its verdict.")
def nights(count: int, folders: bool, skip_trials: bool) -> None:
    """A first run of COUNT tiny models, and then runs with nothing to do."""
    with new_site(on_s3=not folders) as site:
        seeds = fill(site, count)
        if skip_trials:
            finish_untried(site, min(seeds))
        click.echo(f"first run: {zoofuse('run', site.path)}")
        click.echo(f"quiet run: {typical('run', site.path, runs=3)}")
        click.echo(f"manifest: {max(item.size for item in site.zoo.store.list('manifests')) / count:.0f} B a model")
        site.assert_serves(seeds)


@main.command()
@click.argument("count", type=int)
@click.argument("like", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("--manifests", default=10, show_default=True, help="Each after the first replaces 1% of the models.")
@click.option("--runs", default=3, show_default=True)
def commands(count: int, like: str, manifests: int, runs: int) -> None:
    """Every command on COUNT tiny models, published with the verdict of the first model in the folder store LIKE."""
    verdict = open_zoo(like)[0].published().entries[0].verdict
    with new_site() as site:
        names = sorted(fill(site, count))
        for night in range(manifests):
            for name in names[night :: max(manifests, min(100, count))] if night else ():
                site.add(name, count + night)
            plan = site.plan()
            entries = in_parallel(lambda job, plan=plan: site.upload(replace(plan, jobs=[job]))[0], plan.jobs)
            site.commit(plan, [entry.model_copy(update={"verdict": verdict}) for entry in entries])
        config, one, served = site.path, f"zoo/{names[1]}", site.folder / "served"
        click.echo(f"manifest: {max(item.size for item in site.zoo.store.list('manifests')) / count:.0f} B a model")
        click.echo(f"first pull: {zoofuse('pull', config, served)}")
        repeatable = {
            "--help": ["--help"],
            "plan": ["plan", config],
            "quiet run": ["run", config],
            "show": ["show", config],
            "show MODEL": ["show", config, one],
            "history": ["history", config],
            "report": ["report", config, "-o", site.folder / "report.html"],
            "check": ["check", config],
            "quiet pull": ["pull", config, served],
        }
        for name, arguments in repeatable.items():
            click.echo(f"{name}: {typical(*arguments, runs=runs)}")
        click.echo(f"the report's size: {(site.folder / 'report.html').stat().st_size / MIB:.1f} MiB")
        click.echo(
            f"rollback of a model changed {manifests - 1} manifests ago: {zoofuse('rollback', config, '--only', one)}"
        )
        click.echo(f"release: {zoofuse('release', config)}")
        click.echo(f"rollback: {zoofuse('rollback', config)}")
        click.echo(f"gc: {zoofuse('gc', config, '--keep', manifests // 2)}")


@main.command()
@click.argument("count", type=int)
@click.argument("other", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", default=15, show_default=True)
def quiet(count: int, other: Path, runs: int) -> None:
    """Quiet runs on COUNT tiny models, by this checkout and by OTHER in turn."""
    with new_site() as ours:
        first, stores = min(fill(ours, count)), ours.config["stores"]
        (folder := ours.folder / "other").mkdir()
        theirs = Site(folder, stores["zoo"], stores["out"] | {"url": stores["out"]["url"] + "-other"})
        theirs.configure(models=ours.config["models"])
        sites = {HERE: ours, other: theirs}
        for checkout, site in sites.items():
            finish_untried(site, first, checkout)
            click.echo(f"{checkout}: publishing: {zoofuse('run', site.path, checkout=checkout)}")
        rounds = [[zoofuse("run", site.path, checkout=one) for one, site in sites.items()] for _ in range(runs)]
        for checkout, costs in zip(sites, zip(*rounds, strict=True), strict=True):
            assert all(cost.output.startswith(f"{count:,} unchanged") for cost in costs)
            click.echo(f"{checkout}: quiet run: {statistics.median_low(costs)}; at best {min(costs).seconds:.2f} s")
        click.echo(f"median ratio: {statistics.median(here.seconds / there.seconds for here, there in rounds):.2f}")


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.argument("others", nargs=-1, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--runs", default=3, show_default=True)
def first(folder: str, others: tuple[Path, ...], runs: int) -> None:
    """Default runs of FOLDER's models into a new folder, by this checkout and by OTHERS in turn."""
    for checkout in (HERE, *others) * runs:
        with tempfile.TemporaryDirectory() as name:
            site = Site(Path(name), {"url": folder}, {"url": f"{name}/published"})
            site.configure(models=[{"store": "zoo"}])
            load, run = psutil.getloadavg()[0], zoofuse("run", site.path, "--json", checkout=checkout)
            reasons = "; ".join(job["reason"] for job in json.loads(run.output)["jobs"])
            click.echo(f"{checkout}: {run.seconds:.1f} s at load {load:.1f}: {reasons}")


@main.command()
@click.option("--runs", default=30, show_default=True)
@click.option("--seed", default=0, show_default=True)
def kills(runs: int, seed: int) -> None:
    """Kill runs at random moments, and check every entry after each."""
    chance = random.Random(seed)
    with new_site() as site:
        seeds = fill(site, 6)
        whole = zoofuse("run", site.path).seconds
        served, killed = dict(seeds), 0
        known = {(name, site.source.stat(name).version): number for name, number in seeds.items()}
        while killed < runs:
            for name in chance.sample(sorted(seeds), 3):
                seeds[name] += 100
                site.add(name, seeds[name])
                known[name, site.source.stat(name).version] = seeds[name]
            moment = chance.uniform(0, whole)
            with site.spawn() as driver:
                with suppress(subprocess.TimeoutExpired):
                    driver.wait(moment)
                driver.kill()
            killed += driver.returncode < 0
            graphs = [entry.source.graph for entry in site.zoo.published().entries]
            now = {graph.path: known[graph.path, graph.version] for graph in graphs}
            assert now.keys() == seeds.keys() and all(now[name] >= served[name] for name in now), "an entry was lost"
            site.assert_serves(served := now)
            kept = len(site.plan().finished)
            click.echo(f"{'killed' if driver.returncode < 0 else 'ended'} by {moment:.1f} s; {kept} finished jobs kept")
        zoofuse("run", site.path)
        site.assert_serves(seeds)
        click.echo(f"{killed} runs killed: no entry was broken or lost")


@main.command()
@click.option("--run", "whole", is_flag=True, help="Also take the model through `run` and `pull`.")
def large(whole: bool) -> None:
    """Fuse a 3 GiB model with external weights to fp16."""
    with new_site() as site:
        model = site.folder / "large" / "model.onnx"
        write_large_model(model, width=4096, layers=48)
        fused = site.folder / "fp16" / "model.onnx"
        click.echo(f"fuse: {zoofuse('fuse', model, fused, '--provider', 'cuda', '--precision', 'fp16')}")
        if whole:
            for file in model.parent.iterdir():
                site.source.upload(file.name, file)
            site.configure(models=[{"store": "zoo", "min_speedup": 0}])
            run = zoofuse("run", site.path, "--json")
            click.echo(f"run: {run}; {json.loads(run.output)['jobs']}")
            click.echo(f"pull: {zoofuse('pull', site.path, site.folder / 'pulled', '--target', 'cpu')}")


@main.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--include", default="**/*.onnx", show_default=True)
def overhead(folder: Path, include: str) -> None:
    """A whole run of FOLDER's models, against its unavoidable parts as timed with no Ray."""
    with new_site() as site:
        # With a least speed-up, chance decides how long a race lasts, and the two runs would not do the same work.
        site.configure(models=[{"store": "zoo", "min_speedup": 0}])
        for file in folder.rglob("*"):
            if file.is_file() and any(matches(include, str(p.relative_to(folder))) for p in file.parent.glob("*.onnx")):
                site.source.upload(str(file.relative_to(folder)), file)
        parts = time_parts(site)
        for name, seconds in parts.most_common():
            click.echo(f"{name}: {seconds:.1f} s")
        in_parallel(site.zoo.store.delete, site.stored())
        whole, needed = zoofuse("run", site.path).seconds, parts["transfers"] + parts["loads and inference"]
        click.echo(f"whole run: {whole:.1f} s, or {whole / needed:.2f}x the transfers, loads and inference")
        click.echo(f"counting the rewriting as unavoidable too: {whole / (needed + parts['rewriting']):.2f}x")


def time_parts(site: Site) -> Counter[str]:
    """Does each job in this process, with a stopwatch on its transfers and on the calls to its child."""
    parts: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*arguments)
        finally:
            parts[part] += time.perf_counter() - start

    def call(child: Child, function: str, *arguments: Any) -> Any:
        native = "native" in function
        warm_up = "workflow.trial.native:__dir__" if native else "fusions.building:__dir__"
        if not child.running:
            timed("starting children", plain_call, child, warm_up)
        return timed("loads and inference" if native else "rewriting", plain_call, child, function, *arguments)

    plain_call, download, upload = Child.call, stages._download, S3Store.upload
    with (
        patch.object(Child, "call", call),
        patch.object(stages, "_download", lambda *given: timed("transfers", download, *given)),
        patch.object(S3Store, "upload", lambda *given: timed("transfers", upload, *given)),
    ):
        for job in site.plan().jobs:
            step, parcel = stages.Progress(job), {}
            for stage in (stages.build, stages.judge, stages.upload):
                step, parcel = timed("all stages", stages.perform, stage, step, parcel)
    return parts


def write_large_model(path: Path, width: int, layers: int) -> None:
    """Projections and GELUs. The weights go to disk one at a time."""
    graph = onnx.helper.make_graph([], "large", [], [])
    random_numbers, previous = np.random.default_rng(0), "x"
    path.parent.mkdir()
    with path.with_name("weights").open("wb") as file:
        for layer in range(layers):
            part = onnx.compose.add_prefix_graph(tiny_model().graph, f"{layer}_")
            part.node[0].input[0], previous = previous, part.output[0].name
            weights, start = part.initializer[-1], file.tell()
            (random_numbers.standard_normal((width, width), np.float32) * (2.3 / width) ** 0.5).tofile(file)
            weights.dims[:] = width, width
            onnx.external_data_helper.set_external_data(weights, "weights", start, file.tell() - start)
            weights.ClearField("raw_data")
            graph.node.extend(part.node)
            graph.initializer.extend(part.initializer)
    for values, name in ((graph.input, "x"), (graph.output, previous)):
        values.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width]))
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    path.write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main()
