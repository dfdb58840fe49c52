"""The race on one model. A contestant that crashes or hangs is barred, and the others start again in a new process."""

import argparse
import multiprocessing
import signal
import sys
from typing import Any

import numpy as np

from benchmarks.race.score import ORIGINAL, ORIGINAL_CALLED, Score
from benchmarks.workspace import Workspace, write_json
from benchmarks.zoo.catalog import TEXT_ENCODERS
from benchmarks.zoo.inputs import text_requests


def race(options: argparse.Namespace, barred: dict[str, str], turn: Any) -> None:
    from benchmarks.race.contestants import Contestants
    from benchmarks.race.timing import Race

    def announce(name: str) -> None:
        turn.value = name.encode()

    workspace, model = options.workspace, options.model
    timing = Race(Contestants(workspace, model), barred, announce)
    result: dict[str, Any] = {"sizes": {}}
    if model in TEXT_ENCODERS and options.requests:  # First, while the process is as cold as a new server's.
        result["traffic"] = timing.on_traffic(text_requests(options.requests))
    for sample in sorted(workspace.original(model).parent.glob("*.npz"), key=lambda path: path.stat().st_size):
        result["sizes"][sample.stem] = timing.at_one_size(dict(np.load(sample)), options.peers, options.seconds)
    faults = Score.of({model: result}).our_faults()
    result["failure"] = f"ours failed or was wrong in {', '.join(faults)}" if faults else None
    write_json(workspace.result(f"race.{model}"), result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Workspace.from_argument)
    parser.add_argument("model")
    parser.add_argument("--peers", nargs="*", required=True)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--requests", type=int, required=True)
    options = parser.parse_intermixed_args()
    if not any(options.workspace.original(options.model).parent.glob("*.npz")):
        sys.exit(f"{options.model} has no .npz sample to be timed on")
    result = options.workspace.result(f"race.{options.model}")
    result.unlink(missing_ok=True)
    processes = multiprocessing.get_context("spawn")
    barred: dict[str, str] = {}
    while True:
        turn = processes.RawArray("c", 64)
        process = processes.Process(target=race, args=(options, barred, turn))
        process.start()
        process.join()
        if result.exists():
            return
        culprit, reason = turn.value.decode() or ORIGINAL, _ending(process.exitcode or 0)
        print(f"{culprit} {reason}", flush=True)
        if culprit in (ORIGINAL, ORIGINAL_CALLED, *barred):
            sys.exit(1)
        barred[culprit] = reason


def _ending(exit_code: int) -> str:
    if exit_code == -signal.SIGALRM:
        return "hung"
    return f"ended the process with {signal.Signals(-exit_code).name if exit_code < 0 else 'an error'}"


if __name__ == "__main__":
    main()
