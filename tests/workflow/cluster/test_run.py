import subprocess
import sys
import time
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest

from tests import proxy as faults
from tests.servers import ACCESS_KEY, SECRET_KEY
from tests.sites import WIDTH, jobs_of, statuses, tiny_model, with_external_weights
from workflow.cluster import connection
from workflow.spec.errors import RefusedError

pytestmark = pytest.mark.slow

ALWAYS = float("inf")


def test_the_main_job(site):
    site.add("plain/model.onnx", 1)
    site.source.write("plain/tokenizer.json", b"{}")
    np.savez(site.folder / "sample.npz", x=np.ones((2, WIDTH), np.float32))
    site.source.upload("plain/sample.npz", site.folder / "sample.npz")
    graph, weights = with_external_weights(tiny_model(2), "weights/w.bin")
    site.source.write("ext ernal/é.onnx", graph)
    site.source.write("ext ernal/weights/w.bin", weights)

    assert set(statuses(site.run()).values()) == {"optimized"}
    site.assert_serves({"plain/model.onnx": 1, "ext ernal/é.onnx": 2})
    entry = site.zoo.current().entry_at["zoo/plain/model.onnx", "cpu"]
    assert (entry.verdict.counts["gelu"], entry.verdict.inputs) == (1, "samples")
    assert [file.path for file in entry.side_files] == ["zoo/plain/tokenizer.json"]
    assert {key.partition("/")[0] for key in site.stored()} == {"current.json", "manifests", "artifacts"}

    site.source.write("ext ernal/weights/w.bin", with_external_weights(tiny_model(3), "")[1])
    assert statuses(site.run()) == {"plain/model.onnx": "unchanged", "ext ernal/é.onnx": "optimized"}
    site.assert_serves({"plain/model.onnx": 1, "ext ernal/é.onnx": 3})

    artifacts = site.stored("artifacts")
    assert "gelu 1" in site.command("run", "--force").stdout
    assert site.stored("artifacts") == artifacts


def test_the_original_is_published_when_nothing_is_fast_enough(site):
    graph, weights = with_external_weights(tiny_model(1), "./w.bin")
    site.source.write("a.onnx", graph)
    site.source.write("w.bin", weights)
    site.configure(models=[{"store": "zoo", "min_speedup": 100, "time_budget": 0.1}])
    assert statuses(site.run()) == {"a.onnx": "original"}
    site.assert_serves({"a.onnx": 1})


