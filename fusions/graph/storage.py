"""Loads and saves models, holding only the weights that are being written in memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from pathlib import Path

import onnx
import onnx_ir as ir

from fusions.graph.facts import Fact
from fusions.graph.files import external_locations, read_skeleton, resolve_path, weight_path
from fusions.graph.nodes import graphs, walk
from fusions.graph.weights import Stored, blocks
from fusions.report import ModelError

SINGLE_FILE_BYTES = 8 * 1024 * 1024
INLINE_TENSOR_BYTES = 4096  # onnxruntime's shape inference cannot read external tensors
ALIGNMENT = 4096
WRITERS = 2  # one converts while the other writes; each may hold a weight

SOURCE_FILES = Fact[ir.Model, set[Path]]("source files")
"""The model's own file, and those that its weights lie in."""
_MAP_TYPES = Fact[ir.Model, dict[str, bytes]]("map types")


def load(path: Path) -> ir.Model:
    proto = read_skeleton(path)
    external_locations(proto, path.name)
    if proto.graph.sparse_initializer:
        raise ModelError("the model has sparse initializers, which are not supported: save them as dense tensors")
    map_types = _take_map_types(proto.graph)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        raise ModelError(f"{path.name} is not a valid ONNX model: {_root_cause(error)}") from error

    _MAP_TYPES.set(model, map_types)
    files = SOURCE_FILES.setdefault(model, {resolve_path(path)})

    @cache
    def locate(location: str) -> Path:
        found = weight_path(path.absolute().parent, location)
        # A hub's cache links the model and its weights into one other folder.
        if not any(
            resolve_path(found).is_relative_to(home) for home in (resolve_path(path.parent), resolve_path(path).parent)
        ):
            raise ModelError(f"the weight file {location!r} is a link that points outside the model's folder")
        files.add(resolve_path(found))
        return found

    for value in _initializers(model):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = Stored(locate(str(tensor.location)), tensor)
    for scope in _scopes(model):
        for node in walk(scope):
            for name, attribute in list(node.attributes.items()):
                if isinstance(tensor := attribute.value, ir.ExternalTensor):
                    node.attributes[name] = ir.AttrTensor(name, Stored(locate(str(tensor.location)), tensor))
    return model


def save(model: ir.Model, path: Path) -> list[str]:
    """Write the model, and a weight file beside it unless it is small. Return the names of the files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    large = [
        (value, tensor)
        for value in _initializers(model)
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes > INLINE_TENSOR_BYTES
    ]
    names = [path.name]
    if sum(tensor.nbytes for _, tensor in large) > SINGLE_FILE_BYTES:
        names.append(location := f"{path.name}.data")
        spans = (tensor.nbytes + -tensor.nbytes % ALIGNMENT for _, tensor in large)
        offsets = list(accumulate(spans, initial=0))[:-1]
        path.with_name(location).write_bytes(b"")
        with ThreadPoolExecutor(WRITERS) as pool:
            list(pool.map(partial(_write, path.with_name(location)), (tensor for _, tensor in large), offsets))
        for (value, tensor), offset in zip(large, offsets, strict=True):
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor(
                location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=str(value.name)
            )
    proto = ir.serde.serialize_model(model)
    for port in (*proto.graph.input, *proto.graph.output):
        if port.name in (map_types := _MAP_TYPES.of(model) or {}):
            port.type.ParseFromString(map_types[port.name])
    path.write_bytes(proto.SerializeToString(deterministic=True))
    return names


def _take_map_types(graph: onnx.GraphProto) -> dict[str, bytes]:
    """onnx-ir cannot read a map type, which is what scikit-learn's classifiers return. `save` puts them back."""
    taken = {}
    for port in (*graph.input, *graph.output, *graph.value_info):
        if port.type.HasField("map_type") or port.type.sequence_type.elem_type.HasField("map_type"):
            taken[port.name] = port.type.SerializeToString()
            port.ClearField("type")
    return taken


def _write(path: Path, tensor: ir.TensorProtocol, offset: int) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.writelines(block.data for block in blocks(tensor))


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for scope in _scopes(model):
        for graph in graphs(scope):
            yield from graph.initializers.values()


def _scopes(model: ir.Model) -> list[ir.Graph]:
    return [model.graph, *(function.graph for function in model.functions.values())]


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__cause__) if error.__cause__ else error
