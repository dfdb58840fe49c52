"""Writes a random program: shape arithmetic, data-dependent sizes, subgraphs, casts and fusable blocks."""

from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from onnx import numpy_helper

from tests.fusions.graphs import Tensor, describe
from tests.fusions.spellings.activations import erf_gelu, swish
from tests.fusions.spellings.norms import any_norm

END = 2**63 - 1
WIDTH = 8
NAMES = ("batch", "length", "memory")


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    dims: tuple
    """Numbers, and labels. Axes with one label are equal as long as the inputs' namesakes are."""
    exact: bool = False
    """No precision may round it, so a decision can rest on it."""
    large: bool = False
    """It holds whole numbers that fp16 cannot."""

    @property
    def rank(self):
        return len(self.dims)

    def with_axis(self, tensor, axis, *dims):
        return replace(self, tensor=tensor, dims=(*self.dims[:axis], *dims, *self.dims[axis + 1 :]))


def eighths(rng, shape, trial):
    """Exact in fp16. In one trial none is positive, so that nothing is detected."""
    numbers = rng.integers(-16, 17, shape) / 8
    return -np.abs(numbers) if trial == 3 else numbers


class Program:
    """Each step takes a value and one of its axes, and gives a new value, or None if it does not apply."""

    def __init__(self, g):
        self.g, self.values, self._labels, self._depth = g, [], count(), 0

    def label(self):
        return f"size {next(self._labels)}"

    def add_input(self):
        g = self.g
        dims = (*g.random.choices([*NAMES, "batch", 1, 2], k=g.pick(1, 1, 2, 2, 3)), g.pick(WIDTH, WIDTH, WIDTH, 4))
        dims = dims[:-1] if g.maybe(0.15) else dims
        self.values.append(Value(g.input(*dims, make=eighths), dims, exact=True))

    def grow(self, steps):
        g = self.g
        for _ in range(steps):
            x = g.pick(*self.values[-2:]) if g.maybe(0.7) else g.pick(*self.values)
            y = g.pick(*STEPS)(self, x, g.random.randrange(x.rank))
            if y is not None and 0 < y.rank < 6:
                self.values.append(y)

    def any_size(self):
        """A size of any value, as a tensor of one element, and its label."""
        other = self.g.pick(*self.values)
        axis = self.g.random.randrange(other.rank)
        return self.g.measure(other.tensor, axis), other.dims[axis]

    def arithmetic(self):
        """A sum on sizes, which may come out negative."""
        g, (size, _) = self.g, self.any_size()
        for _ in range(g.pick(0, 1, 1, 2)):
            operator = g.pick("Add", "Sub", "Sub", "Mul", "Div", "Mod", *["Min", "Max"] * (g.opset >= 12))
            other = self.any_size()[0] if g.maybe() else g.constant([g.pick(1, 2, 3)])
            # The process dies if an integer is divided by zero.
            size = g.op(operator, size, g.Abs(other) + 1 if operator in ("Div", "Mod") else other)
        return g.spell(
            *[lambda: size] * 4,
            lambda: size.to(np.int32).to(np.int64),
            lambda: g.op(g.pick("Floor", "Ceil"), size.to(np.float32) * 0.5).to(np.int64),
            lambda: g.Where(g.op(g.pick("Equal", "Greater"), size, self.any_size()[0]), size, size - 1),
        )

    # Shape arithmetic

    def transpose(self, x, axis):
        perm = self.g.random.sample(range(x.rank), x.rank)
        return replace(x, tensor=x.tensor.permute(*perm), dims=tuple(x.dims[index] for index in perm))

    def slice(self, x, axis):
        g = self.g
        bounds = g.spell(
            lambda: g.pick((0, END, 2), (-1, -END, -1), (0, 2), (-2, END), (1, END), (0, -1), (0, END)),
            lambda: (0, self.arithmetic()),
            lambda: (self.arithmetic(), END),
            lambda: (-self.any_size()[0], self.arithmetic()),
        )
        return x.with_axis(x.tensor.cut(axis, *bounds), axis, self.label())

    def merge_axes(self, x, axis):
        g, tensor = self.g, x.tensor
        if axis == x.rank - 1:
            return replace(x, tensor=g.Flatten(tensor, axis=axis), dims=(self.label(), x.dims[-1]))
        sizes = [dim if isinstance(dim, int) else g.measure(tensor, index) for index, dim in enumerate(x.dims)]
        merged = sizes[axis] * sizes[axis + 1]
        target = g.shape(*sizes[:axis], g.pick(merged, merged, -1), *sizes[axis + 2 :])
        options = {"allowzero": 1} if g.opset >= 14 and g.maybe(0.3) else {}
        dims = (*x.dims[:axis], merged if isinstance(merged, int) else self.label(), *x.dims[axis + 2 :])
        return replace(x, tensor=g.Reshape(tensor, target, **options), dims=dims)

    def reshape(self, x, axis):
        g, order = self.g, self.g.random.sample(range(x.rank), x.rank)
        if x.dims[axis] == 1 and x.rank > 1:
            return x.with_axis(g.Squeeze(x.tensor, axes=[axis]), axis)
        if x.dims[axis:] == (WIDTH,) and g.maybe():
            return x.with_axis(g.Reshape(x.tensor, [*[0] * axis, 2, g.pick(4, -1)]), axis, 2, 4)
        if g.maybe():
            return x.with_axis(x.tensor.unsqueeze(axis), axis, 1, x.dims[axis])
        shuffled = g.Reshape(x.tensor, g.Gather(g.Shape(x.tensor), order))
        return replace(x, tensor=shuffled, dims=tuple(x.dims[index] for index in order))

    def stretch(self, x, axis):
        g, (size, dim) = self.g, self.any_size()
        target = g.shape(*[1] * axis, size, *[1] * (x.rank - axis - 1))
        if x.dims[axis] in (1, dim):
            return x.with_axis(g.Expand(x.tensor, target), axis, dim)
        if g.maybe():
            wider = g.Expand(x.tensor.unsqueeze(axis), g.shape(size, *[1] * (x.rank - axis)))
            return x.with_axis(wider, axis, dim, x.dims[axis])
        pads = g.shape(*[0] * (x.rank + axis), size, *[0] * (x.rank - axis - 1))
        longer = g.spell(lambda: g.Tile(x.tensor, target), lambda: g.Pad(x.tensor, pads))
        return x.with_axis(longer, axis, self.label())

    def from_sizes(self, x, axis):
        g, (size, dim) = self.g, self.any_size()
        if g.maybe():
            ones = g.ConstantOfShape(g.shape(size, WIDTH), value=numpy_helper.from_array(np.ones(1, np.float32)))
            return Value(ones, (dim, WIDTH), exact=True)
        end, dim = (size, dim) if g.maybe() else (self.arithmetic(), self.label())
        places = g.Range(g.constant(0), g.Squeeze(end, axes=[0]) if g.maybe(0.8) else end, g.constant(1))
        return Value(g.Mod(places, 3).to(np.float32).unsqueeze(1), (dim, 1), exact=True)

    def join(self, x, axis):
        def fits(other):
            return other.rank == x.rank and other.with_axis(None, axis).dims == x.with_axis(None, axis).dims

        other = self.g.pick(*filter(fits, self.values))
        joined = self.g.Concat(x.tensor, other.tensor, axis=axis - self.g.pick(0, x.rank))
        dims = x.with_axis(None, axis, self.label()).dims
        return Value(joined, dims, x.exact and other.exact, x.large or other.large)

    def combine(self, x, axis):
        def fits(other):
            pairs = zip(x.dims[::-1], other.dims[::-1], strict=False)
            return other.rank <= x.rank and all(b in (a, 1) for a, b in pairs)

        g, other = self.g, self.g.pick(*filter(fits, self.values))
        if x.large or other.large:
            return Value(g.Max(x.tensor, other.tensor), x.dims, x.exact and other.exact, large=True)
        y = g.spell(
            lambda: g.total(x.tensor, other.tensor) * 0.5,
            lambda: g.product(g.Tanh(other.tensor), x.tensor),
            lambda: g.Expand(other.tensor, g.Shape(x.tensor)),
            other.exact and (lambda: g.Where(g.Greater(other.tensor, 0.0), x.tensor, 0.5)),
        )
        return Value(y, x.dims)

    def reduce(self, x, axis):
        g, keep = self.g, x.rank == 1 or self.g.maybe()
        if x.large:
            return None
        total = g.ReduceSum(x.tensor, axes=[axis], keepdims=int(keep))
        size = g.measure(x.tensor, axis) + (g.Abs(self.arithmetic()) + 1 if g.maybe() else 1)
        return replace(x.with_axis(total / size.to(np.float32), axis, *[1] * keep), exact=False)

    def split(self, x, axis):
        g, size = self.g, self.g.measure(x.tensor, axis)
        if g.opset < 13:
            return None
        first = g.pick(size / 2, g.Min(size, self.any_size()[0]))
        parts = g.Split(x.tensor, g.Concat(first, size - first, axis=0), axis=axis, outputs=2)
        return x.with_axis(g.pick(*parts), axis, self.label())

    def window(self, x, axis):
        g = self.g
        if x.rank not in (3, 4) or x.large:
            return None
        sides = x.rank - 2
        options = {"kernel_shape": [g.pick(1, 2, 3)] * sides, "strides": [g.pick(1, 2, 3)] * sides}
        padded = options | g.pick(
            {}, {"auto_pad": "SAME_UPPER"}, {"pads": [options["kernel_shape"][0] // 2] * 2 * sides}
        )
        channels = x.dims[1]
        y = g.spell(
            lambda: g.MaxPool(x.tensor, **padded),
            lambda: g.AveragePool(x.tensor, ceil_mode=1, **options),
            lambda: g.Resize(x.tensor, np.zeros(0), g.constant([1, 1, *[g.pick(0.5, 1.5, 2.0)] * sides], np.float32)),
            isinstance(channels, int)
            and (
                lambda: g.Conv(x.tensor, g.weight(channels, channels, *options["kernel_shape"], spread=0.1), **padded)
            ),
        )
        return Value(y, (*x.dims[:2], *(self.label() for _ in range(sides))))

    def pairwise(self, x, axis):
        """Each row against each of another value's, as in a retrieval model."""
        g = self.g
        others = [y for y in self.values if y.rank == 2 and y.dims[-1] == x.dims[-1] and not y.large]
        if x.large or not others or not isinstance(x.dims[-1], int):
            return None
        other = g.pick(*others)
        scores = (x.tensor @ other.tensor.permute(1, 0)) * (0.25 / x.dims[-1])
        scores = g.spell(
            lambda: scores, lambda: g.Softmax(scores, axis=-1), g.opset >= 14 and (lambda: g.Trilu(scores))
        )
        return Value(scores, (*x.dims[:-1], other.dims[0]))

    # Sizes that depend on data

    def select(self, x, axis):
        g = self.g
        judges = [(y, y.dims.index(x.dims[axis])) for y in self.values if y.exact and x.dims[axis] in y.dims]
        if not judges:
            return None
        judge, along = g.pick(*judges)
        others = [index for index in range(judge.rank) if index != along]
        score = g.ReduceSum(judge.tensor, axes=others, keepdims=0) if others else judge.tensor
        keep = g.Greater(score, 0.0)
        chosen = g.spell(
            lambda: g.Compress(x.tensor, keep, axis=axis),
            lambda: g.Gather(x.tensor, g.Squeeze(_whole(g.NonZero(keep)), axes=[0]), axis=axis),
            lambda: x.tensor.cut(axis, 0, g.ReduceSum(keep.to(np.int64), axes=[0])),
        )
        return x.with_axis(chosen, axis, self.label())

    def top(self, x, axis):
        g, size = self.g, self.g.measure(x.tensor, axis)
        best, _ = g.TopK(x.tensor, g.pick(size, size / 2), axis=axis, outputs=2)
        return x.with_axis(best, axis, self.label())

    # Casts, and whole numbers in floats

    def cast(self, x, axis):
        types = [np.float64, *[np.int32, np.int64] * x.exact, *[bool, np.float16, np.int8] * (x.exact and not x.large)]
        return replace(x, tensor=x.tensor.to(self.g.pick(*types)).to(np.float32))

    def whole_numbers(self, x, axis):
        """Indices, counts or offsets, beside the data or added to it."""
        g, size = self.g, self.g.measure(x.tensor, axis)
        if x.large:
            return None
        places = g.Range(g.constant(0), g.Squeeze(size, axes=[0]), g.constant(1))
        places = places.unsqueeze(*range(1, x.rank - axis)) if axis < x.rank - 1 else places
        numbers = g.spell(
            lambda: (g.Mod(places, 8) * 1001 + 2049).to(np.float32),
            lambda: (g.Mod(places, 8) + 1).to(np.float32) * 7681.0,
            lambda: (g.Mod(size, 8) + 70001).to(np.float32),
            lambda: g.Gather(g.constant([4099.0, 8399.0, 30001.0]), g.Mod(places, 3)),
            lambda: g.constant(4097.0),
        )
        if g.maybe():
            return Value(g.total(x.tensor, numbers), x.dims, x.exact, large=True)
        beside = g.Concat(x.tensor, g.Expand(numbers, g.Shape(x.tensor)), axis=axis)
        return replace(x.with_axis(beside, axis, self.label()), large=True)

    # Fusable blocks

    def block(self, x, axis):
        g, width = self.g, x.dims[-1]
        if x.large or not isinstance(width, int):
            return None
        y = g.spell(*[lambda: g.linear(x.tensor, width, WIDTH)] * 3, lambda: self._gemm(x))
        same = [other for other in self.values if other.dims == (*x.dims[:-1], WIDTH) and not other.large]
        y = g.total(y, g.pick(*same).tensor) if same and g.maybe() else y
        y = g.spell(
            lambda: y,
            lambda: y * 0.5,
            lambda: erf_gelu(g, y),
            lambda: swish(g, y),
            lambda: any_norm(g, y + g.constant(np.linspace(-3, 3, WIDTH)), g.maybe(), WIDTH),
            lambda: (powers := g.Exp(y)) / g.ReduceSum(powers, axes=[-1]),
        )
        return Value(y, (*x.dims[:-1], WIDTH))

    def _gemm(self, x):
        g, width = self.g, x.dims[-1]
        flat = g.Gemm(g.Reshape(x.tensor, [-1, width]), g.matrix(width, WIDTH), g.weight(WIDTH))
        return g.Reshape(flat, g.shape(g.Shape(x.tensor).cut(0, 0, -1), WIDTH))

    def attend(self, x, axis):
        g = self.g
        fitting = [y for y in self.values if y.rank == 3 and y.dims[::2] == (x.dims[0], WIDTH) and not y.large]
        if x not in fitting:
            return None
        memory = g.pick(*fitting)

        def heads(source, *perm):
            return g.Reshape(g.linear(source.tensor, WIDTH, WIDTH), [0, 0, 2, 4]).permute(*perm)

        weights = g.Softmax(heads(x, 0, 2, 1, 3) @ heads(memory, 0, 2, 3, 1) * 0.125, axis=3)
        context = (weights @ heads(memory, 0, 2, 1, 3)).permute(0, 2, 1, 3)
        return Value(g.Reshape(context, [0, 0, WIDTH]), x.dims)

    # Subgraphs

    def _inside(self, x):
        """The last value of a few steps that only a subgraph sees, with x's rank."""
        outside, self.values, self._depth = self.values, [*self.values, x], self._depth + 1
        self.grow(self.g.pick(1, 2, 3))
        last = [y for y in self.values if y.rank == x.rank][-1]
        self.values, self._depth = outside, self._depth - 1
        return last

    def branch(self, x, axis):
        g, results = self.g, []
        if self._depth > 1:
            return None

        def write():
            results.append(self._inside(x))
            return [results[-1].tensor]

        condition = g.op(g.pick("Equal", "Greater"), self.any_size()[0], g.pick(self.any_size()[0], 0, 1, 2))
        y = g.If(condition, then_branch=g.body(write), else_branch=g.body(write))
        y.dtype, (first, second) = g.dtype, results
        dims = tuple(a if a == b else self.label() for a, b in zip(first.dims, second.dims, strict=True))
        return Value(y, dims, first.exact and second.exact, first.large or second.large)

    def loop(self, x, axis):
        """The carried value may change its length on each pass, and there may be no pass."""
        g, start = self.g, x.with_axis(x.tensor, axis, self.label())
        if self._depth:
            return None

        def write(step, going, carried):
            inner = replace(start, tensor=carried, exact=False)
            y = g.spell(
                lambda: carried.cut(axis, 1),
                lambda: g.Concat(carried, x.tensor, axis=axis),
                lambda: g.Concat(carried, x.tensor.cut(axis, 0, step.unsqueeze(0)), axis=axis),
                inner.dims[-1] == WIDTH and not x.large and (lambda: g.Tanh(self.block(inner, axis).tensor)),
            )
            return [going, y]

        body = g.body(write, step=(np.int64, []), going=(bool, []), carried=(np.float32, None))
        body.output[0].CopyFrom(describe(g.tensors[body.output[0].name], []))
        y = g.Loop(g.Squeeze(g.Mod(self.any_size()[0], 3), axes=[0]), g.constant(True), x.tensor, body=body)
        y.dtype = g.dtype
        return replace(start, tensor=y, exact=False)

    def scan(self, x, axis):
        g, results = self.g, []
        if self._depth or x.rank < 2 or g.recipe.provider != "cpu":  # the stand-in for a GPU has no Scan
            return None

        def write(row):
            results.append(self._inside(x.with_axis(row, 0)))
            return [results[0].tensor]

        y = g.Scan(x.tensor, body=g.body(write, row=(np.float32, None)), num_scan_inputs=1)
        return replace(results[0], tensor=y, dims=(x.dims[0], *results[0].dims))

    def through_a_sequence(self, x, axis):
        g = self.g
        if x.dims[axis] not in (4, WIDTH):
            return None
        pieces = g.SplitToSequence(x.tensor, g.constant(3), axis=axis)
        return x.with_axis(g.SequenceAt(pieces, g.constant(g.pick(0, 1, -1))), axis, self.label())


def _whole(tensor):
    tensor.dtype = np.dtype(np.int64)
    return tensor


_OFTEN = "slice merge_axes reshape stretch combine select block block block attend attend"
_SOMETIMES = (
    "transpose from_sizes join reduce split window pairwise top cast whole_numbers branch loop scan through_a_sequence"
)
STEPS = [getattr(Program, name) for name in f"{_OFTEN} {_OFTEN} {_SOMETIMES}".split()]
