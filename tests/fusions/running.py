"""Runs models on onnxruntime and compares a build with its source. Without a GPU, CUDA's own kernels get stand-ins."""

import os
import tempfile
import warnings
from functools import cache, partial
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fusions
from tests import mock_cuda
from tests.fusions import bfloat16, stand_ins
from tests.fusions import provider as cuda
from tests.fusions.graphs import Graph, all_nodes, free_names
from tests.fusions.provider import CPU, CUDA

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort

ort.set_default_logger_severity(4)

FP32_TOLERANCE = 1e-4
"""Of an element's size plus its tensor's. The two forms of GELU differ by more."""
FP16_TOLERANCE = 2e-2
_STATUSES = ort.capi.onnxruntime_pybind11_state
RUN_ERRORS = _STATUSES.Fail, _STATUSES.InvalidArgument, _STATUSES.RuntimeException
FAULTS = AssertionError, *RUN_ERRORS


def session(model, optimized=False, provider=CPU):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"} if provider == CUDA else {}
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=[(provider, settings)], enable_fallback=0)


@cache
def has_cuda():
    """A machine that has the driver must also load the provider, or its results would pass for a GPU's."""
    if not Path("/dev/nvidiactl").exists() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    ort.preload_dlls()
    g = Graph()
    loaded = session(g.model(g.Relu(g.input(1))), provider=CUDA).get_providers()[0]
    assert loaded == CUDA, "CUDA did not load: install the `cuda` extra, or set CUDA_VISIBLE_DEVICES to nothing"
    return True


def runner(path, provider="cpu", optimized=False):
    """A function from a feed to the outputs."""
    on_gpu = provider == "cuda" and has_cuda()
    if provider == "cuda" and not on_gpu:
        return _emulation(path, optimized)
    loaded = session(path, optimized, CUDA if on_gpu else CPU)
    assert loaded.get_providers()[0] == (CUDA if on_gpu else CPU)
    return lambda feed: loaded.run(None, feed)


def _emulation(path, optimized):
    model = onnx.load(path)
    for attribute in (attribute for node in all_nodes(model.graph) for attribute in node.attribute):
        if attribute.name == "accuracy_level":  # only the CPU kernel quantizes its input, which also drops a NaN
            attribute.i = 0
    if bfloat16.is_used(model):
        path = model = bfloat16.in_float32(model)
    if not optimized:
        _round_after_each_node(model.graph)
    if not _needs_stand_ins(model.graph.node):
        return partial(session(model, optimized).run, None)
    try:
        session(path)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented as error:  # raised once types and shapes are checked
        if not any(f"{node.op_type}(" in str(error) for node in all_nodes(model.graph) if stand_ins.find(node)):
            raise
    return _Pieces(model, optimized).run


def _round_after_each_node(graph):
    """A GPU stores each fp16 result. The CPU provider passes float32 on, unless two fp16 operators lie between."""
    nodes = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                _round_after_each_node(attribute.g)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name and "Sequence" not in node.op_type:
                steps = node.output[index], _, _ = f"{name}:exact", f"{name}:rounded", name
                nodes += [helper.make_node("Identity", [a], [b]) for a, b in pairwise(steps)]
    parts = graph.name, graph.input, graph.output, graph.initializer
    graph.CopyFrom(helper.make_graph(nodes, *parts, value_info=graph.value_info))


def _needs_stand_ins(nodes):
    return any(map(stand_ins.find, all_nodes(onnx.GraphProto(node=nodes))))


