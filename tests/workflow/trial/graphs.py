"""Tiny models for the trial's tests, in ONNX's text syntax."""

from contextlib import contextmanager

import numpy as np
import onnx
import onnx.parser

from workflow import trial
from workflow.scratch import scratch
from workflow.spec.trial import TrialSettings
from workflow.trial.child import borrow
from workflow.trial.device import Device
from workflow.trial.verify.reference import Reference

HIDDEN, VOCABULARY = 32, 40


def save(path, text, *, header="", edits=(), **weights):
    """`edits` are pairs of old and new text. A weight given as a shape is random, and depends on its name alone."""
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1, "ai.onnx.ml": 1]{header}> g {text}'
    )
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = np.random.default_rng(list(name.encode())).normal(0, value[0] ** -0.5, value).astype(np.float32)
        value = np.float32(value) if isinstance(value, float) else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


ENCODER = """(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 32] y) {
    x = Gather(table, ids)
    q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
    kt = Transpose<perm = [0, 2, 1]>(k)
    products = MatMul(q, kt)  scores = Mul(products, scale)
    real = Cast<to = 1>(mask)  wide = Unsqueeze(real, axis1)  hidden = Sub(one, wide)  bias = Mul(hidden, fill)
    masked = Add(scores, bias)  weights = Softmax(masked)  context = MatMul(weights, v)
    summed = Add(x, context)
    mean = ReduceMean(summed, last)  centred = Sub(summed, mean)  squares = Mul(centred, centred)
    variance = ReduceMean(squares, last)  padded = Add(variance, epsilon)  deviation = Sqrt(padded)
    unit = Div(centred, deviation)  stretched = Mul(unit, gamma)  normed = Add(stretched, beta)
    up = MatMul(normed, wu)  left, right = Split<axis = -1, num_outputs = 2>(up)
    z = Div(right, root2)  erf = Erf(z)  gate = Add(erf, one)  gated = Mul(right, gate)  gelu = Mul(gated, half)
    mixed = Mul(left, gelu)  y = MatMul(mixed, wd)
}"""


def encoder(path, *, edits=(), **changes):
    """One transformer layer with a padding mask, a spelled-out layer norm and a gated GELU."""
    square = (HIDDEN, HIDDEN)
    weights = {"table": (VOCABULARY, HIDDEN), "wq": square, "wk": square, "wv": square, "wd": square}
    weights |= {"wu": (HIDDEN, 2 * HIDDEN), "gamma": np.linspace(0.5, 1.5, HIDDEN, dtype="f"), "beta": (HIDDEN,)}
    weights |= {"scale": 4.0, "one": 1.0, "half": 0.5, "root2": 2**0.5, "fill": -1e30, "epsilon": 1e-5}
    weights |= {"axis1": np.array([1]), "last": np.array([-1])}
    return save(path, ENCODER, edits=edits, **weights | changes)


def compare(original, other, precision=None, **settings):
    return trial.compare(original, other, TrialSettings(**{"race_seconds": 0.3} | settings), precision)


def run_trial(model, **settings):
    settings = TrialSettings(**{"race_seconds": 0.3, "min_speedup": 0} | settings)
    out = model.parent.with_name("out")
    return trial.judge(model, out, trial.build_candidates(model, out, settings), settings)


@contextmanager
def reference_of(model, **settings):
    settings = TrialSettings(**settings)
    with borrow(60, reuse=settings.provider == "cpu") as child, scratch() as folder:
        device = Device(child, settings, folder)
        yield Reference(model, device, settings)
        device.close()


def is_right(verdict):
    assert verdict.entries, verdict.reason
    return verdict.entries[0].outcome in ("won", "right")
