"""How values are worded, the same in the terminal and on the page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

NOTHING = "-"


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(text: str) -> str:
    """Spell out control characters, so that a name can neither steer a terminal nor pass for another."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def printable_name(name: str) -> str:
    """As `printable`, and on one line, so that a name cannot forge a line of a log."""
    return printable(name).replace("\n", "\\n")


def format_job(model: str, target: str) -> str:
    return printable_name(f"{model} on {target}")


def times(speedup: float | None) -> str:
    return NOTHING if speedup is None else f"{speedup:.2f}x"


def small(error: float | None) -> str:
    return NOTHING if error is None else f"{error:.1e}" if error else "0"


def fired(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items() if count) or NOTHING


def settings(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def some(names: Iterable[str], most: int = 3) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if listed[most:] else "")


def clipped(text: str, width: int) -> str:
    """Its first line, within that many characters."""
    line = text.partition("\n")[0]
    return text if line == text and len(text) <= width else f"{line[: width - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
