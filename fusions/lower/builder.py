"""What a lowering builds with: the recipe, and casts and changes of shape that add nothing where nothing is needed."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from fusions.algebra.contents import fixed, known
from fusions.algebra.dims import Dim, Shape, broadcast, least, matches, shape, vanishes_with, without_ones
from fusions.graph.floats import is_short
from fusions.graph.nodes import INT64, RESHAPES, constant, dtype_of, is_float, made_by, operands, tensor, weights
from fusions.lower.emitter import Emitter, Operand
from fusions.lower.facts import SIZES_WITH_ZEROS
from fusions.lower.sizes import as_scalar, as_vector
from fusions.recipe import Recipe, precision_on, variants
from fusions.report import Refusal


class Builder(Emitter):
    def __init__(self, model: ir.Model, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.precision = precision_on(recipe.provider, recipe.precision)
        self.variant = variants(recipe.provider, recipe.precision)[recipe.variant]

    def kernel_type(self, value: ir.Value) -> ir.DataType:
        """The type in which a fused kernel will get this value, once the precision has been applied."""
        lowered = ir.DataType[self.precision.computes_in]
        return value.dtype if value.dtype and is_short(value.dtype) else lowered

    def require_float(self, value: ir.Value) -> None:
        if dtype_of(value).name not in self.backend.float_types:
            taken = " or ".join(ir.DataType[name].numpy().name for name in self.backend.float_types)
            raise Refusal(f"the fused kernel takes {taken}, not {dtype_of(value).name.lower()}")

    def require_cuda(self, operator: str) -> None:
        """For a plug-in's own GPU kernel, which no backend lists."""
        if not self.backend.on_gpu:
            raise Refusal(f"{operator} has no {self.recipe.provider} kernel")

    def require_opset(self, opset: int, purpose: str) -> None:
        if self.opset < opset:
            raise Refusal(f"it takes opset {opset} to {purpose}")

    def norm_of_sum(
        self, operator: str, inputs: Sequence[Operand], y: ir.Value, total: ir.Value, place: int, **attributes: Any
    ) -> dict[ir.Value, ir.Value]:
        """Replace a norm and, if others read it too, the sum that it normalises, which is the output at `place`."""
        result, *others = self.node(operator, inputs, attributes, place + 1 if len(total.uses()) > 1 else 1)
        for unwanted in others[:-1]:
            unwanted.name = ""
        return {y: result, total: others[-1]} if others else {y: result}

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.dtype == dtype:
            return value
        if (data := constant(value)) is not None:
            return self.constant(data, dtype)
        return self.op("Cast", value, to=int(dtype))

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        if list(perm) == sorted(perm):
            return value
        if _is_weight(value):
            dims = [fixed(known(value))[axis] for axis in perm]
            return self.weight(lambda: weights(value).transpose(perm), dtype_of(value), dims, (value, "to", *perm))
        return self.op("Transpose", value, perm=list(perm))

    def reshape(self, value: ir.Value, dims: Sequence[Dim], *like: ir.Value) -> ir.Value:
        """Reshape, to a constant target where 0 and -1 can stand for the sizes that vary."""
        dims, source = tuple(dims), value
        while shape(source) != dims and (inner := made_by(source, *RESHAPES)):
            source = operands(inner)[0]
        if shape(source) == dims:
            return source
        if _is_weight(source):
            sizes = fixed(dims)
            return self.weight(lambda: weights(source).reshape(sizes), dtype_of(source), sizes, (source, sizes))
        if 0 in dims:
            raise Refusal("a tensor is empty")
        for candidate in (source, value):
            if (numbers := _constant_target(shape(candidate) or (), dims)) is not None:
                return self.op("Reshape", candidate, self.constant(numbers, INT64), dims=dims)
        if (own := shape(source)) is not None and self.opset < 14 and without_ones(own) == without_ones(dims):
            return self._with_other_ones(source, dims)
        target = self.sizes(dims, value, *like)
        if self.opset >= 14:
            return self.op("Reshape", source, target, dims=dims, allowzero=1)
        return self.op("Reshape", source, self._without_copied_sizes(target, own or (), dims), dims=dims)

    def _without_copied_sizes(self, sizes: ir.Value, own: Shape, dims: Shape) -> ir.Value:
        """Without allowzero, a size that turns out to be 0 would be read as "copy the input's"."""
        may_be_zero = [axis for axis, dim in enumerate(dims) if least(dim) < 1]
        misread = [axis for axis in may_be_zero if axis >= len(own) or not vanishes_with(own[axis], dims[axis])]
        if not misread:
            return sizes
        zeros = self.constant([-int(axis in misread) for axis in range(len(dims))], INT64)
        target = self.op("Where", self.op("Equal", sizes, 0), zeros, sizes)
        if len(may_be_zero) > 1:
            SIZES_WITH_ZEROS.set(target, sizes)
        return target

    def _with_other_ones(self, value: ir.Value, dims: Shape) -> ir.Value:
        for operator, sizes in (("Squeeze", known(value)), ("Unsqueeze", dims)):
            if axes := [axis for axis, dim in enumerate(sizes) if dim == 1]:
                value = self.op(operator, value, axes=axes)
        return value

    def expand(self, value: ir.Value, dims: Sequence[Dim], *like: ir.Value) -> ir.Value:
        """Stretch a tensor of the same rank along the axes where `dims` is not 1."""
        own = shape(value) or ()
        wanted = [1 if matches(have, want) else want for have, want in zip(own, dims, strict=True)]
        if all(dim == 1 for dim in wanted):
            return value
        return self.op("Expand", value, self.sizes(wanted, *like), dims=broadcast(own, tuple(wanted)))

    def pad(self, value: ir.Value, extra: Mapping[int, ir.Value], dims: Mapping[int, Dim], fill: float = 0) -> ir.Value:
        """Add `extra[axis]` places at the end of each axis, or cut them off if negative. That makes it `dims[axis]`."""
        self.require_opset(11, "pad by an amount that varies")
        result, ends = list(known(value)), [self.constant([0], INT64)] * len(known(value))
        for axis, amount in extra.items():
            result[axis], ends[axis] = dims[axis], amount
        pads = self.op("Concat", self.constant([0] * len(ends), INT64), *ends, axis=0)
        if (amounts := constant(pads)) is not None and not amounts.any():
            return value
        return self.op("Pad", value, pads, self.constant(fill, dtype_of(value)) if fill else None, dims=result)

    def indicator(self, comparison: str, size: ir.Value, number: int) -> ir.Value:
        """1 where the comparison holds, and 0 elsewhere."""
        return self.cast(self.op(comparison, size, number), INT64)

    def sizes(self, dims: Sequence[Dim], *like: ir.Value) -> ir.Value:
        return as_vector(self, dims, *like)

    def size(self, dim: Dim, *like: ir.Value) -> ir.Value:
        return as_scalar(self, dim, *like)


def _is_weight(value: ir.Value) -> bool:
    return tensor(value) is not None and is_float(value) and dtype_of(value).bitwidth >= 8


def _constant_target(source: Sequence[Dim], dims: Sequence[Dim]) -> list[int] | None:
    target = [d if isinstance(d, int) else 0 if source[i : i + 1] == (d,) else -1 for i, d in enumerate(dims)]
    # -1 cannot be worked out beside a size of zero.
    may_be_zero = any(entry == 0 and least(dim) < 1 for entry, dim in zip(target, dims, strict=True))
    ambiguous = target.count(-1) > 1 or (-1 in target and may_be_zero)
    return None if ambiguous or 0 in dims else target