def test_each_bad_model_fails_alone_and_is_not_fetched_again(site, proxy):
    whole = tiny_model().SerializeToString()
    bad = {
        "empty.onnx": (b"", "empty"),
        "truncated.onnx": (whole[: len(whole) // 2], "truncated"),
        "page.onnx": (b"<html>Not found</html>", "not an ONNX"),
        "lfs.onnx": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "LFS"),
        "missing.onnx": (with_external_weights(tiny_model(), "absent.bin")[0], "absent.bin is missing"),
        "short.onnx": (with_external_weights(tiny_model(), "short.bin")[0], "short.bin"),
        "in/escaping.onnx": (with_external_weights(tiny_model(), "../short.bin")[0], "outside"),
        "absolute.onnx": (with_external_weights(tiny_model(), str(site.path))[0], "outside"),
    }
    for name, (content, _) in bad.items():
        site.source.write(name, content)
    site.source.write("short.bin", b"1234")
    site.add("good.onnx", 1)
    for good in ("optimized", "unchanged"):
        proxy.seen.clear()
        jobs = site.run(exit_code=1)
        assert statuses(jobs) == dict.fromkeys(bad, "failed") | {"good.onnx": good}
        assert {
            name: jobs[name]["reason"] for name, (_, cause) in bad.items() if cause not in jobs[name]["reason"]
        } == {}
    assert not [line for line in proxy.seen if ".onnx" in line]
    site.assert_serves({"good.onnx": 1})


def test_a_store_that_falters(site, proxy):
    site.add("a.onnx", 1)
    rules = [
        proxy.on("GET .*list-type", faults.answer(500, "InternalError")),
        proxy.on("GET .*/a.onnx", faults.answer(503, "SlowDown")),
        proxy.on("GET .*/a.onnx", faults.cut_short, times=2),
        proxy.on("HEAD .*/a.onnx", faults.before(lambda: time.sleep(2))),
        proxy.on("PUT .*/probes/", faults.lose_reply),
        proxy.on("PUT .*/artifacts/", faults.answer(503, "SlowDown")),
        proxy.on("PUT .*/manifests/", faults.answer(500, "InternalError")),
        proxy.on("PUT .*/current.json", faults.lose_reply),
    ]
    assert statuses(site.run()) == {"a.onnx": "optimized"}
    assert all(rule.hits == rule.times for rule in rules)
    assert len(list(site.zoo.history())) == 1
    site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize(
    ("request_line", "fault", "cause"),
    [
        ("GET .*/a.onnx", faults.answer(403, "AccessDenied", ACCESS_KEY), "access is denied"),
        ("PUT .*/artifacts/.*/a.onnx", faults.answer(403, "AccessDenied", ACCESS_KEY), "access is denied"),
        ("GET .*/a.onnx", faults.cut_short, "a.onnx"),
    ],
    ids=["source denied", "upload denied", "every download cut short"],
)
def test_a_store_that_fails_one_model_leaves_its_entry(site, proxy, request_line, fault, cause):
    site.add("a.onnx", 1)
    site.publish_originals()
    site.add("a.onnx", 2)
    site.add("b.onnx", 3)
    site.configure_stores(patience=1)
    proxy.on(request_line, fault, times=ALWAYS)
    assert cause in site.run(exit_code=1)["a.onnx"]["reason"]
    site.assert_serves({"a.onnx": 1, "b.onnx": 3})
    assert not any(secret in site.zoo.current().model_dump_json() for secret in (ACCESS_KEY, SECRET_KEY))
    proxy.rules.clear()
    assert statuses(site.run()) == {"a.onnx": "optimized", "b.onnx": "unchanged"}
    site.assert_serves({"a.onnx": 2, "b.onnx": 3})


def test_work_outlives_a_denied_swap(site, proxy):
    site.add("a.onnx", 1)
    proxy.on("PUT .*/current.json", faults.answer(403, "AccessDenied"))
    result = site.command("run")
    assert (result.exit_code, "access is denied" in result.stderr) == (1, True)
    assert site.plan().jobs == []
    assert statuses(site.run()) == {"a.onnx": "optimized"}
    site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize("moment", ["HEAD .*/a.onnx", "GET .*/w.bin"])
def test_a_source_that_changes_under_a_job_is_never_mixed(site, proxy, moment):
    def replace():
        site.add("a.onnx", 2)
        site.source.write("w.bin", with_external_weights(tiny_model(3), "")[1])

    graph, weights = with_external_weights(tiny_model(1), "w.bin")
    site.source.write("a.onnx", graph)
    site.source.write("w.bin", weights)
    proxy.on(moment, faults.before(replace))
    assert "changed during the run" in site.run(exit_code=1)["a.onnx"]["reason"]
    site.assert_serves({})
    site.run()
    site.assert_serves({"a.onnx": 2})


def test_the_driver_is_killed_at_each_write(site, proxy):
    """Each run gets a step further than the one before, and the old entry is served until the swap."""
    site.add("a.onnx", 1)
    site.publish_originals()
    site.add("a.onnx", 2)
    for moment, left_to_do, served in [
        ("PUT .*/probes/", 1, 1),
        ("PUT .*/artifacts/", 1, 1),
        ("PUT .*/manifests/", 0, 1),
        ("PUT .*/current.json", 0, 1),
        ("DELETE .*/pending/", 0, 2),
    ]:
        stall = proxy.on(moment, faults.Stall()).action
        with site.spawn() as driver, stall:
            stall.wait_for(driver)
            driver.kill()
            assert len(site.plan().jobs) == left_to_do, moment
        site.assert_serves({"a.onnx": served})
    assert statuses(site.run()) == {"a.onnx": "unchanged"}


def test_two_runs_overlap(site, proxy):
    """A whole other run comes between this one's reading of the pointer and its swap."""
    site.add("a.onnx", 1)
    site.add("b.onnx", 2)
    site.configure_stores(timeout=300)  # The swap waits for the whole other run.
    other = []
    proxy.on("PUT .*/current.json", faults.before(lambda: other.append(site.spawn("--only", "zoo/b*").communicate())))
    assert statuses(site.run("--only", "zoo/a*")) == {"a.onnx": "optimized"}
    assert statuses(jobs_of(other[0][0])) == {"b.onnx": "optimized"}
    site.assert_serves({"a.onnx": 1, "b.onnx": 2})


def test_work_in_flight_is_bounded_and_starts_with_the_largest(site, proxy):
    for seed, name in enumerate("abc"):
        model = tiny_model(seed)
        model.doc_string = " " * 100 * seed
        site.source.write(f"{name}.onnx", model.SerializeToString())
    site.configure(cluster=site.config["cluster"] | {"max_in_flight": 1})
    site.run()
    moves = [line[:3] + line[-6] for line in proxy.seen if line.endswith(".onnx") and not line.startswith("HEAD")]
    assert moves == ["GETc", "PUTc", "GETb", "PUTb", "GETa", "PUTa"]


def test_as_a_ray_job(site, cluster):
    from ray.job_submission import JobSubmissionClient

    site.add("a.onnx", 1)
    site.configure(cluster={"address": "auto"})
    client = JobSubmissionClient(f"http://{cluster.webui_url}")
    job = client.submit_job(entrypoint=f"{sys.executable} -m workflow run {site.path}")
    while not client.get_job_status(job).is_terminal():
        time.sleep(0.2)
    assert client.get_job_status(job) == "SUCCEEDED", client.get_job_logs(job)
    site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize("address", ["ray://127.0.0.1:{client}", "127.0.0.1:{no_node}"])
def test_from_a_machine_that_is_no_node(site, proxy, cluster, address):
    """No node here belongs to a head at the proxy's port, so that address too goes in as a client."""
    site.add("a.onnx", 1)
    site.configure(cluster={"address": address.format(client=cluster.client_port, no_node=proxy.server_port)})
    program = "from workflow import cli; from workflow.cluster import connection"
    program += f"; connection.CLIENT_PORT = {cluster.client_port}; cli.main()"
    done = subprocess.run([sys.executable, "-c", program, "run", site.path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize(("aborts", "joins"), [(3, True), (4, False)])
def test_a_client_whose_server_dies_as_it_starts_tries_again(monkeypatch, aborts, joins):
    answers = [ConnectionAbortedError()] * aborts + [None]
    monkeypatch.setattr("ray.init", init := Mock(side_effect=answers))
    monkeypatch.setattr("ray.shutdown", Mock())
    with nullcontext() if joins else pytest.raises(RefusedError, match="cannot join"):
        connection._init("ray://127.0.0.1:1")
    assert init.call_count == 4
