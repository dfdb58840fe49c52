"""A publish store that is damaged: what the commands say, and how it is mended."""

import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from workflow.zoo import POINTER, Zoo, manifest_key, pointer

pytestmark = pytest.mark.usefixtures("untried")


@pytest.fixture
def site(folder_site, untried):
    """Three runs, and then a rollback that holds `a`."""
    folder_site.add("b.onnx", 20)
    folder_site.add("c.onnx", 30)
    for seed in (1, 2, 3):
        folder_site.add("a.onnx", seed)
        folder_site.run()
    folder_site.command("rollback")
    return folder_site


def findings(site, *arguments, exit_code):
    result = site.command("check", "--json", *arguments)
    assert result.exit_code == exit_code, result.output
    return {finding["key"]: finding["state"] for finding in json.loads(result.stdout)["findings"]}


def history(site):
    return [manifest.id for manifest in Zoo(site.zoo.store).history()]


def key_of(site, name):
    return site.zoo.current().entry_at[f"zoo/{name}", "cpu"].files[0].key


def flip_a_byte(site, key):
    content = site.zoo.store.read(key)[0]
    site.zoo.store.write(key, content[:-1] + bytes([content[-1] ^ 1]))


def test_a_sound_store_is_left_alone(site):
    before = set(site.zoo.store.list())
    assert findings(site, "--repair", exit_code=0) == {}
    assert "Nothing is damaged" in site.command("check").stdout
    assert set(site.zoo.store.list()) == before


def test_a_store_that_is_not_there_is_not_called_sound(folder_site):
    assert "Nothing is published" in folder_site.command("check").stdout


@pytest.mark.parametrize("content", [None, b"", b"<html>", b'{"manifest": "20200101-000000-00000000"}'])
def test_a_lost_pointer_stops_every_writer_and_is_restored_with_its_holds(site, content):
    manifests = history(site)
    site.zoo.store.delete(POINTER) if content is None else site.zoo.store.write(POINTER, content)
    before = site.stored()
    for command in (["run"], ["gc", "--keep", "30"], ["rollback"], ["rollback", "--original"], ["release"], ["show"]):
        result = site.command(*command)
        assert (result.exit_code, "check --repair" in result.stderr) == (2, True), command
    assert findings(site, exit_code=1) == {POINTER: "damaged"}
    assert site.stored() == before

    assert findings(site, "--repair", exit_code=0) == {POINTER: "mended"}
    site.run()
    site.command("gc", "--keep", "30")
    assert history(site) == manifests
    site.assert_serves({"a.onnx": 2, "b.onnx": 20, "c.onnx": 30})


def test_a_pointer_from_an_old_backup_costs_no_later_manifest(site):
    manifests = history(site)
    site.zoo.store.write(POINTER, json.dumps({"manifest": manifests[-1]}).encode())
    assert "stays" in site.command("gc", "--keep", "1").stdout
    assert findings(site, "--repair", exit_code=0) == {POINTER: "mended"}
    assert history(site) == manifests
    site.assert_serves({"a.onnx": 2, "b.onnx": 20, "c.onnx": 30})


def test_gc_keeps_what_lies_beyond_a_break_in_the_history(site):
    site.zoo.store.delete(manifest_key(history(site)[1]))
    before = site.stored()
    site.command("gc", "--keep", "3")
    assert site.stored() == before


def test_a_damaged_manifest_is_set_aside(site):
    key, parent = manifest_key(history(site)[0]), history(site)[1]
    site.zoo.store.write(key, b"{")
    assert findings(site, "--repair", exit_code=0) == {POINTER: "mended", key: "mended"}
    assert (history(site)[0], site.zoo.store.read(f"damaged/{key}")[0]) == (parent, b"{")


def test_a_run_notices_a_missing_artifact_and_a_repair_has_it_rebuild_a_corrupt_one(site):
    missing, corrupt = key_of(site, "b.onnx"), key_of(site, "c.onnx")
    site.zoo.store.delete(missing)
    flip_a_byte(site, corrupt)
    assert findings(site, exit_code=1) == {missing: "damaged", corrupt: "damaged"}
    assert [(job.model, job.why) for job in site.plan().jobs] == [
        ("zoo/b.onnx", "its published files are missing or damaged")
    ]
    findings(site, "--repair", exit_code=1)
    site.run()
    assert findings(site, exit_code=0) == {}
    site.assert_serves({"a.onnx": 2, "b.onnx": 20, "c.onnx": 30})


def test_force_mends_a_corrupt_artifact(site):
    flip_a_byte(site, key_of(site, "c.onnx"))
    site.run("--force")
    site.assert_serves({"a.onnx": 2, "b.onnx": 20, "c.onnx": 30})


def test_a_held_model_that_lost_its_files_fails_the_run(site):
    site.zoo.store.delete(key_of(site, "a.onnx"))
    assert "missing or damaged, and it is held" in site.run(exit_code=1)["a.onnx"]["reason"]


def test_an_empty_note_stops_nothing(site):
    note = f"pending/{'0' * 64}.json"
    for key in (note, "pending/mine"):
        site.zoo.store.write(key, b"")
    site.add("b.onnx", 21)
    assert [site.command(*command).exit_code for command in (["plan"], ["run"], ["gc", "--keep", "1"])] == [0, 0, 0]
    site.assert_serves({"a.onnx": 2, "b.onnx": 21, "c.onnx": 30})
    assert findings(site, "--repair", exit_code=0) == {note: "mended", "pending/mine": "stray"}
    assert site.stored("pending") == {"pending/mine"}


@pytest.mark.parametrize("command", [["run"], ["check", "--repair"], ["gc", "--keep", "1"], ["release"]])
def test_a_lease_dated_a_day_ahead_is_announced_and_then_broken(site, command, monkeypatch, caplog):
    monkeypatch.setattr(pointer, "WATCH_SECONDS", 0.05)
    pointer.move(site.zoo, *site.zoo.pointer(), locked_until=datetime.now(UTC) + timedelta(days=1))
    site.add("b.onnx", 21)
    assert findings(site, exit_code=1) == {POINTER: "damaged"}
    assert site.command(*command).exit_code == 0
    assert "waiting for `zoofuse gc`" in caplog.text
    assert findings(site, exit_code=0) == {}


def test_gc_frees_a_full_folder_store(site, small_disk):
    small, on_it = small_disk
    site.configure(stores=site.config["stores"] | {"out": str(small)})
    script = 'cp -r "$1/." "$2"; cat /dev/zero > "$2/filler"; "$0" -m workflow gc "$3" --keep 1 && cp -r "$2" "$4"'
    after = site.folder / "after"
    arguments = [sys.executable, site.zoo.store.url, small, site.path, after]
    done = subprocess.run([*on_it, "sh", "-c", script, *arguments], capture_output=True, text=True)
    assert "No space left" in done.stderr
    assert "Deleted 2 artifact files" in done.stdout, done.stderr
    site.configure(stores=site.config["stores"] | {"out": str(after)})
    assert findings(site, exit_code=0) == {}
    assert len(list(after.glob("manifests/*"))) == 1
