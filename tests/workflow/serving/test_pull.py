import json
import random
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import zoofuse
from tests.manifests import entry, failure, publish
from workflow.cli import cli

A, B, WEIGHTS = "zoo/a/model.onnx", "zoo/b é/model.onnx", "zoo/a/weights.bin"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "served"


def pull(site, dest, *arguments, exit_code=0):
    result = site.command("pull", str(dest), "--json", *arguments)
    assert result.exit_code == exit_code, result.output
    return json.loads(result.stdout)


def contents(dest):
    files = {str(path.relative_to(dest)): path for path in dest.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if name[0] != "." and ".run." not in name}


def test_a_pull_from_s3_has_weights_side_files_and_run_options(site, dest):
    publish(site, [entry(site, A, b"a", {WEIGHTS: b"w"}, {"zoo/config.json": b"{}"}), entry(site, B, b"b")])
    assert pull(site, dest, "--target", "cpu")["updated"] == [A, B]
    assert contents(dest) == {A: b"a", WEIGHTS: b"w", "zoo/config.json": b"{}", B: b"b"}
    assert json.loads((dest / f"{A}.run.json").read_text())["provider"] == "CPUExecutionProvider"


def test_only_what_changed_is_fetched(folder_site, dest):
    site, first = folder_site, entry(folder_site, A, b"a", {WEIGHTS: b"old"})
    publish(site, [first, entry(site, B, b"b")])
    pull(site, dest)
    publish(site, [entry(site, A, b"a", {WEIGHTS: b"new"}), same := entry(site, B, b"b")])
    for file in (first.files[0], same.files[0]):
        site.zoo.store.delete(file.key)
    result = pull(site, dest)
    assert (result["updated"], result["unchanged"]) == ([A], [B])
    assert contents(dest) == {A: b"a", WEIGHTS: b"new", B: b"b"}


def test_a_model_that_was_never_published_is_named(folder_site, dest):
    publish(folder_site, [entry(folder_site, A)], [failure(A, "why"), failure(B, "why")])
    assert pull(folder_site, dest)["absent"] == [B]


def test_a_damaged_copy_is_repaired(folder_site, dest):
    publish(folder_site, [entry(folder_site, A, b"good")])
    pull(folder_site, dest)
    (dest / A).write_bytes(b"bad")
    assert pull(folder_site, dest)["updated"] == [A]
    assert contents(dest) == {A: b"good"}


def test_a_damaged_artifact_fails_alone_and_leaves_the_old_model(folder_site, dest):
    site = folder_site
    publish(site, [entry(site, A, b"a1", {WEIGHTS: b"w1"})])
    pull(site, dest)
    publish(site, [second := entry(site, A, b"a2", {WEIGHTS: b"w2"}), entry(site, B, b"b")])
    site.zoo.store.write(second.files[1].key, b"w?")
    assert "SHA-256" in pull(site, dest, exit_code=1)["failed"][A]
    assert contents(dest) == {A: b"a1", WEIGHTS: b"w1", B: b"b"}


def test_the_folder_follows_the_zoo_and_keeps_other_files(folder_site, dest):
    site, generator = folder_site, random.Random(0)
    (dest / "zoo").mkdir(parents=True)
    (dest / "zoo/notes.txt").write_bytes(b"mine")
    for _ in range(15):
        expected, entries = {"zoo/notes.txt": b"mine"}, []
        shared = {"zoo/tokenizer.json": bytes([generator.randrange(2)])}
        for name in generator.sample("abc", generator.randint(1, 3)):
            graph = {f"zoo/{name}/model.onnx": bytes([generator.randrange(2)])}
            weights = {f"zoo/{name}/{n}.bin": bytes([generator.randrange(2)]) for n in range(generator.randrange(3))}
            entries.append(entry(site, *graph, *graph.values(), weights, shared))
            expected |= graph | weights | shared
        publish(site, entries)
        pull(site, dest)
        assert contents(dest) == expected
        assert {path.name for path in dest.glob("zoo/?")} == {one.model[4] for one in entries}


def test_a_file_that_no_pull_wrote_is_never_replaced(folder_site, dest):
    publish(folder_site, [entry(folder_site, A)])
    (dest / A).parent.mkdir(parents=True)
    (dest / A).write_bytes(b"mine")
    assert "no pull wrote it" in pull(folder_site, dest, exit_code=1)["failed"][A]
    assert contents(dest) == {A: b"mine"}


