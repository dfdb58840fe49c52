"""Which of the inputs' axes count as equal.

A shared name proves nothing: onnxruntime does not enforce it. But where an operator combines two axes they are equal,
or one is 1, or the operator fails. Such namesakes are *tied* in the graph that holds the operator, and the result
checks that as it runs. A tie in a subgraph holds only there, so the subgraph reads outer values through *aliases*:
Identity nodes whose shapes are in its own terms.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations, product

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import CONTENT, Unknown, content, slices
from fusions.algebra.dims import (
    SHAPE,
    Dim,
    InputAxis,
    Size,
    broadcast_dim,
    divide,
    floor_divide,
    parts_of,
    shape,
    size,
    uncapped,
    unless_zero,
)
from fusions.algebra.dims import product as product_of
from fusions.algebra.poly import Atom, atom, atoms_of, terms_of
from fusions.graph.facts import Fact
from fusions.graph.nodes import ELEMENTWISE, attribute, graphs, is_float, kind, operands, walk

Ties = dict[InputAxis, InputAxis]
"""For an axis, the one that stands in for it."""


_TIES = Fact[ir.Graph, Ties]("ties")
_INHERITED = Fact[ir.Graph | ir.Function, list[Ties]]("inherited ties")
"""Those of the branches that were inlined into a graph."""
_ALIAS_UNDER = Fact[ir.Node, Ties]("alias under")


def ties_of(graph: ir.Graph) -> Ties:
    return _TIES.setdefault(graph, {})


def inherit_ties(graph: ir.Graph | ir.Function, branch: ir.Graph) -> None:
    """For a branch that is inlined: what it relied on is now the graph's to check."""
    _INHERITED.setdefault(graph, []).extend([ties_of(branch), *(_INHERITED.of(branch) or ())])


def ties_to_check(graph: ir.Graph) -> list[tuple[InputAxis, InputAxis]]:
    """Each tied axis with the one that stands in for it, in the order of the inputs."""
    pairs = (pair for ties in (ties_of(graph), *(_INHERITED.of(graph) or ())) for pair in ties.items())
    return sorted(pairs, key=lambda pair: pair[0].order)


def tie(graph: ir.Graph, first: InputAxis, second: InputAxis) -> bool:
    """Returns whether that is new. The axis of the earlier input stands for both."""
    ties = ties_of(graph)
    axes = _stand_in(first, ties), _stand_in(second, ties)
    kept, other = sorted(axes, key=lambda axis: (axis.is_stretched, axis.order))
    if kept != other:
        ties[other] = kept
    return kept != other


def _stand_in(axis: InputAxis, ties: Ties) -> InputAxis:
    while axis in ties:
        axis = ties[axis]
    return axis


def substituted(dim: Dim, ties: Ties) -> Dim:
    """The dimension with each tied axis replaced by the one that stands in for it."""
    terms = terms_of(dim).items()
    return sum(factor * product_of([_substituted_atom(name, ties) for name in names]) for names, factor in terms)


def _substituted_atom(name: Atom, ties: Ties) -> Dim:
    assert isinstance(name, Size)
    if isinstance(name, InputAxis):
        return atom(_stand_in(name, ties))
    parts = [substituted(part, ties) for part in name.parts]
    if parts == list(name.parts):
        return atom(name)
    if name.origin == "floor":
        return floor_divide(*parts)
    if name.origin == "capped":
        return size(f"min({parts[0]}, {parts[1]})", "capped", *parts)
    if name.origin == "copied":
        return unless_zero(*parts)
    while len(parts) > 1:
        parts.append(broadcast_dim(parts.pop(), parts.pop()))
    return parts[0]


def namesakes(node: ir.Node) -> Iterator[tuple[InputAxis, InputAxis]]:
    """The axes of one name that the node combines."""
    for first, second in _combined(node):
        if first == second or isinstance(first, int) or isinstance(second, int):
            continue
        for a, b in product(*(parts_of(dim, "either") or [dim] for dim in (first, second))):
            if pair := _differ_by_namesakes(uncapped(a), uncapped(b)):
                yield pair


def _differ_by_namesakes(a: Dim, b: Dim) -> tuple[InputAxis, InputAxis] | None:
    """The axes p and q, if a - b is a multiple of p - q. Then a equals b only where p equals q, or both are empty."""
    axes = sorted(name for name in atoms_of(a - b) if isinstance(name, InputAxis) and name.label)
    for p, q in combinations(axes, 2):
        if p.label == q.label and divide(a - b, atom(p) - atom(q)) is not None:
            return p, q
    return None


