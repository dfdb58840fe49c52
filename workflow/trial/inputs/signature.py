"""A model's interface: what callers rely on, and what a candidate must therefore keep."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx

from fusions.graph.files import axis_name
from fusions.precisions import FULL, PRECISIONS
from workflow.trial.edits.graph import attribute, graphs, walk

Axis = int | str | None
"""A fixed size, the name of a dynamic axis, or None for a dynamic axis with no name."""
Container = Literal["optional", "sequence", "map"]


@dataclass(frozen=True)
class Port:
    name: str
    type: str
    dtype: np.dtype | None
    """That of the elements, also in a sequence, a map or an optional. None for a type that has none."""
    axes: tuple[Axis, ...] | None
    """None where even the rank is unknown. A sequence's items, and a map's values, lie along an axis of their own."""
    containers: tuple[Container, ...] = ()
    """What the elements are wrapped in, outermost first."""
    keys: tuple[int | str, ...] = field(default=(), compare=False)
    """Those to give a map."""

    def wrap(self, array: np.ndarray) -> Any:
        """The array as onnxruntime takes this input."""
        return _wrapped(array, self.containers, self.keys)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.axes is None:
            return True
        fixed = (axis == size for axis, size in zip(self.axes, shape, strict=True) if isinstance(axis, int))
        return len(shape) == len(self.axes) and all(fixed)

    def __str__(self) -> str:
        axes = "" if self.axes is None else f"[{', '.join('?' if axis is None else str(axis) for axis in self.axes)}]"
        return f"{self.name}: {self.type}{axes}"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    outputs: tuple[Port, ...]
    metadata: dict[str, str]


def read_signature(model: onnx.ModelProto) -> Signature:
    weights = {tensor.name for tensor in model.graph.initializer}
    weights |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    ports = [_port(value, model) for value in model.graph.input]
    return Signature(
        inputs=tuple(port for port in ports if port.name not in weights),
        # Before IR version 4 every weight had to be listed as an input, and none could be overridden.
        overridable=tuple(port for port in ports if port.name in weights and model.ir_version >= 4),
        outputs=tuple(_port(value, model) for value in model.graph.output),
        metadata={entry.key: entry.value for entry in model.metadata_props},
    )


def interface_change(original: Signature, candidate: Signature) -> str | None:
    """The first change that a caller could notice."""
    named_axes = {axis for port in original.inputs for axis in port.axes or () if isinstance(axis, str)}
    for what, before, after in (
        ("inputs", original.inputs, candidate.inputs),
        ("overridable initializers", original.overridable, candidate.overridable),
        ("outputs", original.outputs, candidate.outputs),
    ):
        names_before, names_after = [port.name for port in before], [port.name for port in after]
        if names_before != names_after:
            return f"the {what} changed from {names_before!s:.300} to {names_after!s:.300}"
        for old, new in zip(before, after, strict=True):
            if old != new and not (what == "outputs" and _refines(old, new, named_axes)):
                return f"`{old}` became `{new}`"
    lost = [key for key, value in original.metadata.items() if candidate.metadata.get(key) != value]
    return f"the metadata entry `{lost[0]}` was lost or changed" if lost else None


def own_precision(model: onnx.ModelProto) -> str:
    """The coarsest precision that the model computes in."""
    every_graph = list(graphs(model.graph))
    nodes = [node for graph in every_graph for node in graph.node]
    operators = " ".join({node.op_type for node in nodes})
    types = {tensor.data_type for graph in every_graph for tensor in graph.initializer}
    types |= {value.type.tensor_type.elem_type for value in model.graph.input}
    types |= {attribute(node, "to") for node in nodes}
    found = [
        name
        for name, precision in PRECISIONS.items()
        if any(mark in operators for mark in precision.operator_marks)
        or not types.isdisjoint(map(onnx.TensorProto.DataType.Value, precision.stored_as))
    ]
    return max([FULL, *found], key=lambda name: PRECISIONS[name].tolerance)


def _refines(old: Port, new: Port, named_axes: set[str]) -> bool:
    """Exporters invent names for the output sizes that they fail to infer. Only those may change."""
    if old.type != new.type or old.axes is None or old.containers:
        return old.type == new.type
    if new.axes is None or len(old.axes) != len(new.axes):
        return False
    return all(a == b for a, b in zip(old.axes, new.axes, strict=True) if isinstance(a, int) or a in named_axes)


def _port(value: onnx.ValueInfoProto, model: onnx.ModelProto) -> Port:
    kind, containers, leading, keys = value.type, list[Container](), list[Axis](), tuple[int | str, ...]()
    while (which := kind.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        containers.append(which.removesuffix("_type"))
        if which == "map_type":
            keys = _keys(value.name, kind.map_type.key_type == onnx.TensorProto.STRING, model)
            kind, leading = kind.map_type.value_type, [*leading, len(keys)]
        else:
            kind, leading = getattr(kind, which).elem_type, leading + [None] * (which == "sequence_type")
    tensor = kind.tensor_type
    if not tensor.elem_type:
        return Port(value.name, str(which).removesuffix("_type"), None, None)
    own = [] if keys else list(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    axes = None if own is None and not leading else (*leading, *([None] if own is None else own))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    described = " of ".join([*containers, "string" if dtype.kind == "O" else dtype.name])
    return Port(value.name, described, dtype, axes, tuple(containers), keys)


def _keys(name: str, are_strings: bool, model: onnx.ModelProto) -> tuple[int | str, ...]:
    """The vocabulary of whatever reads a map, or else a few of any kind."""
    for node in (node for node in walk(model.graph) if name in node.input):
        if known := attribute(node, "string_vocabulary") or attribute(node, "int64_vocabulary"):
            return tuple(key.decode() if are_strings else key for key in known)
    return tuple(f"key {n}" if are_strings else n for n in range(4))


def _wrapped(array: np.ndarray, containers: tuple[Container, ...], keys: tuple[int | str, ...]) -> Any:
    if not containers:
        return array
    if containers[0] == "map":
        return dict(zip(keys, array.tolist(), strict=True))
    if containers[0] == "sequence":
        return [_wrapped(np.asarray(item, array.dtype), containers[1:], keys) for item in array]
    return _wrapped(array, containers[1:], keys)


def _axis(dimension: onnx.TensorShapeProto.Dimension) -> Axis:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return dimension.dim_value
    return axis_name(dimension.dim_param)
