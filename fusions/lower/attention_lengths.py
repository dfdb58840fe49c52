"""Pads attention at the lengths that its kernel refuses. At other lengths each Pad is a plain copy.

A kernel may need some keys where the original has none and gives zeros (`fewest_keys`). Given a bias, it may also
need `keys % key_alignment == 0` wherever `queries % query_alignment == 0`. What is known at build time decides:

| There may be no keys | They may be misaligned | Added as the model runs                                     |
| yes                  | either                 | zero keys if there are none, and hidden ones up to a multiple |
| no                   | yes                    | one query, which copies far less than padding a cache would |
| no                   | no                     | nothing                                                     |
"""

import math
from collections.abc import Sequence
from functools import cached_property

import onnx_ir as ir

from fusions.algebra.contents import known
from fusions.algebra.dims import Dim, divide, floor_divide, least, least_unless_empty, size
from fusions.backends import Kernel
from fusions.graph.nodes import constant
from fusions.lower.builder import Builder
from fusions.lower.facts import FITS_KERNEL_TYPE


class Lengths:
    def __init__(
        self, queries: Dim, keys: Dim, like: Sequence[ir.Value], has_bias: bool, kernel: Kernel, build: Builder
    ) -> None:
        """`like` are Q, K and V, on which the two lengths can be measured."""
        self.queries, self.keys, self.like, self.build = queries, keys, like, build
        self.fewest_keys = kernel.fewest_keys
        self.key_block = max(kernel.key_alignment, kernel.fewest_keys)
        self.query_alignment = kernel.query_alignment.get(build.kernel_type(like[0]).name, 1)
        never_picked = isinstance(queries, int) and queries % self.query_alignment != 0
        always_aligned = keys == queries or divide(keys, kernel.key_alignment) is not None
        self.may_be_misaligned = has_bias and not (never_picked or always_aligned)
        self.pads_keys = kernel.fewest_keys > 0 and least_unless_empty(keys, queries) < 1
        self.pads_queries = self.may_be_misaligned and not self.pads_keys

    def padded(self, q: ir.Value, k: ir.Value, v: ir.Value, bias: ir.Value | None) -> list[ir.Value | None]:
        """Q is [batch, query, features]. K and V have their keys on the last axis but one, and the bias on its last."""
        if self.pads_queries:
            return [self._pad(q, -2, self._extra_queries), k, v, bias and self.padded_bias(bias)]
        if not self.pads_keys:
            return [q, k, v, bias]
        # Keys that take the place of none stay visible: a row of minus infinity would give NaN.
        extra = self.build.op("Mul", self._is_below(self.keys, 1), self.key_block)
        if bias is not None:
            bias = self._pad(self._pad(bias, -1, extra), -1, self._hidden_keys, -math.inf)
            extra = self.build.op("Add", extra, self._hidden_keys)
        return [q, self._pad(k, -2, extra), self._pad(v, -2, extra), bias]

    def padded_bias(self, bias: ir.Value) -> ir.Value:
        """With a row for the query that may be added."""
        return self._pad(bias, -2, self._extra_queries)

    @property
    def padded_queries(self) -> Dim:
        return self.queries + _amount(self._extra_queries) if self.pads_queries else self.queries

    def with_added_query(self, indices: ir.Value, heads: int) -> ir.Value:
        """Indices [query * head] of the rows of Q, and those of any rows for the query that may be added."""
        count = self.build.reshape(self.build.op("Mul", self._extra_queries, heads), ())
        added = self.build.op("Range", 0, count, 1, dims=[_amount(self._extra_queries) * heads])
        return self.build.op("Concat", indices, added, axis=0, dims=[self.padded_queries * heads])

    def trimmed(self, result: ir.Value) -> ir.Value:
        """The result, [batch, query, features], without the query that was added."""
        if not self.pads_queries:
            return result
        return self.build.pad(result, {1: self.build.op("Neg", self._extra_queries)}, {1: self.queries})

    @cached_property
    def _extra_queries(self) -> ir.Value:
        """[1] if there are queries, and they are aligned and the keys are not, else [0]."""
        is_misaligned = self.build.indicator("Greater", self._short_of(self.keys, self.key_block), 0)
        extra = self.build.op("Mul", self._is_picked(), is_misaligned)
        if least(self.queries) > 0:
            return extra
        return self.build.op("Mul", extra, self.build.op("Sub", 1, self._is_below(self.queries, 1)))

    @cached_property
    def _hidden_keys(self) -> ir.Value:
        """What rounds the keys up to a whole block, if they are too few or must be aligned, else [0]."""
        needed = self._is_below(self.keys, self.fewest_keys)
        if self.may_be_misaligned:
            needed = self.build.indicator("Greater", self.build.op("Add", needed, self._is_picked()), 0)
        return self.build.op("Mul", needed, self._short_of(self.keys, self.key_block))

    def _is_picked(self) -> ir.Value:
        """[1] if the queries are aligned, so that the kernel which needs aligned keys is picked, else [0]."""
        return self.build.indicator("Less", self._short_of(self.queries, self.query_alignment), 1)

    def _is_below(self, length: Dim, limit: int) -> ir.Value:
        return self.build.indicator("Less", self.build.sizes([length], *self.like), limit)

    def _short_of(self, length: Dim, multiple: int) -> ir.Value:
        """[-length % multiple]"""
        rounded_up = multiple * floor_divide(length + multiple - 1, multiple)
        return self.build.sizes([rounded_up - length], *self.like)

    def _pad(self, value: ir.Value, axis: int, extra: ir.Value, fill: float = 0) -> ir.Value:
        result = self.build.pad(value, {axis: extra}, {axis: known(value)[axis] + _amount(extra)}, fill)
        FITS_KERNEL_TYPE.set(result, bool(FITS_KERNEL_TYPE.of(value)))
        return result


def _amount(extra: ir.Value) -> Dim:
    return data.item() if (data := constant(extra)) is not None else size(str(extra.name))
