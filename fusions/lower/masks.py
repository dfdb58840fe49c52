"""Turns what a model does to its attention scores into what the fused kernels take: lengths, a flag or a bias.

A row with no visible key needs care. In float32 a huge fill rounds the scores away, so the row attends evenly; or the
fill is minus infinity and a guard makes the row zero. A short float holds no number that does the first, and no kernel
promises the second. So both are done with a *row factor*, which is 0 for such a row and 1 for the others: times the
query it evens the row out, and times the result it zeroes it. The builder makes each distinct node once, so all
layers share one mask.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial, reduce

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Dim, Shape, least_unless_empty, product
from fusions.algebra.indices import Lookup
from fusions.graph.floats import SHORT_LIMIT
from fusions.graph.nodes import BOOL, FLOAT, INT32, INT64, constant, dtype_of
from fusions.lower.builder import Builder
from fusions.lower.facts import FITS_KERNEL_TYPE, KEYS_READ
from fusions.lower.hidden_keys import HiddenKeys, compute_modulus, find_visible_keys
from fusions.lower.mask_analysis import MaskAnalysis
from fusions.lower.right_padding import check_right_padding, require_binary_values
from fusions.recognise.masks import ABSORBS, LOWEST_FLOAT, Mask, Visibility, extremes, read_mask
from fusions.recognise.unbounded import find_unbounded_activations, find_unbounded_inputs

LOWEST_KEPT = -1e10
"""In float32, a fill above this is added just as the model adds it, so that a large score can still outweigh it."""


@dataclass(frozen=True)
class KernelMask:
    """The tensors have rank 4, [batch, head, query, key], with ones where they do not vary."""

    bias: ir.Value | None = None
    lengths: ir.Value | None = None
    causal: bool = False
    uneven_rows: ir.Value | None = None
    """Zero for the rows that must attend evenly, and one for the others."""
    visible_keys: ir.Value | None = None
    """Given if all rows see the same keys: then zeroing the hidden keys evens out an empty row just as well."""
    nonzero_rows: ir.Value | None = None
    """Zero for the rows whose result must be zero, NaN for those where it must be NaN, and one for the others."""
    padding: Lookup | None = None
    """Which keys are real, if the caller has promised that the others do not matter."""
    hides_later_keys: bool = False
    """The queries are those of the last keys, and no row's result depends on a key after its own."""
    hides_nothing_else: bool = False
    """A kernel that hides those needs no bias."""
    hidden_keys: HiddenKeys = field(default_factory=HiddenKeys)
    visible_queries: ir.Value | None = None
    """False for the rows in which the model overwrites every score, so that the query has no effect."""


class EmptyRow(Enum):
    """What has to be done for a row with no visible key."""

    NOTHING = auto()
    """The kernel does what the model does."""
    ZERO = auto()
    """Its result must be zero."""
    NAN = auto()
    """Its result must be NaN, where a fused kernel may give zeros."""
    EVEN = auto()
    """It must give the mean of V."""
    UNMASKED = auto()
    """It must attend as if there were no mask, but the fill would leave a short float no digits for its scores."""


