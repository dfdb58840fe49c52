"""Matrix products, and what comes after them."""

from tests.fusions.drafts import cuda_only

WIDTH = 8


def _gemm(g, x, columns):
    transposed = g.maybe()
    matrix = g.weight(*(WIDTH, columns)[:: -1 if transposed else 1])
    bias = [g.weight(*g.unless(g.pick((columns,), (1, columns)), (1,), ()))] if g.maybe(0.8) else []
    return g.Gemm(x, matrix, *bias, transB=int(transposed), **g.unless({}, {"alpha": 0.5}, {"beta": 2.0}))


def gemm(g):
    x, columns = g.input("batch", "length", WIDTH), g.pick(WIDTH, 12)
    y = _gemm(g, g.Reshape(x, [-1, WIDTH]) if g.maybe() else g.Flatten(x, axis=2), columns)
    g.expect("Gemm", gemm=1)
    dims = g.unless(("batch", "length", columns), ("length", "batch", columns), ("batch", "length", 2, columns // 2))
    return g.Relu(g.reshape(y, *dims) if g.static else g.Reshape(y, g.shape(*dims)))  # a -1 could be any size


def fold_scale(g):
    x = g.input("batch", WIDTH)
    y = g.spell(lambda: g.linear(x, WIDTH, WIDTH), lambda: _gemm(g, x, WIDTH))
    scale = g.weight(*g.unless(g.pick((), (WIDTH,), (1, WIDTH)), (1, 1, WIDTH), (3, 1, 1)), mean=2, spread=0.2)
    g.expect("Mul Div", fold_scale=1)
    if g.flawed():
        return g.spell(lambda: scale / (y * 0.1 + 5.0), lambda: [y * scale, y], lambda: scale - y)
    return g.product(y, scale) if g.maybe() else y / scale


@cuda_only
def shared_matmul(g):
    flat = g.maybe()
    x = g.input(*("batch",) if flat else ("batch", "length"), WIDTH)
    widths = [g.pick(4, WIDTH) for _ in range(g.pick(3, 4))]
    products = [_gemm(g, x, width) for width in widths] if flat and g.maybe() else None
    products = products or [g.linear(x, WIDTH, width) for width in widths]
    if g.flawed():
        products[1] = g.spell(
            lambda: x @ g.input(WIDTH, 4), lambda: x @ g.weight(WIDTH), lambda: x @ g.weight(2, 1, 8, 4)
        )
    g.expect(shared_matmul=1)
    return [g.Tanh(y) for y in products]


@cuda_only
def bias_add(g):
    width, lead = g.unless(320, 32), g.unless(("batch", "length"), ("batch",))
    x = g.input(*lead, WIDTH) @ g.matrix(WIDTH, width)
    skip = g.input(*g.unless(lead, (1, *lead[1:]), (*lead[:-1], 1)), width)
    g.expect("Add", bias_add=1)
    return g.total(x, skip, g.weight(*g.unless((width,), (1,), (1, 1, 1, width))))


def einsum(g):
    g.opset = max(g.opset, 12)
    sizes = dict(zip("abcdef", g.random.sample(["batch", "length", 1, 2, 3, 3], 6), strict=True))
    roles = {
        label: g.pick("batch", "left", "right", "summed") for label in g.random.sample("bcdef", g.pick(0, 2, 3, 4))
    }
    roles["a"] = g.unless("summed", "batch", "lone")

    def labels(*wanted):
        chosen = [label for label, role in roles.items() if role in wanted]
        return "".join(g.random.sample(chosen, len(chosen)))

    texts = [
        labels("batch", "left", "summed", "lone"),
        labels("batch", "right", "summed"),
        labels("batch", "left", "right"),
    ]
    texts[0] += texts[0][0] * g.flawed()  # a diagonal
    shapes = [[sizes[label] for label in text] for text in texts[:2]]
    if g.maybe(0.3):
        texts = [f"...{text}" for text in texts]
        shapes = [[2, 3, *shapes[0]], [g.unless(2, 1), 3, *shapes[1]]]
    if g.flawed() and shapes[1]:
        shapes[1][0] = 1  # broadcasts
    a, b = (
        g.weight(*dims) if all(isinstance(dim, int) for dim in dims) and index else g.input(*dims)
        for index, dims in enumerate(shapes)
    )
    g.expect("Einsum", einsum=1)
    return g.Sigmoid(g.Einsum(a, b, equation="{},{}->{}".format(*texts)) * 0.2)


FAMILIES = [einsum, gemm, fold_scale, shared_matmul, bias_add]
