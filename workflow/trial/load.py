"""A file, and one way of loading it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from workflow.runtime.padding import PaddedAxis


@dataclass(frozen=True)
class Replay:
    """The input shapes to capture as CUDA graphs, and the axes along which a request may be padded up to them."""

    shapes: tuple[tuple[tuple[str, tuple[int, ...]], ...], ...] = ()
    padded_axes: tuple[PaddedAxis, ...] = ()


@dataclass(frozen=True)
class Load:
    path: Path
    provider: str
    threads: int | None = None
    custom_ops: tuple[str, ...] = ()
    optimized: bool = True
    options: tuple[tuple[str, str], ...] = ()
    replay: Replay = Replay()
    edited: Path | None = None
    """A graph to load in place of the file's own, with the file's weights."""
    rival: bool = False
    """Keeps a file that is raced against itself in two sessions."""

    def with_options(self, options: Mapping[str, str], replay: Replay | None = None) -> "Load":
        return replace(self, options=tuple(options.items()), replay=replay or Replay())
