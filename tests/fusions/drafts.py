"""Draws a random model around one pattern: its spelling, opset, sizes, scope and recipe all follow from a seed."""

import random
from dataclasses import replace
from functools import reduce

import numpy as np
import onnx
from onnx import helper

import fusions
from tests.fusions.graphs import MS, Graph, Tensor, describe, free_names

KINDS = ("respelling", "near_miss", "disturbed")
"""A respelling must fuse. A near miss differs from one in a single detail. A disturbed one has had inner values
made outputs, a subgraph's edge put through it, or its sizes' names taken away. All must stay right."""


def general_recipes(provider, precision):
    """Without those that differ only for one pattern, whose own family asks for them."""
    return [recipe for recipe in fusions.recipes(provider, precision) if recipe.variant != "group_query"]


class Draft(Graph):
    def __init__(self, seed, cuda_only=False, flaw=None):
        self.random, self._flaw, self.flaw_sites = random.Random(seed), flaw, 0
        provider = "cuda" if self.maybe() or cuda_only else "cpu"
        precision = self.pick("fp32", "fp32", "fp16") if provider == "cpu" else self.pick("fp32", "fp16")
        self.recipe = self.pick(*general_recipes(provider, precision))
        dtype = np.float16 if precision == "fp32" and self.maybe(0.15) else np.float32
        super().__init__(self.random.randint(11, 23), dtype, self.random.getrandbits(32))
        self.static = self.maybe(0.3)
        if self.static:
            self.sizes = [self.pick(self.sizes[0], self.sizes[4])] * len(self.sizes)
        self.in_subgraph = self.maybe(0.25)
        self.fused, self.gone, self.also = {}, set(), []
        self.measures_anywhere, self.masking = True, None
        self.tolerances = self.compared = None

    def pick(self, *choices):
        return self.random.choice(choices)

    def maybe(self, chance=0.5):
        return self.random.random() < chance

    def spell(self, *ways):
        return self.pick(*filter(None, ways))()

    def flawed(self):
        """True at one of the places that ask, if this is a near miss."""
        self.flaw_sites += 1
        return self.flaw_sites == self._flaw

    def unless(self, right, *wrong):
        return self.pick(*wrong) if self.flawed() else right

    def expect(self, gone="", **counts):
        self.fused |= counts
        self.gone |= set(gone.split())

    def maybe_read(self, tensor):
        """Sometimes give an inner value a reader outside the pattern, which may keep the nodes before it."""
        if self.maybe(0.15) and self.compared is None:
            self.also.append(self.Abs(tensor) if self.maybe() else tensor)
        return tensor

    def promise_right_padding(self):
        self.recipe = replace(self.recipe, padding="right")

    @property
    def on_cuda(self):
        return self.recipe.provider == "cuda"

    def input(self, *dims, **options):
        return super().input(*(self.sizes[0].get(dim, dim) if self.static else dim for dim in dims), **options)

    def constant(self, data, dtype=None):
        made = super().constant(data, dtype)
        if self.maybe(0.3):
            self.nodes.append(helper.make_node("Constant", [], [made.name], value=self.initializers.pop()))
        return made

    def product(self, *factors):
        return self._fold(lambda a, b: a * b, factors)

    def total(self, *addends):
        return self._fold(lambda a, b: a + b, addends)

    def _fold(self, combine, parts):
        """In any order, starting from a tensor."""
        first, *others = sorted(self.random.sample(parts, len(parts)), key=lambda x: not isinstance(x, Tensor))
        self.random.shuffle(others)
        return reduce(lambda a, b: combine(*self.random.sample([a, b], 2)), others, first)

    def scaled(self, x, factor):
        return self.product(x, factor) if self.maybe() else x / (1 / factor)

    def square(self, x):
        return x * x if self.maybe() else x**2

    def measure(self, x, axis):
        """A size, as a tensor of one element."""
        return self.spell(
            lambda: self.Gather(self.Shape(x), axis).unsqueeze(0),
            lambda: self.Shape(x).cut(0, axis, axis + 1),
            self.opset >= 15 and (lambda: self.Shape(x, start=axis, end=axis + 1)),
        )

    def size(self, name, anywhere=True):
        """A named size, measured on an input that has it."""
        if self.static:
            return self.constant([self.sizes[0][name]])
        holders = [(x, dims.index(name)) for x, (dims, _) in self.makers.items() if name in dims]
        if not holders:
            return self.size("past", anywhere) + self.size("length", anywhere)
        holder, axis = self.pick(*holders) if anywhere and self.measures_anywhere else holders[0]
        return self.measure(self.tensors[holder], axis)

    def count(self, name):
        return self.Squeeze(self.size(name), axes=[0])

    def shape(self, *dims):
        if self.static and not any(isinstance(dim, Tensor) for dim in dims):
            return self.constant([self.sizes[0].get(dim, dim) for dim in dims])
        # Beside a -1, nothing would show that a size from any other input agrees with the first.
        sizes = (self.size(dim, anywhere=-1 not in dims) if isinstance(dim, str) else dim for dim in dims)
        parts = [np.array([size]) if isinstance(size, int) else size for size in sizes]
        return self.Concat(*parts, axis=0)

    def reshape(self, x, *dims):
        dims = list(dims)
        if self.maybe():
            dims[self.random.randrange(len(dims))] = -1
        return self.Reshape(x, self.shape(*dims))

    def linear(self, x, rows, columns, bias=None):
        y = x @ self.matrix(rows, columns)
        return self.total(y, self.weight(columns)) if (self.maybe() if bias is None else bias) else y


