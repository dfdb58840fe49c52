"""Measures how far a trial's verdict can be trusted.

python -m benchmarks.verification corruptions MODEL   # a fused transformer encoder, with a sample beside it
python -m benchmarks.verification self-races MODEL [--busy]
python -m benchmarks.verification memory MODEL        # writes that model, with a wide output, and its samples
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

import fusions
from workflow import trial
from workflow.runtime import Model
from workflow.spec.trial import TrialSettings
from workflow.trial.child import borrow
from workflow.trial.device import Device
from workflow.trial.verify.reference import Reference
from workflow.trial.verify.verifier import Verifier

KINDS = ("epsilon", "scale", "dropped mask", "swapped halves", "weight row")
TOLERANCE = 1e-4


def corrupt(model: onnx.ModelProto, kind: str, rng: np.random.Generator) -> None:
    """The fault's size is drawn from five orders of magnitude, so that some land near the tolerance."""
    size = 10 ** rng.uniform(-5, 0)
    if kind in ("epsilon", "scale"):
        attributes = [attribute for node in model.graph.node for attribute in node.attribute if attribute.name == kind]
        attribute = attributes[rng.integers(len(attributes))]
        attribute.f = attribute.f + size / 10 if kind == "epsilon" else attribute.f * (1 + size)
    elif kind == "dropped mask":
        attentions = [node for node in model.graph.node if node.op_type == "MultiHeadAttention"]
        del attentions[rng.integers(len(attentions))].input[4:]
    else:
        names = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
        weights = [tensor for tensor in model.graph.initializer if tensor.name in names]
        weight = weights[rng.integers(len(weights))]
        values = onnx.numpy_helper.to_array(weight).copy()
        if kind == "swapped halves":
            values = np.roll(values, values.shape[1] // 2, axis=1)
        else:
            values[rng.integers(len(values))] *= 1 + size
        weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))


def corruptions(source: Path) -> None:
    """Whether a fault moves the output is measured apart from the trial, on inputs that the trial does not see."""
    settings, rng = TrialSettings(), np.random.default_rng(1)
    mask = (np.arange(24) < np.array([[24], [17], [9], [3]])).astype(np.int64)
    feeds = {"input_ids": rng.integers(1000, 20000, mask.shape), "attention_mask": mask}
    (expected,) = Model(source).run(feeds).values()
    tally: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder, borrow(600, reuse=False) as child:
        fused, broken = Path(folder, "fused.onnx"), Path(folder, "broken.onnx")
        device = Device(child, settings, Path(folder))
        fusions.build(source, fused, fusions.Recipe())
        verifier = Verifier(Reference(source, device, settings), settings)
        for seed in range(50):
            model = onnx.load(fused)
            corrupt(model, KINDS[seed % 5], np.random.default_rng(seed))
            onnx.save(model, broken)
            (actual,) = Model(broken).run(feeds).values()
            moved = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            outcome = verifier.check(device.load(broken), "fp32").outcome
            device.close()
            tally[f"{'beyond' if moved > TOLERANCE else 'within'} the tolerance, {outcome}"] += 1
            print(f"{seed:2} {KINDS[seed % 5]:15} moved {moved:.1e} {outcome}", flush=True)
    print(dict(tally))


def self_races(model: Path, busy: bool) -> None:
    """With min_speedup at 1, only the allowance for noise stands between a model and a false win."""
    with ExitStack() as stack:
        if busy:
            neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(neighbour.kill)
        print(dict(Counter(trial.compare(model, model, TrialSettings(min_speedup=1)).status for _ in range(100))))


def memory(model: Path) -> None:
    """The peak of `zoofuse compare`, in the largest of its processes. A sample is 2 KiB, and its output 4 MiB."""
    rng, text = np.random.default_rng(0), "g (float[n, 16] x) => (float[n, 32768] y) { y = MatMul(x, w) }"
    wide = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    wide.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((16, 32768), np.float32), "w"))
    model.parent.mkdir(parents=True)
    onnx.save(wide, model)
    for count in (100, 1000):
        for number in range(count):
            np.savez(model.with_name(f"{number}.npz"), x=rng.standard_normal((32, 16), np.float32))
        command = [sys.executable, "-m", "workflow", "compare", model, model]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        print(f"{count} samples: {usage.ru_maxrss / 1024:.0f} MiB, exit status {os.waitstatus_to_exitcode(status)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["corruptions", "self-races", "memory"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--busy", action="store_true", help="race beside a process that takes a whole core")
    args = parser.parse_args()
    if args.what == "self-races":
        self_races(args.model, args.busy)
    else:
        {"corruptions": corruptions, "memory": memory}[args.what](args.model)
