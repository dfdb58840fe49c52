"""Placement, and the loss of workers and nodes, on a cluster of several nodes."""

import signal
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from tests import proxy as faults
from tests.sites import statuses
from workflow.cluster.placement import Demand, demand
from workflow.run import carry_out
from workflow.spec.config import load_config

pytestmark = pytest.mark.slow

GIB = 2**30
GPU_TARGET = {"provider": "cuda", "accelerator": "H100"}


@contextmanager
def extra_node(cluster, **options):
    node = cluster.add_node(**options)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)


def workers(node, stage):
    """Ray names a worker after its task."""
    found = []
    for process in psutil.Process(node.all_processes["raylet"][0].process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if " ".join(process.cmdline()).startswith(f"ray::{stage}") else []
    return found


def test_a_worker_dies(site, proxy, cluster):
    site.add("a.onnx", 1)
    rule = proxy.on("GET .*/a.onnx", faults.before(lambda: workers(cluster.head_node, "build")[0].kill()))
    assert statuses(site.run()) == {"a.onnx": "optimized"}
    assert (rule.hits, sum(line.startswith("GET") and "a.onnx" in line for line in proxy.seen)) == (1, 2)
    site.assert_serves({"a.onnx": 1})
    assert not list(cluster.scratch_folder.glob("zoofuse-*"))


def test_a_retry_keeps_the_samples_and_no_log_line_publishes_their_names(site, proxy, cluster, caplog):
    site.add("a.onnx", 1)
    (directory := site.folder / "samples").mkdir()
    np.savez(directory / "customer_1.npz", x=np.ones((2, 16), np.float32))
    np.savez(directory / "customer_2.npz", x=np.ones((2, 3), np.float32))
    site.configure(models=[site.config["models"][0] | {"samples": "samples"}])
    rule = proxy.on(
        "PUT .*/pending/[0-9a-f]{64}", faults.before(lambda: workers(cluster.head_node, "upload")[0].kill())
    )
    site.run()
    assert (rule.hits, site.zoo.current().entries[0].verdict.inputs) == (1, "samples")
    (directory / "customer_2.npz").write_bytes(b"truncated")
    assert "customer_2.npz cannot be read" in site.run(exit_code=1)["a.onnx"]["reason"]
    assert site.zoo.current().failures[0].log and "customer_2.npz" in caplog.text
    assert [key for key in site.stored() if b"customer" in site.zoo.store.read(key)[0]] == []


def test_a_job_that_kills_every_worker_ends(site, proxy, cluster):
    site.add("a.onnx", 1)
    site.configure(cluster=site.config["cluster"] | {"retries": 1})
    proxy.on("GET .*/a.onnx", faults.before(lambda: workers(cluster.head_node, "build")[0].kill()), times=99)
    assert "lost its worker on each of 2 attempts" in site.run(exit_code=1)["a.onnx"]["reason"]
    assert not list(cluster.scratch_folder.glob("zoofuse-*"))


def test_a_node_dies_and_its_job_moves(site, proxy, cluster):
    """Only a node of three CPUs can time this target, and the first one dies while it does."""
    site.add("a.onnx", 1)
    site.configure(cluster={"address": cluster.address}, targets={"cpu": {"provider": "cpu", "threads": 3}})
    jobs = {}
    with extra_node(cluster, num_cpus=3) as doomed:
        run = threading.Thread(target=lambda: jobs.update(site.run()))
        run.start()
        while run.is_alive() and not workers(doomed, "judge"):
            time.sleep(0.01)
    assert not jobs
    with extra_node(cluster, num_cpus=3):
        run.join()
    assert statuses(jobs) == {"a.onnx": "optimized"}
    assert sum(line.startswith("GET") and "a.onnx" in line for line in proxy.seen) == 2
    site.assert_serves({"a.onnx": 1})


def test_a_target_that_no_node_serves_fails_alone_after_the_wait(site, cluster):
    site.add("a.onnx", 1)
    site.configure(targets=site.config["targets"] | {"gpu": GPU_TARGET})
    with extra_node(cluster, num_cpus=0, num_gpus=1, resources={"accelerator_type:T4": 1}):
        site.run(exit_code=1)
    (failure,) = site.zoo.current().failures
    assert (failure.target, failure.lasting) == ("gpu", False)
    assert "needs a GPU of type H100" in failure.reason
    assert "(T4)" in failure.reason
    site.assert_serves({"a.onnx": 1})


def test_a_gpu_node_that_comes_late_gets_the_job_and_never_times_on_its_cpu(site, proxy, cluster, monkeypatch):
    """The node claims a GPU that CUDA cannot find, on any machine."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    site.add("a.onnx", 1)
    site.configure(cluster={"address": cluster.address}, targets={"gpu": GPU_TARGET})
    jobs = {}
    run = threading.Thread(target=lambda: jobs.update(site.run(exit_code=1)))
    run.start()
    while run.is_alive() and not any("a.onnx" in line for line in proxy.seen):
        time.sleep(0.01)
    with extra_node(cluster, num_cpus=2, num_gpus=1, resources={"accelerator_type:H100": 1}):
        run.join()
    assert "CUDA" in jobs["a.onnx"]["reason"]
    site.assert_serves({})
    assert len(site.plan().jobs) == 1


def test_stopping_leaves_nothing_on_a_shared_cluster(site, proxy, cluster):
    site.add("a.onnx", 1)
    stall = proxy.on("GET .*/a.onnx", faults.Stall()).action
    with site.spawn() as driver, stall:
        stall.wait_for(driver)
        assert list(cluster.scratch_folder.glob("zoofuse-*"))
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(60) == 130
    assert workers(cluster.head_node, "build") == []
    assert not list(cluster.scratch_folder.glob("zoofuse-*"))


def test_a_queue_of_large_models_shows_the_autoscaler_more_work_than_fits(site, proxy, cluster):
    from ray.autoscaler.v2.sdk import get_cluster_status

    for seed, name in enumerate("abc"):
        site.add(f"{name}.onnx", seed)
    plan, waiting = site.plan(), []
    plan.jobs = [job.model_copy(update={"size": 60 * GIB}) for job in plan.jobs]

    def watch():
        deadline = time.monotonic() + 20
        while not waiting and time.monotonic() < deadline:
            time.sleep(0.1)
            demands = get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand
            waiting.extend(
                one.bundle for demand in demands for one in demand.bundles_by_count if "memory" in one.bundle
            )

    proxy.on("GET .*/a.onnx", faults.before(watch))
    carry_out(load_config(site.path), site.zoo, plan)
    assert waiting
    site.assert_serves({"a.onnx": 0, "b.onnx": 1, "c.onnx": 2})


CPU_NODE = {"CPU": 8, "memory": 16 * GIB}
GPU_NODE = {"CPU": 16, "GPU": 1, "accelerator_type:H100": 1, "memory": 100 * GIB}


@pytest.mark.parametrize(
    ("target", "stage", "size", "nodes", "expected"),
    [
        (GPU_TARGET, "build", 0, [CPU_NODE, GPU_NODE], Demand(1, memory=GIB // 2)),
        (GPU_TARGET, "judge", GIB, [CPU_NODE, GPU_NODE], Demand(8, 1, "H100", 8 * GIB)),
        (GPU_TARGET, "upload", GIB, [CPU_NODE, GPU_NODE], Demand(1, memory=GIB // 2)),
        (GPU_TARGET, "judge", GIB, [CPU_NODE], Demand(0, 1, "H100")),
        ("cpu", "judge", 0, [{"CPU": 1}, CPU_NODE, CPU_NODE, GPU_NODE], Demand(8, memory=GIB // 2)),
        ("cpu", "judge", 60 * GIB, [CPU_NODE], Demand(8, memory=16 * GIB)),
    ],
)
def test_demands(folder_site, target, stage, size, nodes, expected):
    folder_site.add("a.onnx", 1)
    folder_site.configure(targets={"target": target})
    assert demand(stage, folder_site.plan().jobs[0].model_copy(update={"size": size}), nodes) == expected
