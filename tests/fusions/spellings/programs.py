"""Random programs, for the passes that meet every node: inference, clean-up, layout and fp16."""

import numpy as np

from tests.fusions.drafts import cuda_only

END = 2**63 - 1


class Program:
    """Beside each tensor it keeps a stand-in array for each trial, from which NumPy gives the shapes."""

    def __init__(self, g):
        self.g, self.known = g, {}
        for _ in range(2):
            dims = g.random.choices(["batch", "length", 1, 2, 4, 4], k=g.pick(2, 3, 3, 4))
            self.known[g.input(*dims)] = [np.empty([sizes.get(dim, dim) for dim in dims]) for sizes in g.sizes]

    def step(self):
        g = self.g
        x = g.pick(*list(self.known)[-3:])
        rank = self.known[x][0].ndim
        axis = g.random.randrange(rank)
        moves = [self.transpose] * 4 + [self.combine] * 4 + [self.slice, self.regroup] * 2
        y, effect, *others = g.pick(*moves, self.grow, self.reduce, self.with_weights)(x, axis, rank)
        arrays = [effect(*each) for each in zip(*(self.known[t] for t in (x, *others)), strict=True)]
        if all(0 < array.size < 5000 and 0 < array.ndim < 6 for array in arrays):
            self.known[y] = arrays

    def _fixed_size(self, x, axis):
        sizes = {array.shape[axis] for array in self.known[x]}
        return sizes.pop() if len(sizes) == 1 else None

    def transpose(self, x, axis, rank):
        perm = self.g.pick(self.g.random.sample(range(rank), rank), [*range(rank - 2), *range(rank)[:-3:-1]])
        return x.permute(*perm), lambda a: a.transpose(perm)

    def combine(self, x, axis, rank):
        def fits(other):
            pairs = zip(self.known[x], self.known[other], strict=True)
            return all(
                m == n or 1 in (m, n) for a, b in pairs for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)
            )

        g, other = self.g, self.g.pick(*filter(fits, self.known))
        y = g.spell(
            lambda: (x + other) * 0.5,
            lambda: g.Tanh(other) * x,
            lambda: g.Max(x, other),
            lambda: g.Tanh(other) - x * 0.5 + 1.0,
        )
        return y, lambda a, b: np.empty(np.broadcast_shapes(a.shape, b.shape)), other

    def slice(self, x, axis, rank):
        g = self.g
        start, stop, step = g.pick(
            (0, END, 1), (0, END, 2), (-1, -END, -1), (0, 2, 1), (-2, END, 1), (1, END, 1), (0, 1, 1)
        )
        if (start == 1 and not self._fixed_size(x, axis)) or self._fixed_size(x, axis) == 1:
            start = 0
        if g.maybe(0.3):
            half = (g.measure(x, axis) + 1) / 2
            return x.cut(axis, 0, half), lambda a: np.array_split(a, 2, axis)[0]
        return x.cut(axis, start, stop, step), lambda a: a[(slice(None),) * axis + (slice(start, stop, step),)]

    def regroup(self, x, axis, rank):
        g = self.g
        if g.maybe(0.3):
            return x.unsqueeze(axis), lambda a: np.expand_dims(a, axis)
        if g.maybe(0.3):
            return g.Flatten(x, axis=axis), lambda a: a.reshape(int(np.prod(a.shape[:axis])), -1)
        if g.maybe():
            return g.Reshape(x, [0] * axis + [-1]), lambda a: a.reshape(*a.shape[:axis], -1)
        order = g.random.sample(range(rank), rank)
        return g.Reshape(x, g.Gather(g.Shape(x), order)), lambda a: a.reshape([a.shape[i] for i in order])

    def grow(self, x, axis, rank):
        g, times = self.g, 1 + np.eye(rank, dtype=np.int64)[axis]
        if g.maybe(0.3):
            return g.Pad(x, np.concatenate([times - 1, times * 0])), lambda a: np.pad(a, [(n - 1, 0) for n in times])
        y = g.spell(lambda: g.Tile(x, times), lambda: g.Concat(x, -x, axis=axis - g.pick(0, rank)))
        return y, lambda a: np.tile(a, times)

    def reduce(self, x, axis, rank):
        keep = rank == 1 or self.g.maybe()
        if self.g.maybe(0.3) and not keep:
            return self.g.Gather(x, self.g.pick(0, -1), axis=axis), lambda a: a.take(0, axis)
        return self.g.ReduceMax(x, axes=[axis], keepdims=int(keep)), lambda a: np.empty(
            np.zeros(a.shape).sum(axis, keepdims=keep).shape
        )

    def with_weights(self, x, axis, rank):
        g, width = self.g, self._fixed_size(x, -1)
        if width and width < 100 and g.maybe():
            return g.linear(x, width, 4) * 0.5, lambda a: np.empty((*a.shape[:-1], 4))
        return x * g.weight(self._fixed_size(x, axis) or 1, *[1] * (rank - axis - 1), mean=1, spread=0.2), lambda a: a


def random_program(g):
    program = Program(g)
    for _ in range(g.unless(g.pick(6, 12), 24)):
        program.step()
    last = list(program.known)[-3:]
    return [*(g.Sigmoid(y) for y in last), *(g.Shape(y) for y in g.random.choices(list(program.known), k=2))]


@cuda_only
def device_sizes(g):
    g.input("batch", "length")
    places = g.Range(1, g.count("length") + 1, 1)
    size = g.unless(g.pick(g.size, g.count), lambda name: g.shape(name).unsqueeze(0), lambda _: g.constant(3))("batch")
    g.expect(device_sizes=int(not g.static))
    return g.op(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Less", "Equal"), *g.random.sample([places, size], 2))


FAMILIES = [random_program, random_program, device_sizes]
