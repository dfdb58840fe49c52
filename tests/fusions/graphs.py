"""Writes small ONNX models: `g.Tanh(x * 0.5)` adds two nodes, at any opset."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

MS = "com.microsoft"
SIZES = [
    {"batch": 2, "length": 5, "past": 3, "memory": 7, "height": 4, "width": 6},
    {"batch": 3, "length": 8, "past": 0, "memory": 8, "height": 4, "width": 4},
    {"batch": 1, "length": 1, "past": 4, "memory": 1, "height": 2, "width": 2},
    {"batch": 2, "length": 7, "past": 1, "memory": 3, "height": 6, "width": 4},
    {"batch": 4, "length": 4, "past": 4, "memory": 4, "height": 2, "width": 4},
]
SIZES = [sizes | {"total": sizes["past"] + sizes["length"]} for sizes in SIZES]
"""The named sizes in each trial. Some are equal, or 1, so that mixing two up can go unnoticed by the kernels."""
PADDINGS = ["right", "left", "right", "holes", "empty"]
SPREADS = [1, 2, 1, 0.1, 1]

_INDICES = {"Gather": 1, "GatherElements": 1, "GatherND": 1, "Reshape": 1, "Expand": 1, "Tile": 1, "Trilu": 1}
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "truediv": "Div", "matmul": "MatMul", "pow": "Pow"}


class Tensor:
    __array_ufunc__ = None

    def __init__(self, graph, name, dtype):
        self.graph, self.name, self.dtype = graph, name, np.dtype(dtype)

    def __neg__(self):
        return self.graph.Neg(self)

    def to(self, dtype):
        return self.graph.Cast(self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def permute(self, *perm):
        return self.graph.Transpose(self, perm=[int(axis) for axis in perm])

    def unsqueeze(self, *axes):
        return self.graph.Unsqueeze(self, axes=list(axes))

    def cut(self, axis, start, stop=2**63 - 1, step=1):
        bounds = (x if isinstance(x, Tensor) else np.array([x]) for x in (start, stop, axis, step))
        return self.graph.Slice(self, *bounds)


for _method, _operator in _ARITHMETIC.items():
    setattr(Tensor, f"__{_method}__", lambda a, b, operator=_operator: a.graph.op(operator, a, b))
    setattr(Tensor, f"__r{_method}__", lambda b, a, operator=_operator: b.graph.op(operator, a, b))


class Graph:
    def __init__(self, opset=17, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.rng = opset, np.dtype(dtype), np.random.default_rng(seed)
        self.nodes, self.initializers, self.inputs, self.functions = [], [], [], []
        self.tensors, self.makers = {}, {}
        self.sizes = list(SIZES)

    def __getattr__(self, operator):
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.op(operator, *inputs, **attributes)

    def tensor(self, stem, dtype):
        name = stem if stem not in self.tensors else f"{stem}_{len(self.tensors)}"
        return self.tensors.setdefault(name, Tensor(self, name, dtype))

    def input(self, *dims, name="x", dtype=None, make=None):
        """`make(rng, shape, trial)` gives its data; the default is normal numbers."""
        made = self.tensor(name, dtype or self.dtype)
        element = helper.np_dtype_to_tensor_dtype(made.dtype)
        self.inputs.append(helper.make_tensor_value_info(made.name, element, dims))
        self.makers[made.name] = dims, make or (lambda rng, shape, trial: rng.normal(0.3, 1, shape) * SPREADS[trial])
        return made

    def constant(self, data, dtype=None):
        with np.errstate(over="ignore"):
            array = np.asarray(data, dtype or (self.dtype if np.asarray(data).dtype.kind == "f" else None))
        made = self.tensor("constant", array.dtype)
        self.initializers.append(numpy_helper.from_array(array, made.name))
        return made

    def weight(self, *dims, mean=0.0, spread=0.5, dtype=None):
        return self.constant(self.rng.normal(mean, spread, dims), dtype)

    def matrix(self, rows, columns):
        return self.weight(rows, columns, spread=rows**-0.5)

    def op(self, operator, *inputs, outputs=None, domain="", **attributes):
        """Numbers and arrays become constants. Attributes that the opset takes as inputs become inputs."""
        given = [x for x in inputs[operator == "Where" : _INDICES.get(operator)] if isinstance(x, Tensor)]
        dtype = given[0].dtype if given else self.dtype
        inputs = [self._operand(x, np.int64 if _INDICES.get(operator) == i else dtype) for i, x in enumerate(inputs)]
        if not domain and onnx.defs.has(operator, self.opset):
            for index, formal in enumerate(onnx.defs.get_schema(operator, self.opset).inputs):
                if formal.name in attributes:
                    inputs += [None] * (index - len(inputs)) + [self.constant(attributes.pop(formal.name), np.int64)]
        dtype = _result_type(operator, attributes) or (dtype if given else inputs[operator == "Where"].dtype)
        results = [self.tensor(operator.lower(), dtype) for _ in range(outputs or 1)]
        names = [[x.name if x else "" for x in group] for group in (inputs, results)]
        self.nodes.append(helper.make_node(operator, *names, domain=domain, **attributes))
        return results if outputs else results[0]

    def _operand(self, x, dtype):
        if x is None or isinstance(x, Tensor):
            return x
        return self.constant(x, None if isinstance(x, np.ndarray) and x.dtype.kind != "f" else dtype)

    def body(self, write, **inputs):
        """A subgraph of the nodes that `write` adds. Each input is given as (type, shape)."""
        outer, self.nodes = self.nodes, []
        formal = [self.tensor(name, dtype) for name, (dtype, _) in inputs.items()]
        results = [self.Identity(result) for result in write(*formal)]
        nodes, self.nodes = self.nodes, outer
        described = [describe(x, shape) for x, (_, shape) in zip(formal, inputs.values(), strict=True)]
        return helper.make_graph(nodes, "body", described, [describe(x) for x in results])

    def branch(self, then, otherwise):
        """An If that takes each way in some trial."""
        condition = self.input(name="condition", dtype=bool, make=lambda rng, shape, trial: trial != 1)
        first, second = self.body(then), self.body(otherwise)
        results = self.If(condition, then_branch=first, else_branch=second, outputs=len(first.output))
        for result, output in zip(results, first.output, strict=True):
            result.dtype = self.tensors[output.name].dtype
        return results

    def model(self, *outputs):
        declared = {value.name: value for value in self.inputs}
        outputs = [declared.get(output.name, describe(output)) for output in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, outputs, self.initializers)
        domains = {"": self.opset, MS: 1} | {function.domain: 1 for function in self.functions}
        opsets = [helper.make_opsetid(*pair) for pair in domains.items()]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=self.functions)

    def feeds(self):
        rng, feeds = np.random.default_rng(0), [{} for _ in self.sizes]
        for trial, sizes in enumerate(self.sizes):
            for name, (dims, make) in self.makers.items():
                data = make(rng, [sizes.get(dim, dim) for dim in dims], trial)
                feeds[trial][name] = np.array(data, self.tensors[name].dtype, order="C")
        return feeds


def describe(tensor, shape=None):
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(tensor.dtype), shape)


def _result_type(operator, attributes):
    if operator == "Cast":
        return helper.tensor_dtype_to_np_dtype(attributes["to"])
    if operator == "ConstantOfShape":
        return helper.tensor_dtype_to_np_dtype(attributes["value"].data_type)
    if operator.startswith(("Equal", "Less", "Greater", "Is")):
        return np.bool_
    return np.int64 if operator in ("Shape", "Size", "ArgMax") else None


def padding_mask(padding, shape):
    """Ones at the real tokens. The first row is full, and the others get shorter."""
    rows, length = shape
    real = np.arange(length) < np.maximum(length - 2 * np.arange(rows), 1)[:, None]
    if padding == "holes":
        real[-1] = np.arange(length) % 3 != 1
    real[-1] &= padding != "empty"
    return real[:, ::-1] if padding == "left" else real


def padded(rng, shape, trial):
    return padding_mask(PADDINGS[trial], shape)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from all_nodes(attribute.g)


def free_names(nodes):
    """What the nodes, and their subgraphs, read from outside."""
    read, made = {}, {""}
    for node in nodes:
        read |= dict.fromkeys(name for name in node.input if name not in made)
        for body in (attribute.g for attribute in node.attribute if attribute.type == attribute.GRAPH):
            own = made | {value.name for value in (*body.input, *body.initializer)}
            read |= dict.fromkeys(name for name in free_names(body.node) if name not in own)
        made.update(node.output)
    return list(read)
