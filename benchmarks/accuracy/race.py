"""Races every result on its model's held-out test, by one thread's CPU time. Writes results.json and chart.svg."""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from benchmarks.accuracy.chart import draw
from benchmarks.accuracy.layout import HELD_OUT, MODEL, arguments
from benchmarks.accuracy.score import Result, table
from benchmarks.zoo.inputs import Feeds

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ROUNDS = 15
Run = Callable[[Feeds], np.ndarray]


def on_onnxruntime(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)[0]


def on_openvino(path: Path, precision: str) -> Run:
    import openvino

    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": "1", "ENABLE_CPU_PINNING": "NO"}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: request.infer(feeds)[0]


def contestants(source: Path, out: Path) -> Iterator[tuple[str, str, Run]]:
    yield "OpenVINO", "bf16", on_openvino(source, "bf16")
    for folder in sorted(out.glob("models/*/*/*")):
        who, setting, model = folder.parts[-3:]
        if model == source.parent.name and (folder / MODEL).exists():
            yield who, setting, on_onnxruntime(folder / MODEL)
        elif model == source.parent.name and (folder / "model.xml").exists():
            try:
                yield who, setting, on_openvino(folder / "model.xml", "f32")
            except RuntimeError as error:
                print(f"{model}: {who} cannot load its own result: {error}", file=sys.stderr)


def race(source: Path, out: Path) -> list[Result]:
    """The error is the relative L2 error at the real tokens."""
    feeds, original = dict(np.load(source.parent / HELD_OUT)), on_onnxruntime(source)
    real = feeds["attention_mask"] > 0 if "attention_mask" in feeds else ...
    entries, expected = list(contestants(source, out)), original(feeds)[real]
    errors = [float(np.linalg.norm(run(feeds)[real] - expected) / np.linalg.norm(expected)) for *_, run in entries]
    rounds = [[_seconds(run, feeds) for run in (original, *(run for *_, run in entries))] for _ in range(ROUNDS)]
    return [
        Result(source.parent.name, who, setting, error, statistics.median(times[0] / times[place] for times in rounds))
        for place, ((who, setting, _), error) in enumerate(zip(entries, errors, strict=True), 1)
    ]


def _seconds(run: Run, feeds: Feeds) -> float:
    start = time.process_time()
    run(feeds)
    return time.process_time() - start


if __name__ == "__main__":
    real_folder, out_folder, models = arguments(__doc__)
    results = [result for model in models for result in race(real_folder / model / MODEL, out_folder)]
    (out_folder / "results.json").write_text(json.dumps(list(map(asdict, results)), indent=1))
    draw(results, out_folder / "chart.svg")
    print(table(results))