class MaskLowering(MaskAnalysis):
    def lower(self) -> KernelMask:
        self._refuse_inexact_overwrites()
        mask, dtype = self._protect_hidden_keys(self._in_own_type()), dtype_of(self.query)
        bias, uneven, nonzero = (
            x and self.build.cast(x, dtype) for x in (mask.bias, mask.uneven_rows, mask.nonzero_rows)
        )
        if bias is not None:
            FITS_KERNEL_TYPE.set(bias, self.avoids_huge and self.is_short)
        return replace(mask, bias=bias, uneven_rows=uneven, nonzero_rows=nonzero)

    def _in_own_type(self) -> KernelMask:
        if all(step.operator == "Mul" for step in self.attention.steps):
            return KernelMask()
        if self.mask is None:
            return self._from_bias(self._replay())
        return replace(self._from_mask(self.mask), padding=self.padding)

    def _protect_hidden_keys(self, mask: KernelMask) -> KernelMask:
        build, is_visible, modulus = self.build, None, None
        if self._zeroes_hidden_keys() and (visible := self._find_kept_scores()) is not None:
            is_visible = find_visible_keys(visible, build)
            sight = self.mask.visibility if self.mask else None
            if self.overwrites and self._may_have_empty_rows(sight) and find_unbounded_activations(self.query):
                mask = replace(mask, visible_queries=self._any_key(visible))
        is_narrowed = self.is_short and dtype_of(self.query) == FLOAT
        is_unbounded = any(map(find_unbounded_inputs, (self.key, self.value)))
        if is_narrowed and is_unbounded and mask.bias is not None and self._may_have_padding():
            row_factors = [factor for factor in (mask.uneven_rows, mask.nonzero_rows) if factor is not None]
            modulus = compute_modulus(mask.bias, row_factors, build)
        return replace(mask, hidden_keys=HiddenKeys(is_visible, modulus))

    def _find_kept_scores(self) -> ir.Value | None:
        """Return [batch, head, query, key], false where the scores are overwritten or, failing that, masked."""
        if self.mask is not None:
            return self._visible(self.mask)
        conditions = []
        for step in self.overwrites:
            assert step.operand is not None
            condition = self._in_layout(step.operand, step.lead)
            conditions.append(condition if step.truth else self.build.op("Not", condition))
        return reduce(partial(self.build.op, "And"), conditions)

    def _read_padding(self, padding: Lookup) -> ir.Value:
        """Return [batch, key], true at the real tokens. Where the promise is relied on, this checks it."""
        is_real = holds(padding, self.build)
        if not self.right_padded:
            return is_real
        is_weight = read_mask(self.attention.steps, only_zeros_and_ones=False) is None
        if is_weight or (padding.number == 1 and padding.equal):
            require_binary_values(padding.source)
        return check_right_padding(is_real, padding.source, self.build)

    def _from_mask(self, mask: Mask) -> KernelMask:
        """bias = where(visible, the model's own bias or 0, hidden), unless a flag or lengths say as much."""
        build, sight = self.build, mask.visibility
        if self.overwrites:
            mask = replace(mask, fill=self._get_fill(self.overwrites[0]))
        hides_for_sure = self.right_padded or mask.fill <= max(self.lowest, LOWEST_KEPT)
        if sight is not None and mask.bias is None and hides_for_sure and (simple := self._without_bias(sight)):
            return simple
        visible = self._visible(mask)
        kept = build.cast(self._rank4(mask.bias), self.dtype) if mask.bias else build.constant(0, self.dtype)
        if visible is None:
            return KernelMask(self._stretched(self._rank4(kept)))
        has_keys = self._any_key(visible) if self._may_have_empty_rows(sight) else None
        empty_row = self._empty_row(mask.fill)
        bias = self._stretched(build.op("Where", visible, kept, self._hidden(mask.fill, empty_row, has_keys)))
        found = KernelMask(bias)
        # Under a finite fill, a row with no visible key attends to the later ones too.
        if sight and hides_for_sure and self._is_causal(sight) and (has_keys is None or mask.fill == -math.inf):
            is_all = mask.bias is None and sight.padding is None and sight.earliest is None
            found = replace(found, hides_later_keys=True, hides_nothing_else=is_all)
        if empty_row is EmptyRow.ZERO:
            return replace(found, nonzero_rows=has_keys)
        if empty_row is EmptyRow.NAN:
            return replace(found, nonzero_rows=has_keys and build.op("Div", has_keys, has_keys))
        if empty_row is EmptyRow.EVEN and has_keys is not None:
            return replace(found, uneven_rows=has_keys, visible_keys=visible if known(visible)[2] == 1 else None)
        return found

    def _may_have_empty_rows(self, sight: Visibility | None) -> bool:
        if sight is None:
            return True
        sees_first_key = self.right_padded and sight.earliest is None
        return not (sight.always_shows_a_key or sees_first_key)

    def _empty_row(self, fill: float) -> EmptyRow:
        """The first line that applies.

        | Fill                       | The kernel            | An empty row needs |
        | -inf, with a guard for NaN | any                   | ZERO               |
        | any                        | takes huge numbers    | NOTHING            |
        | -inf                       | does not              | NAN                |
        | up to ABSORBS              | is in a short float   | EVEN               |
        | milder                     | is in a short float   | UNMASKED           |
        | up to LOWEST_KEPT          | overflows in float32  | EVEN               |
        | milder                     | overflows in float32  | NOTHING            |
        """
        if fill == -math.inf and self.attention.zeroes_nan:
            return EmptyRow.ZERO
        if not self.avoids_huge:
            return EmptyRow.NOTHING
        if fill == -math.inf:
            return EmptyRow.NAN
        if self.is_short:
            return EmptyRow.EVEN if fill <= ABSORBS else EmptyRow.UNMASKED
        return EmptyRow.EVEN if fill <= LOWEST_KEPT else EmptyRow.NOTHING

    def _hidden(self, fill: float, empty_row: EmptyRow, has_keys: ir.Value | None) -> ir.Value:
        """What a hidden key gets: one number, or one for each row. No row that is then fixed up may give NaN."""
        build = self.build
        if self.avoids_huge and not self.is_short and empty_row is not EmptyRow.NOTHING:
            if has_keys is not None:
                return build.op("Where", build.cast(has_keys, BOOL), build.constant(-math.inf, self.dtype), 0)
            return build.constant(-math.inf, self.dtype)
        if empty_row in (EmptyRow.ZERO, EmptyRow.NAN):
            fill = LOWEST_FLOAT
        if self.is_short and (fill > -math.inf or self.dtype != FLOAT):
            fill = max(fill, self.lowest)
        if empty_row is EmptyRow.UNMASKED and has_keys is not None:
            return build.op("Mul", has_keys, fill)
        return build.constant(fill, self.dtype)

    def _without_bias(self, sight: Visibility) -> KernelMask | None:
        """The forms that need no bias: a causal flag, key lengths, or both."""
        if sight.earliest is not None or (sight.padding is not None and not self.right_padded):
            return None
        causal = sight.latest is not None
        if causal and not (sight.latest == 0 and sight.dims[2:] == (self.queries, self.queries) == (self.keys,) * 2):
            return None
        if sight.padding is None:
            return KernelMask(causal=causal)
        if (sight.dims[0], sight.dims[3]) != (self.attention.batch, self.keys):
            return None
        build = self.build
        counts = build.op("ReduceSum", build.cast(self._read_padding(sight.padding), FLOAT), axes=[1], keepdims=0)
        return KernelMask(lengths=build.cast(build.op("Max", counts, 1), INT32), causal=causal)

    def _visible(self, mask: Mask) -> ir.Value | None:
        """Rebuild a condition that is understood, free of the index arithmetic that exporters write."""
        build, sight = self.build, mask.visibility
        if sight is None:
            return self._rank4(mask.condition if mask.truth else build.op("Not", mask.condition))
        batch, _, queries, keys = sight.dims
        parts = [build.reshape(self._read_padding(sight.padding), (batch, 1, 1, keys))] if sight.padding else []
        count = partial(self._count, like=[sight.padding.source] if sight.padding else [])
        if sight.latest is not None:
            parts.append(build.op("Less", count(0, keys, 3), count(sight.latest + 1, queries, 2)))
        if sight.earliest is not None:
            parts.append(build.op("Greater", count(1, keys, 3), count(sight.earliest, queries, 2)))
        while len(parts) > 1:
            parts.append(build.op("And", parts.pop(), parts.pop()))
        return parts[0] if parts else None

    def _count(self, start: Dim, length: Dim, axis: int, like: list[ir.Value]) -> ir.Value:
        bounds = (self.build.size(bound, self.query, self.key, *like) for bound in (start, start + length))
        counted = self.build.op("Range", *bounds, 1, dims=[length])
        return self.build.reshape(counted, [length if index == axis else 1 for index in range(4)])

    def _replay(self) -> ir.Value:
        """What the steps make of scores that are all zero."""
        build, bias = self.build, None
        for step in self.attention.steps:
            if step.operand is None:
                bias = bias and build.op("Mul", bias, step.number)
                continue
            operand = self._in_layout(step.operand, step.lead)
            so_far = bias or build.constant(0, self.dtype)
            if step.operator == "Where":
                fill = build.constant(self._get_fill(step), self.dtype)
                bias = build.op("Where", operand, *((so_far, fill) if step.truth else (fill, so_far)))
            else:
                operand = build.cast(operand, self.dtype)
                first = bias is None and step.operator == "Add"
                bias = operand if first else build.op(step.operator, so_far, operand)
        assert bias is not None
        return bias

    def _from_bias(self, bias: ir.Value) -> KernelMask:
        """For a bias that is not understood as a mask. Where it may be huge, it becomes bias - max(bias over the keys).

        That changes no Softmax, and a row whose maximum was huge gets a row factor.
        """
        build = self.build
        if not (large := extremes(bias)):
            return KernelMask(self._stretched(bias))
        peak = build.op("ReduceMax", bias, axes=[3])
        huge = {number for number in large if abs(number) > SHORT_LIMIT}
        alive = uneven = None
        needs_nan_rows = self.avoids_huge and -math.inf in huge and not self.attention.zeroes_nan
        if needs_nan_rows or (huge and self.attention.zeroes_nan):
            # Not from the peak: cuDNN reduces minus infinity to the lowest float.
            alive = self._any_key(build.op("Greater", bias, -math.inf))
        if self.avoids_huge and self.is_short:
            uneven = _unless_all(build.op("Less", build.op("Abs", peak), -ABSORBS)) if huge - {-math.inf} else None
            bias = build.op("Max", build.op("Sub", bias, peak), self.lowest)
        elif self.avoids_huge and any(abs(number) >= -LOWEST_KEPT for number in huge - {-math.inf}):
            is_ordinary = build.op("Less", build.op("Abs", peak), -LOWEST_KEPT)
            bias, uneven = build.op("Sub", bias, build.op("Where", is_ordinary, 0, peak)), _unless_all(is_ordinary)
        if alive is not None:
            bias = build.op("Where", build.cast(alive, BOOL), bias, 0)
            alive = build.op("Div", alive, alive) if needs_nan_rows else alive
        return KernelMask(self._stretched(bias), uneven_rows=uneven, nonzero_rows=alive)

    def _any_key(self, visible: ir.Value) -> ir.Value | None:
        """One for each row that shows a key, and zero for the others. None if all are known to."""
        found = self.build.op("ReduceMax", self.build.cast(visible, self.dtype), axes=[3])
        may_have_no_keys = least_unless_empty(self.keys, self.queries) < 1  # the largest of none is minus infinity
        return _unless_all(self.build.op("Max", found, 0) if may_have_no_keys else found)

    def _stretched(self, bias: ir.Value) -> ir.Value:
        """The kernels broadcast a bias over the batch and the heads only."""
        build, since = self.build, self.build.require("ms::MultiHeadAttention").shares_bias_since
        is_misread = known(bias)[0] != 1 and build.runtime is not None and build.runtime < since
        dims = (1, self.attention.heads if is_misread else 1, self.queries, self.keys)
        return build.expand(bias, dims, self.query, self.key)


