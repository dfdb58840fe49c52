"""What a build did, and what it declined to do."""

from collections import Counter
from dataclasses import dataclass, field
from traceback import format_exception
from typing import Self


class ModelError(Exception):
    """The model cannot be rewritten. The message names the cause and is meant for users."""


class Refusal(Exception):
    """A fusion found its pattern, or nearly, and declines. The message says why."""


@dataclass(frozen=True)
class Applied:
    fusion: str
    id: str
    """Names this rewrite in `Recipe.skip`. It stays the same when others are skipped."""

    @property
    def at(self) -> str:
        return self.id.removeprefix(f"{self.fusion}@")


@dataclass(frozen=True)
class Declined:
    fusion: str
    at: str
    """The output of the node where the match began."""
    reason: str


@dataclass(frozen=True)
class Fault:
    """A fusion raised an error or made something unusable. That rewrite is left out, and the others are applied."""

    fusion: str
    at: str
    """The output of the node where the match began. It is empty for a plug-in that could not be imported."""
    error: str
    traceback: str

    @classmethod
    def of(cls, fusion: str, at: str, error: BaseException) -> Self:
        return cls(fusion, at, f"{type(error).__name__}: {error}", "".join(format_exception(error)))


@dataclass
class Report:
    fusions: list[str] = field(default_factory=list)
    """Every fusion that was tried."""
    applied: list[Applied] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    lowered: list[str] = field(default_factory=list)
    """The nodes moved to fp16 or int8, in graph order, by the ids that `Recipe.keep_fp32` takes."""
    clamped: list[str] = field(default_factory=list)
    """The constants that were clamped to fit fp16."""
    operators_before: dict[str, int] = field(default_factory=dict)
    operators_after: dict[str, int] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    """The files written, relative to the model's folder, with the graph first."""

    @property
    def counts(self) -> dict[str, int]:
        """How often each fusion fired, zeros included."""
        fired = Counter(rewrite.fusion for rewrite in self.applied)
        return {name: fired[name] for name in self.fusions}