def blank(family, kind, seed, flaw=None):
    """The draft with its recipe, before the family has written into it."""
    return Draft(f"{family.__name__} {kind} {seed}", getattr(family, "cuda_only", False), flaw)


def draw(family, kind, seed):
    """The draft, which holds what to expect, and its model."""
    g = blank(family, kind, seed)
    outputs = family(g)
    if kind == "near_miss":
        g = blank(family, kind, seed, flaw=g.random.randint(1, g.flaw_sites))
        outputs = family(g)
    outputs = list(dict.fromkeys([*(outputs if isinstance(outputs, list) else [outputs]), *g.also]))
    disturbance = g.pick("outputs", "outputs", "edge", "names") if kind == "disturbed" else None
    if disturbance == "outputs" and g.compared is None:
        inner = [g.tensors[name] for node in g.nodes for name in node.output if node.op_type != "Constant"]
        outputs = list(dict.fromkeys(outputs + g.random.choices(inner, k=2)))
    if g.maybe(0.15):
        _into_function(g, outputs)
    if disturbance == "edge" or g.in_subgraph:
        start = g.random.randrange(len(g.nodes)) if disturbance == "edge" else 0
        outputs = g.pick(_into_if, _into_loop)(g, outputs, start)
    model = g.model(*outputs)
    if disturbance == "names":
        for index, dim in enumerate(dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
            if dim.dim_param:
                dim.dim_param = g.pick("", f"unknown{index}")
    return g, onnx.shape_inference.infer_shapes(model) if g.maybe() else model


def cuda_only(family):
    family.cuda_only = True
    return family


def _into_function(g, outputs):
    start = g.random.randrange(len(g.nodes))
    stop = g.random.randint(start + 1, len(g.nodes))
    inner, needed = g.nodes[start:stop], {*free_names(g.nodes[stop:]), *(x.name for x in outputs)}
    inputs, results = free_names(inner), [name for node in inner for name in node.output if name in needed]
    if results:
        opsets = [helper.make_opsetid("", g.opset), helper.make_opsetid(MS, 1)]
        g.functions.append(helper.make_function("local", "Part", inputs, results, inner, opsets))
        g.nodes[start:stop] = [helper.make_node("Part", inputs, results, domain="local")]


def _take_nodes(g, start):
    taken, g.nodes = g.nodes[start:], g.nodes[:start]
    return lambda results: g.nodes.extend(taken) or results


def _into_if(g, outputs, start):
    """Both branches get the same nodes, with the same names."""
    put_back = _take_nodes(g, start)
    return g.branch(lambda: put_back(outputs), lambda: put_back(outputs))


def _into_loop(g, outputs, start):
    put_back = _take_nodes(g, start)
    body = g.body(lambda step, going: put_back([going, *outputs]), step=(np.int64, []), going=(bool, []))
    body.output[0].CopyFrom(describe(g.tensors[body.output[0].name], []))
    results = g.Loop(g.constant(2), g.constant(True), body=body, outputs=len(outputs))
    for result, output in zip(results, outputs, strict=True):
        result.dtype = output.dtype
    return results
