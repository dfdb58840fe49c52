"""The commit point, history and gc, against a real S3 server. The runs' trials are skipped; see cluster/ for those."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests import proxy as faults
from workflow.zoo import POINTER, garbage, manifest_key
from workflow.zoo.history import release
from workflow.zoo.pointer import move

pytestmark = pytest.mark.slow

SWAP = "PUT .*/current.json"


@pytest.fixture
def nights(site):
    """Three manifests: `a` changes every night, and `b` comes on the second."""
    ids = []
    for seed in (1, 2, 3):
        site.add("a.onnx", seed)
        if seed == 2:
            site.add("b.onnx", 20)
        ids.append(site.publish_originals().id)
    return ids


def test_the_later_listing_wins_whichever_run_ends_last(site):
    site.add("a.onnx", 1)
    site.add("b.onnx", 2)
    early = site.plan()
    results = site.upload(early)
    site.add("a.onnx", 3)
    site.publish_originals(only=["zoo/a.onnx"])
    site.commit(early, results)
    site.assert_serves({"a.onnx": 3, "b.onnx": 2})


def test_a_wrong_clock_blocks_no_later_run(site):
    site.add("a.onnx", 1)
    plan = site.plan()
    plan.jobs = [job.model_copy(update={"planned": datetime.now(UTC) + timedelta(days=99)}) for job in plan.jobs]
    site.commit(plan, site.upload(plan))
    site.add("a.onnx", 2)
    site.publish_originals()
    site.assert_serves({"a.onnx": 2})


def test_a_removal_spares_a_model_that_came_back_meanwhile(site, nights):
    site.source.delete("b.onnx")
    early = site.plan(prune=True)
    site.add("b.onnx", 21)
    site.publish_originals()
    site.commit(early, [])
    site.assert_serves({"a.onnx": 3, "b.onnx": 21})


@pytest.mark.parametrize("fault", [faults.answer(409, "ConditionalRequestConflict"), faults.lose_reply])
def test_a_swap_in_doubt_publishes_once(site, proxy, nights, fault):
    site.add("a.onnx", 4)
    rule = proxy.on(SWAP, fault)
    manifest = site.publish_originals()
    assert rule.hits == 1
    assert [past.id for past in site.zoo.history()] == [manifest.id, *reversed(nights)]
    site.assert_serves({"a.onnx": 4, "b.onnx": 20})


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_store_that_ignores_conditions_is_refused_before_any_work(site, proxy, header):
    def ignore(request):
        # The header is signed, so the write is made again without it.
        if header not in request.headers:
            return faults.forward(request)
        site.zoo.store.write(request.path.split("/", 3)[3], request.body)
        return request.reply(200, {}, b"")

    site.add("a.onnx", 1)
    proxy.on("PUT", ignore, times=99)
    result = site.command("run")
    assert (result.exit_code, "does not honour conditional writes" in result.stderr) == (2, True)
    assert site.stored() == set()


@pytest.mark.parametrize("command", [["run", "--force"], ["rollback"], ["release"], ["gc", "--keep", "1"]])
@pytest.mark.parametrize("document", ["pointer", "manifest"])
def test_a_newer_format_is_refused_and_left_alone(folder_site, command, document):
    site = folder_site
    site.add("a.onnx", 1)
    manifest = site.publish_originals()
    site.zoo.store.write(POINTER if document == "pointer" else manifest_key(manifest.id), b'{"format": 2}')
    before = set(site.zoo.store.list())
    result = site.command(*command)
    assert (result.exit_code, "upgrade zoofuse" in result.stderr) == (2, True)
    assert set(site.zoo.store.list()) == before


def test_a_damaged_pointer_is_refused(site):
    site.add("a.onnx", 1)
    site.zoo.store.write(POINTER, b"<html>")
    assert "current.json is damaged" in site.command("run").stderr


def test_an_entry_whose_files_are_not_there_is_not_published(site, nights):
    site.add("a.onnx", 4)
    plan = site.plan()
    (entry,) = site.upload(plan)
    site.zoo.store.delete(entry.files[0].key)
    assert len(site.plan().jobs) == 1
    assert "not in the publish store" in site.commit(plan, [entry]).failures[0].reason
    site.assert_serves({"a.onnx": 3, "b.onnx": 20})


def test_history(site, nights):
    listed = json.loads(site.command("history", "--json").stdout)
    assert [(row["id"], row["entries"], row["changed"]) for row in listed] == [
        (nights[2], 2, 1),
        (nights[1], 2, 2),
        (nights[0], 1, 1),
    ]
    assert nights[0] in site.command("history").stdout


def test_a_rollback_survives_runs_until_released(site, nights):
    assert site.command("rollback").exit_code == 0
    site.add("b.onnx", 21)
    site.publish_originals(force=True)
    site.assert_serves({"a.onnx": 2, "b.onnx": 21})
    assert "held" in site.run()["a.onnx"]["reason"]
    assert "Released 1 model" in site.command("release").stdout
    site.publish_originals()
    site.assert_serves({"a.onnx": 3, "b.onnx": 21})


def test_rollbacks_go_further_back_and_hold_what_they_remove(site, nights):
    assert [site.command("rollback", "--prune").exit_code for _ in range(3)] == [0, 0, 2]
    site.publish_originals()
    site.assert_serves({"a.onnx": 1})


def test_rollback_of_some_models_to_a_named_manifest(site, nights):
    assert site.command("rollback", "--to", nights[0], "--only", "zoo/a*").exit_code == 0
    site.assert_serves({"a.onnx": 1, "b.onnx": 20})
    assert site.zoo.current().held == ("zoo/a.onnx",)
    assert "there is no manifest" in site.command("rollback", "--to", "../current").stderr


def test_a_rollback_outlasts_a_run_that_was_under_way(site, nights):
    site.add("a.onnx", 4)
    plan = site.plan()
    results = site.upload(plan)
    site.command("rollback")
    site.commit(plan, results)
    site.assert_serves({"a.onnx": 2, "b.onnx": 20})


def test_gc_deletes_the_old_and_nothing_foreign(site, nights):
    oldest = site.zoo.manifest(nights[0]).entries[0].files[0].key
    foreign = {f"{oldest}.notes", f"artifacts/{'0' * 64}/a.onnx", "manifests/mine.json", "pending/mine.json", "README"}
    for key in foreign:
        site.zoo.store.write(key, b"not from zoofuse")
    before, old = site.stored(), {oldest, manifest_key(nights[0])}
    assert old < set(site.command("gc", "--keep", "2", "--dry-run").stdout.splitlines())
    assert site.stored() == before
    assert site.command("gc", "--keep", "2").exit_code == 0
    assert site.stored() == before - old
    assert [manifest.id for manifest in site.zoo.history()] == [nights[2], nights[1]]
    site.command("rollback")
    site.assert_serves({"a.onnx": 2, "b.onnx": 20})


@pytest.mark.parametrize("moment", ["PUT .*/pending/", "HEAD .*/artifacts/", "PUT .*/manifests/", SWAP])
@pytest.mark.parametrize("seed", [1, 4], ids=["an old artifact is needed again", "a new artifact"])
def test_gc_during_a_publish(site, proxy, nights, moment, seed):
    site.add("a.onnx", seed)
    rule = proxy.on(moment, faults.before(lambda: garbage.collect(site.zoo, 1)))
    site.publish_originals()
    assert rule.hits == 1
    site.assert_serves({"a.onnx": seed, "b.onnx": 20})


def test_a_publish_during_gc_waits_and_uploads_again(site, proxy, nights):
    site.add("a.onnx", 1)
    runs = []

    def start_a_run():
        runs.append(pool.submit(site.publish_originals))
        while not site.stored("pending"):
            time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        proxy.on(f"DELETE .*/{site.zoo.manifest(nights[0]).entries[0].files[0].key}", faults.before(start_a_run))
        assert site.command("gc", "--keep", "1").exit_code == 0
    assert runs[0].result().failures == ()
    site.assert_serves({"a.onnx": 1, "b.onnx": 20})


@pytest.mark.parametrize(("moment", "served"), [("PUT .*/manifests/", 3), (SWAP, 2)])
def test_gc_during_a_rollback(site, proxy, nights, moment, served):
    """Once the rollback has written its manifest, gc can see what it needs."""
    proxy.on(moment, faults.before(lambda: garbage.collect(site.zoo, 1)))
    assert ("have been deleted" in site.command("rollback").stderr) == (served == 3)
    site.assert_serves({"a.onnx": served, "b.onnx": 20})


def test_the_lock_of_a_killed_gc_runs_out(site, nights):
    move(site.zoo, *site.zoo.pointer(), locked_until=datetime.now(UTC) + timedelta(seconds=0.3))
    site.add("a.onnx", 4)
    site.publish_originals()
    site.assert_serves({"a.onnx": 4, "b.onnx": 20})


def test_gc_gives_up_results_that_were_never_published(site, nights):
    site.add("a.onnx", 4)
    (abandoned,) = site.upload(site.plan())
    garbage.collect(site.zoo, 1)
    assert abandoned.files[0].key in site.stored()
    site.add("a.onnx", 5)
    manifest = site.publish_originals()
    site.zoo.store.write(f"probes/1-{'0' * 32}", b"1")
    garbage.collect(site.zoo, 1)
    assert site.stored() == {POINTER, manifest_key(manifest.id), *(entry.files[0].key for entry in manifest.entries)}


@pytest.mark.parametrize("seed", range(5))
def test_any_interleaving_of_runs_rollbacks_and_gc_leaves_the_zoo_whole(folder_site, seed):
    site, chance, names = folder_site, random.Random(seed), ["a.onnx", "b.onnx", "c.onnx"]
    seeds, under_way = dict.fromkeys(names, 0), []
    for name in names:
        site.add(name, 0)
    site.publish_originals()
    for _ in range(30):
        match chance.choice(["change", "start", "start", "end", "kill", "gc", "rollback"]):
            case "change":
                name = chance.choice(names)
                seeds[name] = chance.randrange(3)
                site.add(name, seeds[name])
            case "start":
                plan = site.plan()
                under_way.append((plan, site.upload(plan)))
            case "end" if under_way:
                site.commit(*under_way.pop(chance.randrange(len(under_way))))
            case "kill" if under_way:
                under_way.pop()
            case "gc":
                garbage.collect(site.zoo, chance.randint(1, 3))
            case "rollback" if site.command("rollback").exit_code == 0:
                release(site.zoo)
        entries = site.zoo.current().entries
        assert (len(entries), site.zoo.incomplete(entries)) == (3, [])
    site.publish_originals()
    site.assert_serves(seeds)