class _Pieces:
    """Gives onnxruntime each stretch of nodes between those that need a stand-in."""

    def __init__(self, model, optimized):
        self.model, self.optimized, self.sessions, self.constants = model, optimized, {}, {}

    def run(self, feed):
        return self._graph(self.model.graph, {}, feed)

    def _graph(self, graph, outer, feed):
        constants = {tensor.name: tensor for tensor in graph.initializer}
        self.constants |= {name: constants[name] for name in constants.keys() - {value.name for value in graph.input}}
        values = outer | {name: numpy_helper.to_array(tensor) for name, tensor in constants.items()} | feed
        for special, run in groupby(graph.node, lambda node: _needs_stand_ins([node])):
            for nodes in ([node] for node in run) if special else [list(run)]:
                values |= self._special(nodes[0], values) if special else self._ordinary(nodes, graph, values)
        return [values[output.name] for output in graph.output]

    def _ordinary(self, nodes, graph, values):
        read = free_names(nodes)
        feed = {name: values[name] for name in read if name not in self.constants}
        made = tuple(name for node in nodes for name in node.output if name)
        # onnx's inference needs to know how long a list of sizes is.
        shapes = {name: x.shape if (x.ndim, x.dtype) == (1, np.int64) else (None,) * x.ndim for name, x in feed.items()}
        key = (made, *shapes.values())
        if key not in self.sessions:
            needed = {*free_names(n for n in graph.node if n.output[0] not in made), *(x.name for x in graph.output)}
            types = {name: helper.np_dtype_to_tensor_dtype(data.dtype) for name, data in feed.items()}
            inputs = [helper.make_tensor_value_info(name, types[name], shapes[name]) for name in feed]
            outputs = [onnx.ValueInfoProto(name=name) for name in made if name in needed]
            constants = [self.constants[name] for name in read if name not in feed]
            piece = helper.make_graph(nodes, "piece", inputs, outputs, constants)
            model = helper.make_model(piece, opset_imports=self.model.opset_import, ir_version=self.model.ir_version)
            self.sessions[key] = session(model, self.optimized), [output.name for output in outputs]
        loaded, names = self.sessions[key]
        return dict(zip(names, loaded.run(names, feed), strict=True))

    def _special(self, node, values):
        inputs = [values.get(name) for name in node.input]
        attributes = {given.name: helper.get_attribute_value(given) for given in node.attribute}
        if node.op_type == "If":
            results = self._graph(attributes["then_branch" if inputs[0] else "else_branch"], values, {})
        elif node.op_type == "Loop":
            results = self._loop(attributes["body"], values, *inputs)
        else:
            results = [np.asarray(y, inputs[0].dtype, order="C") for y in stand_ins.find(node)(*inputs, **attributes)]
        return dict(zip(node.output, results, strict=False))

    def _loop(self, body, values, count, _condition, *carried):
        scanned = []
        for step in range(count):
            feed = zip((value.name for value in body.input), (np.array(step), np.array(True), *carried), strict=True)
            results = self._graph(body, values, dict(feed))[1:]
            carried = results[: len(carried)]
            scanned.append(results[len(carried) :])
        return [*carried, *map(np.stack, zip(*scanned, strict=True))]


def assert_close(got, wanted, tolerance, where="", compared=True):
    """Element by element, so that one wrong token shows. Where the source gives NaN, it defines no result."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), f"{where}: {got.dtype}{got.shape}, {wanted.shape}"
    if wanted.dtype.kind != "f":
        return np.testing.assert_array_equal(got, wanted, where)
    compared = ~np.isnan(wanted) & compared
    got, wanted = got[compared].astype(np.float64), wanted[compared].astype(np.float64)
    ordinary = wanted[np.abs(wanted) < 1e4]  # a mask's fill would hide any error beside it
    size = np.sqrt(np.mean(ordinary**2)) if ordinary.size else 0
    np.testing.assert_allclose(got, wanted, tolerance, tolerance * size, err_msg=where)


def assert_runs_on_cuda(source, result, feeds):
    if has_cuda():
        found = cuda.failures(source, result, feeds, ["of this GPU"])
    elif mock_cuda.obstacle() and not os.environ.get("CI"):
        return  # the tests of test_cuda.py say why
    else:
        found = cuda.on_the_mock(cuda.failures, source, result, feeds, mock_cuda.ARCHITECTURES)
    assert not found, f"{len(found)} runs fail, as {found[0]}"


def interface(model):
    constants = {tensor.name for tensor in model.graph.initializer if model.ir_version < 4}  # listed, but no inputs
    inputs = [(value.name, value.type) for value in model.graph.input if value.name not in constants]
    outputs = [(value.name, value.type) for value in model.graph.output]
    return inputs, outputs, {entry.key: entry.value for entry in model.metadata_props}


def check(model, feeds, recipe=None, *, tolerances=None, compared=None, faults=0):
    """Build the model, require the same interface and results, and return the report.

    `tolerances` has a floor for each feed, and `compared` the elements of the first output that matter in each.
    """
    recipe = recipe or fusions.Recipe()
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "source.onnx"), Path(folder, "result.onnx")
        onnx.save(model, source)
        reference = runner(source)
        wanted = [reference(feed) for feed in feeds]
        report = fusions.build(source, result, recipe)
        assert len(report.faults) == faults, "".join(fault.traceback for fault in report.faults)
        assert interface(onnx.load(result, load_external_data=False)) == interface(model)
        halved = recipe.precision == "fp16" or any(x.dtype == np.float16 for x in (*wanted[0], *feeds[0].values()))

        def compare(run, level):
            for trial, feed in enumerate(feeds):
                tolerance = max(FP16_TOLERANCE if halved else FP32_TOLERANCE, tolerances[trial] if tolerances else 0)
                for index, pair in enumerate(zip(run(feed), wanted[trial], strict=True)):
                    where = f"output {index} of trial {trial}, optimization {level}"
                    assert_close(*pair, tolerance, where, compared[trial] if compared and index == 0 else True)

        if recipe.provider == "cuda":
            assert_runs_on_cuda(source, result, feeds)
        compare(runner(result, recipe.provider), "off")
        try:
            compare(runner(result, recipe.provider, optimized=True), "on")
        except FAULTS as fault:
            try:
                compare(runner(source, recipe.provider, optimized=True), "on")
            except FAULTS:
                warnings.warn("onnxruntime's own optimizations get the source wrong too", stacklevel=2)
                return report
            raise fault
    return report


def check_graph(g, *outputs, **recipe):
    return check(g.model(*outputs), g.feeds(), fusions.Recipe(**recipe))
