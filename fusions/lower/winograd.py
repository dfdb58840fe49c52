"""3x3 convolutions on a CPU by Winograd's F(4x4, 3x3), which multiplies a quarter as often.

Each 4x4 tile of the result comes from a 6x6 tile of the image, through 36 independent products over the channels.
onnxruntime convolves directly, at the processor's peak rate, so doing less arithmetic is the only way to be faster.

The rounding error of an output is relative to its whole tile, so a NaN or a no-data fill would reach outputs outside
its receptive field. An If checks each input for those, and takes the direct convolution where it finds one.
"""

from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import Dim, floor_divide, shape, static
from fusions.catalog import Fusion
from fusions.graph.nodes import BOOL, FLOAT, INT64, attribute, operands, optional, settings, tensor, weights
from fusions.lower.builder import Builder
from fusions.lower.channels_last import TO_FIRST, TO_LAST

TILE, SPAN = 4, 6
POINTS = (0, 1, -1, 2, -0.5)
"""Where the polynomials are evaluated, beside infinity. These keep the rounding error near 2e-6."""
FEWEST_CHANNELS, FEWEST_PIXELS = 128, 36
"""Below these, the transforms cost what the products save."""
LARGEST_PRODUCT = 1 << 20
"""Input times output channels. The filters grow fourfold, so this holds one convolution to 144 MiB."""
MAX_MAGNITUDE_RATIO = 8
"""Between the RMS of the inputs that share a tile with an output, and that of its own 3x3 window."""


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


FILTER, IMAGE, RESULT = _powers(3), np.linalg.inv(_powers(SPAN)).T.round(12), _powers(TILE)


