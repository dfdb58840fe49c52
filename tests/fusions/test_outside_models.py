"""Models that others wrote, where they lie beside the checkout."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusions
from tests.fusions.running import FP16_TOLERANCE, FP32_TOLERANCE, check, interface, runner

SHARED = Path(__file__).parents[3] / "shared"
FOREIGN, CORPUS = SHARED / "foreign", SHARED / "corpus"
TARGETS = [("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "fp16")]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def own_noise(path, feed):
    """How far onnxruntime's own optimizations move the source. A model that amplifies rounding does so in fp16 too."""
    pairs = zip(runner(path)(feed), runner(path, optimized=True)(feed), strict=True)
    return max((abs(a - b) / (abs(a) + np.sqrt(np.mean(a**2)))).max() for a, b in pairs if a.dtype.kind == "f")


@pytest.mark.parametrize("target", TARGETS, ids="-".join)
@pytest.mark.parametrize("path", sorted(FOREIGN.glob("*/model.onnx")), ids=lambda path: path.parent.name)
@pytest.mark.slow
def test_a_foreign_model_stays_right(path, target, tmp_path):
    model, recipe = onnx.load(path), fusions.recipes(*target)[0]
    if any(opset.domain.endswith(".extensions") for opset in model.opset_import):  # it needs a library to run
        fusions.build(path, tmp_path / "model.onnx", recipe)
        assert interface(onnx.load(tmp_path / "model.onnx")) == interface(model)
    else:
        feed = dict(np.load(path.with_name("sample.npz")))
        usual = FP16_TOLERANCE if recipe.precision == "fp16" else FP32_TOLERANCE
        check(model, [feed], recipe, tolerances=[usual * 2 * own_noise(path, feed) / FP32_TOLERANCE])


@pytest.mark.skipif(not CORPUS.is_dir(), reason="there is no corpus beside the checkout")
@pytest.mark.slow
def test_the_corpus_fuses_and_its_traps_are_safe(tmp_path):
    cases = tmp_path / "cases"
    python(CORPUS / "cases.py", cases).check_returncode()
    listed = json.loads((cases / "cases.json").read_text())
    for provider, chosen in (("cuda", listed), ("cpu", [case for case in listed if case["target"] == "cpu"])):
        (cases / "cases.json").write_text(json.dumps(chosen))
        for case in listed:
            if case not in chosen:  # only CUDA loads it
                (cases / f"{case['name']}.onnx").unlink()
        python("-m", "workflow", "fuse", cases, tmp_path / provider, "--provider", provider).check_returncode()
        done = python(CORPUS / "check.py", cases, tmp_path / provider)
        *faults, summary = (line for line in done.stdout.splitlines() if not line.startswith(("fused", "safe")))
        assert (done.returncode, faults) == (0, []), f"{provider}: {summary}"
