"""The lock that `gc` holds in the pointer while it deletes."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice

from workflow.records.manifest import Pointer
from workflow.spec.errors import WorkflowError
from workflow.store import ChangedError, OutageError, StoreError, in_parallel, open_store
from workflow.store.base import UnavailableError
from workflow.store.patience import Patience
from workflow.zoo import POINTER, Zoo
from workflow.zoo.pointer import LEASE, move, unlocked_pointer

BATCH = 200
FRESH_SECONDS, DELETE_SECONDS = 10.0, 15.0
"""A deletion starts within the first of a renewal, and takes at most the second. Writers watch for longer than both."""


class LeaseLostError(WorkflowError):
    pass


class Lease:
    def __init__(self, zoo: Zoo, pointer: Pointer, token: str) -> None:
        self._zoo, self._pointer, self._token = zoo, pointer, token

    @classmethod
    def take(cls, zoo: Zoo) -> "Lease":
        for _ in range(10):
            pointer, token = unlocked_pointer(zoo)
            assert pointer and token
            lease = cls(zoo, pointer, token)
            with suppress(LeaseLostError):
                lease._hold_until(datetime.now(UTC) + LEASE)
                return lease
        raise LeaseLostError("other writers keep changing the store, so gc got no lease; run it again")

    def release(self) -> None:
        with suppress(LeaseLostError, StoreError):  # Another writer has moved on, or the lease will run out.
            self._hold_until(None)

    def delete(self, keys: Iterable[str]) -> list[str]:
        """Returns the keys whose old versions the store keeps."""
        left, retained = dict.fromkeys(keys), []
        patience = Patience(self._zoo.store.location.patience)
        while left:
            for key, is_freed in patience.retrying(partial(self._delete_some, list(islice(left, BATCH)))).items():
                del left[key]
                retained += [] if is_freed else [key]
        return retained

    def _delete_some(self, keys: list[str]) -> dict[str, bool]:
        """A deletion that waited out an outage could outlive the lease, so each has one try for each renewal."""
        location = self._zoo.store.location
        store = open_store(replace(location, patience=0, timeout=min(location.timeout, DELETE_SECONDS)))
        deadline, deleted = time.monotonic() + FRESH_SECONDS, {}
        self._hold_until(datetime.now(UTC) + LEASE)

        def delete(key: str) -> None:
            if time.monotonic() < deadline:
                with suppress(OutageError):
                    deleted[key] = store.delete(key)

        in_parallel(delete, keys)
        if not deleted:
            raise UnavailableError(f"{store.url} is too slow to delete, or is down")
        return deleted

    def _hold_until(self, until: datetime | None) -> None:
        with suppress(ChangedError):  # It may be the answer to our own write, whose first reply was lost.
            move(self._zoo, self._pointer, self._token, locked_until=until)
        found, token = self._zoo.read(POINTER, Pointer)
        if (found.revision, found.locked_until) != (self._pointer.revision + 1, until):
            raise LeaseLostError("gc lost its lease to another writer, and stopped; run it again")
        self._pointer, self._token = found, token
