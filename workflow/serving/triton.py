"""The layout of a Triton model repository, with each model's `config.pbtxt`."""

import hashlib
import posixpath
import re

from workflow.records.manifest import Entry
from workflow.records.verdict import Port, Verdict
from workflow.serving.bundle import Bundle, Generated, Layout, Piece
from workflow.spec.errors import WorkflowError

LONGEST_NAME = 200
TYPES = {"float": "FP32", "double": "FP64", "float16": "FP16", "bfloat16": "BF16", "bool": "BOOL", "string": "STRING"}
TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}".upper() for sign in ("", "u") for bits in (8, 16, 32, 64)}


def triton(entry: Entry) -> Bundle:
    name = model_name(entry.model)
    source_graph, *source_weights = entry.files
    folder = posixpath.dirname(source_graph.path)
    # With external weights, Triton wants `model.onnx` to be a folder that holds them and the graph.
    home = f"{name}/1/model.onnx"
    graph = f"{home}/model.onnx" if source_weights else home
    weights = {f"{home}/{file.path.removeprefix(f'{folder}/')}": file for file in source_weights}
    root = posixpath.commonpath([posixpath.dirname(file.path) for file in entry.all_files])
    side_files = {f"{name}/side_files/{file.path.removeprefix(f'{root}/')}": file for file in entry.side_files}
    config = Generated(config_text(name, entry.verdict).encode(), editable=True)
    pieces: dict[str, Piece] = {graph: source_graph, **weights, **side_files, f"{name}/config.pbtxt": config}
    return Bundle(graph, tuple(weights), pieces)


def model_name(model: str) -> str:
    """`zoo/bert/model.onnx` is `zoo--bert--model`. A name depends on its id alone, so it never moves to another."""
    name = re.sub(r"[^\w.-]", "_", model.removesuffix(".onnx").replace("/", "--"), flags=re.ASCII)
    name = name.lstrip(".")[:LONGEST_NAME]
    if name.replace("--", "/") + ".onnx" == model:
        return name
    return f"{name}-{hashlib.sha256(model.encode()).hexdigest()[:8]}"


def config_text(name: str, verdict: Verdict) -> str:
    # Triton's names for its accelerators are onnxruntime's for the providers.
    accelerator = verdict.run.provider.removesuffix("ExecutionProvider").lower() if verdict.run else "cpu"
    on_gpu = accelerator != "cpu"
    lines = [
        f"name: {_quoted(name)}",
        'backend: "onnxruntime"',
        "# Nothing in a graph proves that its rows are independent, so batching is yours to turn on.",
        "max_batch_size: 0",
        *(f"input {{ {_port(port)} }}" for port in verdict.takes),
        *(f"output {{ {_port(port)} }}" for port in verdict.gives),
        f"instance_group {{ count: 1 kind: {'KIND_GPU' if on_gpu else 'KIND_CPU'} }}",
    ]
    options = verdict.run.provider_options if verdict.run else {}
    # Replaying a CUDA graph needs buffers at fixed addresses, which Triton does not promise.
    parameters = [
        f"  parameters {{ key: {_quoted(key)} value: {_quoted(value)} }}"
        for key, value in options.items()
        if key != "enable_cuda_graph"
    ]
    if on_gpu and parameters:
        lines += [
            f"optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: {_quoted(accelerator)}",
            *parameters,
            "}}}",
        ]
    return "\n".join(lines) + "\n"


def _port(port: Port) -> str:
    element = port.type.removeprefix("tensor(").removesuffix(")")
    if element not in TYPES:
        raise WorkflowError(f"Triton has no type for '{port.name}', which is a {port.type}")
    # Triton takes a scalar as one element.
    dims = [length if isinstance(length, int) else -1 for length in port.shape] or [1]
    return f"name: {_quoted(port.name)} data_type: TYPE_{TYPES[element]} dims: {dims}"


def _quoted(text: str) -> str:
    """A string of protobuf's text format, in which any byte can be written in octal."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda byte: b"\\%03o" % byte[0][0], text.encode())
    return f'"{escaped.decode()}"'


TRITON = Layout("triton", triton, folders_are_models=True)
