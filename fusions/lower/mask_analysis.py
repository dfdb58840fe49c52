"""Decides what a mask hides, in which type the attention kernel may run, and whether adding can replace overwriting.

`masks.py` builds the kernel's inputs from those decisions.
"""

from dataclasses import replace

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Shape, padded, parts_of, product, shape
from fusions.algebra.indices import Lookup
from fusions.graph.floats import is_short, safe_limit
from fusions.graph.nodes import FLOAT, dtype_of, made_by, operands
from fusions.lower.builder import Builder
from fusions.lower.right_padding import find_mask_input
from fusions.recognise.attention import Attention
from fusions.recognise.masks import LOWEST_FLOAT, OVERWRITES, Mask, Step, Visibility, extremes, read_mask
from fusions.recognise.padding import ignores_padded_tokens
from fusions.recognise.unbounded import find_unbounded_activations, find_unbounded_inputs, is_float_input
from fusions.report import Refusal


class MaskAnalysis:
    def __init__(self, attention: Attention, build: Builder) -> None:
        self.attention, self.build = attention, build
        self.query, self.key = operands(attention.scores)
        self.queries, self.keys = known(self.query)[-2], known(self.key)[-1]
        # Only in float32 can a number that is added take a score's place, as one that overwrites it does.
        self.overwrites = [step for step in attention.steps if step.operator == "Where"]
        self.dtype = FLOAT if self.overwrites else attention.dtype
        self.value = operands(attention.context)[1]
        self.mask, self.padding = self._read_mask()
        self.right_padded = self.padding is not None
        self.kernel_type = self._select_kernel_type()
        self.is_short, self.lowest = is_short(self.kernel_type), -safe_limit(self.kernel_type)
        overflows = self.is_short or build.require("ms::MultiHeadAttention").overflows_on_huge_bias
        self.avoids_huge = self.dtype == FLOAT and overflows
        """Whether the model may add a huge number that the kernel cannot be trusted with."""

    def _read_mask(self) -> tuple[Mask | None, Lookup | None]:
        """Return the mask if it is understood, and its padding if the promise of `padding: right` is relied on.

        That takes a run-time check of the promise. A backend that checks no indices has no way to raise an error.
        """
        attention, build = self.attention, self.build
        if not attention.steps or attention.steps[-1].lead != (attention.batch, attention.heads):
            return None, None
        can_check = build.recipe.padding == "right" and build.backend.checks_indices and build.opset >= 11
        mask = read_mask(attention.steps, only_zeros_and_ones=True) if can_check else None
        if mask and (sight := mask.visibility) and (padding := sight.padding) and find_mask_input(padding.source):
            if parts_of(padding.dims[1], "floor"):
                # A mask that is reshaped by a -1 has a length of its own, and runs only where that fits the keys.
                padding = replace(padding, dims=(padding.dims[0], self.keys))
            # New tokens follow the padding in a cache, and the promise would save nothing there.
            extends_cache = not sight.by_key_alone and sight.latest not in (None, 0) and self._is_causal(sight)
            if not extends_cache and ignores_padded_tokens(padding, build.model):
                return mask, padding
        return read_mask(attention.steps, only_zeros_and_ones=False), None

    def _select_kernel_type(self) -> ir.DataType:
        """A mask hides nothing that has overflowed a 16-bit float, so unbounded activations stay in float32."""
        kernel_type = self.build.kernel_type(self.query)
        if kernel_type == dtype_of(self.query) or not self._hides_keys():
            return kernel_type
        has_unbounded_keys = any(map(find_unbounded_activations, (self.key, self.value)))
        can_bound_keys = not self.right_padded and all(map(self._hides_by_key, self.attention.steps))
        needs_float32 = find_unbounded_activations(self.query) or (has_unbounded_keys and not can_bound_keys)
        return FLOAT if needs_float32 else kernel_type

    def _hides_keys(self) -> bool:
        if self.mask and (sight := self.mask.visibility):
            return sight.padding is not None or not sight.by_key_alone
        return bool(self.overwrites or extremes(*(step.operand for step in self.attention.steps if step.operand)))

    def _hides_by_key(self, step: Step) -> bool:
        """Whether every key that `step` hides is hidden from all queries and heads."""
        if step.operand is None or not (step.operator == "Where" or extremes(step.operand)):
            return True
        if self.mask and self.mask.visibility:
            return self.mask.visibility.by_key_alone
        return known(self._in_layout(step.operand, step.lead))[1:3] == (1, 1)

    def _may_have_padding(self) -> bool:
        """Whether a key may be hidden from all queries."""
        sight = self.mask and self.mask.visibility
        if not sight:
            return self._hides_keys()
        return (
            sight.padding is not None
            or sight.earliest is not None
            or not (sight.by_key_alone or self._is_causal(sight))
        )

    def _refuse_inexact_overwrites(self) -> None:
        """A key that some queries attend to cannot be zeroed, so the added fill alone must absorb its other scores."""
        for step in self.overwrites:
            if self._hides_by_key(step):
                continue
            find_inputs = find_unbounded_inputs if _may_have_window(step) else find_unbounded_activations
            key_inputs, fill = find_inputs(self.key), self._get_fill(step)
            if fill > (LOWEST_FLOAT / 2 if key_inputs else OVERWRITES):
                raise Refusal(f"it overwrites scores with {fill:g} beside another mask, and the kernel can only add")
            if key_inputs and find_unbounded_activations(self.query):
                raise Refusal("it overwrites scores that may overflow to infinity, and the kernel can only add")
            if key_inputs - find_inputs(self.value):
                raise Refusal("it overwrites scores whose keys may be NaN on their own, and the kernel can only add")

    def _has_competing_fills(self) -> bool:
        """Whether a row's largest score may come from a fill other than that of the last step."""
        earlier_steps = self.attention.steps[:-1]
        return any(step.operand and (step.operator == "Where" or extremes(step.operand)) for step in earlier_steps)

    def _get_fill(self, step: Step) -> float:
        """Return the number to add in place of an overwrite: its own where hidden scores are 0 or fills compete."""
        keeps_fill = self._zeroes_hidden_keys() and self._hides_by_key(step)
        if keeps_fill or step is not self.attention.steps[-1] or self._has_competing_fills():
            return step.number
        return min(step.number, LOWEST_FLOAT)

    def _zeroes_hidden_keys(self) -> bool:
        """Even a norm passes a NaN on, so any float input counts where scores are overwritten."""
        if self.overwrites:
            has_float_inputs = any(map(is_float_input, self.build.model.graph.inputs))
            return self._may_have_padding() and (has_float_inputs or self._has_competing_fills())
        return self.right_padded and bool(find_unbounded_activations(self.key))

    def _is_causal(self, sight: Visibility) -> bool:
        return sight.latest == self.keys - self.queries and sight.dims[2:] == (self.queries, self.keys)

    def _in_layout(self, value: ir.Value, lead: Shape) -> ir.Value:
        """Bring a tensor that broadcasts against scores with those leading axes to [batch, head, query, key]."""
        dims, expected_lead = padded(known(value), len(lead) + 2), (self.attention.batch, self.attention.heads)
        if product(dims[:-2]) == 1:
            return self.build.reshape(value, (1, 1, *dims[-2:]))
        if lead == expected_lead or product(lead) != product(expected_lead):
            return self._rank4(value)
        full = self.build.expand(self.build.reshape(value, dims), (*lead, 1, 1), self.query)
        return self.build.reshape(full, (*expected_lead, *dims[-2:]), self.query)

    def _rank4(self, value: ir.Value) -> ir.Value:
        return self.build.reshape(value, padded(known(value), 4))


def _may_have_window(step: Step) -> bool:
    """Whether the Where `step` may hide a cache entry from only some new tokens. Padding and causality do not."""
    condition, mask = step.operand, read_mask((step,), only_zeros_and_ones=False)
    if condition is None or mask is None:
        return True
    if mask.visibility:
        return mask.visibility.earliest is not None
    if (dims := shape(condition)) is not None and padded(dims, max(len(dims), 2))[-2] == 1:
        return False
    if node := made_by(condition, "Not"):
        return _may_have_window(replace(step, operand=operands(node)[0], truth=not step.truth))
    if node := made_by(condition, "Expand"):
        return _may_have_window(replace(step, operand=operands(node)[0]))
    node = made_by(condition, "And") if step.truth else None
    return node is None or any(_may_have_window(replace(step, operand=part)) for part in operands(node))
