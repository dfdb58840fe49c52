"""Replays CUDA graphs: one session, and so one copy of the weights, with a graph for each of a few shapes.

onnxruntime sets the rules. A graph belongs to the thread that captured it. All runs of a session share scratch memory
that a replay uses unannounced, so they take turns. A larger run frees buffers of its thread that a graph may point
to, so plain runs have a thread of their own. And while a graph is captured, nothing else may touch the GPU.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from workflow.compatibility import release
from workflow.runtime.dedicated_thread import DedicatedThread
from workflow.runtime.padding import Growth, PaddedAxis, Shapes, nearest, pad, trim
from workflow.runtime.session import ort

T = TypeVar("T")
Feeds = Mapping[str, np.ndarray]
NO_GRAPH = -1
NUMPY_NAMES = {"float": "float32", "double": "float64"}
MIN_REPLAY_RELEASE = (1, 30)
"""Older releases of onnxruntime free pinned host memory that a captured graph reads at each replay."""


def supports_replay(runtime_version: str) -> bool:
    return release(runtime_version) >= MIN_REPLAY_RELEASE


class Turns:
    """Runs may share the GPU with each other. A capture waits until it has the GPU to itself."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget every holder. A forked process has none of its parent's other threads."""
        self._changed = threading.Condition()
        self._entrance = threading.Lock()
        self._running = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entrance, self._changed:
            self._running += 1
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entrance:
            with self._changed:
                self._changed.wait_for(lambda: self._running == 0)
            yield


GPU = Turns()
os.register_at_fork(after_in_child=GPU.reset)


class Binding:
    """Inputs and outputs of one shape, at fixed addresses on the GPU."""

    def __init__(self, session: ort.InferenceSession, feeds: Feeds) -> None:
        self._session, self._io = session, session.io_binding()
        self._inputs = {
            name: ort.OrtValue.ortvalue_from_numpy(np.asarray(x, order="C"), "cuda") for name, x in feeds.items()
        }
        for name, value in self._inputs.items():
            self._io.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            self._io.bind_output(output.name, "cuda")

    def fill(self, feeds: Feeds) -> None:
        for name, value in feeds.items():
            if value.size:
                self._inputs[name].update_inplace(np.asarray(value, order="C"))

    def launch(self, graph: int = NO_GRAPH) -> None:
        """Returns when the session's stream has finished, and waits for no other."""
        self._session.run_with_iobinding(self._io, _run_options(graph))

    def outputs(self) -> list[np.ndarray]:
        return self._io.copy_outputs_to_cpu()


class Replayer:
    def __init__(self, session: ort.InferenceSession, shapes: Sequence[Shapes], axes: Sequence[PaddedAxis]) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]
        self._types = {port.name: _numpy_type(port.type) for port in session.get_inputs()}
        self._turn = threading.Lock()
        self._replay_thread = DedicatedThread("zoofuse-replay")
        self._plain_thread = DedicatedThread("zoofuse-plain")
        self._nearest = functools.lru_cache(4096)(lambda key: nearest(dict(key), shapes, axes))
        self._bindings = self._replay_thread.call(functools.partial(self._capture, shapes))

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if (route := self._route(feeds)) is None:
            plain = functools.partial(self._session.run, None, dict(feeds), _run_options(NO_GRAPH))
            return dict(zip(self._outputs, self._on(self._plain_thread, plain), strict=True))
        graph, steps = route
        outputs = self._on(self._replay_thread, functools.partial(self._replay, graph, pad(feeds, steps)))
        return trim(dict(zip(self._outputs, outputs, strict=True)), steps)

    def bind(self, feeds: Feeds) -> Callable[[], object]:
        if (route := self._route(feeds)) is None:
            return functools.partial(self._on, self._plain_thread, Binding(self._session, feeds).launch)
        graph, steps = route
        self._on(self._replay_thread, functools.partial(self._bindings[graph].fill, pad(feeds, steps)))
        return functools.partial(self._on, self._replay_thread, functools.partial(self._bindings[graph].launch, graph))

    def close(self) -> None:
        self._replay_thread.close()
        self._plain_thread.close()

    def _capture(self, shapes: Sequence[Shapes]) -> list[Binding]:
        with GPU.shared():
            zeros = ({name: np.zeros(shape[name], dtype) for name, dtype in self._types.items()} for shape in shapes)
            bindings = [Binding(self._session, feeds) for feeds in zeros]
            for binding in bindings:  # Whatever grows with the shape must be full-grown before a graph points to it.
                binding.launch()
        for graph, binding in enumerate(bindings):
            with GPU.exclusive():
                binding.launch(graph)
        return bindings

    def _route(self, feeds: Mapping[str, Any]) -> tuple[int, Growth] | None:
        """The graph to replay, and the padding that it needs. A plain run says what is wrong with an odd request."""
        if {name: getattr(value, "dtype", None) for name, value in feeds.items()} != self._types:
            return None  # a copy into a bound buffer does not check its type
        if not all(isinstance(value, np.ndarray) for value in feeds.values()):
            return None
        route = self._nearest(tuple((name, value.shape) for name, value in feeds.items()))
        return route if route and all(axis.takes(feeds) for axis, _ in route[1]) else None

    def _replay(self, graph: int, feeds: Feeds) -> list[np.ndarray]:
        binding = self._bindings[graph]
        binding.fill(feeds)
        binding.launch(graph)
        return binding.outputs()

    def _on(self, thread: DedicatedThread, work: Callable[[], T]) -> T:
        def in_turn() -> T:
            with self._turn, GPU.shared():
                return work()

        return thread.call(in_turn)


@functools.cache
def _run_options(graph: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    return options


def _numpy_type(onnx_type: str) -> np.dtype:
    element = onnx_type.removeprefix("tensor(").removesuffix(")")
    return np.dtype(NUMPY_NAMES.get(element, element))