def holds(lookup: Lookup, build: Builder) -> ir.Value:
    """Where the condition is true, over the part of its source that is read."""
    if lookup.number == 0:
        found, wanted = build.cast(lookup.source, BOOL), not lookup.equal
    else:
        found, wanted = build.op("Equal", lookup.source, lookup.number), lookup.equal
    if known(found) != lookup.dims:
        KEYS_READ.set(lookup.source, lookup.dims[1])
        found = (_read_flat if lookup.is_flat else _corner)(found, lookup.dims, build)
    return found if wanted else build.op("Not", found)


def _corner(mask: ir.Value, dims: Shape, build: Builder) -> ir.Value:
    """A mask that the model only looks up may be larger than its tokens."""
    return build.op("Slice", mask, build.constant([0, 0], INT64), build.sizes(dims), dims=dims)


def _read_flat(mask: ir.Value, dims: Shape, build: Builder) -> ir.Value:
    (rows, columns), stride = dims, known(mask)[1]
    # The stride may be 0, which a Range does not take for its step.
    starts = build.op("Mul", build.op("Range", 0, build.size(rows), 1, dims=[rows]), build.size(stride))
    places = build.op("Range", 0, build.size(columns), 1, dims=[columns])
    flat = build.reshape(mask, [product(known(mask))])
    return build.op("Gather", flat, build.op("Add", build.reshape(starts, (rows, 1)), places))


def _unless_all(row_factor: ir.Value) -> ir.Value | None:
    data = constant(row_factor)
    return None if data is not None and data.all() else row_factor
