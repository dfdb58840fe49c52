"""Whole processes: `zoofuse run` with a Ray of its own, and faults that would take the tests' process along."""

import os
import signal
import socket
import tempfile
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests import proxy as faults
from tests.servers import ACCESS_KEY, SECRET_KEY
from tests.sites import jobs_of, statuses

pytestmark = pytest.mark.slow

# A plug-in that turns three rare operators into graphs which onnxruntime cannot survive.
SABOTAGE = """
import numpy as np
import onnx_ir as ir
import fusions

def rewrite(node, build):
    x = node.inputs[0]
    integer = lambda value: np.array(value, np.int64)
    # Zero, but known only when the model runs.
    zero = build.op("Cast", build.op("Sub", *[build.op("ReduceMax", x, keepdims=0)] * 2), to=7)
    if node.op_type == "Softsign":  # The smallest integer over -1 ends the process with SIGFPE.
        fault = build.op("Div", build.op("Add", zero, integer(-2**63)), build.op("Add", zero, integer(-1)))
    elif node.op_type == "Softplus":  # Hours of additions.
        size = build.op("Add", zero, integer([1, 1, 3000, 3000]))
        ones = build.op("ConstantOfShape", size, value=ir.tensor(np.ones(1, np.float32)))
        fault = build.op("AveragePool", ones, kernel_shape=[1500, 1500])
    else:  # Four petabytes.
        fault = build.op("ConstantOfShape", build.op("Add", zero, integer([2**25, 2**25])))
    return {node.outputs[0]: build.op("Add", x, build.op("ReduceSum", build.op("Cast", fault, to=1), keepdims=0))}

FUSION = fusions.Fusion("Breaks onnxruntime", anchors=("Softsign", "Softplus", "Celu"), rewrite=rewrite)
"""


@pytest.fixture
def local(site):
    """A site whose runs are marked, so that whatever they leave behind can be found."""
    site.configure(cluster={"address": "local"})
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="z") as folder:  # Short, for Ray's sockets.
        site.temporary = Path(folder)
        site.env = os.environ | {"TMPDIR": folder, "RAY_TMPDIR": folder, "ZOOFUSE_TEST_RUN": uuid.uuid4().hex}
        del site.env["RAY_AUTH_TOKEN"]
        yield site


def processes_of(site):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] if process.environ().get("ZOOFUSE_TEST_RUN") == site.env["ZOOFUSE_TEST_RUN"] else []
    return found


def assert_no_process_stays(site):
    deadline = time.monotonic() + 30
    while processes_of(site) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert [process.cmdline() for process in processes_of(site)] == []


def finish(driver, exit_code=0):
    output, errors = driver.communicate()
    assert driver.returncode == exit_code, output + errors
    return jobs_of(output)


def test_a_local_run_keeps_to_loopback_finds_the_users_profile_and_refuses_a_missing_gpu(local, proxy):
    home = local.folder / "home"
    (home / ".aws").mkdir(parents=True)
    (home / ".aws" / "credentials").write_text(
        f"[team]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    hidden = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SHARED_CREDENTIALS_FILE")
    env = {name: value for name, value in local.env.items() if name not in hidden}
    env |= {"HOME": str(home), "CUDA_VISIBLE_DEVICES": ""}
    local.configure(
        stores={name: store | {"profile": "team"} for name, store in local.config["stores"].items()},
        targets={"cpu": "cpu", "gpu": "cuda"},
    )
    local.add("a.onnx", 1)
    peers, priorities = set(), set()

    def look():
        for process in processes_of(local):
            priorities.add(process.nice())
            peers.update(link.raddr.ip for link in process.net_connections() if link.raddr)

    proxy.on("PUT .*/artifacts/", faults.before(look))
    finish(local.spawn(env=env), exit_code=1)
    assert {peer.removeprefix("::ffff:") for peer in peers} == {"127.0.0.1"}
    assert priorities == {os.nice(0)}
    assert "needs a GPU, but this machine has no GPU" in local.zoo.current().failures[0].reason
    local.assert_serves({"a.onnx": 1})
    assert_no_process_stays(local)
    assert (list(local.temporary.iterdir()), list(home.iterdir())) == ([], [home / ".aws"])


