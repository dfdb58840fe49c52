"""Attention over a cache with grouped heads as one GroupQueryAttention, which also joins the new tokens to the cache.

Only the kernel's causal form takes a batch that adds several tokens, so the model must hide the later keys itself.
Rotation stays outside: inside, the kernel skips each position past the cache's length, with no error. Q, K and V go in
as one tensor, since onnxruntime would move separate rotations inside as it loads the model, and lose their positions.
"""

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import SHAPE, Dim
from fusions.algebra.layout import SCALING, View, trace
from fusions.catalog import Fusion
from fusions.graph.nodes import INT32, attribute, made_by, operands
from fusions.lower.attention import AttentionLowering
from fusions.lower.builder import Builder
from fusions.recognise.attention import recognise_attention
from fusions.report import Refusal

_KERNEL = "ms::GroupQueryAttention"
_HEAD_MULTIPLE = 8


def fuse_group_query(softmax: ir.Node, build: Builder) -> dict[ir.Value, ir.Value] | None:
    """softmax(scale * Q K' + bias) V, where K and V [B, N * G, P + S, D] repeat concat(past, new) [B, N, P + S, D]."""
    if not build.variant.group_query:
        return None
    attention = recognise_attention(softmax, build.opset)
    return GroupQueryLowering(attention, build).lower() if attention else None


class GroupQueryLowering(AttentionLowering):
    def _separate(self) -> tuple[ir.Value, float]:
        build, mask = self.build, self.mask
        query, key, value = self._views(SCALING)
        joins = [self._join(view) for view in self._grouped_caches(key, value) or ()]
        if not joins or joins[0] is joins[1]:
            raise Refusal("its keys and values are not two caches with grouped heads")
        self._require_kernel()
        if mask.lengths is not None or not (self.length == 1 or mask.hides_later_keys):
            raise Refusal("the kernel hides the later keys in every row, and the model is not shown to")
        new = [self._by_token(trace(operands(join)[1])) for join in joins]
        pasts, cache = [operands(join)[0] for join in joins], known(joins[0].outputs[0])
        if not self._can_protect_cache(*new):
            raise Refusal("its hidden keys must be zeroed, and the kernel would return them as the present cache")
        pasts = [mask.hidden_keys.bound_past(past, build) for past in pasts]
        packed = build.op("Concat", self._queries(query), *new, axis=2)
        total = build.cast(build.sizes([cache[2]], *self.inputs), INT32)
        bias = None if mask.hides_nothing_else else mask.bias
        inputs = [packed, None, None, *pasts, self._for_each_row(cache[2] - 1), total, None, None, None, bias]
        inputs += [None] * 5 + [self._for_each_row(self.length)]
        options = {"num_heads": self.heads, "kv_num_heads": cache[1]}
        options["scale"] = self._options(query.scale, key.scale)["scale"]
        result, *presents = build.node(_KERNEL, inputs, options, 3)
        SHAPE.set(result, (self.batch, self.length, self.heads * self.size))
        self.replacements = {join.outputs[0]: present for join, present in zip(joins, presents, strict=True)}
        return result, value.scale

    def _require_kernel(self) -> None:
        kernel = self.build.require(_KERNEL)
        if self.kernel_type.name not in kernel.types:
            raise Refusal("the kernel takes only 16-bit floats")
        if self.size % _HEAD_MULTIPLE or self.size > kernel.largest_head:
            raise Refusal(
                f"the kernel takes head sizes of {_HEAD_MULTIPLE} times a number, up to {kernel.largest_head}"
            )

    def _join(self, cache: View) -> ir.Node:
        """The Concat of the past keys or values and the new ones, one for each query."""
        join = made_by(cache.root, "Concat")
        if join is not None and cache.is_contiguous and join.graph is self.attention.scores.graph:
            batch, heads, keys, size = cache.shape
            parts = [(batch, heads, length, size) for length in (keys - self.length, self.length)]
            if attribute(join, "axis") % 4 == 2 and list(map(known, operands(join))) == parts:
                return join
        raise Refusal("its cache is not the past with one more key for each query")

    def _for_each_row(self, length: Dim) -> ir.Value:
        """[batch] times the length. A Range makes it on the device, where a copy from the host would bar replay."""
        build = self.build
        bounds = (build.cast(build.size(bound, *self.inputs), INT32) for bound in (length, length + 1))
        return build.expand(build.op("Range", *bounds, 1, dims=[1]), [self.batch], *self.inputs)


GROUP_QUERY = Fusion(
    "Causal attention over a cache with grouped heads, as GroupQueryAttention. In CUDA's `group_query` recipe.",
    ("Softmax",),
    fuse_group_query,
    after=("einsum", "softmax", "gemm", "rotary"),
)
