"""What a pass is, what it may rely on, and what it promises to those after it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property

import onnx_ir as ir

from fusions.lower.builder import Builder
from fusions.recipe import Recipe
from fusions.report import Report


class State(Flag):
    """What holds of the model between two passes."""

    NOTHING = 0
    PREPARED = auto()
    """No functions, no constant among the initializers, and each output comes from an Identity of its own."""
    OWN_TYPES = auto()
    """Each value has the type that the source gave it."""
    INFERRED = auto()
    """Values carry their `SHAPE`, and small ones their `CONSTANT` or `CONTENT`, where those can be known."""
    SETTLED = auto()
    """No If has a constant condition, and no node will move to another graph. `Work.builder` needs that."""
    FUSED = auto()
    """Nothing more will be recognised."""
    NO_ALIASES = auto()
    """Subgraphs read outer values directly again. See `algebra/ties.py`."""
    FINAL_TYPES = auto()
    SAFEGUARDED = auto()
    """The model takes every size that its source took, or says why not."""
    VALID = auto()
    """It is sorted, its names are unique, and its constants are initializers: it can be saved."""


@dataclass
class Work:
    """One attempt at a build."""

    model: ir.Model
    recipe: Recipe
    report: Report
    fusions: Sequence[str]
    limit: int | None = None
    """Stop after this many rewrites, which is how a faulty one is searched for."""

    @cached_property
    def builder(self) -> Builder:
        return Builder(self.model, self.recipe)


@dataclass(frozen=True)
class Pass:
    name: str
    run: Callable[[Work], None]
    requires: State = State.NOTHING
    ensures: State = State.NOTHING
    ends: State = State.NOTHING
    """What no longer holds after it. It keeps all else."""

    def state_after(self, before: State) -> State:
        if missing := self.requires & ~before:
            raise ValueError(f"the pass {self.name!r} requires {missing.name}, which does not hold where it runs")
        return before & ~self.ends | self.ensures


def in_order(*passes: Pass) -> tuple[Pass, ...]:
    """The same passes. Raises ValueError if one comes before what it requires, or after that has ended."""
    state = State.NOTHING
    for step in passes:
        state = step.state_after(state)
    return passes


def run_passes(passes: Iterable[Pass], work: Work) -> None:
    for step in passes:
        try:
            step.run(work)
        except Exception as error:
            error.add_note(f"in the pass {step.name!r}")
            raise