def test_onnxruntime_crashes_hangs_and_runs_out_of_memory(local):
    (local.folder / "sabotage.py").write_text(SABOTAGE)
    (local.folder / "sabotage-1.dist-info").mkdir()
    (local.folder / "sabotage-1.dist-info" / "METADATA").write_text("Name: sabotage\nVersion: 1\n")
    (local.folder / "sabotage-1.dist-info" / "entry_points.txt").write_text("[zoofuse.fusions]\nbad = sabotage:FUSION")
    causes = {"Softsign": "SIGFPE", "Softplus": "10 s", "Celu": "allocate"}
    for operator in causes:
        local.add(f"{operator}.onnx", 1, last=operator)
    local.configure(fusion_sets={"bad": ["bad"]}, models=[{"store": "zoo", "fusion_sets": "bad", "timeout": 10}])
    env = local.env | {"PYTHONPATH": str(local.folder)}

    assert set(statuses(finish(local.spawn(env=env))).values()) == {"original"}
    for operator, cause in causes.items():
        entry = local.zoo.current().entry_at[f"zoo/{operator}.onnx", "cpu"]
        assert cause in entry.verdict.model_dump_json()
        assert local.zoo.store.read(entry.files[0].key)[0] == local.source.read(f"{operator}.onnx")[0]
    expected = {"Softsign.onnx": "unchanged", "Softplus.onnx": "original", "Celu.onnx": "unchanged"}
    assert statuses(finish(local.spawn(env=env))) == expected  # A timeout is retried by one more run.
    assert not local.zoo.current().entry_at["zoo/Celu.onnx", "cpu"].verdict.lasting  # It is tried at every run.
    assert_no_process_stays(local)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing_behind_and_keeps_its_finished_jobs(local, proxy, stop):
    local.add("a.onnx", 1)
    local.add("b.onnx", 2)
    local.configure(cluster={"max_in_flight": 1})
    stall = proxy.on("GET .*/b.onnx", faults.Stall()).action
    # A shell has its background jobs ignore Ctrl-C, and the run would inherit that from pytest.
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with local.spawn(env=local.env, start_new_session=True, preexec_fn=as_in_a_terminal) as driver, stall:
        stall.wait_for(driver)
        # Ctrl-C goes to the whole process group.
        (os.killpg if stop == signal.SIGINT else os.kill)(driver.pid, stop)
        assert driver.wait(60) == (-stop if stop == signal.SIGKILL else 130)
        assert_no_process_stays(local)
    if stop != signal.SIGKILL:  # After that one, the next run clears up.
        assert list(local.temporary.iterdir()) == []

    assert [job.model for job in local.plan().jobs] == ["zoo/b.onnx"]
    if stop == signal.SIGKILL:
        assert set(statuses(finish(local.spawn(env=local.env))).values()) == {"optimized"}
        assert list(local.temporary.iterdir()) == []
        local.assert_serves({"a.onnx": 1, "b.onnx": 2})


def test_a_job_that_ray_kills_for_memory_is_not_retried_for_ever(local):
    local.add("a.onnx", 1)
    for left_to_try in (1, 0):
        jobs = finish(local.spawn(env=local.env | {"RAY_memory_usage_threshold": "0.001"}), exit_code=1)
        assert "ran out of memory" in jobs["a.onnx"]["reason"]
        assert len(local.plan().jobs) == left_to_try


def test_a_cluster_that_is_not_there_is_refused(local):
    local.add("a.onnx", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        local.configure(cluster=f"127.0.0.1:{closed.getsockname()[1]}")
        driver = local.spawn(env=local.env)
        assert "cannot join the Ray cluster" in driver.communicate()[1]
    assert (driver.returncode, local.stored()) == (2, set())


def test_a_token_that_cannot_be_sent_is_refused_and_not_printed(folder_site, monkeypatch):
    folder_site.add("a.onnx", 1)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "first-half\nsecond-half")
    result = folder_site.command("run")
    assert (result.exit_code, "RAY_AUTH_TOKEN" in result.stderr, "-half" in result.output) == (2, True, False)


def test_the_disk_fills(local, small_disk):
    small, on_it = small_disk
    local.add("large.onnx", 1)
    local.publish_originals()
    local.source.write("large.onnx", bytes(2 * 2**20))
    local.add("small.onnx", 2)
    local.configure(cluster={"max_in_flight": 1})
    jobs = finish(local.spawn(prefix=on_it, env=local.env | {"TMPDIR": str(small)}), exit_code=1)
    assert "No space left on device" in jobs["large.onnx"]["reason"]
    local.assert_serves({"large.onnx": 1, "small.onnx": 2})
    assert [job.model for job in local.plan().jobs] == ["zoo/large.onnx"]
