"""A Follower in a process that forks. Each service runs in its own interpreter, and a deadlock ends in a timeout."""

import subprocess
import sys

from tests.manifests import entry, publish
from tests.sites import tiny_model

MODEL, TOKENIZER = "zoo/a/model.onnx", "zoo/a/tokenizer.json"
TIMEOUT_SECONDS = 120
PRELUDE = f"""
import multiprocessing, os, signal, sys, threading, time
import numpy, onnxruntime, zoofuse

signal.alarm({TIMEOUT_SECONDS})
os.register_at_fork(after_in_child=lambda: signal.alarm({TIMEOUT_SECONDS}))
arguments = sys.argv[1], sys.argv[2], "{MODEL}"
"""
POOL_SERVICE = """
pools = []

def load(path):
    pools.append(multiprocessing.get_context("fork").Pool(1))
    return zoofuse.open_model(path)

follower = zoofuse.Follower(*arguments, every=None, load=load)
print(follower.refresh(), follower.error, zoofuse.pull(*arguments[:2]).unchanged, len(pools))
follower.close()
pools[0].terminate()
"""
PRELOADED_SERVICE = """
def load(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    return zoofuse.open_model(path, options), path.with_name("tokenizer.json").read_text(), os.getpid()

def serve():
    with follower.current() as (model, tokenizer, loader_pid):
        assert model.run({"x": numpy.ones((256, 16), "float32")})["y"].shape == (256, 16)
        assert loader_pid == os.getpid()
        return tokenizer

follower = zoofuse.Follower(*arguments, every=0.02, load=load)
with follower._refreshing, follower._counting:  # As if the watcher and a request held them during the fork.
    child_pid = os.fork()
if child_pid:
    follower.close()
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
print(serve(), flush=True)
while serve() == "1":
    time.sleep(0.01)
print(serve(), follower.error)
"""


def publish_version(site, seed):
    publish(site, [entry(site, MODEL, tiny_model(seed).SerializeToString(), side_files={TOKENIZER: b"%d" % seed})])


def start_service(site, program):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + program, site.zoo.store.url, site.folder / "served"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_a_pool_forked_during_a_load_blocks_nothing(folder_site):
    publish_version(folder_site, 1)
    with start_service(folder_site, POOL_SERVICE) as service:
        assert (service.stdout.read(), service.wait()) == (f"False None ['{MODEL}'] 1\n", 0)


def test_a_forked_worker_serves_follows_updates_and_exits(folder_site):
    publish_version(folder_site, 1)
    with start_service(folder_site, PRELOADED_SERVICE) as service:
        assert service.stdout.readline() == "1\n"
        publish_version(folder_site, 2)
        assert (service.stdout.read(), service.wait()) == ("2 None\n", 0)