def to_winograd(conv: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """conv(x, filters) + bias becomes RESULT' ((FILTER filters FILTER') . (IMAGE tile IMAGE')) RESULT + bias.

    x is [batch, inputs, height, width], and the filters are [outputs, inputs, 3, 3]. The `.` sums over the inputs:
    [36, outputs, inputs] @ [36, inputs, tiles].
    """
    if not build.variant.winograd or not _pays(conv):
        return None
    (x, filters), y = operands(conv)[:2], conv.outputs[0]
    (outputs, inputs), (batch, _, height, width) = fixed(known(filters))[:2], known(y)
    down, across = (floor_divide(side + TILE - 1, TILE) for side in (height, width))
    tiles = batch * down * across

    def reshape(value: ir.Value, *dims: Dim) -> ir.Value:
        return build.reshape(value, dims, x)

    spans = reshape(_spans(conv, down, across, build), SPAN**2, tiles * inputs)
    spans = reshape(build.op("MatMul", build.constant(np.kron(IMAGE, IMAGE), FLOAT), spans), SPAN**2, tiles, inputs)
    # On the left, the filters are read as they lie. On the right, they would be packed again at every run.
    matrices = build.weight(lambda: _transformed(weights(filters)), FLOAT, (SPAN**2, outputs, inputs), (filters, SPAN))
    products = build.op("ms::FusedMatMul", matrices, spans, transB=1, dims=(SPAN**2, outputs, tiles))
    inverse, products = build.constant(np.kron(RESULT, RESULT), FLOAT), reshape(products, SPAN**2, outputs * tiles)
    pixels = build.op("ms::FusedMatMul", products, inverse, transA=1, dims=(outputs * tiles, TILE**2))

    # onnxruntime has quick ways to make each of these three moves, and only a slow one to make them at once.
    pixels = build.transpose(reshape(pixels, outputs, tiles * TILE**2), (1, 0))
    pixels = build.transpose(reshape(pixels, batch * down, across, TILE, TILE * outputs), (0, 2, 1, 3))
    image = reshape(pixels, batch, TILE * down, TILE * across, outputs)
    if known(image)[1:3] != (height, width):
        bounds = build.constant([0, 0], INT64), build.sizes((height, width), x), build.constant([1, 2], INT64)
        image = build.op("Slice", image, *bounds, dims=(batch, height, width, outputs))
    return {y: build.transpose(_select_result(conv, image, build), TO_FIRST)}


def _select_result(conv: ir.Node, image: ir.Value, build: Builder) -> ir.Value:
    """Return If(the input is well scaled, image + bias, the direct convolution), channels last."""
    bias = optional(conv, 2)
    winograd = ir.node("Identity", [image]) if bias is None else ir.node("Add", [image, bias])
    direct = ir.node("Conv", conv.inputs, settings(conv))
    branch_nodes = {
        "then_branch": [winograd],
        "else_branch": [direct, ir.node("Transpose", direct.outputs, {"perm": TO_LAST})],
    }
    branches = {}
    for name, nodes in branch_nodes.items():
        for node in nodes:
            node.outputs[0].name, node.outputs[0].type = f"{conv.outputs[0].name}/{name}/{node.op_type}", image.type
        branches[name] = ir.Graph([], nodes[-1].outputs, nodes=nodes, name=name)
    return build.op("If", _check_scale(conv, build), dims=known(image), **branches)


def _check_scale(conv: ir.Node, build: Builder) -> ir.Value:
    """Return whether each output's window has enough of the energy in its tile. NaN and infinity give false."""
    x, reach = operands(conv)[0], 2 * TILE - 1
    batch, _, height, width = known(x)
    pixels = build.transpose(x, TO_LAST)
    energy = build.op("ReduceSum", build.op("Mul", pixels, pixels), axes=[3])  # ReduceSumSquare is not vectorized
    energy = build.reshape(energy, (batch, 1, height, width), x)
    window_energy = build.op("Conv", energy, build.constant(np.ones((1, 1, 3, 3)), FLOAT), **settings(conv))
    coefficients = np.full((1, 1, reach, reach), 1 / reach**2)
    coefficients[..., TILE - 1, TILE - 1] -= MAX_MAGNITUDE_RATIO**2
    excess = build.op("Conv", window_energy, build.constant(coefficients, FLOAT), pads=[TILE - 1] * 4)
    is_well_scaled = build.op("Less", excess, float(np.finfo(np.float32).tiny))
    return build.cast(build.op("ReduceMin", build.cast(is_well_scaled, FLOAT), keepdims=0), BOOL)


def _pays(conv: ir.Node) -> bool:
    filters, result = operands(conv)[1], shape(conv.outputs[0])
    dims = static(shape(filters)) or ()
    if tensor(filters) is None or filters.dtype != FLOAT or dims[2:] != (3, 3) or result is None:
        return False
    steps = {attribute(conv, "group", 1), *attribute(conv, "strides", ()), *attribute(conv, "dilations", ())}
    small = isinstance(area := result[2] * result[3], int) and area < FEWEST_PIXELS
    return steps == {1} and not small and min(dims[:2]) >= FEWEST_CHANNELS and dims[0] * dims[1] <= LARGEST_PRODUCT


def _spans(conv: ir.Node, down: Dim, across: Dim, build: Builder) -> ir.Value:
    """The overlapping tiles, as [row in the tile, column in it, image, row of tiles, column of tiles, channel]."""
    x = operands(conv)[0]
    batch, channels, height, width = known(x)
    same = attribute(conv, "auto_pad", "").startswith("SAME")
    top, left, bottom, right = attribute(conv, "pads", [int(same)] * 4)
    bottom, right = bottom + TILE - 1, right + TILE - 1  # enough to fill the last tiles, whatever the size
    padded = build.op("Pad", build.transpose(x, TO_LAST), pads=[0, top, left, 0, 0, bottom, right, 0])
    rows, columns = top + height + bottom, left + width + right
    steps = [(SPAN, columns), (SPAN, 1), (batch, rows * columns), (down, TILE * columns), (across, TILE)]
    offsets = []
    for axis, (count, step) in enumerate(steps):
        counted = build.op("Range", 0, build.size(count * step, x), build.size(step, x), dims=[count])
        offsets.append(build.reshape(counted, (count, *[1] * (len(steps) - axis - 1))))
    indices = reduce(partial(build.op, "Add"), offsets)
    return build.op("Gather", build.reshape(padded, (batch * rows * columns, channels), x), indices)


def _transformed(filters: np.ndarray) -> np.ndarray:
    """Element by element, since a matrix product would round differently on another processor."""
    taps = np.ascontiguousarray(filters.transpose(2, 3, 0, 1))
    for _ in range(2):
        taps = np.stack([a * taps[0] + b * taps[1] + c * taps[2] for a, b, c in FILTER.tolist()], axis=1)
    return taps.reshape(SPAN**2, *filters.shape[:2])


WINOGRAD = Fusion(
    "Wide 3x3 convolutions, with a quarter of the multiplications and four times the weights. In the `lean` recipe.",
    ("Conv",),
    to_winograd,
    after=("batch_norm", "conv_pad", "fold_scale"),
)
