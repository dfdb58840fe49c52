"""Whole trials: real builds, with plug-ins that go wrong on purpose."""

import re

import numpy as np
import onnx
import pytest

from tests.workflow.trial.graphs import encoder, run_trial, save
from workflow import trial
from workflow.report import terminal
from workflow.runtime import Model
from workflow.spec.stored import stored
from workflow.spec.trial import TrialSettings, Verdict
from workflow.trial.search.repair import halves, narrow

pytestmark = pytest.mark.slow

PLUGINS = """
import fusions, numpy as np

def tanh(node, build):
    '''Right, but for the Tanh of a Neg.'''
    source = node.inputs[0].producer()
    if source is not None and source.op_type == "Neg":
        return {node.outputs[0]: build.op("Sigmoid", node.inputs[0])}
    doubled = build.op("Add", node.inputs[0], node.inputs[0])
    upper, lower = build.op("Sigmoid", doubled), build.op("Sigmoid", build.op("Neg", doubled))
    return {node.outputs[0]: build.op("Sub", upper, lower)}

def crash(node, build):
    '''The smallest int64 divided by -1 raises SIGFPE.'''
    x = node.inputs[0]
    return {node.outputs[0]: build.op("Div", x, build.op("Sign", x))}

def die(node, build):
    import os
    os.write(2, b"last words")
    os.abort()

def stumble(node, build):
    return [][1]

stumbling = fusions.Fusion("", anchors=("Asinh",), rewrite=stumble)
careless = fusions.Fusion("", anchors=("Tanh",), rewrite=tanh)
crashing = fusions.Fusion("", anchors=("Abs",), rewrite=crash)
dying = fusions.Fusion("", anchors=("Atan",), rewrite=die)
"""
TANHS = """(float[n, 64] x) => (float[n, 64] y) {
    a = Tanh(x)  b = Tanh(a)  negated = Neg(b)  c = Tanh(negated)  d = Tanh(c)  y = Tanh(d)
}"""
LAYERS = """(float[n, 32] x) => (float[n, 32] y) {
    a = MatMul(x, w1)  b = Relu(a)  c = MatMul(b, w2)  d = Relu(c)
    huge = MatMul(d, up)  twice = Concat<axis = 1>(huge, huge)  kept = Gather<axis = 1>(twice, half)
    e = MatMul(kept, down)
    f = Relu(e)  g = MatMul(f, w3)  negated = Neg(g)  y = Tanh(negated)
}"""


