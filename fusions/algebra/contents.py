"""What small tensors hold: numbers where they are constant, expressions where they are shape arithmetic."""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.algebra.dims import OPEN_END, Dim, Shape, floor_divide, minimum, nonnegative, product, shape, static
from fusions.algebra.poly import Poly
from fusions.graph.facts import Fact
from fusions.graph.nodes import (
    CONSTANT,
    INT32,
    INT64,
    RESHAPES,
    SMALL,
    attribute,
    constant,
    dtype_of,
    kind,
    made_by,
    names,
    operands,
    optional,
)

MAX_GROWTH = 4096
"""Folding makes no constant with more elements than this, unless its inputs already have as many."""

CONTENT = Fact[ir.Value, np.ndarray | None]("content")
"""An array of dimensions. Read it with `content`."""


class Unknown(Exception):
    """The answer depends on something that only a run would show."""


def content(value: ir.Value | None) -> np.ndarray | None:
    """Like `constant`, but shape arithmetic gives an array of dimensions."""
    known = constant(value)
    return known if known is not None or value is None else CONTENT.of(value)


def fixed(dims: Sequence[Dim]) -> tuple[int, ...]:
    if (numbers := static(dims)) is None:
        raise Unknown
    return numbers


def known(value: ir.Value | None) -> Shape:
    if (dims := shape(value)) is None:
        raise Unknown
    return dims


def parameter(node: ir.Node, name: str, index: int) -> list[Any] | None:
    """A list that is an attribute in older opsets and an input in newer ones. None if it is left out."""
    if (given := attribute(node, name)) is not None:
        return list(given)
    if (value := optional(node, index)) is None:
        return None
    if (known := content(value)) is None:
        raise Unknown
    return known.ravel().tolist()


def reduced_axes(node: ir.Node, rank: int) -> list[int]:
    axes = parameter(node, "axes", 1)
    if not axes:
        return [] if attribute(node, "noop_with_empty_axes") else list(range(rank))
    return sorted(axis % rank for axis in axes)


def slices(node: ir.Node, rank: int) -> dict[int, slice]:
    """A Slice's bounds on each axis that it names."""
    starts, ends = parameter(node, "starts", 1) or [], parameter(node, "ends", 2) or []
    axes, steps = parameter(node, "axes", 3) or range(len(starts)), parameter(node, "steps", 4) or [1] * len(starts)
    if any(step < 0 and isinstance(end, int) and end >= OPEN_END for end, step in zip(ends, fixed(steps), strict=True)):
        raise Unknown  # onnxruntime reads this as "to the start", and ONNX as "nothing"
    return {axis % rank: slice(*bounds) for axis, *bounds in zip(axes, starts, ends, steps, strict=True)}


def permutation(node: ir.Node) -> tuple[int, ...]:
    if (perm := attribute(node, "perm")) is not None:
        return tuple(perm)
    if (dims := shape(node.inputs[0])) is None:
        raise Unknown
    return tuple(reversed(range(len(dims))))


def take_slice(node: ir.Node, data: np.ndarray, rank: int) -> np.ndarray:
    """Apply a Slice of a tensor of that rank to an array of its last axes."""
    cuts = slices(node, rank)
    for axis, cut in cuts.items():
        # ONNX and Python clamp a start before the beginning differently when stepping backwards.
        if axis < rank - data.ndim or (cut.step < 0 and cut.start < -data.shape[axis - rank]):
            raise Unknown
    return data[tuple(cuts.get(axis, slice(None)) for axis in range(rank - data.ndim, rank))]


def _quotient(a: Dim, b: Dim) -> Dim:
    """ONNX divides integers towards zero."""
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if nonnegative(a) and nonnegative(b):  # then rounding down is the same
        return floor_divide(a, b)
    raise Unknown


def _smaller(a: Dim, b: Dim) -> Dim:
    if (found := minimum(a, b)) is None:
        raise Unknown
    return found


def _extreme(of_numbers: np.ufunc, of_dims: Callable[[Dim, Dim], Dim], *arrays: np.ndarray) -> Any:
    symbolic = any(array.dtype == object for array in arrays)
    return reduce(partial(_each, of_dims) if symbolic else of_numbers, arrays)


def _equal(a: Dim, b: Dim) -> bool:
    if isinstance(a - b, int):
        return a == b
    if nonnegative(a - b - 1) or nonnegative(b - a - 1):
        return False
    raise Unknown


def _each(function: Callable[[Dim, Dim], Any], a: np.ndarray, b: np.ndarray) -> Any:
    return np.frompyfunc(function, 2, 1)(np.asarray(a, object), np.asarray(b, object))


