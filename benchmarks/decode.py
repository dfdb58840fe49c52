"""Races decoders with a KV cache on one thread of a CPU, and compares their answers with the first one's.

The first file is the original, with its tokenizer.json beside it. Where a model's weights happen to lie in memory moves
its speed by a tenth, so each has a process of its own, and all are loaded afresh for every round.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from tokenizers import Tokenizer

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
STEPS = {"Prompt of 128": (128, 0, 1), "Token at 128": (1, 128, 15), "Token at 1,024": (1, 1024, 6)}
"""New tokens, cached tokens, and the turns that each file gets in a round."""
TEXTS, TEXT_LENGTH = 4, 128


@cache
def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _feeds(path: Path, ids: np.ndarray, past: int, head: tuple[int, int]) -> dict[str, np.ndarray]:
    total = past + ids.shape[1]
    given = {
        "input_ids": ids,
        "attention_mask": np.ones((1, total), np.int64),
        "position_ids": np.arange(past, total)[None],
    }
    cached = np.full((1, head[0], past, head[1]), 0.1, np.float32)
    return {
        port.name: given[port.name] if port.name in given else cached.copy() for port in _session(path).get_inputs()
    }


@cache
def _warm_step(path: Path, new: int, past: int, head: tuple[int, int]) -> dict[str, np.ndarray]:
    feeds = _feeds(path, np.arange(5, 5 + new)[None], past, head)
    _session(path).run(None, feeds)
    return feeds


def _seconds(path: Path, new: int, past: int, head: tuple[int, int]) -> float:
    feeds, start = _warm_step(path, new, past, head), time.thread_time()
    _session(path).run(None, feeds)
    return time.thread_time() - start


def one_round(files: list[Path], head: tuple[int, int]) -> dict[tuple[Path, str], float]:
    times = defaultdict(list)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        workers = {path: stack.enter_context(ProcessPoolExecutor(1, spawn)) for path in files}
        for step, (new, past, turns) in STEPS.items():
            for _ in range(turns):
                for path in random.sample(files, len(files)):
                    times[path, step].append(workers[path].submit(_seconds, path, new, past, head).result())
    return {key: statistics.median(seconds) for key, seconds in times.items()}


def log_odds(path: Path, texts: np.ndarray, head: tuple[int, int]) -> np.ndarray:
    logits = np.concatenate([_session(path).run(["logits"], _feeds(path, ids[None], 0, head))[0][0] for ids in texts])
    _session.cache_clear()
    logits = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    original, *_ = files = options.files
    _, heads, _, head_size = next(port.shape for port in _session(original).get_inputs() if len(port.shape) == 4)
    manual = " ".join(" ".join(topics.values()).split())
    tokens = Tokenizer.from_file(str(original.with_name("tokenizer.json"))).encode(manual).ids
    texts = np.reshape(tokens[: TEXTS * TEXT_LENGTH], (TEXTS, TEXT_LENGTH))
    expected = log_odds(original, texts, (heads, head_size))
    rounds = [one_round(files, (heads, head_size)) for _ in range(options.rounds)]
    print("File", *STEPS, "Same likeliest token", "KL divergence", sep=" | ")
    for path in files:
        cells = []
        for step in STEPS:
            speedup = statistics.geometric_mean(one[original, step] / one[path, step] for one in rounds)
            cells.append(f"{speedup:.2f}x, {1e3 * statistics.median(one[path, step] for one in rounds):.0f} ms")
        actual = log_odds(path, texts, (heads, head_size))
        agreement = np.mean(actual.argmax(axis=-1) == expected.argmax(axis=-1))
        divergence = (np.exp(expected) * (expected - actual)).sum(axis=-1).mean()
        print(path, *cells, f"{agreement:.1%}", f"{divergence:.4f}", sep=" | ")


if __name__ == "__main__":
    main()
