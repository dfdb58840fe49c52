"""Carries what jobs log from the workers to the driver, as it happens."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError

from workflow.spec.errors import redact

Slot = tuple[str, str]
LOGGER = logging.getLogger("workflow")


class LogLine(NamedTuple):
    slot: Slot
    level: int
    text: str


# On the head, so that it keeps no worker's node from being scaled down.
@ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001}, max_restarts=-1)
class Mailbox:
    def __init__(self) -> None:
        self._lines: list[LogLine] = []

    def put(self, line: LogLine) -> None:
        self._lines.append(line)

    def take(self) -> list[LogLine]:
        lines, self._lines = self._lines, []
        return lines


class Mail:
    """The driver's end. Lost lines fail no job."""

    def __init__(self) -> None:
        self.box = cast(Any, Mailbox).remote()
        self._asked: list[ray.ObjectRef] = []

    def collect(self, seconds: float) -> list[LogLine]:
        """What has come, or nothing if the box does not answer in time. That answer is then in the next call's."""
        self._asked.append(self.box.take.remote())
        answered, self._asked = ray.wait(self._asked, num_returns=len(self._asked), timeout=seconds)
        with suppress(RayError):
            return [line for lines in ray.get(answered) for line in lines]
        return []


class _Sender(logging.Handler):
    def __init__(self, mailbox: Any, slot: Slot) -> None:
        super().__init__()
        self._mailbox, self._slot = mailbox, slot
        self.sent: list[ray.ObjectRef] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.sent = [self._mailbox.put.remote(LogLine(self._slot, record.levelno, redact(self.format(record))))]


@contextmanager
def forwarding(mailbox: Any, slot: Slot) -> Iterator[None]:
    sender = _Sender(mailbox, slot)
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False
    LOGGER.addHandler(sender)
    try:
        yield
    finally:
        LOGGER.removeHandler(sender)
        ray.wait(sender.sent, timeout=5)  # so that the last line is there before the stage's result
