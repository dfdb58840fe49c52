"""No pull, and no `open_model`, gives an optimized model to an older onnxruntime than verified it."""

import json
import shutil
from pathlib import Path

import pytest

import zoofuse
from tests.manifests import entry, optimized, publish
from tests.sites import tiny_model

FIRST_RELEASE = Path(__file__).parents[1] / "records/first_release"
MODEL = "zoo/a.onnx"


def publish_for(site, version, content=None, **fields):
    verdict = optimized(versions={"onnxruntime": version}, **fields)
    publish(site, [entry(site, MODEL, content or tiny_model().SerializeToString(), verdict=verdict)])
    return site.zoo.store.url


@pytest.mark.parametrize(
    ("verified_on", "arguments", "needed"),
    [
        ("1.20.1", [], None),
        ("1.21.0", [], "1.20"),
        ("1.23.2", ["--triton", "25.11"], None),
        ("1.24.1", ["--triton", "25.11-py3"], "1.23"),
        ("1.24.1", ["--triton", "26.01"], "1.23"),
        ("1.24.1", ["--triton", "26.02"], None),
        ("1.30.0", ["--triton", "26.08"], "1.28"),
        ("1.30.0", ["--triton", "26.09"], None),
        ("1.32.0", ["--triton", "26.12"], "1.31"),
        ("1.24.1", ["--triton", "26.03"], None),
        ("1.27.0", ["--triton", "r26.07"], None),
        ("1.32.0", ["--triton", "26.07"], "1.27"),
        ("1.100.0", ["--runtime", "1.32"], "1.32"),
        ("1.32.1", ["--runtime", "1.32.0"], None),
    ],
)
def test_triton_gets_only_what_its_onnxruntime_can_run(folder_site, tmp_path, verified_on, arguments, needed):
    publish_for(folder_site, verified_on)
    result = folder_site.command("pull", str(tmp_path / "repository"), "--layout", "triton", *arguments)
    assert (result.exit_code, (tmp_path / "repository/zoo--a").exists()) == ((1, False) if needed else (0, True))
    assert (f'`runtime: "{needed}"`' in result.stdout) == bool(needed)


@pytest.mark.parametrize(
    "server",
    [
        {"triton": "24.08"},
        {"triton": "1.23"},
        {"runtime": "25.11"},
        {"runtime": "new"},
        {"runtime": "1.23", "triton": "25.11"},
    ],
)
def test_a_server_that_cannot_be_told_is_refused(folder_site, tmp_path, server):
    with pytest.raises(zoofuse.WorkflowError, match=next(iter(server)) + "|version"):
        zoofuse.pull(publish_for(folder_site, "1.20.1"), tmp_path / "served", **server)
    assert not (tmp_path / "served").exists()


def test_a_version_for_a_newer_onnxruntime_leaves_the_one_that_works(folder_site, tmp_path):
    zoofuse.pull(publish_for(folder_site, "1.20.1", b"works"), tmp_path)
    with pytest.raises(zoofuse.PullError, match="`runtime: ") as caught:
        zoofuse.pull(publish_for(folder_site, "1.999.0", b"too new"), tmp_path)
    assert (list(caught.value.result.failed), (tmp_path / MODEL).read_bytes()) == ([MODEL], b"works")


def test_open_model_refuses_what_was_pulled_for_a_newer_onnxruntime(folder_site, tmp_path):
    zoofuse.pull(publish_for(folder_site, "1.999.0"), tmp_path, runtime="1.999")
    assert json.loads((tmp_path / f"{MODEL}.run.json").read_text())["onnxruntime"] == "1.999.0"
    with pytest.raises(zoofuse.OldRuntimeError, match="`runtime: "):
        zoofuse.open_model(tmp_path / MODEL)
    assert zoofuse.open_model(tmp_path / MODEL, allow_older_runtime=True).session.get_inputs()[0].name == "x"


def test_an_original_goes_to_any_onnxruntime(folder_site, tmp_path):
    url = publish_for(folder_site, "1.999.0", status="original", winner=None)
    assert zoofuse.pull(url, tmp_path / "repository", layout="triton").updated == [MODEL]
    zoofuse.pull(url, tmp_path / "served")
    assert zoofuse.open_model(tmp_path / "served" / MODEL).session.get_inputs()[0].name == "x"


def test_what_the_first_release_stored_and_pulled_needs_its_onnxruntime(tmp_path, monkeypatch):
    store = shutil.copytree(FIRST_RELEASE / "optimized", tmp_path / "store")
    zoofuse.pull(store, tmp_path / "served")
    with pytest.raises(zoofuse.PullError, match=r'1\.32\.0.*`runtime: "1\.27"`'):
        zoofuse.pull(store, tmp_path / "repository", layout="triton", triton="26.07")
    paths = [folder / "served/zoo/bert/model.onnx" for folder in (tmp_path, FIRST_RELEASE)]
    assert all(zoofuse.open_model(path).session.get_inputs() for path in paths)
    monkeypatch.setattr("onnxruntime.__version__", "1.31.0")
    for path in paths:
        with pytest.raises(zoofuse.OldRuntimeError, match=r'`runtime: "1\.31"`'):
            zoofuse.open_model(path)
