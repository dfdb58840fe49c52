"""Waiting out a store that is down or throttling."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from workflow.store.base import OutageError, UnavailableError

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 8.0
QUIET_SECONDS = 3.0
"""A wait that lasts longer is announced."""
HASTY_SHARE = 0.2
"""For this share of the patience after giving up, requests get few tries, so that their waits do not add up."""

T = TypeVar("T")
log = logging.getLogger(__name__)


class Patience:
    """One for each store. The clock runs for each request on its own, from its first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._hasty_until = self._silent_until = -math.inf

    def retrying(self, request: Callable[[], T]) -> T:
        pauses = None
        while True:
            try:
                result = request()
            except UnavailableError as error:
                pauses = pauses or self.pauses(error)
                if (pause := next(pauses, None)) is None:
                    raise self.given_up(error) from None
                time.sleep(pause)
            else:
                self.note_success()
                return result

    def pauses(self, cause: UnavailableError) -> Iterator[float]:
        """The seconds to wait before each further try."""
        start = time.monotonic()
        is_hasty = start < self._hasty_until
        end = start + (min(self._seconds, 1) if is_hasty else self._seconds)
        pause = FIRST_PAUSE
        while (now := time.monotonic()) < end:
            if now > max(start + QUIET_SECONDS, self._silent_until):
                self._silent_until = end
                log.warning("%s; trying again for %.0f s more", cause, end - now)
            yield min(random.uniform(pause / 2, pause), end - now)
            pause = min(2 * pause, LONGEST_PAUSE)
        if not is_hasty:
            self._hasty_until = now + HASTY_SHARE * self._seconds

    def given_up(self, cause: UnavailableError) -> OutageError:
        return OutageError(f"{cause}, and that outlasted the store's `patience` of {self._seconds:g} s")

    def note_success(self) -> None:
        self._hasty_until = -math.inf
