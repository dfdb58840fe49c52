"""Trials on onnxruntime's real CUDA provider over the mock libraries."""

import json

import numpy as np
import pytest

from tests.workflow.trial.graphs import compare, reference_of, run_trial, save
from workflow import trial
from workflow.runtime import Model
from workflow.spec.trial import TrialSettings
from workflow.trial.measure.traffic import Workload, loss
from workflow.trial.search.provider_options import get_option_choices

pytestmark = pytest.mark.slow

LAYERS = " ".join(f"a{n} = MatMul(v{n}, w{n})  v{n + 1} = Relu(a{n})" for n in range(6))
NETWORK = f"(float[b, s, 8] v0) => (float[b, s, 8] y) {{ {LAYERS}  y = MatMul(v6, w6) }}"
CROSS = "(float[b, s, 128] q, float[b, t, 128] k, float[b, 1, s, t] bias) => (float[b, s, 128] y)"
SELF_ATTENTION = """(float[b, s, 64] x) => (float[b, s, 64] same, float[b, ?, s, 64] y) {
    same = Identity(x)
    h = MatMul(x, w)  r = Reshape(h, heads)  q = Transpose<perm = [0, 2, 1, 3]>(r)
    k = Transpose<perm = [0, 2, 3, 1]>(r)
    scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, q)
}"""


def network(path):
    eye = np.eye(8, dtype=np.float32)
    return save(path, NETWORK, **{f"w{n}": np.roll(eye, n, 0) + np.float32(0.02 * n) for n in range(7)})


def test_a_whole_run_on_a_cuda_target(site, gpu, on_gpu, zoofuse, tmp_path):
    """S3, Ray, fp16, the race of options, capture, publishing, `pull` and `open_model`."""
    gpu(MOCK_LAUNCH_US=300, MOCK_FP32_US=3000, RAY_OVERRIDE_RESOURCES='{"GPU": 1}')
    source = network(tmp_path / "source.onnx")
    site.source.write("net/model.onnx", source.read_bytes())
    site.configure(
        targets={"gpu": {"provider": "cuda", "precisions": ["fp16"]}}, models=[{"store": "zoo", "time_budget": 1}]
    )
    run = zoofuse("run", site.path, "--json")
    assert [job["status"] for job in json.loads(run.stdout)["jobs"]] == ["optimized"], run.stdout + run.stderr

    (entry,) = json.loads(site.command("show", "--json").stdout)["entries"]
    verdict = entry["verdict"]
    assert (verdict["device"], verdict["winner"]["recipe"]["precision"]) == ("mock", "fp16")
    assert 0 < verdict["error"] < 2e-2
    assert verdict["run"]["provider_options"] == {"enable_cuda_graph": "1"}
    assert [timing["case"] for timing in verdict["traffic"]][:1] == ["requests of varying size"]
    assert "Through open_model" in site.command("show", "net/model.onnx").stdout

    assert site.command("pull", str(tmp_path / "served")).exit_code == 0
    rng = np.random.default_rng(0)
    feeds = [{"v0": rng.standard_normal((rng.integers(1, 5), rng.integers(1, 129), 8), np.float32)} for _ in range(20)]
    outputs, opened, after = on_gpu("serve", tmp_path / "served/zoo/net/model.onnx", feeds, 4)
    assert after["replays"] - opened["replays"] == len(feeds)
    for one, output in zip(feeds, outputs, strict=True):
        np.testing.assert_allclose(output["y"], Model(source).run(one)["y"], rtol=1e-2, atol=1e-2)


def test_every_precision_gets_its_turn_at_replay(tmp_path, gpu):
    gpu(MOCK_LAUNCH_US=100)  # the casts make fp16 the slower one until it is replayed
    verdict = run_trial(
        network(tmp_path / "in/model.onnx"), provider="cuda", precisions=["fp32", "fp16"], shapes=[{"b": 2, "s": 8}]
    )
    replayed = [entry for entry in verdict.entries if "enable_cuda_graph" in entry.provider_options]
    assert {entry.recipe.precision for entry in replayed if entry.timings} == {"fp32", "fp16"}


