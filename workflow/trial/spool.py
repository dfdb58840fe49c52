"""Keeps arrays in a file, so that a trial's memory does not grow with the number of its cases."""

import mmap
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ALIGNMENT = 64


@dataclass(frozen=True)
class Ticket:
    """Where one value lies: its pickle, and then each of its arrays, as start and end."""

    path: Path
    spans: tuple[tuple[int, int], ...]

    def read(self) -> Any:
        return read_all([self])[0]


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.unlink(missing_ok=True)

    def put(self, value: Any) -> Ticket:
        buffers: list[pickle.PickleBuffer] = []
        skeleton, spans = pickle.dumps(value, protocol=5, buffer_callback=buffers.append), []
        with self._path.open("ab") as file:
            for part in (memoryview(skeleton), *(buffer.raw() for buffer in buffers)):
                file.write(bytes(-file.tell() % ALIGNMENT))
                start = file.tell()
                spans.append((start, start + file.write(part)))
        return Ticket(self._path, tuple(spans))


def read_all(tickets: Sequence[Ticket]) -> list[Any]:
    """Values of one spool. Their arrays are mapped, so they take memory only while they are being read."""
    first = min(ticket.spans[0][0] for ticket in tickets)
    first -= first % mmap.ALLOCATIONGRANULARITY
    last = max(ticket.spans[-1][1] for ticket in tickets)
    with tickets[0].path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), last - first, offset=first, access=mmap.ACCESS_COPY))
    values = []
    for ticket in tickets:
        skeleton, *buffers = (view[start - first : end - first] for start, end in ticket.spans)
        values.append(pickle.loads(skeleton, buffers=buffers))
    return values
