"""The one commit point: write a manifest, then swap the pointer to it."""

import logging
import random
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from workflow.records.manifest import Manifest, Pointer
from workflow.records.sample_names import hide_stored_sample_names
from workflow.spec.errors import RefusedError
from workflow.store import ChangedError, FullError, StoreError, WritableStore
from workflow.zoo import POINTER, DamagedError, Zoo, first_key, manifest_key

SWAPS = 20
LEASE = timedelta(minutes=2)
"""How long writers wait for a gc that was killed."""
WATCH_SECONDS = 30.0
"""A gc that is deleting moves the pointer more often than this, whatever its clock says."""

log = logging.getLogger(__name__)


def require_conditional_writes(store: WritableStore, unless_full: bool = False) -> None:
    """Some servers accept a conditional write whatever its condition says, which would let runs undo each other."""
    key = f"probes/{int(time.time())}-{secrets.token_hex(16)}"

    def swap(content: bytes, token: str | None) -> tuple[bytes, str]:
        # The content tells what happened, whereas the retry of a write whose reply was lost is refused.
        with suppress(ChangedError):
            store.swap(key, content, token)
        return store.read(key)

    try:
        _, first = swap(b"1", None)
        seen = [swap(b"2", None)[0], swap(b"3", first)[0], swap(b"4", first)[0]]
    except StoreError as error:
        if unless_full and isinstance(error, FullError):
            return
        raise RefusedError(f"cannot write to the publish store: {error}") from None
    finally:
        with suppress(StoreError):
            store.delete(key)
    if seen != [b"1", b"3", b"3"]:
        raise RefusedError(
            f"{store.url} does not honour conditional writes (If-None-Match and If-Match), so it cannot be published "
            "to safely; upgrade the server, or publish to another store"
        )


def move(zoo: Zoo, pointer: Pointer, token: str | None, **changes: object) -> Pointer:
    """Raises `ChangedError` if the pointer is no longer as it was read."""
    moved = pointer.model_copy(update={"revision": pointer.revision + 1, "locked_until": None} | changes)
    zoo.store.swap(POINTER, moved.model_dump_json().encode(), token)
    return moved


def is_locked(pointer: Pointer) -> bool:
    return pointer.locked_until is not None and pointer.locked_until > datetime.now(UTC)


def is_postdated(pointer: Pointer) -> bool:
    """Whether its lease ends later than any that is taken by a right clock."""
    return pointer.locked_until is not None and pointer.locked_until > datetime.now(UTC) + 1.5 * LEASE


def unlocked_pointer(zoo: Zoo) -> tuple[Pointer, str] | tuple[None, None]:
    """The pointer and its token, once `gc` has ended or its lease has run out."""
    watched, since = None, 0.0
    while (found := zoo.pointer())[0] and is_locked(found[0]):
        pointer, token = found
        if watched is None:
            until = f"{pointer.locked_until:%Y-%m-%d %H:%M:%S %Z}"
            hope = f"; it is broken if it is not renewed within {WATCH_SECONDS:g} s" if is_postdated(pointer) else ""
            log.warning("waiting for `zoofuse gc`, whose lease on %s runs until %s%s", zoo.store.url, until, hope)
        if token != watched:
            watched, since = token, time.monotonic()
        elif is_postdated(pointer) and time.monotonic() > since + WATCH_SECONDS:
            with suppress(ChangedError, FullError):
                move(zoo, pointer, token)
                continue
            if zoo.pointer()[1] == token:
                break
        time.sleep(min(0.5, WATCH_SECONDS))
    return found


def commit(zoo: Zoo, change: Callable[[Manifest], Manifest], command: str, restores: str | None = None) -> Manifest:
    """Publish `change(current)`, unless it changes nothing, and return what is then current.

    After a swap that was lost, the change is made again to what is current by then.
    """
    for attempt in range(1, SWAPS + 1):
        pointer, token = unlocked_pointer(zoo)
        current = zoo.pointed_at(pointer) if pointer else Manifest.empty()
        changed = change(current)
        if (changed.entries, changed.failures, changed.held) == (current.entries, current.failures, current.held):
            return current
        now = datetime.now(UTC)
        draft = Manifest(
            id=f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(4)}",
            parent=current.id or None,
            sequence=current.sequence + 1,
            created=now,
            command=command,
            restores=restores,
            entries=tuple(map(hide_stored_sample_names, changed.entries)),
            failures=tuple(map(hide_stored_sample_names, changed.failures)),
            held=changed.held,
        )
        if _put_live(zoo, draft, pointer, token):
            return draft
        time.sleep(random.uniform(0, 0.1 * attempt))
    raise StoreError(f"other writers changed {zoo.store.url}/{POINTER} {SWAPS} times in a row; run again to publish")


def _put_live(zoo: Zoo, draft: Manifest, pointer: Pointer | None, token: str | None) -> bool:
    if not pointer:
        zoo.store.write(first_key(draft.id), b"{}")
    zoo.store.write(manifest_key(draft.id), draft.model_dump_json().encode())
    try:
        move(zoo, pointer or Pointer(manifest=draft.id), token, manifest=draft.id)
        went_live: bool | None = True
    except StoreError as error:
        now, token_now = zoo.pointer()
        if now is None or token_now == token:  # The write may yet land, so the draft stays.
            if isinstance(error, ChangedError):
                return False
            raise
        # If a reply was lost, the write that came first is our own.
        went_live = _is_in_history(zoo, draft, zoo.pointed_at(now))
    with suppress(StoreError):
        if went_live is False:  # Left there, it could be mistaken for the winner if the pointer is ever lost.
            zoo.store.delete(manifest_key(draft.id))
        if not pointer:
            zoo.store.delete(first_key(draft.id))
    return bool(went_live)


def _is_in_history(zoo: Zoo, draft: Manifest, current: Manifest) -> bool | None:
    """None if the history no longer reaches back far enough to tell."""
    with suppress(DamagedError):
        for manifest in zoo.history(current):
            if manifest.id == draft.parent or manifest.parent == draft.parent:
                return manifest.id == draft.id
    return None
