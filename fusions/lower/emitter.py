"""Adds nodes and constants to a graph, at any opset, making each distinct one only once."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import SHAPE, Dim, shape
from fusions.algebra.inference import infer
from fusions.backends import BACKENDS, Kernel, is_described, version_of
from fusions.graph.edit import constant_value, depends_on, remove_unused
from fusions.graph.facts import Fact
from fusions.graph.nodes import INT64, MS, SMALL, bodies, constant, dtype_of, kind, schema, settings, walk
from fusions.graph.weights import RowByRow, deferred
from fusions.recipe import Recipe
from fusions.report import Refusal

Operand = ir.Value | float | None
"""A number becomes a constant of the type of the node's last tensor."""

_IS_NEW = Fact[ir.Node, bool]("is new")
_ONLY_IN_ONNXRUNTIME = ("LayerNormalization", "SimplifiedLayerNormalization")


class Emitter:
    def __init__(self, model: ir.Model, recipe: Recipe) -> None:
        self.model, self.recipe = model, recipe
        self.backend = BACKENDS[recipe.provider]
        self.runtime = version_of(recipe.runtime) if recipe.runtime else None
        self._graph, self._stem = model.graph, ""
        self._scopes: dict[object, tuple[object, ...]] = {model.graph: (model.graph,)}
        """Each graph, and those around it."""
        for node in walk(model.graph):
            self._scopes.update({body: (body, *self._scopes[node.graph]) for body in bodies(node)})
        self._added: list[ir.Node] = []
        self._nodes: dict[Hashable, ir.Node] = {}
        self._constants: dict[Hashable, ir.Value] = {}

    @property
    def opset(self) -> int:
        return self.model.opset_imports[""]

    def has(self, operator: str) -> bool:
        """Whether the target has a kernel beyond the ONNX standard's."""
        return self.backend.has(operator, self.runtime)

    def require(self, operator: str) -> Kernel:
        """The kernel with its limits, or a refusal."""
        if not self.has(operator):
            when = f" in onnxruntime {self.recipe.runtime}" if self.backend.has(operator) else ""
            raise Refusal(f"{operator.removeprefix('ms::')} has no {self.recipe.provider} kernel{when}")
        return self.backend.kernels[operator]

    def begin(self, anchor: ir.Node, purpose: str) -> None:
        """Start a rewrite. New names derive from the anchor's, so they do not depend on other rewrites."""
        assert isinstance(anchor.graph, ir.Graph)
        self._graph, self._stem, self._added = anchor.graph, f"{anchor.outputs[0].name}/{purpose}", []

    def check(self, replacements: Mapping[ir.Value, ir.Value]) -> None:
        """Refuse a rewrite that would not leave a valid graph. One that could never be valid is its fusion's fault."""
        for old, new in replacements.items():
            _check_pair(old, new)
        here = self._scopes[self._graph]
        read = [value for node in self._added for value in node.inputs if value is not None]
        if any(value.graph not in (None, *here) for value in read) or any(
            self._graph not in self._scopes.get(old.graph, ()) for old in replacements
        ):
            raise Refusal("it lies partly inside a subgraph and partly outside")
        for old, new in replacements.items():
            if (node := new.producer()) is not None and len(node.outputs) > 1 and depends_on(node.inputs, old):
                raise Refusal("one of the kernel's inputs is computed from one of its outputs")

    def end(self) -> None:
        """Drop whatever the rewrite made and did not use."""
        remove_unused(self._added)

    def op(self, operator: str, *inputs: Operand, dims: Sequence[Dim] | None = None, **attributes: Any) -> ir.Value:
        """Add a node with one output. `dims` gives its shape where inference has no rule for it."""
        result = self.node(operator, inputs, attributes)[0]
        if (folded := constant(result)) is not None:
            return self.constant(folded, dtype_of(result))
        if dims is not None:
            SHAPE.set(result, tuple(dims))
        return result

    def node(
        self, operator: str, inputs: Sequence[Operand], attributes: dict[str, Any], outputs: int = 1
    ) -> Sequence[ir.Value]:
        """Add a node. An attribute that this opset takes as an input, such as `axes`, becomes one."""
        if is_described(operator):  # a plug-in answers for any other that it emits
            self.require(operator)
        domain, _, op_type = operator.rpartition("::")
        like = [given for given in inputs if isinstance(given, ir.Value)][-1]
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x, dtype_of(like)) for x in inputs]
        while values[-1] is None:  # onnxruntime can crash on a trailing empty input
            values.pop()
        attributes = {name: given for name, given in attributes.items() if given is not None}
        if domain:
            domain = MS if domain == "ms" else domain
        elif (definition := schema(op_type, self.opset)) is not None:
            for index, formal in enumerate(definition.inputs):
                if formal.name in attributes:
                    values += [None] * (index - len(values)) + [self.constant(attributes.pop(formal.name), INT64)]
            if len(values) > definition.max_input:
                raise Refusal(f"{op_type} takes fewer inputs in opset {self.opset}")
            for value, formal in zip(values, definition.inputs, strict=False):
                if value is None or not isinstance(value.type, ir.TensorType):
                    continue
                if value.dtype and f"tensor({value.dtype.name.lower()})" not in formal.types:
                    raise Refusal(f"{op_type} does not take {value.dtype.name.lower()} in opset {self.opset}")
        elif op_type not in _ONLY_IN_ONNXRUNTIME:
            raise Refusal(f"opset {self.opset} has no {op_type}")
        key = (self._graph, operator, *values, repr(attributes), outputs)
        if (made := self._nodes.get(key)) is None or made.graph is None or list(made.inputs) != values:
            name = f"{self._stem}{len(self._added)}"
            results = [ir.Value(name=f"{name}.{index}" if index else name) for index in range(outputs)]
            made = ir.node(op_type, values, attributes, domain=domain, outputs=results, name=name, graph=self._graph)
            self._nodes[key] = made
            _IS_NEW.set(made, True)
            self._added.append(made)
            infer(made, self.model.opset_imports)
            for result in results:
                result.type = result.type or next(value.type for value in values if value is not None)
        return made.outputs

    def measure(self, value: ir.Value) -> ir.Value:
        """Its shape as the run finds it: a node of its own, of which inference knows nothing."""
        result = ir.Value(name=f"{value.name}/shape", type=ir.TensorType(INT64))
        key = (self._graph, "measure", value)
        if (made := self._nodes.get(key)) is None or made.graph is None or made.inputs[0] is not value:
            made = self._nodes[key] = ir.node("Shape", [value], outputs=[result], graph=self._graph)
            SHAPE.set(result, (len(known(value)),))
            self._added.append(made)
        return made.outputs[0]

    def forget_nodes(self) -> None:
        """Share no later node with those made so far, whose inputs are about to change."""
        self._nodes.clear()

    def has_made(self, node: ir.Node) -> bool:
        return _IS_NEW.is_set(node)

    def copy(self, node: ir.Node, inputs: Sequence[Operand], **changes: Any) -> Sequence[ir.Value]:
        """Add a node like another, on other inputs."""
        results = self.node(kind(node), inputs, settings(node) | changes, len(node.outputs))
        for old, new in zip(node.outputs, results, strict=True):
            new.name = new.name if old.name else ""
        return results

    def constant(self, data: Any, dtype: ir.DataType) -> ir.Value:
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype.numpy(), order="C")
        key = (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = constant_value(f"{self._stem}.constant", ir.Tensor(array, dtype))
        return self._constants[key]

    def weight(
        self, compute: Callable[[], np.ndarray], dtype: ir.DataType, dims: Sequence[int], key: Hashable = None
    ) -> ir.Value:
        """A constant that, if it is large, is computed only as it is saved. Equal keys share one."""
        return self.lazy(deferred(compute, dtype, dims), key)

    def derive(
        self,
        function: Callable[..., np.ndarray],
        sources: Sequence[ir.Value],
        dims: Sequence[int],
        key: Hashable = None,
    ) -> ir.Value:
        """Like `weight`, for a function of constants that works on any run of their rows. It needs little memory."""
        data = RowByRow(
            function, [x.const_value for x in sources if x.const_value is not None], dtype_of(sources[0]), dims
        )
        return self.lazy(data, key)

    def lazy(self, data: ir.TensorProtocol, key: Hashable) -> ir.Value:
        if data.size <= SMALL:
            return self.constant(data.numpy(), data.dtype)
        made = constant_value(f"{self._stem}.weight", data)
        return made if key is None else self._constants.setdefault(key, made)


def _check_pair(old: ir.Value, new: ir.Value) -> None:
    if not (isinstance(old, ir.Value) and isinstance(new, ir.Value)):
        raise TypeError(f"a value must replace a value, but a {type(new).__name__} replaces a {type(old).__name__}")
    if new.graph is None and new.const_value is None:
        raise ValueError(f"nothing in the graph makes the replacement for {old.name!r}")
    maker = new.producer()
    type_is_guessed = maker is not None and maker.domain
    if old.dtype and new.dtype and old.dtype != new.dtype and not type_is_guessed:
        raise TypeError(f"{old.name!r} is {old.dtype.name.lower()}, and its replacement {new.dtype.name.lower()}")
    before, after = shape(old), shape(new)
    if before is not None and after is not None and not _may_be_equal(before, after):
        raise ValueError(f"{old.name!r} has the shape {list(before)}, and its replacement {list(after)}")


def _may_be_equal(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    fixed = [(a, b) for a, b in zip(first, second, strict=False) if isinstance(a, int) and isinstance(b, int)]
    return len(first) == len(second) and all(a == b for a, b in fixed)