@pytest.fixture(scope="module")
def plugin_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "faulty_fusions.py").write_text(PLUGINS)
    (folder / "faulty-1.dist-info").mkdir()
    (folder / "faulty-1.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    entries = "".join(f"{name} = faulty_fusions:{name}\n" for name in ("careless", "crashing", "dying", "stumbling"))
    (folder / "faulty-1.dist-info/entry_points.txt").write_text(f"[zoofuse.fusions]\n{entries}")
    return folder


@pytest.fixture
def plugins(plugin_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(plugin_folder), prepend=":")


@pytest.fixture
def overflowing(tmp_path):
    """Its weights fit fp16, but the activations of one layer do not. A CPU rounds them only where they are moved."""
    eye = np.eye(32, dtype=np.float32)
    weights = {"w1": (32, 32), "w2": 100 * eye, "up": 1e4 * eye, "down": 1e-4 * eye, "w3": eye / 100}
    return save(tmp_path / "in/model.onnx", LAYERS, half=np.arange(16, 48), **weights)


def assert_published_is_right(verdict, model, tolerance):
    assert verdict.status == "optimized", verdict.reason
    x = {"x": np.random.default_rng(1).standard_normal((5, Model(model).session.get_inputs()[0].shape[1]), np.float32)}
    published = model.parent.with_name("out") / verdict.winner.files[0]
    np.testing.assert_allclose(Model(published).run(x)["y"], Model(model).run(x)["y"], atol=tolerance)


def test_a_verdict_tells_the_whole_story(tmp_path):
    verdict = run_trial(encoder(tmp_path / "in/model.onnx"), require={"layer_norm": 0})
    assert verdict.status == "optimized"
    assert any(verdict.counts.values())
    assert verdict.error < verdict.tolerance == 1e-4
    assert verdict.run.model_dump() == {
        "provider": "CPUExecutionProvider",
        "provider_options": {},
        "shapes": (),
        "padded_axes": (),
    }
    assert [entry.outcome for entry in verdict.entries].count("won") == 1
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict


def test_a_gain_below_min_speedup_publishes_the_original(tmp_path):
    verdict = run_trial(encoder(tmp_path / "in/model.onnx"), min_speedup=100)
    assert (verdict.status, verdict.winner, verdict.speedup) == ("original", None, None)
    assert "below min_speedup 100" in verdict.reason


def test_an_unmet_requirement_fails(tmp_path):
    verdict = run_trial(encoder(tmp_path / "in/model.onnx"), require={"rotary": 2})
    assert (verdict.status, verdict.reason) == ("failed", "`require` asks for 2 rotary, but 0 fused")


def test_the_unfused_candidate_shows_what_the_precision_gains(tmp_path):
    model = encoder(tmp_path / "in/model.onnx")
    verdict = run_trial(model, precisions=["fp16"])
    assert verdict.unfused_speedup == next(entry.speedup for entry in verdict.entries if entry.name == "fp16-unfused")


def test_identical_builds_are_tried_once(tmp_path):
    model = save(tmp_path / "in/model.onnx", TANHS)
    settings = TrialSettings(fusion_sets=[["gelu"], ["layer_norm"]])
    assert (
        len(trial.build_candidates(model, tmp_path / "out", settings)) == len(list((tmp_path / "out").iterdir())) == 1
    )


def test_only_the_wrong_rewrite_is_dropped(plugins, tmp_path):
    model = save(tmp_path / "in/model.onnx", TANHS)
    verdict = run_trial(model)
    assert_published_is_right(verdict, model, 1e-5)
    assert verdict.counts["careless"] == 4
    assert [(culprit.action, culprit.fusion) for culprit in verdict.culprits] == [("dropped", "careless")]
    assert "relative error" in verdict.culprits[0].reason


def test_only_the_overflowing_layer_is_restored(overflowing):
    verdict = run_trial(overflowing, precisions=["fp16"])
    assert_published_is_right(verdict, overflowing, 1e-2)
    assert {culprit.action for culprit in verdict.culprits} == {"restored"}
    weights = onnx.load(overflowing.parent.with_name("out") / verdict.winner.files[0]).graph.initializer
    assert sum(weight.data_type == onnx.TensorProto.FLOAT16 for weight in weights) >= 3
    assert 1 <= len(verdict.culprits) <= 4


def test_a_wrong_rewrite_and_an_overflow_are_both_found(plugins, overflowing):
    verdict = run_trial(overflowing, precisions=["fp16"])
    assert_published_is_right(verdict, overflowing, 1e-2)
    assert {culprit.fusion for culprit in verdict.culprits} == {"careless", "fp16"}


def test_a_candidate_that_crashes_onnxruntime_is_repaired(plugins, tmp_path):
    text = "(int64[2] i, float[n, 8] x) => (int64[2] j, float[n, 8] y) { j = Abs(i) y = Tanh(x) }"
    model = save(tmp_path / "in/model.onnx", text)
    np.savez(model.with_name("sample.npz"), i=np.array([-(2**63), 1]), x=np.ones((2, 8)))
    verdict = run_trial(model)
    assert verdict.status == "optimized"
    assert (verdict.counts["careless"], verdict.counts["crashing"]) == (1, 0)
    assert verdict.entries[0].outcome in ("broken", "wrong")  # ARM's division does not trap


def test_a_fusion_that_raises_costs_that_rewrite_alone(plugins, tmp_path, capsys):
    model = encoder(tmp_path / "in/model.onnx", edits=[("y = MatMul(mixed, wd)", "o = MatMul(mixed, wd) y = Asinh(o)")])
    verdict = run_trial(model)
    assert (verdict.status, verdict.counts["layer_norm"]) == ("optimized", 1)
    (fault,) = stored(verdict).faults
    assert (fault.fusion, "y" in fault.at, "return [][1]" in fault.traceback) == ("stumbling", True, True)
    terminal.print_story(stored(verdict))
    assert re.search(r"stumbling .*IndexError", capsys.readouterr().out)


def test_a_build_that_crashes_fails_alone_with_its_stderr(plugins, tmp_path):
    model = save(tmp_path / "in/model.onnx", "(float[8] x) => (float[8] y) { a = Atan(x) y = Tanh(a) }")
    verdict = run_trial(model, fusion_sets=[["dying"], ["careless"]])
    assert [entry.outcome for entry in verdict.entries] == ["broken", "won"]
    assert "SIGABRT" in verdict.entries[0].reason and "last words" in verdict.entries[0].reason


def test_an_original_that_crashes_at_the_default_level_is_replaced(tmp_path):
    """The empty last input crashes onnxruntime 1.32's optimizer."""
    model = save(
        tmp_path / "in/model.onnx",
        "(float[n, 8] x) => (float[n, 8] y) { m = MatMul(x, w) y = LayerNormalization(m, g) }",
        w=(8, 8),
        g=(8,),
    )
    proto = onnx.load(model)
    proto.graph.node[-1].input.append("")
    onnx.save(proto, model)
    verdict = run_trial(model, min_speedup=100)
    crashed = any("SIGSEGV" in note for note in verdict.notes)
    assert verdict.status == ("optimized" if crashed else "original")


def test_an_original_that_hangs_fails_once(tmp_path):
    text = """(float[1] x) => (float[1] y) { y = Loop(, yes, x) <body = b (int64 i, bool c, float[1] v)
        => (bool d, float[1] w) { d = Identity(c) w = Neg(v) }> }"""
    model = save(tmp_path / "in/model.onnx", text, yes=np.array(True))
    verdict = trial.compare(model, model, TrialSettings(timeout_seconds=4))
    assert verdict.status == "failed"
    assert "hung" in verdict.reason


def test_cuda_without_a_gpu_is_an_error_and_never_cpu_numbers(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    verdict = run_trial(encoder(tmp_path / "in/model.onnx"), provider="cuda")
    assert (verdict.status, verdict.lasting, verdict.entries) == ("failed", False, ())
    assert "no usable GPU" in verdict.reason


@pytest.mark.parametrize("seed", range(30))
def test_narrowing_leaves_out_exactly_the_guilty(seed):
    rng = np.random.default_rng(seed)
    suspects = [str(n) for n in range(rng.integers(1, 300))]
    guilty = set(rng.choice(suspects, rng.integers(1, 5)))
    probes = []

    def fault(left_out):
        probes.append(left_out)
        return None if guilty <= set(left_out) else "wrong"

    assert narrow(halves(suspects), fault, lambda: True) == dict.fromkeys(guilty, "wrong")
    assert len(probes) <= 2 * len(guilty) * 9
    probes.clear()
    assert guilty <= narrow(halves(suspects), fault, lambda: len(probes) < 4).keys()
