"""Reads a model file without reading its weights, and refuses files that are not usable models."""

import math
import mmap
import os
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from fusions.report import ModelError

MAX_FILE_BYTES = 2**31 - 1  # protobuf's own limit
MAX_NODES = 1_000_000
MAX_NESTING = 24
LARGE_FIELD_BYTES = 16 * 1024

# The protobuf fields that lead from a model to its tensors, by number.
_LEADS_TO = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_RAW_DATA = 9
# Element sizes of float32, int32, int64, float16 and float64. onnxruntime checks the rarer types.
_BYTES = Counter({1: 4, 6: 4, 7: 8, 10: 2, 11: 8})
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def read_skeleton(path: Path) -> onnx.ModelProto:
    """The model, with each large inline tensor turned into a reference to its place in the same file.

    Parsing the whole file would hold every weight in memory twice.
    """
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
    except OSError as error:
        raise ModelError(f"{path.name} cannot be read: {error.strerror}") from error
    if size == 0:
        raise ModelError(f"{path.name} is empty")
    if size > MAX_FILE_BYTES:
        raise ModelError(f"{path.name} is over 2 GiB, the limit of an ONNX file: save its weights as external data")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _refuse_pointer(path.name, data[:64])
        try:
            model = onnx.ModelProto.FromString(_without_weights(data, 0, size, "model", path.name))
        except (DecodeError, LookupError, RecursionError) as error:
            raise ModelError(f"{path.name} is not an ONNX model, or is truncated") from error
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise ModelError(f"{path.name} is not an ONNX model, or is truncated: it lacks a graph or its opsets")
    return model


def weight_files(path: Path) -> list[str]:
    """The other files that a model names, relative to its folder. They need not exist yet."""
    return external_locations(read_skeleton(path), path.name)


def with_weights_as_inputs(path: Path) -> bytes:
    """A model that `build` wrote, with each large weight made an input. Loading that reads none of them."""
    model = read_skeleton(path)
    graph, inputs = model.graph, {value.name for value in model.graph.input}
    large = [tensor for tensor in graph.initializer if tensor.data_location == tensor.EXTERNAL]
    small = [tensor for tensor in graph.initializer if tensor.data_location != tensor.EXTERNAL]
    for tensor in large:
        if tensor.name not in inputs:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    graph.ClearField("initializer")
    graph.initializer.extend(small)
    return model.SerializeToString()


def external_locations(model: onnx.ModelProto, own_name: str) -> list[str]:
    """Check the model against the limits, and list the files that its tensors point to."""
    tensors, count = list(model.graph.initializer), 0
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in _walk(nodes, depth=0):
            count += 1
            if count > MAX_NODES:
                raise ModelError(f"the model has over {MAX_NODES:,} nodes, which is the limit")
            for attribute in node.attribute:
                if attribute.type == attribute.TENSOR:
                    tensors.append(attribute.t)
                elif attribute.type == attribute.GRAPH:
                    tensors.extend(attribute.g.initializer)
    for tensor in tensors:
        if tensor.HasField("raw_data") and len(tensor.raw_data) < math.prod(tensor.dims) * _BYTES[tensor.data_type]:
            raise ModelError(f"the weight {tensor.name!r} has fewer bytes than its shape needs")
    external = (tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL)
    locations = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    for location in locations - {own_name}:
        parsed = PureWindowsPath(location)  # splits on both kinds of slash
        if not parsed.parts or parsed.anchor or ".." in parsed.parts:
            raise ModelError(f"the weight location {location!r} points outside the model's folder")
    return sorted({os.path.normpath(location) for location in locations} - {own_name})


def get_file_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if `path` does not exist. Unlike `Path.exists`, this raises on any other error."""
    try:
        return path.stat().st_mode
    except FileNotFoundError, NotADirectoryError:
        return 0


def resolve_path(path: Path) -> Path:
    """Follow the links in `path`, which may be missing. Unlike `Path.resolve`, this raises on an I/O error."""
    return Path(os.path.realpath(path, strict=os.path.ALLOW_MISSING))


def weight_path(folder: Path, location: str) -> Path:
    path = folder / location
    if not stat.S_ISREG(get_file_mode(path)):
        raise ModelError(f"the weight file {location!r} is missing")
    with path.open("rb") as file:
        _refuse_pointer(location, file.read(64))
    return path


def _refuse_pointer(name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{name} is a Git LFS pointer, not the file itself: fetch it with `git lfs pull`")


def _walk(nodes: Sequence[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
    if depth > MAX_NESTING:
        raise ModelError(f"the model nests subgraphs over {MAX_NESTING} deep, which is the limit")
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from _walk(attribute.g.node, depth + 1)


def _without_weights(data: mmap.mmap, start: int, end: int, message: str, location: str) -> bytes:
    """Copy one protobuf message, looking inside only those fields that are large enough to hold a weight."""
    kept, position, copied_to, reference = [], start, start, b""
    while position < end:
        field_start = position
        tag, after_tag = _read_varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type != _SIZED:
            position = _read_varint(data, after_tag)[1] if wire_type == _VARINT else after_tag + _FIXED_BYTES[wire_type]
            continue
        size, body = _read_varint(data, after_tag)
        position = body + size
        if number == 0 or position > end:
            raise DecodeError("a field runs past the end of its message")
        if size < LARGE_FIELD_BYTES:
            continue
        if message == "tensor" and number == _RAW_DATA:
            kept.append(data[copied_to:field_start])
            copied_to, reference = position, _reference(location, body, size)
        elif inner := _LEADS_TO[message].get(number):
            slim = _without_weights(data, body, position, inner, location)
            kept += [data[copied_to:after_tag], _varint(len(slim)), slim]
            copied_to = position
    return b"".join([*kept, data[copied_to:end], reference])


def _reference(location: str, offset: int, length: int) -> bytes:
    entries = {"location": location, "offset": offset, "length": length}
    pairs = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
    return onnx.TensorProto(external_data=pairs, data_location=onnx.TensorProto.EXTERNAL).SerializeToString()


def _read_varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        number, position = number | (byte & 127) << shift, position + 1
        if byte < 128:
            return number, position
    raise DecodeError("a number has over 64 bits")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def axis_name(text: str | None) -> str | None:
    """The name that a model gives an axis, unless that is one of the ways in which exporters say "unknown"."""
    return None if text in ("", "?", "None", "-1", "*") else text
