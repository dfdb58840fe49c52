"""Nothing is unpublished, replaced or passed over by accident."""

import errno
import json
import os
import shutil

import pytest

from tests.sites import Site, statuses

SEEDS = {"nfs/a.onnx": 1, "nfs/b.onnx": 2, "nfs/deep/c.onnx": 3, "local/d.onnx": 4}


def inject_io_error(monkeypatch, function_name, failing_path):
    function = getattr(os, function_name)

    def fail(path, *arguments, **options):
        if str(path) == str(failing_path):
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
        return function(path, *arguments, **options)

    monkeypatch.setattr(os, function_name, fail)


@pytest.fixture
def site(folder_site, untried):
    return folder_site


@pytest.mark.parametrize("include", [["nfs", "local"], ["nfs/**.onnx", "local"], ["**/*.onnx"]])
@pytest.mark.parametrize("loss", ["deleted", "empty", "a dangling link"])
def test_a_model_whose_source_is_gone_stays_and_is_reported(site, include, loss):
    for name, seed in SEEDS.items():
        site.add(name, seed)
    site.configure(models=[{"store": "zoo", "include": include}])
    site.run()
    shutil.rmtree(directory := site.folder / "models/nfs")
    if loss == "empty":
        directory.mkdir()
    elif loss == "a dangling link":
        directory.symlink_to("nowhere")
    site.add("local/d.onnx", 5)
    for _ in range(2):
        result = site.command("run")
        assert (result.exit_code, "zoo/nfs/a.onnx" in result.stdout) == (1, True)
        site.assert_serves(SEEDS | {"local/d.onnx": 5})
    is_unreadable = loss == "a dangling link"
    site.run("--prune", exit_code=int(is_unreadable))
    site.assert_serves((SEEDS if is_unreadable else {}) | {"local/d.onnx": 5})


def test_publish_prune_unpublishes_as_the_option_does(site):
    for name in "abc":
        site.add(f"{name}.onnx", 1)
    site.run()
    site.source.delete("a.onnx")
    assert json.loads(site.command("run", "--json").stdout)["missing"] == [["zoo/a.onnx", "cpu"]]
    site.configure(models=[{"store": "zoo", "exclude": "b.onnx"}], publish={"store": "out", "prune": True})
    assert site.command("rollback", "--original").exit_code == 1
    site.command("release")
    site.assert_serves({"a.onnx": 1, "b.onnx": 1, "c.onnx": 1})
    site.run()
    site.assert_serves({"c.onnx": 1})


def test_the_failure_of_a_model_that_was_never_published_goes_with_its_source(site):
    site.add("a.onnx", 1)
    site.source.write("b.onnx", b"<html>")
    site.run(exit_code=1)
    site.source.delete("b.onnx")
    site.run()
    assert site.zoo.current().failures == ()


@pytest.mark.parametrize("arguments", [[], ["--only", "zoo/b.onnx"], ["--to"]])
def test_a_rollback_unpublishes_only_with_prune(site, arguments):
    site.add("a.onnx", 1)
    first = site.publish_originals()
    site.add("b.onnx", 2)
    site.configure(publish={"store": "out", "prune": True})
    site.run()
    arguments = ["--to", first.id] if arguments == ["--to"] else arguments
    refused = site.command("rollback", *arguments)
    assert (refused.exit_code, "would unpublish zoo/b.onnx" in refused.stderr) == (2, True)
    site.assert_serves({"a.onnx": 1, "b.onnx": 2})
    assert site.command("rollback", "--prune", *arguments).exit_code == 0
    site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize("path", ["models", "models/nfs"])
def test_a_source_that_cannot_be_read_prunes_nothing(site, monkeypatch, path):
    for name, seed in SEEDS.items():
        site.add(name, seed)
    site.run()
    with monkeypatch.context() as patch:
        inject_io_error(patch, "scandir", site.folder / path)
        site.run("--prune", exit_code=1)
    site.assert_serves(SEEDS)


def test_a_link_out_of_the_store_is_reported_and_prunes_nothing(site):
    for name, seed in SEEDS.items():
        site.add(name, seed)
    site.run()
    (site.folder / "models/nfs").symlink_to((site.folder / "models/nfs").rename(site.folder / "disk"))
    summary = json.loads(site.command("run", "--prune", "--json").stdout)
    assert "nfs is left out" in summary["warnings"][0] and "zoo/nfs/a.onnx" in summary["problems"][0]
    site.assert_serves(SEEDS)
    site.configure(models=[{"store": "zoo", "include": "nfs/new.onnx"}])
    assert "nfs is left out" in site.command("plan").stderr


