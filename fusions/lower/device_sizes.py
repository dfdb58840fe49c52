"""Keeps index arithmetic on the GPU, so that the model can be replayed as a CUDA graph.

onnxruntime works out sizes on the host. Copying one over rules out replay, whereas Range takes its bounds on the host
and writes its result on the device. A Mod rules it out too, by copying its divisor back to check it for zero.
"""

import onnx_ir as ir

from fusions.algebra.contents import content
from fusions.algebra.dims import shape, static
from fusions.catalog import Fusion
from fusions.graph.nodes import COMPARISONS, INT32, INT64, attribute, constant, kind, made_by, operands, tensor
from fusions.lower.builder import Builder

_REACH = 32


def keep_on_device(node: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """indices (op) n, where n is a size, becomes indices (op) Range(n, n + 1). indices % n becomes Div, Mul and Sub.

    The indices are integers of any shape on the device, and n is [] or [1].
    """
    inputs = operands(node)
    if build.backend.replay_option is None:
        return None
    if inputs[0].dtype not in (INT32, INT64) or not any(map(_is_on_device, inputs)):
        return None
    moved = [_made_on_device(value, build) if _is_size(value) else value for value in inputs]
    if kind(node) == "Mod" and tensor(inputs[1]) is None:
        return {node.outputs[0]: _remainder(moved[0], moved[1], attribute(node, "fmod", 0), build)}
    return {node.outputs[0]: build.copy(node, moved)[0]} if moved != list(inputs) else None


def _is_size(value: ir.Value) -> bool:
    return constant(value) is None and content(value) is not None and shape(value) in ((), (1,))


def _is_on_device(value: ir.Value) -> bool:
    """Whether it is computed from data, or has a size that varies, as no list of sizes does."""
    found = [value]
    for current in found:
        if content(current) is not None or made_by(current, "Shape", "Size"):
            continue
        node, dims = current.producer(), shape(current)
        if node is None or (dims is not None and static(dims) is None):
            return True
        found += [x for x in node.inputs if x is not None and len(found) < _REACH]
    return False


def _made_on_device(size: ir.Value, build: Builder) -> ir.Value:
    start = build.reshape(size, ())
    return build.reshape(build.op("Range", start, build.op("Add", start, 1), 1, dims=[1]), shape(size) or ())


def _remainder(a: ir.Value, n: ir.Value, takes_sign_of_a: bool, build: Builder) -> ir.Value:
    """a - a / n * n has the sign of a. Doing that again, after adding n, gives the sign of n."""
    rest = build.op("Sub", a, build.op("Mul", build.op("Div", a, n), n))
    return rest if takes_sign_of_a else _remainder(build.op("Add", rest, n), n, True, build)


DEVICE_SIZES = Fusion(
    "Index arithmetic with a size, or a Mod that varies, stays on the GPU, so that it can be replayed. CUDA only.",
    ("Add", "Sub", "Mul", "Div", "Mod", *sorted(COMPARISONS)),
    keep_on_device,
)