@pytest.mark.parametrize("shared", ["weights", "side_files"])
def test_a_manifest_with_two_versions_of_a_shared_file_changes_none_of_its_readers(folder_site, dest, shared):
    site, other, file = folder_site, "zoo/a/other.onnx", "zoo/a/vocab.txt"
    old = [entry(site, model, b"1", **{shared: {file: b"1"}}) for model in (A, other)]
    publish(site, old)
    pull(site, dest)
    publish(site, [entry(site, A, b"2", **{shared: {file: b"2"}}), old[1], entry(site, B, b"b")])
    assert list(pull(site, dest, exit_code=1)["failed"]) == [A, other]
    assert contents(dest) == {A: b"1", other: b"1", file: b"1", B: b"b"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "say which --target"), (["--target", "gpus"], "did you mean 'gpu'"), (["--target", "gpu"], "nothing is")],
)
def test_a_wrong_target_is_refused(folder_site, dest, arguments, cause):
    folder_site.configure(targets={"cpu": "cpu", "gpu": "cuda"})
    publish(folder_site, [entry(folder_site, A)])
    result = folder_site.command("pull", str(dest), *arguments)
    assert (result.exit_code, cause in result.stderr, dest.exists()) == (2, True, False)


def test_pulling_over_the_originals_is_refused(folder_site, tmp_path):
    folder_site.configure(stores=folder_site.config["stores"] | {"zoo": "zoo"})
    result = folder_site.command("pull", str(tmp_path))
    assert (result.exit_code, "holds the originals" in result.stderr) == (2, True)


def weighted(site, name, version):
    return entry(site, f"zoo/{name}/model.onnx", version, {f"zoo/{name}/weights.bin": version})


def files_of(**versions):
    return {f"zoo/{name}/{file}": one for name, one in versions.items() for file in ("model.onnx", "weights.bin")}


@pytest.mark.parametrize("blocked", ["taken", "n" * 256])
def test_a_blocked_model_costs_no_other_and_comes_once_it_can(folder_site, dest, blocked):
    site = folder_site
    publish(site, [weighted(site, name, b"1") for name in "abc"])
    pull(site, dest)
    (dest / "zoo/taken").write_bytes(b"mine")
    publish(site, [weighted(site, name, b"2") for name in (*"abc", blocked)])
    for _ in range(2):
        (reason,) = pull(site, dest, exit_code=1)["failed"].values()
        assert ("is in the way" if blocked == "taken" else "is longer than") in reason
        assert contents(dest) == files_of(a=b"2", b=b"2", c=b"2") | {"zoo/taken": b"mine"}
    if blocked == "taken":
        (dest / "zoo/taken").unlink()
        assert pull(site, dest)["updated"] == ["zoo/taken/model.onnx"]


def test_a_name_that_leaves_no_room_for_the_run_options_fails_alone(folder_site, dest):
    long = f"zoo/{'n' * 245}.onnx"
    publish(folder_site, [entry(folder_site, long), weighted(folder_site, "a", b"1")])
    assert list(pull(folder_site, dest, exit_code=1)["failed"]) == [long]
    assert contents(dest) == files_of(a=b"1")


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no second disk")
def test_a_folder_that_is_a_link_to_another_disk_is_updated_there(folder_site, dest):
    site = folder_site
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (dest / "zoo").mkdir(parents=True)
        (dest / "zoo/b").symlink_to(disk)
        for version in (b"1", b"2"):
            publish(site, [weighted(site, name, version) for name in "ab"])
            pull(site, dest)
            assert contents(dest) == files_of(a=version)
            assert contents(Path(disk)) == {"model.onnx": version, "weights.bin": version}
        publish(site, [weighted(site, "a", b"2")])
        pull(site, dest)
        assert list((dest / "zoo/b").iterdir()) == []


def test_the_users_identical_copy_is_never_removed_or_replaced(folder_site, dest):
    site, mine = folder_site, files_of(a=b"1", b=b"1")
    for path, content in mine.items():
        (dest / path).parent.mkdir(parents=True, exist_ok=True)
        (dest / path).write_bytes(content)
    publish(site, [weighted(site, name, b"1") for name in "ab"])
    pull(site, dest)
    publish(site, [weighted(site, "b", b"2")])
    result = pull(site, dest, exit_code=1)
    assert (result["removed"], list(result["failed"])) == ([A], ["zoo/b/model.onnx"])
    assert contents(dest) == mine