def test_an_entry_that_stays_loses_a_side_file_that_is_no_longer_selected(site):
    site.add("m/model.onnx", 1)
    site.source.write("m/training_config.json", b"{}")
    site.configure(models=[{"store": "zoo", "side_files": "training_*.json"}])
    assert site.command("rollback", "--original").exit_code == 0
    assert set(site.pulled()) == {"m/model.onnx", "m/training_config.json"}
    site.add("other.onnx", 2)
    for model_entry, expected in [({"include": "other.onnx"}, True), ({}, False)]:
        site.configure(models=[{"store": "zoo"} | model_entry])
        site.run()
        assert ("m/training_config.json" in site.pulled()) == expected


@pytest.mark.parametrize("is_source_readable", [True, False])
def test_a_rollback_does_not_bring_back_a_private_side_file(site, is_source_readable):
    for name in ("training_config.json", "config.json"):
        site.source.write(f"m/{name}", b"{}")
    site.configure(models=[{"store": "zoo", "side_files": "training_*.json"}])  # As 0.1 did by default.
    for seed in (1, 2):
        site.add("m/model.onnx", seed)
        site.run()
    site.configure(models=[{"store": "zoo"}])
    site.run()
    if not is_source_readable:
        shutil.rmtree(site.folder / "models")
    assert site.command("rollback").exit_code == 0
    assert set(site.pulled()) == {"m/model.onnx", "m/config.json"}
    site.assert_serves({"m/model.onnx": 1})


def test_an_io_error_never_makes_init_overwrite_a_config(site, monkeypatch):
    before = site.path.read_text()
    inject_io_error(monkeypatch, "stat", site.path)
    assert (site.command("init").exit_code != 0, site.path.read_text()) == (True, before)


def test_an_unreadable_check_is_not_taken_for_a_changed_one(site, monkeypatch):
    site.add("a.onnx", 1)
    (check := site.folder / "check.py").write_text("def accept(*_): return True")
    site.configure(models=[{"store": "zoo", "accept": "check.py:accept"}])
    manifest = site.publish_originals()
    inject_io_error(monkeypatch, "stat", check)
    result = site.command("run")
    assert (result.exit_code, "Input/output error" in result.stderr, site.zoo.current()) == (1, True, manifest)


@pytest.fixture
def rival(site):
    """Another config, whose `zoo` is another source."""
    (folder := site.folder / "rival").mkdir()
    return Site(folder, {"url": str(folder / "models")}, site.config["stores"]["out"])


def test_another_source_of_the_same_name_replaces_and_removes_nothing(site, rival):
    site.add("model.onnx", 1)
    site.add("ours.onnx", 2)
    site.run()
    rival.add("model.onnx", 3)
    rival.add("theirs.onnx", 4)
    for arguments in ([], ["--force"]):
        assert "published from another source" in rival.run(*arguments, exit_code=1)["model.onnx"]["reason"]
    assert rival.command("rollback", "--original", "--only", "zoo/model.onnx").exit_code == 1
    site.run()
    site.assert_serves({"model.onnx": 1, "ours.onnx": 2, "theirs.onnx": 4})


def test_of_two_such_runs_that_overlap_the_first_keeps_the_name(site, rival):
    site.add("model.onnx", 1)
    rival.add("model.onnx", 2)
    plan = rival.plan()
    results = rival.upload(plan)
    site.run()
    rival.commit(plan, results)
    site.assert_serves({"model.onnx": 1})


def test_a_source_that_has_moved_is_adopted(site, rival):
    site.add("model.onnx", 1)
    site.run()
    rival.add("model.onnx", 2)
    rival.run("--adopt")
    assert rival.run()["model.onnx"]["status"] == "unchanged"
    site.assert_serves({"model.onnx": 2})


@pytest.mark.parametrize("include", [{}, {"include": "*.onnx"}, {"include": ["a.onnx", "B.ONNX"]}])
def test_an_ending_in_capitals_is_a_model_too(site, include):
    site.add("a.onnx", 1)
    site.add("B.ONNX", 2)
    site.configure(models=[{"store": "zoo"} | include])
    site.run()
    site.assert_serves({"a.onnx": 1, "B.ONNX": 2})


def test_a_neighbours_sample_fails_no_model(folder_site, tried):
    site = folder_site
    site.add("small.onnx", 1)
    site.source.write("large.npz", b"cut short")
    assert "cannot be read" in site.run(exit_code=1)["small.onnx"]["reason"]  # So far it can only be this model's.
    site.add("large.onnx", 2)
    assert statuses(site.run(exit_code=1)) == {"small.onnx": "optimized", "large.onnx": "failed"}


def test_what_macos_leaves_beside_a_graph_is_no_model(site):
    site.add("model.onnx", 1)
    for name in ("._model.onnx", "tokenizer.json"):
        site.source.write(name, b"\0\5\26\7")
    assert list(site.run()) == ["model.onnx"]