def _cast(node: ir.Node, data: np.ndarray) -> np.ndarray:
    if data.dtype == object and node.outputs[0].dtype not in (INT32, INT64):
        raise Unknown
    return data


_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": lambda a, b: a / b if a.dtype.kind == "f" else _each(_quotient, a, b),
    "Equal": lambda a, b: _each(_equal, a, b) if object in (a.dtype, b.dtype) else a == b,
    "Where": np.where,
    "Identity": lambda a: a,
    "Abs": np.abs,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Max": partial(_extreme, np.maximum, lambda a, b: a + b - _smaller(a, b)),
    "Min": partial(_extreme, np.minimum, _smaller),
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Pow": np.power,
    "Sqrt": np.sqrt,
    "Reciprocal": lambda a: 1 / a,
}
_WITH_NODE: dict[str, Any] = {
    "Cast": _cast,
    "CastLike": _cast,
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
    "Slice": lambda node, data, *_: take_slice(node, data, data.ndim),
    "Transpose": lambda node, data: data.transpose(permutation(node)),
    "Mod": lambda node, a, b: np.fmod(a, b) if attribute(node, "fmod") else np.mod(a, b),
    "ReduceProd": lambda node, data, *_: np.prod(data, tuple(reduced_axes(node, data.ndim))),
    "ReduceMax": lambda node, data, *_: np.max(data, tuple(reduced_axes(node, data.ndim))),
    "Expand": lambda node, data, _: np.broadcast_to(data, static(shape(node.outputs[0])) or ()),
    "ConstantOfShape": lambda node, dims: np.full(dims, fill_of(node)),
    "Range": lambda node, *bounds: np.arange(*map(operator.index, bounds)),
}
_WITH_NODE |= dict.fromkeys(RESHAPES, lambda node, data, *_: data)
_TAKES_DIMENSIONS = RESHAPES | names(
    "Add Cast Concat Div Equal Gather Identity Max Min Mul Neg ReduceProd Slice Sub Where"
)
_NATIVE_TYPES = frozenset(ir.DataType[name] for name in names("BOOL UINT8 INT8 INT32 INT64 FLOAT16 FLOAT DOUBLE"))


def fill_of(constant_of_shape: ir.Node) -> Any:
    given = attribute(constant_of_shape, "value")
    return given.numpy().item() if given is not None else 0.0


def uniform(value: ir.Value) -> float | None:
    """The one number that a tensor holds everywhere."""
    while node := made_by(value, "Expand", "Unsqueeze", "Reshape"):
        value = operands(node)[0]
    if node := made_by(value, "ConstantOfShape"):
        return float(fill_of(node))
    data = constant(value)
    return float(data.flat[0]) if data is not None and data.size and (data == data.flat[0]).all() else None


def evaluate(node: ir.Node) -> None:
    """Record what the node's output holds, where that follows from shapes and small constants."""
    name, output = kind(node), node.outputs[0]
    dims, dtype = static(shape(output)), dtype_of(output)
    if dims is None or dtype not in _NATIVE_TYPES or (count := product(dims)) > SMALL:
        return
    try:
        result = _compute(node, name, count)
        data = np.asarray(result).reshape(dims)
        if data.dtype == object and any(isinstance(item, Poly) for item in data.flat):
            CONTENT.set(output, data)
        else:
            with np.errstate(all="ignore"):
                CONSTANT.set(output, data.astype(dtype.numpy()))
    except Unknown, ArithmeticError, IndexError, TypeError, ValueError:
        return  # the node stays, and fails or not at run time as it did before


def _compute(node: ir.Node, name: str, count: int) -> Any:
    if name in ("Shape", "Size"):
        if (dims := shape(node.inputs[0])) is None:
            raise Unknown
        return np.array(product(dims) if name == "Size" else measured(node, dims), object)
    if name not in _NUMPY and name not in _WITH_NODE:
        raise Unknown
    given = [content(value) for value in node.inputs[: 1 if name == "CastLike" else None] if value is not None]
    arrays = [array for array in given if array is not None]
    if len(arrays) < len(given) or count > max(MAX_GROWTH, sum(array.size for array in arrays)):
        raise Unknown
    if name not in _TAKES_DIMENSIONS and any(array.dtype == object for array in arrays):
        raise Unknown
    with np.errstate(all="ignore"):
        return _NUMPY[name](*arrays) if name in _NUMPY else _WITH_NODE[name](node, *arrays)


def measured(shape_node: ir.Node, dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return dims[attribute(shape_node, "start", 0) : attribute(shape_node, "end")]
