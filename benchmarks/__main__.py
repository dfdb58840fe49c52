"""Runs zoofuse, its CUDA tests and the race beside other optimizers. Call it again to resume.

Exit status: 0 if all has ended well, 1 if all has ended and something of ours failed, 2 for a mistake in the call or
on the machine, 3 if steps or parts of the bundle are left.
"""

# All that this imports must make do with the standard library: it runs before a bundle is installed.
import argparse
import fcntl
import json
import os
import shutil
import signal
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks.offline.install import IncompleteError, install
from benchmarks.race.score import ALL_PEERS
from benchmarks.stages.output import write_output
from benchmarks.stages.plan import STAGES, Plan
from benchmarks.stages.schedule import GRACE, Scheduler
from benchmarks.stages.steps import Progress, Step
from benchmarks.stages.tools import find_tools
from benchmarks.workspace import ROOT, BenchmarkError, Workspace, read_json, write_json
from benchmarks.zoo.catalog import MODELS

WELL, FAILED, MISTAKE, UNFINISHED = range(4)
CLOSING_SECONDS = GRACE + 5
HEADINGS = {"cuda": "CUDA", "cpu": "the CPU", "mock": "mock CUDA, whose times and errors mean nothing"}


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("out", type=_absolute, help="the folder for every log and figure")
    add("--minutes", type=float, default=9, help="when this call ends at the latest; default: 9")
    add("--device", choices=HEADINGS, default="cuda", help="default: cuda")
    add("--precision", choices=["fp32", "fp16"], help="default: fp32 on cpu, otherwise fp16")
    add("--stages", nargs="+", choices=STAGES, default=STAGES[:-1], help="default: all but cost")
    add("--models", nargs="+", metavar="MODEL", help="such as bert-dynamo, or bert for both; default: all")
    add("--redo", nargs="+", default=[], metavar="WHAT", help="stages, steps, or `failed`")
    add("--zoo", type=_absolute, help="holds <model>/model.onnx with samples; default: export with random weights")
    add("--settings", type=_mapping, default={}, metavar="JSON", help="keys for the config's `models` entry")
    add("--trials", type=_positive, default=1, help="how many trials of `zoofuse run` share the GPU; default: 1")
    add("--tests", default="", metavar="EXPRESSION", help="only the tests that match, as in pytest -k")
    add("--peers", nargs="*", choices=ALL_PEERS, default=ALL_PEERS, help="default: all")
    add("--seconds", type=float, default=2, help="the least time for a race at one size; default: 2")
    add("--requests", type=int, default=200, help="for each text encoder; default: 200")
    add("--jobs", type=_positive, default=max(1, cores - 2), help="exports, peers or tests at once")
    add("--work", type=_absolute, default=Path.home() / ".cache/zoofuse-benchmarks", help="default: %(default)s")
    add("--bundle", type=_absolute, default=ROOT.parent if ROOT.is_file() else None, help="where its parts arrive")
    options = parser.parse_args(arguments)
    if options.device == "mock":  # Its results are noise, for which there is no culprit to find.
        options.settings = {"repair_budget": 0.001} | options.settings
    return options


def _absolute(text: str) -> Path:
    return Path(text).resolve()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number above 0")
    return int(text)


def _mapping(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(mapping := json.loads(text), dict):
            return mapping
    raise argparse.ArgumentTypeError(f"'{text}' is not a JSON object")


def choose_models(words: list[str] | None, zoo: Path | None) -> list[str]:
    known = sorted(path.parent.name for path in zoo.glob("[!.]*/model.onnx")) if zoo else MODELS
    if not known:
        raise BenchmarkError(f"{zoo} holds no <model>/model.onnx")
    chosen = []
    for word in words or known:
        if not (named := [model for model in known if word in (model, model.rpartition("-")[0])]):
            raise BenchmarkError(f"there is no model '{word}'; choose from {', '.join(known)}")
        chosen += named
    return list(dict.fromkeys(chosen))


def open_workspace(options: argparse.Namespace) -> Workspace:
    precision = options.precision or ("fp32" if options.device == "cpu" else "fp16")
    folder = options.work / f"{options.device}-{precision}"
    workspace = Workspace(folder, options.zoo or options.work / "zoo", options.device, precision)
    if (zoo := read_json(folder / "zoo.json").get("zoo", str(workspace.zoo))) != str(workspace.zoo):
        raise BenchmarkError(f"{folder} holds figures for {zoo}; give this zoo another --work")
    write_json(folder / "zoo.json", {"zoo": zoo})
    return workspace


def unpacked_source(work: Path) -> Path:
    if ROOT.is_dir():
        return ROOT
    shutil.rmtree(work / "source", ignore_errors=True)
    with zipfile.ZipFile(ROOT) as archive:
        archive.extractall(work / "source")
    return work / "source"


def measure(options: argparse.Namespace, deadline: float) -> int:
    workspace = open_workspace(options)
    progress, steps = Progress(workspace), list[Step]()

    def report() -> str:
        shown = [step for step in steps if step.stage != "cost" or "cost" in options.stages]
        return write_output(options.out, progress, shown, f"{workspace.precision} on {HEADINGS[options.device]}")

    try:
        installation = options.bundle and install(options.bundle, options.work, workspace.log("install"))
        tools = find_tools(unpacked_source(options.work), installation, mock=options.device == "mock")
        steps = Plan(workspace, tools, options).steps()
        known = {"failed", *(step.stage for step in steps), *(step.name for step in steps)}
        if unknown := [word for word in options.redo if word not in known]:
            raise BenchmarkError(f"there is no stage or step '{unknown[0]}' to redo")
        progress.forget(steps, options.redo)
        report()
        scheduler = Scheduler(progress, tools.source, tools.version(), options.jobs, report)
        scheduler.run(progress.left(steps, options.stages), deadline)
    finally:
        summary = report()
        if steps:
            print(f"\n{summary}")
    ours = [step for step in steps if step.stage in options.stages]
    if left := sum(step.name not in progress.ended for step in ours):
        print(f"{left} steps are left. Call again to resume.")
        return UNFINISHED
    return FAILED if any(map(progress.failure, ours)) else WELL


def main() -> None:
    options = parse()
    deadline = time.monotonic() + 60 * options.minutes - CLOSING_SECONDS
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        options.models = choose_models(options.models, options.zoo)
        options.work.mkdir(parents=True, exist_ok=True)
        with (options.work / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BenchmarkError(f"another call, or a step that outlived it, is using {options.work}") from None
            os.set_inheritable(lock.fileno(), True)
            sys.exit(measure(options, deadline))
    except KeyboardInterrupt:
        print("Stopped. Call again to resume.")
        sys.exit(UNFINISHED)
    except (BenchmarkError, OSError) as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        sys.exit(UNFINISHED if isinstance(error, IncompleteError) else MISTAKE)


if __name__ == "__main__":
    main()
