"""What one step notes about a value, a node, a graph or a model, for itself or a later one. None of it is saved."""

from typing import TypeVar

import onnx_ir as ir

Holder = TypeVar("Holder", bound=ir.Value | ir.Node | ir.Graph | ir.Function | ir.Model)
T = TypeVar("T")


class Fact[Holder: ir.Value | ir.Node | ir.Graph | ir.Function | ir.Model, T]:
    """One kind of note: `Fact[ir.Value, int]("folds")` is a number that a value may carry."""

    def __init__(self, name: str) -> None:
        self.name = name

    def of(self, holder: Holder) -> T | None:
        return holder.meta.data.get(self.name)

    def is_set(self, holder: Holder) -> bool:
        return self.name in holder.meta.data

    def set(self, holder: Holder, fact: T) -> None:
        holder.meta.data[self.name] = fact

    def setdefault(self, holder: Holder, fact: T) -> T:
        return holder.meta.data.setdefault(self.name, fact)

    def drop(self, holder: Holder) -> None:
        holder.meta.data.pop(self.name, None)


def forget_facts(value: ir.Value) -> None:
    value.meta.clear()
