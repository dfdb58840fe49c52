"""Steps, and the record of those that have ended."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.workspace import Workspace, read_json, write_json


@dataclass(frozen=True)
class Step:
    name: str
    stage: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    """Earlier steps that must have ended first, well or not."""
    lane: Literal["background", "device", "alone"] = "device"
    """Background steps share the spare cores. Of the others one runs at a time, and `alone` with no background."""
    model: str | None = None
    """Added to the command. Up to `batch` steps of a stage that differ only in this share one process."""
    batch: int = 1
    timeout: float = float("inf")
    essential: bool = False
    """If it fails, the call ends, and the next call tries it again."""


class Progress:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self._path = workspace, workspace.folder / "steps.json"
        self.ended: dict[str, dict[str, Any]] = read_json(self._path)
        """By name: `failure` or None, `seconds`, `peak_mib`, and the `source` that it ran."""

    def record(self, step: Step, failure: str | None, **details: object) -> None:
        """`failure` is the process's. A step on one model may give its own, under that key of its result."""
        result = read_json(self.workspace.result(step.name)) if step.model else {}
        self.ended[step.name] = {"failure": result.get("failure", failure), **details}
        write_json(self._path, self.ended)

    def failure(self, step: Step) -> str | None:
        return self.ended.get(step.name, {}).get("failure")

    def forget(self, steps: Iterable[Step], words: Collection[str]) -> None:
        """A word is a stage, a step or `failed`. What was built on a forgotten step goes with it."""
        forgotten: set[str] = set()
        for step in steps:
            named = step.name in words or step.stage in words or ("failed" in words and self.failure(step))
            if named or forgotten.intersection(step.needs):
                forgotten.add(step.name)
                self.ended.pop(step.name, None)
                self.workspace.result(step.name).unlink(missing_ok=True)
        write_json(self._path, self.ended)

    def left(self, steps: list[Step], stages: Collection[str]) -> list[Step]:
        """The unfinished steps of these stages, and the background steps that they need.

        One that needs an unfinished step of another stage is left for a later call.
        """
        possible: dict[str, Step] = {}
        for step in steps:
            allowed = step.stage in stages or step.lane == "background" or step.essential
            reachable = all(name in self.ended or name in possible for name in step.needs)
            if allowed and reachable and (step.essential or step.name not in self.ended):
                possible[step.name] = step
        wanted: set[str] = set()
        for step in reversed(possible.values()):
            if step.stage in stages or step.essential or step.name in wanted:
                wanted.update((step.name, *step.needs))
        return [step for step in possible.values() if step.name in wanted]
