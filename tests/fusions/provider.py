"""Runs a CUDA build on onnxruntime's real CUDA provider, with no options: wherever its source runs, it must.

That is on the GPU where there is one. Elsewhere it is on the mock, as each architecture in turn, in one long-lived
process. The mock computes nothing, so only errors and shapes are compared here.
"""

import atexit
import os
import pickle
import subprocess
import sys
import traceback
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests import mock_cuda
from tests.fusions.graphs import SIZES

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
QUERIES = (1, 7, 8, 16, 255, 256, 513)
"""Kernels change at multiples of 8 in fp16 and of 16 in float32, at 256 in float32, and past 512."""
KEYS = (1, 4, 5, 77, 258)
EMPTY = ({"batch": 0}, {"length": 0}, {"past": 0, "memory": 0}, {"height": 0})
EDGES = [
    {"batch": 2, "length": length, "past": keys, "memory": keys, "total": keys + length, "height": 6, "width": keys}
    for length, keys in product(QUERIES, KEYS)
]
EDGES += [EDGES[12] | sizes | {"total": sizes.get("length", 8) + sizes.get("past", 5)} for sizes in EMPTY]


def at_the_edges(feeds):
    """The feeds, and the first at each of `EDGES`. An axis is known by the sizes that it has in the trials."""
    courses = {name: [sizes[name] for sizes in SIZES] for name in SIZES[0]}
    named = {}
    for name, data in feeds[0].items():
        for axis in range(data.ndim):
            course = [feed[name].shape[axis] for feed in feeds]
            named[name, axis] = next((label for label in courses if courses[label] == course), None)
    found = {}
    for edge in EDGES:
        shapes = {x: [edge.get(named[x, i], n) for i, n in enumerate(data.shape)] for x, data in feeds[0].items()}
        if repr(shapes) not in found:
            found[repr(shapes)] = {name: np.resize(data, shapes[name]) for name, data in feeds[0].items()}
    return [*feeds, *found.values()]


def load(path, save_as="", **options):
    settings = ort.SessionOptions()
    settings.optimized_model_filepath = str(save_as)
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    loaded = ort.InferenceSession(path, settings, providers=[(CUDA, options)], enable_fallback=0)
    assert loaded.get_providers()[0] == CUDA
    return loaded


def as_loaded(path):
    """The model after onnxruntime's own optimizations."""
    load(path, save_as=(optimized := path.with_name("as_loaded.onnx")))
    return onnx.load(optimized)


def failures(source, result, feeds, architectures):
    """What the result does not do that the source does."""
    feeds, found = at_the_edges(feeds), []
    os.environ["MOCK_SM"] = str(architectures[0])
    wanted = _outcomes(source, feeds, may_crash=True)  # its plain operators run alike on all
    cases = [(feed, shapes) for feed, shapes in zip(feeds, wanted, strict=True) if not isinstance(shapes, str)]
    for sm in architectures:
        os.environ["MOCK_SM"] = str(sm)
        for (feed, before), after in zip(cases, _outcomes(result, [feed for feed, _ in cases]), strict=True):
            if not _alike(before, after) and _needs_no_arithmetic(source, feed, before):
                found.append(f"sm{sm}, { ({name: data.shape for name, data in feed.items()}) }: {after}, not {before}")
    return found


def _alike(before, after):
    """An empty tensor's other axes are often an accident of how onnxruntime reads a 0 in a Reshape's target."""
    pairs = zip(before, after, strict=False)
    return not isinstance(after, str) and all(a == b or (len(a) == len(b) and 0 in a and 0 in b) for a, b in pairs)


def _needs_no_arithmetic(source, feed, shapes):
    """A size that is computed on the device comes back from the mock as any number, in the source too."""
    return _outcomes(source, [feed], lambda path: ort.InferenceSession(path, providers=[CPU])) == [shapes]


def _outcomes(path, feeds, load=load, may_crash=False):
    """The outputs' shapes for each feed, or the error."""
    loaded = _attempt(load, path)
    if isinstance(loaded, str):
        return [loaded] * len(feeds)

    def run(feed):
        return _attempt(lambda feed: [getattr(y, "shape", None) for y in loaded.run(None, feed)], feed)

    def is_safe(feeds):
        return not may_crash or not feeds or _survives(lambda: list(map(run, feeds)))

    def is_empty(feed):
        return any(data.size == 0 for data in feed.values())

    all_safe = is_safe(list(filter(is_empty, feeds)))
    return [run(feed) if all_safe or not is_empty(feed) or is_safe([feed]) else "it may crash" for feed in feeds]


def _survives(function):
    """Some of the provider's plain operators crash on an empty tensor. A real GPU does not outlive a fork."""
    if __name__ != "__main__":
        return False
    if (child := os.fork()) == 0:
        function()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def _attempt(function, argument):
    try:
        return function(argument)
    except Exception as error:
        return str(error)


def replay(path, feed, sm=80):
    """Capture the model as a CUDA graph, which raises if that cannot be done."""
    os.environ["MOCK_SM"] = str(sm)
    loaded = load(path, enable_cuda_graph="1")
    binding = loaded.io_binding()
    held = {name: ort.OrtValue.ortvalue_from_numpy(data, "cuda") for name, data in feed.items()}
    for name, value in held.items():
        binding.bind_ortvalue_input(name, value)
    for output in loaded.get_outputs():
        binding.bind_output(output.name, "cuda")
    for _ in range(4):
        loaded.run_with_iobinding(binding)


def on_the_mock(function, *arguments):
    """Call a function of this module in the process that has the mock libraries."""
    if obstacle := mock_cuda.obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
    process = _process()
    try:
        pickle.dump((function.__name__, arguments), process.stdin)
        process.stdin.flush()
        error, result = pickle.load(process.stdout)
    except EOFError, BrokenPipeError:
        _process.cache_clear()
        raise AssertionError(f"onnxruntime crashed, with status {process.wait()}") from None
    assert not error, error
    return result


@cache
def _process():
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    variables = os.environ | mock_cuda.environment()
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables, cwd=root)
    atexit.register(process.communicate)
    return process


def _serve():
    """Ends when its input does. onnxruntime's own prints go to standard error."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    ort.set_default_logger_severity(4)
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, globals()[name](*arguments)
        except Exception:
            reply = traceback.format_exc(), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
