"""Chooses the attention kernel for softmax(scale * Q K' + bias) V. The first line that applies:

| Q, K and V                                  | Kernel, and what it is given                                    |
| Of the same tokens, with no rotation or row | Attention: the tokens and one matrix. Or, if the variant says   |
| factor                                      | so, MultiHeadAttention: three products                          |
| Of the same tokens, in a type that it packs | MultiHeadAttention: one product, [batch, length, head, 3, size] |
| With a cache                                | MultiHeadAttention: the new keys and values, and the past ones  |
| With a cache of grouped heads, on a GPU     | MultiHeadAttention: see `attention_groups.py`                   |
| Any other                                   | MultiHeadAttention: each as it lies                             |

Each gives [batch, query, head * size]. Where a launch costs more than a small layer's arithmetic, the fewest win.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir

from fusions.algebra.contents import Unknown, known
from fusions.algebra.dims import padded, product, static
from fusions.algebra.layout import SCALING, SELECTING, View, trace
from fusions.catalog import Fusion
from fusions.graph.edit import depends_on
from fusions.graph.floats import is_short, safe_limit
from fusions.graph.nodes import BOOL, attribute, constant, dtype_of, kind, made_by, operands
from fusions.lower.attention_groups import attend_in_groups
from fusions.lower.attention_lengths import Lengths
from fusions.lower.builder import Builder
from fusions.lower.facts import PADDING, ROTATION_TABLES
from fusions.lower.linear import add_bias, joined_bias, joined_matrix, project
from fusions.lower.masks import MaskLowering
from fusions.lower.rotary import SWAP, rotate
from fusions.lower.transpose import arrange
from fusions.recognise.attention import Attention, recognise_attention
from fusions.recognise.caches import recognise_repeated_cache
from fusions.recognise.linear import split_bias
from fusions.recognise.projections import Projection, recognise_projection
from fusions.recognise.unbounded import find_unbounded_activations
from fusions.report import Refusal

REPEATED_HEADS_UP_TO = 1024
"""Up to this model width, repeating grouped heads in the weights costs less than the launches that it saves."""


class Slot(IntEnum):
    """A place among the three parts of a packed head."""

    QUERY = 0
    KEY = 1


def fuse_attention(softmax: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """softmax(scale * Q K' + bias) V becomes one kernel, between Reshapes and Transposes that mostly cancel.

    Q is [batch, head, query, size], K and V are [batch, head, key, size], and the bias broadcasts to the scores.
    """
    attention = recognise_attention(softmax, build.opset)
    return AttentionLowering(attention, build).lower() if attention else None


class AttentionLowering:
    def __init__(self, attention: Attention, build: Builder) -> None:
        self.attention, self.build = attention, build
        query, _, value = given = (*operands(attention.scores), operands(attention.context)[1])
        build.require_float(query)
        self.kernel = kernel = build.require("ms::MultiHeadAttention")
        sizes = static((attention.heads, known(query)[-1], known(value)[-1]))
        if sizes is None or max(sizes[1:]) > kernel.largest_head or value.dtype != query.dtype:
            raise Refusal(
                f"the kernel needs a fixed number of heads, one type, and head sizes up to {kernel.largest_head}"
            )
        if isinstance(keys := known(value)[-2], int) and 0 < keys < kernel.fewest_keys:
            raise Refusal(f"the kernel may not take fewer than {kernel.fewest_keys} keys")
        self.heads, self.size, self.value_size = sizes
        self.batch, self.length, self.dtype = attention.batch, known(query)[-2], dtype_of(query)
        self.inputs = [self._at_full_size(x, given) for x in given]
        if attention.factor is not None:
            self.inputs[0] = self._at_full_size(build.op("Mul", query, attention.factor), given)
        mask_lowering = MaskLowering(attention, build)
        self.mask, self.kernel_type = mask_lowering.lower(), mask_lowering.kernel_type
        self.lengths = Lengths(self.length, known(given[1])[-1], given, self.mask.bias is not None, kernel, build)
        self.skipped_padding = None if build.backend.launch_bound else self.mask.padding
        """The padding that `remove_padding` may take out."""
        self.replacements: dict[ir.Value, ir.Value] = {}

    def lower(self) -> dict[ir.Value, ir.Value]:
        build, y = self.build, self.attention.context.outputs[0]
        projections = self._self_projections()
        needs_nan_guard = self._needs_nan_guard()
        can_pack = not (needs_nan_guard or self.mask.hidden_keys or self.mask.visible_queries)
        result, factor = (can_pack and projections and self._packed(projections)) or self._separate()
        if projections and self.skipped_padding:
            PADDING.set(result, self.skipped_padding)
        if self.mask.nonzero_rows is not None:
            result = build.op("Mul", result, self._per_token(self.mask.nonzero_rows, self.value_size))
        if needs_nan_guard:
            result = self._zero_nan_rows(result)
        if factor != 1:
            result = build.op("Mul", result, factor)
        per_head = build.reshape(result, (self.batch, self.length, self.heads, self.value_size))
        return self.replacements | {y: build.reshape(build.transpose(per_head, SWAP), known(y), *self.inputs)}

    def _needs_nan_guard(self) -> bool:
        """Whether the model's guard may meet scores that overflow. In 16 bits it would hide an overflow of our own."""
        if not self.attention.zeroes_nan or self.mask.padding is not None:
            return False
        is_narrowed = is_short(self.kernel_type) and not is_short(self.dtype)
        return not is_narrowed and any(map(find_unbounded_activations, self.inputs[:2]))

    def _zero_nan_rows(self, result: ir.Value) -> ir.Value:
        """The model replaces NaN weights with zeros, so such a row is sum(0 * V): zero, unless V is not finite."""
        build, values = self.build, self._by_token(self._views(SCALING)[2])
        zero_row = build.op("ReduceSum", build.op("Mul", values, 0), axes=[1])
        return build.op("Where", build.op("IsNaN", result), zero_row, result, dims=known(result))

    def _at_full_size(self, value: ir.Value, given: tuple[ir.Value, ...]) -> ir.Value:
        """The kernels do not broadcast Q, K or V over the batch or the heads."""
        dims, lead = known(value), (self.batch, self.heads)
        if product(dims[:-2]) == product(lead):
            return value
        if len(known(self.attention.scores.outputs[0])) != 4:
            raise Refusal("Q, K or V is broadcast along axes that are not the batch and the heads")
        like = [step.operand for step in self.attention.steps if step.operand]
        return self.build.expand(self.build.reshape(value, padded(dims, 4)), (*lead, 1, 1), *like, *given)

    def _views(self, through: frozenset[str]) -> list[View]:
        """Q, K and V, each as [batch, head, length, feature]."""
        views = []
        for value in self.inputs:
            dims = (self.batch, self.heads, *known(value)[-2:])
            try:
                views.append(trace(value, through).reshape(dims))
            except Unknown:
                views.append(View.of(value).reshape(dims))
        return [views[0], views[1].transpose((0, 1, 3, 2)), views[2]]

    def _options(self, query_scale: float, key_scale: float) -> dict[str, Any]:
        scale = query_scale * key_scale * math.prod(s.number for s in self.attention.steps if s.operator == "Mul")
        if scale <= 0:  # zero stands for the default, and flash kernels find a row's largest score before they scale it
            raise Refusal("the kernel takes a positive scale")
        hiding = -safe_limit(self.kernel_type)
        causal, fill = 1 if self.mask.causal else None, hiding if self.mask.lengths else None
        return {"num_heads": self.heads, "scale": scale, "unidirectional": causal, "mask_filter_value": fill}

    def _self_projections(self) -> list[Projection] | None:
        """The three projections, if they read the same tokens and nothing else reads them."""
        found = [p for view in self._views(SELECTING) if (p := recognise_projection(view))]
        if len(found) < 3 or len({p.tokens for p in found}) > 1 or self.size != self.value_size:
            return None
        inside = {node for p in found for node in p.nodes}
        readers = {reader for node in inside for output in node.outputs for reader in output.consumers()}
        return found if readers <= inside | {self.attention.scores, self.attention.context} else None

    def _packed(self, projections: list[Projection]) -> tuple[ir.Value, float] | None:
        """The result from one input, and the factor that it still lacks. None if no kernel takes it so."""
        build, mask = self.build, self.mask
        query, key, value = projections
        repeats = any(np.unique(p.columns).size < p.columns.size for p in projections)
        if repeats and not (build.backend.launch_bound and self.heads * self.size <= REPEATED_HEADS_UP_TO):
            return None
        try:
            x = arrange(query.tokens, query.tokens.shape, build)
        except Unknown:
            return None
        options = self._options(query.scale, key.scale)
        if mask.uneven_rows is None and not any(p.rotation for p in projections):
            projects_inside = build.variant.projects_inside_attention and build.has("ms::Attention")
            if self.skipped_padding or not projects_inside:  # `remove_padding` needs the products outside
                separate = [project(x, [(p.linear, p.columns.ravel())], build) for p in projections]
                return self._by_tokens(separate, options), value.scale
            parts = [(p.linear, p.columns.ravel()) for p in projections]
            matrix, bias = joined_matrix(parts, build), build.constant(joined_bias(parts), self.dtype)
            return build.op("ms::Attention", x, matrix, bias, mask.lengths, None, mask.bias, **options), value.scale
        multiple = self.kernel.packed_head_multiple.get(self.kernel_type.name)
        if multiple is None or self.size % multiple or not self._rotated_alike(projections):
            return None
        packed, late_bias = self._interleaved_heads(x, projections)
        packed = build.reshape(packed, (self.batch, self.length, self.heads, 3, self.size))
        inputs = packed, None, None, late_bias, mask.lengths, mask.bias
        return build.op("ms::MultiHeadAttention", *inputs, **options), value.scale

    def _rotated_alike(self, projections: list[Projection]) -> bool:
        """Whether nothing is rotated, or all of Q and K by the same tables, so that one kernel can do both."""
        query, key, value = (p.rotation for p in projections)
        if query is None or key is None or value is not None:
            return query is key is value
        tables = ROTATION_TABLES.of(query.outputs[0])
        return (
            tables is not None
            and tables == ROTATION_TABLES.of(key.outputs[0])
            and attribute(query, "interleaved") == attribute(key, "interleaved")
            and 2 * known(tables.cos)[-1] == self.size
            and 3 * self.size <= self.build.require("ms::RotaryEmbedding").largest_head
        )

    def _interleaved_heads(self, x: ir.Value, projections: list[Projection]) -> tuple[ir.Value, ir.Value | None]:
        """x @ W + bias as [batch, length, head * (q, k, v) * size], rotated, and with the queries of empty rows at 0.

        The bias comes back beside it, where the attention kernel can still add it.
        """
        build, mask, rotation = self.build, self.mask, projections[0].rotation
        columns = [p.columns for p in projections]  # each [head, size]
        if rotation and not attribute(rotation, "interleaved"):
            # Reordering the features of Q and K alike changes no score, and lets one rotation cover both.
            order = np.arange(self.size).reshape(2, -1).T.ravel()
            columns[:2] = (part[:, order] for part in columns[:2])
        parts = [(p.linear, part) for p, part in zip(projections, columns, strict=True)]
        packed, bias = build.op("MatMul", x, joined_matrix(parts, build)), joined_bias(parts)
        if rotation is not None:
            return self._rotated(add_bias(packed, bias, build), rotation, x), None
        if mask.visible_keys is not None:
            # All the keys of an empty row then equal their bias, so the kernel may add that afterwards.
            by_key = build.reshape(mask.visible_keys, (*known(mask.visible_keys)[:2], self.length, 1))
            return self._zeroed(packed, by_key, Slot.KEY), self._late_bias(bias)
        if mask.uneven_rows is not None and bias.any():
            # One kernel does for an Add and a Mul: it leaves the query at minus its bias, which attention cancels.
            keep = build.cast(self._spread(mask.uneven_rows, Slot.QUERY), BOOL)
            return build.op("Where", keep, packed, build.constant(-bias, self.dtype)), self._late_bias(bias)
        return self._zeroed(add_bias(packed, bias, build), mask.uneven_rows, Slot.QUERY), None

    def _rotated(self, packed: ir.Value, rotation: ir.Node, x: ir.Value) -> ir.Value:
        """Rotate each (q, k, v) as one head, by the tables of Q and K side by side. V lies past their end."""
        build, row_factor = self.build, self.mask.uneven_rows
        tables = ROTATION_TABLES.of(rotation.outputs[0])
        assert tables is not None
        halves = [(table, table) for table in tables]  # for Q and for K, each [1 or batch, length, size / 2]
        if row_factor is not None and known(row_factor)[1] == 1:
            # A cosine and a sine of zero make the query zero, with no kernel of its own in each layer.
            rows, per_token = (self.batch, self.length, 1), self._per_token(row_factor, 1)
            halves = [
                (build.expand(build.op("Mul", table, per_token), rows, x), build.expand(table, rows, x))
                for table in tables
            ]
            row_factor = None
        cos, sin = (build.op("Concat", for_query, for_key, axis=2) for for_query, for_key in halves)
        return self._zeroed(rotate(packed, cos, sin, self.heads, True, build), row_factor, Slot.QUERY)

    def _late_bias(self, bias: np.ndarray) -> ir.Value | None:
        """The kernel takes the biases of all Q, then of K and of V, though it takes the data head by head."""
        by_slot = bias.reshape(self.heads, 3, self.size).swapaxes(0, 1).ravel()
        return self.build.constant(by_slot, self.dtype) if bias.any() else None

    def _zeroed(self, packed: ir.Value, row_factor: ir.Value | None, slot: Slot) -> ir.Value:
        return packed if row_factor is None else self.build.op("Mul", packed, self._spread(row_factor, slot))

    def _spread(self, row_factor: ir.Value, slot: Slot) -> ir.Value:
        """The factor over one slot of each packed head, and ones elsewhere. At full size, its Mul is fastest."""
        build, pattern = self.build, np.ones((self.heads, 3, self.size))
        pattern[:, slot] = 0
        by_token = arrange(
            View.of(build.cast(row_factor, BOOL)).transpose(SWAP), [known(row_factor)[i] for i in SWAP], build
        )
        rows = known(by_token)[:2]
        full = build.op("Where", by_token, 1, build.constant(pattern.reshape(self.heads, -1), self.dtype))
        return build.reshape(full, (*rows, pattern.size))

    def _per_token(self, row_factor: ir.Value, size: int) -> ir.Value:
        """A factor over [batch, head, query, 1] as one that multiplies [batch, query, head * size]."""
        batch, heads, queries, _ = known(row_factor)
        if heads == 1:
            return self.build.reshape(row_factor, (batch, queries, 1))
        spread = self.build.expand(self.build.transpose(row_factor, SWAP), (1, 1, self.heads, size))
        return self.build.reshape(spread, (batch, queries, self.heads * size))

    def _separate(self) -> tuple[ir.Value, float]:
        """The result from Q, K and V as the model computes them, and the factor that it still lacks."""
        build, mask = self.build, self.mask
        query, key, value = self._views(SCALING)
        options = self._options(query.scale, key.scale)
        q, caches = self._queries(query), [join for view in (key, value) if (join := self._cache(view))]
        if len(caches) == 2 and known(caches[0].inputs[0])[2] == known(caches[1].inputs[0])[2]:
            k, v = (self._by_token(trace(operands(join)[1])) for join in caches)
            pasts = [operands(join)[0] for join in caches]
            inputs = [q, k, v, mask.lengths, mask.bias, *pasts]
            is_independent = key.root is not value.root and not any(depends_on(inputs, x.root) for x in (key, value))
            if is_independent and self._can_protect_cache(k, v):
                pasts = [mask.hidden_keys.bound_past(past, build) for past in pasts]
                result, *present = self._attend([q, k, v], None, options, pasts)
                self.replacements = {key.root: present[0], value.root: present[1]}
                return result, value.scale
        has_only_bias = not mask.causal and mask.lengths is None
        if build.backend.launch_bound and has_only_bias and (grouped := self._grouped_caches(key, value)):
            k, v = (arrange(view, view.shape, build) for view in grouped)
            k, v = mask.hidden_keys.protect(k, v, build)
            return attend_in_groups((q, k, v), mask.bias, options, self.kernel, build), value.scale
        by_token = all(view.transpose(SWAP).is_contiguous for view in (key, value))
        if by_token or mask.causal or self.size != self.value_size:
            return self._by_tokens([q, self._by_token(key), self._by_token(value)], options), value.scale
        k, v = (arrange(view, view.shape, build) for view in (key, value))
        return self._attend([q, k, v], None, options)[0], value.scale

    def _can_protect_cache(self, *new_tokens: ir.Value) -> bool:
        """Whether `bound_past` is all that the hidden keys need, so that a kernel may return the present cache."""
        hidden_keys = self.mask.hidden_keys
        has_unbounded_tokens = hidden_keys.modulus is not None and any(map(find_unbounded_activations, new_tokens))
        return hidden_keys.is_visible is None and not has_unbounded_tokens

    def _queries(self, query: View) -> ir.Value:
        q, row_factor = self._by_token(query), self.mask.uneven_rows
        if self.mask.visible_queries is not None:
            is_visible = self.build.cast(self._per_token(self.mask.visible_queries, self.size), BOOL)
            q = self.build.op("Where", is_visible, q, 0, dims=known(q))
        return q if row_factor is None else self.build.op("Mul", q, self._per_token(row_factor, self.size))

    def _grouped_caches(self, key: View, value: View) -> tuple[View, View] | None:
        """The keys and values as [batch, shared head, length, size], if each head of those serves several."""
        if not (key.is_contiguous and value.is_contiguous):
            return None
        k, v = (recognise_repeated_cache(self.build.reshape(view.root, view.shape)) for view in (key, value))
        return (k, v) if k and v and k.shape == v.shape else None

    def _attend(
        self, qkv: list[ir.Value], biases: ir.Value | None, options: dict[str, Any], pasts: Sequence[ir.Value] = ()
    ) -> list[ir.Value]:
        """The result and, given the past keys and values, the present ones."""
        key, value = qkv[1:] if pasts else self.mask.hidden_keys.protect(qkv[1], qkv[2], self.build)
        q, k, v, bias = self.lengths.padded(qkv[0], key, value, self.mask.bias)
        inputs = [q, k, v, biases, self.mask.lengths, bias, *pasts]
        result, *present = self.build.node("ms::MultiHeadAttention", inputs, options, 1 + len(pasts))
        return [self.lengths.trimmed(result), *present]

    def _by_token(self, view: View) -> ir.Value:
        batch, heads, length, size = view.shape
        return arrange(view.transpose(SWAP), (batch, length, heads * size), self.build)

    def _cache(self, view: View) -> ir.Node | None:
        """The Concat of past and new keys or values, if the kernel can take its place."""
        join = made_by(view.root, "Concat")
        if join is None or len(join.inputs) != 2 or not view.is_contiguous or known(view.root) != view.shape:
            return None
        others = set(view.root.consumers()) - {*view.nodes, self.attention.scores, self.attention.context}
        fits = attribute(join, "axis") % 4 == 2 and known(join.inputs[1])[2] == self.length
        fits = fits and join.graph is self.attention.scores.graph
        return join if fits and self.size == self.value_size and all(kind(n) == "Identity" for n in others) else None

    def _by_tokens(self, inputs: list[ir.Value], options: dict[str, Any]) -> ir.Value:
        """Attend over [batch, length, head * feature], letting the kernel add the biases as it reads them."""
        rests, vectors = [], []
        for value, size in zip(inputs, (self.size, self.size, self.value_size), strict=True):
            rest, bias = split_bias(value)
            has_zeroed_tokens = self.lengths.pads_keys or self.mask.hidden_keys  # which a late bias would undo
            data = constant(bias) if len(value.consumers()) <= 1 and not has_zeroed_tokens else None
            rests.append(value if data is None else rest)
            vectors.append(np.zeros(self.heads * size) if data is None else data.ravel())
        joined = np.concatenate(vectors)
        bias = self.build.constant(joined, self.dtype) if joined.any() else None
        return self._attend(rests, bias, options)[0]


ATTENTION = Fusion(
    "Self and cross attention with any head layout, scale, bias and mask, grouped heads and KV caches.",
    ("Softmax",),
    fuse_attention,
    after=("einsum", "softmax", "gemm", "rotary", "group_query"),
)
