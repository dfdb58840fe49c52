"""Judges a run of seeds in a child process, since onnxruntime can crash on an empty tensor."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from tests.fusions.fuzz.judge import judge

MOST_BYTES = 4 * 2**30
SOURCE_RAN = "the source ran"


def _judge_each(seeds, folder, reader, pipe):
    reader.close()  # so that this process ends when its parent does
    # A drawn graph may ask for all of the machine's memory, and is then one that onnxruntime does not run.
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MOST_BYTES,) * 2)
    for seed in seeds:
        try:
            pipe.send(judge(seed, folder, lambda: pipe.send(SOURCE_RAN)))
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")


def outcomes(seeds, folder):
    """For each seed, a tally or the text of a finding."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(seeds):
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_judge_each, args=(seeds[done:], folder, reader, writer), daemon=True)
        child.start()
        writer.close()
        while done < len(seeds) and not reader.closed:
            yield _next_outcome(reader, child)
            done += 1


def _next_outcome(reader, child):
    message = None
    try:
        message = reader.recv()
        return reader.recv() if message == SOURCE_RAN else message
    except EOFError:
        reader.close()
        child.join()
        if message == SOURCE_RAN:
            return f"the result crashed with signal {-child.exitcode}"
        return Counter(["graphs that crash onnxruntime"])


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fusions.fuzz")
    parser.add_argument("count", type=int, help="how many graphs to draw")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the last source and its result")
    arguments = parser.parse_args()
    seeds, tally = range(arguments.first, arguments.first + arguments.count), Counter(findings=0)
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for seed, outcome in zip(seeds, outcomes(seeds, arguments.keep or Path(scratch)), strict=True):
            if isinstance(outcome, str):
                print(f"seed {seed}: {outcome}", flush=True)
                outcome = Counter(findings=1)
            tally.update(outcome)
    for name, number in sorted(tally.items()):
        print(f"{number:8} {name}")
    return int(tally["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
