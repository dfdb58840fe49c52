"""Deletes what no recent manifest names.

A file is deleted only if an old manifest or an abandoned note names it, so nothing is that zoofuse did not write.
The pointer is locked meanwhile: a publish that began earlier loses its swap and looks for its files again.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice

from workflow.records.manifest import Entry, Failure, Manifest
from workflow.store import FullError, MissingError
from workflow.zoo import FIRST_KEY, PROBE_KEY, DamagedError, Zoo, manifest_key
from workflow.zoo.lease import Lease
from workflow.zoo.pointer import require_conditional_writes

ABANDONED = timedelta(days=7)
"""The age at which a result that no run has published is given up."""


@dataclass
class Garbage:
    artifacts: dict[str, int] = field(default_factory=dict)
    """Sizes by key."""
    records: list[str] = field(default_factory=list)
    """The keys of the manifests and notes that name them, and of what killed runs left."""
    doubtful: list[str] = field(default_factory=list)
    """The keys of manifests that stay, as they are damaged, or outside the history and yet not shown to be old."""
    retained: list[str] = field(default_factory=list)
    """The keys that were deleted, but whose old versions the bucket keeps."""


def find(zoo: Zoo, keep: int, named_before: Iterable[str] = ()) -> Garbage:
    garbage, named, needed = Garbage(), set(named_before), set[str]()
    current = oldest = zoo.published()
    kept = set()
    for oldest in islice(zoo.history(current), keep):
        kept.add(oldest.id)
        needed |= _keys(oldest.entries)
    for manifest_id in zoo.manifest_ids():
        if manifest_id in kept:
            continue
        try:
            manifest = zoo.manifest(manifest_id)
        except MissingError:  # Its writer lost the swap, and took it back.
            continue
        except DamagedError:
            garbage.doubtful.append(manifest_key(manifest_id))
            continue
        # If the history breaks off early, what lies beyond the break may be among the last N.
        if len(kept) == keep and _precedes(manifest, oldest):
            garbage.records.append(manifest_key(manifest_id))
            named |= _keys(manifest.entries)
        else:
            garbage.doubtful.append(manifest_key(manifest_id))
            needed |= _keys(manifest.entries)
    for key, result in zoo.notes().items():
        if result and is_abandoned(result, current):
            garbage.records.append(key)
            named |= _keys([result])
        elif result:
            needed |= _keys([result])
    garbage.records += leftovers(zoo)
    unneeded = named - needed
    garbage.artifacts = {key: size for key, size in zoo.artifact_sizes().items() if key in unneeded}
    return garbage


def collect(zoo: Zoo, keep: int) -> Garbage:
    zoo.published()
    require_conditional_writes(zoo.store, unless_full=True)
    lease, freed = _lease_making_room(zoo, keep)
    # After Ctrl-C, deletions may be under way, so the lease is left to run out.
    try:
        garbage = find(zoo, keep, freed.artifacts)
        # The records go last, so that a gc which is stopped can be finished by the next.
        garbage.retained = [*lease.delete(garbage.artifacts), *lease.delete(garbage.records)]
    except Exception:
        lease.release()
        raise
    lease.release()
    garbage.records += freed.records
    return garbage


def is_abandoned(result: Entry | Failure, current: Manifest) -> bool:
    published, failure = current.entry_at.get(result.slot), current.failure_at.get(result.slot)
    if published and published.planned >= result.planned:
        return True
    waits_for_its_family = isinstance(result, Entry) and failure is not None and failure.planned == result.planned
    return not waits_for_its_family and datetime.now(UTC) - result.planned > ABANDONED


def leftovers(zoo: Zoo) -> list[str]:
    """The probes and marks of killed runs, in a store that has its pointer."""
    keys = [item.key for item in zoo.store.list("pending") if FIRST_KEY.fullmatch(item.key)]
    for item in zoo.store.list("probes"):
        if (probe := PROBE_KEY.fullmatch(item.key)) and time.time() - int(probe[1]) > ABANDONED.total_seconds():
            keys.append(item.key)
    return keys


def _lease_making_room(zoo: Zoo, keep: int) -> tuple[Lease, Garbage]:
    """Even the lease needs room. In a full store, old records give theirs: unlike an artifact, no run can want one.

    Also returns the records that went, and the artifacts that were unneeded before they did.
    """
    with suppress(FullError):
        return Lease.take(zoo), Garbage()
    garbage = find(zoo, keep)
    for count, key in enumerate(garbage.records, 1):
        zoo.store.delete(key)
        with suppress(FullError):
            return Lease.take(zoo), Garbage(garbage.artifacts, garbage.records[:count])
    raise FullError(f"{zoo.store.url} is full, and the last {keep} manifests leave nothing to delete; lower --keep")


def _precedes(manifest: Manifest, other: Manifest) -> bool:
    """Clocks decide only for manifests from before they were numbered."""
    if manifest.sequence or other.sequence:
        return manifest.sequence <= other.sequence
    return manifest.id == other.parent or manifest.created < other.created


def _keys(results: Iterable[Entry | Failure]) -> set[str]:
    return {file.key for result in results if isinstance(result, Entry) for file in result.all_files}
