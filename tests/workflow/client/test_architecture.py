"""A model whose kernels differ between CPU architectures is served only on the one that verified it."""

import pytest

import zoofuse
from tests.manifests import entry, optimized, publish
from tests.sites import tiny_model
from workflow.architecture import get_required_architecture
from workflow.records.verdict import Candidate, Recipe, Report

MODEL = "zoo/a.onnx"
MISMATCH = "verified on x86_64, .* on aarch64; serve it on x86_64, or publish it from aarch64 workers"


def create_verdict(precision="int4", provider="cpu", operator="MatMul", **fields):
    recipe, report = Recipe(provider=provider, precision=precision), Report(operators_after={operator: 1})
    winner = Candidate(name=precision, recipe=recipe, report=report)
    return optimized(**{"winner": winner, "architecture": "x86_64"} | fields)


def publish_model(site, verdict, seed=0):
    publish(site, [entry(site, MODEL, tiny_model(seed).SerializeToString(), verdict=verdict)])
    return site.zoo.store.url


@pytest.fixture
def arm_host(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"precision": "int4"}, "x86_64"),
        ({"precision": "int8", "architecture": "arm64"}, "aarch64"),
        ({"precision": "fp16", "architecture": "AMD64"}, "x86_64"),
        ({"precision": "fp32"}, None),
        ({"precision": "fp32", "operator": "com.microsoft::MatMulNBits"}, "x86_64"),
        ({"precision": "fp32", "operator": "DynamicQuantizeLinear"}, "x86_64"),
        ({"provider": "cuda"}, None),
        ({"provider": "plug-in"}, "x86_64"),
        ({"status": "original", "winner": None}, None),
        ({"architecture": None, "device": "AMD EPYC"}, "x86_64"),
        ({"architecture": None, "device": "aarch64"}, "aarch64"),
        ({"architecture": None, "device": "arm64"}, "aarch64"),
        ({"architecture": None, "device": "ARMv8 Processor rev 1 (v8l)"}, "aarch64"),
    ],
)
def test_required_architecture(fields, expected):
    assert get_required_architecture(create_verdict(**fields)) == expected


@pytest.mark.parametrize("layout", ["plain", "triton"])
def test_pull_refuses_it_unless_the_serving_host_matches(folder_site, tmp_path, arm_host, layout):
    url, served = publish_model(folder_site, create_verdict()), tmp_path / "served"
    with pytest.raises(zoofuse.PullError, match=f"{MISMATCH}.*--architecture"):
        zoofuse.pull(url, served, layout=layout)
    assert not list(served.rglob("*.onnx"))
    assert folder_site.command("pull", str(served), "--layout", layout, "--architecture", "amd64").exit_code == 0
    assert len(list(served.rglob("*.onnx"))) == 1


def test_an_unknown_architecture_is_refused(folder_site, tmp_path):
    with pytest.raises(zoofuse.WorkflowError, match="unknown architecture 'arch64'; did you mean 'aarch64'"):
        zoofuse.pull(publish_model(folder_site, create_verdict()), tmp_path / "served", architecture="arch64")


def test_open_model_refuses_what_was_pulled_for_another_host(folder_site, tmp_path, arm_host):
    zoofuse.pull(publish_model(folder_site, create_verdict()), tmp_path / "served", architecture="x86_64")
    with pytest.raises(zoofuse.ArchitectureError, match=MISMATCH):
        zoofuse.open_model(tmp_path / "served" / MODEL)


def test_a_follower_does_not_load_what_was_pulled_for_another_host(folder_site, tmp_path, arm_host):
    url, loaded_paths = publish_model(folder_site, create_verdict()), []
    zoofuse.pull(url, tmp_path / "served", architecture="x86_64")
    with pytest.raises(zoofuse.PullError, match=MISMATCH):
        zoofuse.Follower(url, tmp_path / "served", MODEL, load=loaded_paths.append, every=None)
    assert loaded_paths == []


def test_a_follower_keeps_its_float32_version(folder_site, tmp_path, arm_host):
    url = publish_model(folder_site, create_verdict("fp32"))
    with zoofuse.Follower(url, tmp_path / "served", MODEL, every=None) as service:
        publish_model(folder_site, create_verdict("int8"), seed=1)
        assert (service.refresh(), "verified on x86_64" in str(service.error)) == (False, True)
    assert (tmp_path / "served" / MODEL).read_bytes() == tiny_model(0).SerializeToString()
