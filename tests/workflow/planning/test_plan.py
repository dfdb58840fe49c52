import json
import os

import pytest

from tests import proxy as faults
from workflow.planning import fingerprint
from workflow.records.manifest import SourceFile


def reasons(plan):
    return {job.model.removeprefix("zoo/"): job.why for job in plan.jobs}


@pytest.fixture
def published(folder_site):
    folder_site.add("a/model.onnx", 1)
    folder_site.add("b/model.onnx", 2)
    folder_site.publish_originals()
    return folder_site


def test_the_largest_starts_first(folder_site):
    for name, size in [("small.onnx", 1), ("middle.onnx", 50), ("large.onnx", 1), ("large.onnx.data", 99)]:
        folder_site.source.write(name, bytes(size))
    assert list(reasons(folder_site.plan()).items()) == [
        (f"{name}.onnx", "new") for name in ("large", "middle", "small")
    ]


def test_a_quiet_run_lists_and_reads_and_starts_no_ray(site, proxy, zoofuse):
    site.add("a.onnx", 1)
    manifest = site.publish_originals()
    proxy.seen.clear()
    done = zoofuse("run", site.path, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["manifest"], summary["jobs"][0]["status"]) == (0, manifest.id, "unchanged")
    assert all(line.startswith("GET") and ".onnx" not in line for line in proxy.seen)
    assert not {"ray", "onnx", "onnxruntime"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("file", ["model.onnx", "sample.npz", "test_data_set_0/input_0.pb", "tokenizer.json"])
def test_each_of_a_models_files_counts(published, file):
    published.source.write(f"a/{file}", b"new")
    published.source.write("b/notes.md", b"no part of a model")
    expected = "its samples" if file.endswith((".npz", ".pb")) else f"a/{file}"
    assert reasons(published.plan()) == {"a/model.onnx": f"changed: {expected}"}


def test_a_weight_file_counts_even_while_it_is_missing(folder_site):
    folder_site.add("a.onnx", 1)
    plan = folder_site.plan()
    source = plan.jobs[0].source.model_copy(update={"weights": (SourceFile(path="w.bin"),)})
    folder_site.commit(plan, [plan.jobs[0].model_copy(update={"source": source}).failure("missing", lasting=True)])
    assert reasons(folder_site.plan()) == {}
    folder_site.source.write("w.bin", b"here")
    assert reasons(folder_site.plan()) == {"a.onnx": "changed: w.bin"}


def test_settings_count(published):
    published.configure(targets={"cpu": {"provider": "cpu", "precisions": ["fp32", "int8"]}})
    assert set(reasons(published.plan()).values()) == {"its settings or its target have changed"}


def test_the_kind_of_gpu_counts(folder_site):
    folder_site.add("a.onnx", 1)
    folder_site.configure(targets={"gpu": {"provider": "cuda", "accelerator": "A100"}})
    folder_site.publish_originals()
    folder_site.configure(targets={"gpu": {"provider": "cuda", "accelerator": "H100"}})
    assert list(reasons(folder_site.plan())) == ["a.onnx"]


def test_the_code_of_the_users_check_counts(folder_site):
    folder_site.add("a.onnx", 1)
    (folder_site.folder / "check.py").write_text("def accept(*_): return True")
    folder_site.configure(models=[{"store": "zoo", "accept": "check.py:accept"}])
    folder_site.publish_originals()
    (folder_site.folder / "check.py").write_text("def accept(*_): return False")
    assert list(reasons(folder_site.plan())) == ["a.onnx"]


def test_library_versions_count(published, monkeypatch):
    versions = fingerprint.libraries((None,))
    monkeypatch.setattr(fingerprint, "libraries", lambda _: versions | {"onnxruntime": "99"})
    assert set(reasons(published.plan()).values()) == {f"onnxruntime {versions['onnxruntime']} -> 99"}


def test_a_change_to_many_fusions_is_told_once():
    old = {"numpy": "1", "fusion a": "1", "fusion b": "1"}
    new = {"numpy": "2", "fusion a": "2", "fusion b": "2", "fusion c": "2"}
    assert fingerprint.differences(old, new) == "numpy 1 -> 2, fusion c absent -> 2, 2 fusions have changed"


def test_force_and_only(published):
    assert reasons(published.plan(force=True, only=["zoo/b/*"])) == {"b/model.onnx": "forced"}
    refused = published.command("run", "--only", "b/*")
    assert (refused.exit_code, "matches no model" in refused.stderr) == (2, True)


def test_plan_says_why_and_writes_nothing(published):
    published.add("c.onnx", 3)
    published.source.delete("b/model.onnx")
    before = published.stored()
    plan = json.loads(published.command("plan", "--json").stdout)
    assert plan["jobs"] == [{"model": "zoo/c.onnx", "target": "cpu", "action": "run", "reason": "new"}]
    assert [step["action"] for step in plan["others"]] == ["keep", "unchanged"]
    assert "run: 1, remove: 1, unchanged: 1" in published.command("plan", "--prune").stdout
    assert published.stored() == before


def test_a_lasting_failure_is_reported_but_not_redone(published):
    published.add("a/model.onnx", 3)
    plan = published.plan()
    manifest = published.commit(plan, [plan.jobs[0].failure("it cannot be run", lasting=True)])
    assert published.run(exit_code=1)["a/model.onnx"]["reason"] == "it cannot be run"
    assert published.zoo.current() == manifest
    published.assert_serves({"a/model.onnx": 1, "b/model.onnx": 2})
    assert "a/model.onnx" in reasons(published.plan(force=True))


def test_a_passing_failure_is_redone_and_recorded_once(published):
    published.add("a/model.onnx", 3)
    manifests = set()
    for why in ("changed: a/model.onnx", "failed before"):
        plan = published.plan()
        assert reasons(plan) == {"a/model.onnx": why}
        manifests.add(published.commit(plan, [plan.jobs[0].failure("HTTP 503")]).id)
    assert len(manifests) == 1


def test_a_failure_is_forgotten_when_the_source_is_put_back(site):
    site.add("a.onnx", 1)
    site.publish_originals()
    site.add("a.onnx", 2)
    plan = site.plan()
    site.commit(plan, [plan.jobs[0].failure("it cannot be run", lasting=True)])
    site.add("a.onnx", 1)
    assert site.run()["a.onnx"]["status"] == "unchanged"
    assert site.zoo.current().failures == ()


@pytest.mark.parametrize("stray", [None, "README.md"])
def test_an_empty_listing_removes_nothing(published, stray):
    for name in "ab":
        published.source.delete(f"{name}/model.onnx")
    if stray:
        published.source.write(stray, b"")
    result = published.command("run")
    assert (result.exit_code, "its source is gone" in result.stdout) == (1, True)
    published.assert_serves({"a/model.onnx": 1, "b/model.onnx": 2})


def test_a_failed_listing_removes_nothing(site, proxy):
    site.add("a.onnx", 1)
    site.publish_originals()
    proxy.on(f"GET .*prefix={site.source.url.rpartition('/')[2]}", faults.answer(403, "AccessDenied"))
    result = site.command("run", "--prune")
    assert (result.exit_code, "cannot list store 'zoo'" in result.stdout) == (1, True)
    site.assert_serves({"a.onnx": 1})


def test_a_store_that_hangs_does_not_hold_up_a_stop(site, proxy):
    stall = proxy.on(f"GET .*prefix={site.source.url.rpartition('/')[2]}", faults.Stall(), times=99).action
    with site.spawn() as driver, stall:
        stall.wait_for(driver)
        driver.terminate()
        assert driver.wait(30) == 130


def test_what_the_config_does_not_name_stays_until_pruned(published):
    published.configure(models=[published.config["models"][0] | {"exclude": "b"}])
    assert "--prune" in published.command("run").stderr
    published.assert_serves({"a/model.onnx": 1, "b/model.onnx": 2})
    published.run("--prune")
    published.assert_serves({"a/model.onnx": 1})


def test_an_unusable_name_fails_alone(published):
    (published.folder / "models" / os.fsdecode(b"caf\xe9.onnx")).touch()
    (published.folder / "models" / "..\\up.onnx").touch()
    jobs = published.run(exit_code=1)
    assert {name for name, job in jobs.items() if "rename the file" in job["reason"]} == {
        "caf\\udce9.onnx",
        "..\\up.onnx",
    }


def test_a_model_past_the_size_limit_is_refused_unfetched(published):
    published.source.write("big.onnx", bytes(5000))
    published.configure(limits={"model_size": "4KiB"})
    assert published.plan().jobs == []
    assert "limits.model_size allows 4.0KiB" in published.run(exit_code=1)["big.onnx"]["reason"]