def test_a_family_waits_for_its_damaged_member_and_mere_neighbours_do_not(folder_site, dest):
    site, parts = folder_site, ("zoo/t5/encoder.onnx", "zoo/t5/decoder.onnx")
    neighbours, labels = ("zoo/nets/a.onnx", "zoo/nets/b.onnx", "zoo/nets/c.onnx"), {"zoo/nets/labels.txt": b"l"}
    publish(site, [entry(site, part, b"1") for part in parts])
    pull(site, dest)
    entries = [entry(site, part, part.encode()) for part in parts]
    entries += [entry(site, model, model.encode(), side_files=labels) for model in neighbours]
    publish(site, entries)
    for damaged in (entries[0], entries[2]):
        site.zoo.store.delete(damaged.files[0].key)
    failed = pull(site, dest, exit_code=1)["failed"]
    assert (set(failed), "works together with zoo/t5/encoder" in failed[parts[1]]) == ({*parts, neighbours[0]}, True)
    assert contents(dest) == dict.fromkeys(parts, b"1") | {model: model.encode() for model in neighbours[1:]} | labels


def test_what_a_killed_pull_of_the_first_release_left_is_cleared(folder_site, dest):
    (dest / ".zoofuse-staging").mkdir(parents=True)
    (dest / ".zoofuse-staging/part").touch()
    publish(folder_site, [entry(folder_site, A)])
    pull(folder_site, dest, "--layout", "triton")
    assert [path.name for path in dest.iterdir() if path.is_dir()] == ["zoo--a--model"]


def test_only_takes_a_family_whole_and_leaves_the_rest_alone(folder_site, dest):
    site, parts, labels = folder_site, ("zoo/encoder.onnx", "zoo/decoder.onnx"), {"zoo/a/labels.txt": b"l"}
    neighbours = [entry(site, model, b"1", side_files=labels) for model in (A, "zoo/a/other.onnx")]
    publish(site, [*neighbours, *(entry(site, part, b"1") for part in parts)])
    assert pull(site, dest, "--only", A)["updated"] == [A]
    publish(site, [entry(site, part, b"2") for part in parts])
    assert pull(site, dest, "--only", "zoo/enc*")["updated"] == sorted(parts)
    assert contents(dest) == {A: b"1"} | labels | dict.fromkeys(parts, b"2")
    assert pull(site, dest, "--only", "zoo/a")["removed"] == [A]
    assert "matches no" in site.command("pull", str(dest), "--only", "zoo/absent").stderr


def test_several_only_globs_select_their_union(folder_site, dest):
    publish(folder_site, [entry(folder_site, f"zoo/{name}/model.onnx") for name in "abc"])
    url = folder_site.zoo.store.url
    with pytest.raises(zoofuse.WorkflowError, match="'zoo/absent' matches no"):
        zoofuse.pull(url, dest, only=["zoo/a", "zoo/absent"])
    result = pull(folder_site, dest, "--only", "zoo/a", "--only", "zoo/c")
    assert result["updated"] == ["zoo/a/model.onnx", "zoo/c/model.onnx"]


@pytest.mark.parametrize("kind", ["site", "folder_site"])
def test_a_url_stands_for_a_config(request, kind, dest, tmp_path):
    site = request.getfixturevalue(kind)
    first = publish(site, [entry(site, A, b"1", target="h100")])
    second = publish(site, [entry(site, A, b"2", target="h100")])

    def output(command, *arguments):
        env = {"AWS_ENDPOINT_URL": site.zoo.store.location.endpoint}
        result = CliRunner().invoke(cli, [command, f"{site.zoo.store.url}/", *map(str, arguments)], env=env)
        assert result.exit_code == 0, result.output
        return result.stdout

    for arguments, content in [([], b"2"), (["--manifest", first.id], b"1")]:
        output("pull", dest, *arguments)
        assert contents(dest) == {A: content}
    assert first.id in output("history")
    assert second.id in output("show")
    assert second.id in output("report", "-o", tmp_path / "report.html")


@pytest.mark.parametrize("url", ["s3://", "https://me:secret-word@host/zoo", "hf://owner/name"])
def test_a_url_that_is_no_publish_store_is_refused(dest, url):
    result = CliRunner().invoke(cli, ["pull", url, str(dest)])
    assert (result.exit_code, "secret-word" in result.output, dest.exists()) == (2, False, False)