@pytest.mark.parametrize(("memory", "entries"), [(0, 0), (512, 1)])
def test_a_full_gpu_is_the_machines_fault(tmp_path, gpu, memory, entries):
    """In the first, not even the original fits. In the second it does, but not beside a candidate."""
    gpu(MOCK_MEMORY=memory)
    text = "(float[1, 8] x) => (float[1, 8] y) { a = MatMul(x, w)  b = MatMul(a, v)  y = Relu(b) }"
    model = save(tmp_path / "in/model.onnx", text, w=(8, 8), v=(8, 8))
    verdict = run_trial(model, provider="cuda")
    assert (verdict.status, verdict.lasting, verdict.culprits, len(verdict.entries)) == ("failed", False, (), entries)
    assert "the GPU ran out of memory" in verdict.reason


def test_a_kernel_that_fails_at_an_unaligned_length_is_caught(tmp_path, gpu):
    """The memory-efficient kernel takes over at 256 queries, and then needs the keys to be a multiple of 4."""
    gpu(MOCK_SM=80)
    plain = """{ kt = Transpose<perm = [0, 2, 1]>(k)  p = MatMul(q, kt)  r = Squeeze(bias, one)  m = Add(p, r)
        u = MatMul(m, k)  y = Reshape(u, rest) }"""
    fused = "{ y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, k, , , bias) }"
    original = save(tmp_path / "a.onnx", CROSS + plain, one=np.array([1]), rest=np.array([0, 0, -1]))
    other = save(tmp_path / "b.onnx", CROSS + fused)
    (entry,) = compare(original, other, provider="cuda", tolerance={"fp32": 1e300}).entries
    assert entry.outcome == "broken"
    assert "sizes 1 x 256 x 15" in entry.reason and "check_supported(p) was false" in entry.reason


def test_an_index_past_its_table_is_no_case(tmp_path, gpu):
    """The GPU gives zeros there, and no error."""
    text = """(float[b, s, 4] x) => (float[b, s, 4] y) {
        n = Shape<start = 1, end = 2>(x)  length = Squeeze(n)  places = Range(zero, length, one)
        rows = Gather(table, places)  y = Add(x, rows) }"""
    model = save(tmp_path / "m.onnx", text, table=(300, 4), zero=np.array(0), one=np.array(1))
    with reference_of(model, provider="cuda") as reference:
        assert max(case.shapes["x"][1] for case in reference.cases.kept) == 259


def test_the_attention_kernel_is_raced_and_a_plan_for_each_shape_loses(tmp_path, gpu):
    """On an H100, fp16 attention goes to cuDNN. The mock does not compute it, so only the race is run here."""
    gpu(MOCK_PLAN_US=300_000, MOCK_FP32_US=20_000)
    model = save(tmp_path / "in/model.onnx", SELF_ATTENTION, w=(64, 64), heads=np.array([0, 0, -1, 64]))
    settings = {"provider": "cuda", "precisions": ["fp16"], "shapes": [{"b": 1, "s": 32}]}
    fused = trial.build_candidates(model, tmp_path / "out", TrialSettings(**settings))[0]
    losses = {}
    with reference_of(model, **settings) as reference:
        device, workload = reference.device, Workload(reference, 1)
        for options in ({}, *get_option_choices(device.backend, fused).values()):
            load = device.load(tmp_path / "out" / fused.files[0]).with_options(options)
            losses[tuple(options)] = loss(workload.measure(load))
    assert "slower on requests of varying size" in losses[()]
    assert losses["sdpa_kernel",] is None


@pytest.mark.slow
def test_a_gpu_without_bf16_rejects_it_and_takes_quantized_weights_with_no_calibration(tmp_path, gpu):
    gpu(MOCK_SM=75)
    model = save(tmp_path / "in/model.onnx", SELF_ATTENTION, w=(64, 64), heads=np.array([0, 0, 1, 64]))
    verdict = run_trial(model, provider="cuda", precisions=["bf16", "int8"])
    entries = {entry.name: entry for entry in verdict.entries}
    assert entries["bf16-default"].outcome == "broken" and "requires Ampere" in entries["bf16-default"].reason
    assert verdict.status != "failed" and "int8-default" in entries and "int8-mixed" not in entries