def _combined(node: ir.Node) -> Iterator[tuple[Dim, Dim]]:
    """The pairs of sizes that the operator needs to be equal, or broadcasts together."""
    name, shapes = kind(node), [dims for value in node.inputs if (dims := shape(value)) is not None]
    if len(shapes) < max(2, len(node.inputs)):
        return
    if name == "Concat":
        joined = attribute(node, "axis") % max(len(shapes[0]), 1)
        for other in shapes[1:]:
            yield from (pair for axis, pair in enumerate(zip(shapes[0], other, strict=False)) if axis != joined)
    elif name == "MatMul" and all(shapes):
        a, b = shapes
        yield a[-1], b[-min(2, len(b))]
        yield from _aligned([a[:-2], b[:-2]])
    elif name == "Einsum":
        terms = attribute(node, "equation").replace(" ", "").partition("->")[0].split(",")
        labelled = [pair for term, dims in zip(terms, shapes, strict=False) for pair in _labelled(term, dims)]
        yield from ((a, b) for (first, a), (second, b) in combinations(labelled, 2) if first == second)
    elif name == "Expand" and (target := content(node.inputs[1])) is not None:
        yield from _aligned([shapes[0], tuple(target.ravel().tolist())])
    elif name == "Reshape" and (target := content(node.inputs[1])) is not None and target.dtype == object:
        yield product_of(shapes[0]), product_of(target.tolist())
    elif name == "Slice":
        yield from _cut_between_caches(node, shapes[0])
    elif name in ELEMENTWISE:
        yield from _aligned(shapes)


def _cut_between_caches(node: ir.Node, dims: tuple[Dim, ...]) -> Iterator[tuple[Dim, Dim]]:
    """A decoder makes its mask for the first layer's cache, and each layer cuts that to the length of its own.

    The cut would let a later cache be shorter, but its keys would then meet the mask of other tokens.
    """
    with suppress(Unknown):
        for axis, cut in slices(node, len(dims)).items():
            pair = _differ_by_namesakes(dims[axis], cut.stop) if (cut.start, cut.step) == (0, 1) else None
            if pair and all(map(_counts_cached_tokens, pair)):
                yield dims[axis], cut.stop


def _counts_cached_tokens(axis: InputAxis) -> bool:
    """Whether it is the P of an input [B, N, P, D] to which more is joined along it."""
    joins = (node for node in axis.value.consumers() if kind(node) == "Concat" and node.inputs[0] is axis.value)
    is_of_heads = is_float(axis.value) and len(shape(axis.value) or ()) == 4
    return is_of_heads and axis.index == 2 and any(attribute(join, "axis") % 4 == 2 for join in joins)


def _aligned(shapes: list[tuple[Dim, ...]]) -> Iterator[tuple[Dim, Dim]]:
    for a, b in combinations(dict.fromkeys(shapes), 2):
        yield from zip(reversed(a), reversed(b), strict=False)


def _labelled(term: str, dims: tuple[Dim, ...]) -> Iterator[tuple[str, Dim]]:
    return zip(einsum_labels(term, len(dims)), dims, strict=False)


def einsum_labels(text: str, rank: int) -> list[str]:
    """One label for each axis. Those of an ellipsis are numbered from the end, as they broadcast."""
    head, dots, tail = text.partition("...")
    return [*head, *map(str, range(rank - len(head) - len(tail) if dots else 0, 0, -1)), *tail]


def add_aliases(body: ir.Graph) -> None:
    """Have a subgraph read through an alias each outer value whose sizes its ties change."""
    ties, inside = ties_of(body), set(graphs(body))
    aliases = {operands(node)[0]: node.outputs[0] for node in body if is_alias(node)}
    for node in [node for node in walk(body) if node.graph is not body or not is_alias(node)]:
        for index, value in enumerate(node.inputs):
            if value is None or value.graph is None or value.graph in inside:
                continue
            if value not in aliases and any(substituted(dim, ties) != dim for dim in _sizes_in(value)):
                aliases[value] = ir.Value(name=f"{value.name}/tied", type=value.type)
                body.insert_before(body[0], alias := ir.node("Identity", [value], outputs=[aliases[value]]))
                _ALIAS_UNDER.set(alias, ties)
            node.replace_input_with(index, aliases.get(value, value))


def _sizes_in(value: ir.Value) -> list[Dim]:
    data = content(value)
    return [*(shape(value) or ()), *(data.flat if data is not None and data.dtype == object else ())]


def is_alias(node: ir.Node) -> bool:
    return node.op_type == "Identity" and _ALIAS_UNDER.is_set(node)


def restate(alias: ir.Node) -> None:
    """Put what inference found for an alias into its subgraph's terms."""
    value, ties = alias.outputs[0], _ALIAS_UNDER.of(alias) or {}
    if (dims := SHAPE.of(value)) is not None:
        SHAPE.set(value, tuple(substituted(dim, ties) for dim in dims))
    if (data := CONTENT.of(value)) is not None:
        CONTENT.set(value, np.array([substituted(dim, ties) for dim in data.flat], object).reshape(data.shape))
