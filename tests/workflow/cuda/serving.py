"""What a service does with `open_model`. These run in a process that has the mock GPU."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.mock_cuda import counter
from workflow.runtime import open_model
from workflow.runtime.session import ort

COUNTERS = ("captures", "replays", "device_syncs", "illegal_in_capture", "bytes_held")


def counts():
    return {name: counter(name).value for name in COUNTERS}


def serve(path, requests, threads=1):
    """The outputs, and the mock's counters after the model was opened and at the end."""
    model = open_model(path)
    opened = counts()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(model.run, requests)), opened, counts()


def reopen_while_serving(path, requests):
    counter("capture_microseconds").value = 3000
    model = open_model(path)
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(model.run, requests)
        for _ in range(3):
            open_model(path).close()
        return list(outputs), counts()


def serve_strided_views(path, arrays, runtime_version):
    """Send each array's transpose, on a runtime that reports `runtime_version` and copies raw memory as old ones do."""
    update_inplace = ort.OrtValue.update_inplace
    ort.OrtValue.update_inplace = lambda value, array: update_inplace(value, array.ravel("K").reshape(array.shape))
    ort.__version__ = runtime_version
    model = open_model(path)
    return [model.run({"x": array.T}) for array in arrays], counts()


def count_threads_after_collection(path, request):
    """The number of replay threads that are left once a model has been dropped without `close`."""
    open_model(path).run(request)
    gc.collect()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("zoofuse")]
    for thread in threads:
        thread.join(30)
    return sum(thread.is_alive() for thread in threads)


def run_in_fork(path, request):
    """The exit status of a forked process that calls an inherited model: 3 for an error that names the fork."""
    model = open_model(path)
    if (pid := os.fork()) == 0:
        try:
            model.run(request)
        except RuntimeError as error:
            os._exit(3 if "fork" in str(error) else 1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
