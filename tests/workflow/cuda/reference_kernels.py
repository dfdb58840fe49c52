"""Gives sessions on the mock GPU their arithmetic, so that a real model passes verification there.

Each CUDA session is still loaded, run and captured by the real provider over the mock libraries, which supplies its
errors and its launch costs. Its output values come from the same file on the CPU's reference kernels.
"""

import functools
import hashlib
import json
import os
import pickle
import tempfile
import time
from pathlib import Path

import onnxruntime as ort

from workflow.trial.native import Native

CUDA = "CUDAExecutionProvider"
SESSION_LOG = "REFERENCE_KERNELS_SESSION_LOG"
"""The environment variable that names a file, to which each CUDA session appends a line of JSON."""
FLOAT32_PENALTY_SECONDS = 0.2
"""Added to each timed request of a float32 model, so that a busy machine cannot make it the faster one."""
_OUTPUT_CACHE = {}


class Binding(ort.IOBinding):
    def __init__(self, session):
        super().__init__(session)
        self._owner, self._device_inputs = session, {}

    def bind_ortvalue_input(self, name, value):
        self._device_inputs[name] = value
        super().bind_ortvalue_input(name, value)

    def copy_outputs_to_cpu(self):
        if not Session.computes:
            return super().copy_outputs_to_cpu()
        return self._owner.compute({name: value.numpy() for name, value in self._device_inputs.items()})


class Session(ort.InferenceSession):
    computes = True
    """False while a request is timed: the reference kernels' cost says nothing about a GPU's."""

    def __init__(self, model, options=None, providers=(), **keywords):
        options = options or ort.SessionOptions()
        super().__init__(model, options, providers, **keywords)
        self._on_gpu = self.get_providers()[0] == CUDA
        self._model, self._directory = model, Path.cwd()
        self._optimized = options.graph_optimization_level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._on_gpu:
            record = {"process": os.getpid(), "options": providers[0][1], "edited": isinstance(model, bytes)}
            with Path(os.environ[SESSION_LOG]).open("a") as log:
                print(json.dumps(record | {"path": None if record["edited"] else str(model)}), file=log)

    def io_binding(self):
        return Binding(self)

    def run(self, output_names, feeds, run_options=None):
        if not self._on_gpu:
            return super().run(output_names, feeds, run_options)
        outputs = self._launch(functools.partial(super().run, output_names, feeds, run_options))
        return self.compute(feeds) if self.computes else outputs or [None] * len(self.get_outputs())

    def run_with_iobinding(self, binding, run_options=None):
        self._launch(functools.partial(super().run_with_iobinding, binding, run_options))

    def compute(self, feeds):
        """Provider options change no reference result, so each file runs once on each request."""
        content = self._model if isinstance(self._model, bytes) else (self._model, self._model.stat().st_mtime_ns)
        request = [(name, value.shape, value.tobytes()) for name, value in sorted(feeds.items())]
        key = hashlib.sha256(pickle.dumps((content, self._optimized, request))).digest()
        if key not in _OUTPUT_CACHE:
            _OUTPUT_CACHE[key] = self._reference_runner(feeds)
        return _OUTPUT_CACHE[key]

    def _launch(self, run_on_mock):
        if not self._reads_sizes_from_device:
            return run_on_mock()
        time.sleep(len(self._graph.node) * int(os.environ.get("MOCK_LAUNCH_US", "0")) / 1e6)
        return None

    @functools.cached_property
    def _graph(self):
        import onnx

        content = self._model if isinstance(self._model, bytes) else Path(self._model).read_bytes()
        graph = onnx.load_from_string(content).graph
        weights = [onnx.TensorProto(data_type=tensor.data_type) for tensor in graph.initializer]
        return onnx.GraphProto(node=graph.node, initializer=weights)

    @functools.cached_property
    def has_float16_weights(self):
        return any(tensor.data_type == tensor.FLOAT16 for tensor in self._graph.initializer)

    @functools.cached_property
    def _reads_sizes_from_device(self):
        """TorchScript computes an Expand's shape with a Where, for which the mock returns arbitrary integers."""
        selected = {name for node in self._graph.node if node.op_type == "Where" for name in node.output}
        return any(node.op_type == "Expand" and node.input[1] in selected for node in self._graph.node)

    @functools.cached_property
    def _reference_runner(self):
        import onnx

        from tests.fusions.running import runner

        if not isinstance(self._model, bytes):
            return runner(self._model, "cuda", self._optimized)
        model = onnx.load_from_string(self._model)
        onnx.load_external_data_for_model(model, str(self._directory))
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(model, file.name)
            return runner(file.name, "cuda", self._optimized)


def install():
    """Call it at the start of each process, from a `sitecustomize`."""
    time_request = Native.time_request

    def time_launches_only(native, load, request):
        Session.computes = False
        try:
            penalty = 0 if native._model(load).session.has_float16_weights else FLOAT32_PENALTY_SECONDS
            return time_request(native, load, request) + penalty
        finally:
            Session.computes = True

    ort.InferenceSession, Native.time_request = Session, time_launches_only
