"""Whether a model reads its own padded tokens.

`padding: right` says that callers ignore the outputs at padded positions. That allows other values there only
if the model does not mix them into real positions itself, as a convolution or a mean without a mask would.
"""

from contextlib import suppress

import onnx_ir as ir

from fusions.algebra.contents import Unknown, known, reduced_axes, slices
from fusions.algebra.dims import Dim, Shape, divide, product, shape
from fusions.algebra.indices import Indices, Lookup
from fusions.graph.facts import Fact
from fusions.graph.nodes import ELEMENTWISE, RESHAPES, attribute, kind, names, scalar, tensor, walk
from fusions.recognise.attention import recognise_attention
from fusions.recognise.masks import read_mask
from fusions.recognise.norms import NORM_OPERATORS
from fusions.report import Refusal

_IS_IGNORED = Fact[ir.Value, dict[tuple[float, bool, Shape], bool]]("padding is ignored")
"""On a mask: the answer for each way in which it is read."""
_KEEP_EVERY_AXIS = ELEMENTWISE | names("Expand Shape Transpose ms::RotaryEmbedding")


def ignores_padded_tokens(padding: Lookup, model: ir.Model) -> bool:
    """Whether all that follows the attentions with this padding keeps padded tokens to themselves, or drops them."""
    verdicts = _IS_IGNORED.setdefault(padding.source, {})
    key = padding.number, padding.equal, padding.dims
    if key not in verdicts:  # decided once, before the first of them is fused
        verdicts[key] = _follow(_masked_attentions(padding, model), padding, model.graph)
    return verdicts[key]


def _masked_attentions(padding: Lookup, model: ir.Model) -> list[ir.Node]:
    """The products and the Softmax of each attention that hides the padded keys."""
    found = []
    for node in walk(model.graph):
        with suppress(Refusal, Unknown):
            attention = recognise_attention(node, model.opset_imports[""]) if kind(node) == "Softmax" else None
            mask = read_mask(attention.steps, only_zeros_and_ones=True) if attention else None
            if attention and mask and mask.visibility and _is_same(mask.visibility.padding, padding):
                found += [attention.scores, node, attention.context]
    return found


def _is_same(a: object, b: Lookup) -> bool:
    """For a mask of zeros and ones, `== 1` and `!= 0` are the same."""
    return isinstance(a, Lookup) and a.source is b.source and (a.equal == bool(a.number)) == (b.equal == bool(b.number))


def _follow(attentions: list[ir.Node], padding: Lookup, main: ir.Graph) -> bool:
    masked, length = set(attentions), padding.dims[1]
    pending = [node.outputs[0] for node in attentions[2::3]]
    seen = set(pending)
    for value in pending:
        if value.is_graph_output() and value.graph is not main:
            return False  # what follows the subgraph is not looked at
        for node in value.consumers():
            try:
                if _drops_padding(node, value, padding, length):
                    continue
                if node not in masked and not _keeps_tokens_apart(node, value, length):
                    return False
            except Unknown:
                return False
            pending += [output for output in node.outputs if output not in seen]
            seen.update(node.outputs)
    return True


def _keeps_tokens_apart(node: ir.Node, value: ir.Value, length: Dim) -> bool:
    name, dims = kind(node), known(value)
    if name in _KEEP_EVERY_AXIS:
        return True
    if name in RESHAPES:
        return _token_size(dims, length) == _token_size(known(node.outputs[0]), length)
    if name in ("MatMul", "Gemm"):
        axes = [-1] if tensor(node.inputs[1]) and not attribute(node, "transA") else list(range(len(dims)))
    elif name in NORM_OPERATORS:
        axes = list(range(attribute(node, "axis", -1) % len(dims), len(dims)))
    elif name in ("Concat", "Split", "Softmax") or (name == "Gather" and value is node.inputs[0]):
        axes = [attribute(node, "axis", -1 if name == "Softmax" else 0)]
    elif name == "Slice":
        axes = list(slices(node, len(dims)))
    elif name.startswith("Reduce"):
        axes = reduced_axes(node, len(dims))
    else:
        return False
    return not any(_runs_over_tokens(dims[axis], length) for axis in axes)


def _runs_over_tokens(dim: Dim, length: Dim) -> bool:
    return dim == length or (not isinstance(dim, int) and divide(dim, length) is not None)


def _token_size(dims: Shape, length: Dim) -> Dim:
    """How many elements lie between one token and the next."""
    axes = [axis for axis, dim in enumerate(dims) if _runs_over_tokens(dim, length)]
    if len(axes) != 1:
        raise Unknown
    return product(dims[axes[0] + 1 :])


def _drops_padding(node: ir.Node, value: ir.Value, padding: Lookup, length: Dim) -> bool:
    """Taking the first token, or multiplying by the mask."""
    dims = shape(value) or ()
    if len(dims) != 3 or dims[1] != length:
        return False
    if kind(node) == "Gather":
        return attribute(node, "axis", 0) % 3 == 1 and scalar(node.inputs[1]) == 0
    if kind(node) == "Slice":
        return slices(node, 3).get(1) == slice(0, 1, 1)
    others = [x for x in node.inputs if x is not None and x is not value]
    if kind(node) != "Mul" or len(others) != 1 or len(shape(others[0]) or ()) != 3:
        return False
    indices = Indices(known(others[0]))
    found = indices.conditions(others[0], indices.index, True)
    return any(isinstance(x, Lookup) and _is_same(x, padding) and x.index == indices.index[:2] for x in found)
