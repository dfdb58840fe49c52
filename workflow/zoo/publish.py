"""Merges a run's results into the current manifest."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

from workflow.records.manifest import Entry, Failure, Manifest, Result, Slot
from workflow.report.text import some
from workflow.store import StoreError, in_parallel
from workflow.zoo import Zoo, pending_key
from workflow.zoo.families import clashes, families
from workflow.zoo.pointer import commit

VANISHED = "its files are not in the publish store; a folder store must be the same folder on every node"


class Changes(Protocol):
    """What a run's plan says of the manifest, apart from its jobs."""

    base: Manifest
    removed: list[Slot]
    recovered: list[Slot]
    cleaned: dict[Slot, Entry]

    @property
    def named(self) -> Mapping[Slot, Result]:
        """Every model that the config names and its source holds, whether the run takes it or not."""

    def is_as_listed(self, entry: Entry) -> bool:
        """Whether it was made from the files that the run found in the source."""

    def find_regression(self, previous: Entry | None, new: Entry) -> str | None:
        """Return why `new` must not replace the published entry `previous`, or None if it may."""


def foreign(entry: Entry) -> str:
    return (
        f"it is published from another source, {entry.source.origin or entry.source.url}; if another config publishes "
        "that, give one of the two stores another name, and if the store has moved, run once with --adopt"
    )


def publish(
    zoo: Zoo, plan: Changes, results: list[Entry | Failure], hold: bool = False
) -> tuple[Manifest, dict[Slot, Failure]]:
    """Also returns the entries that could not be published. With `hold` it is a rollback, and holds its models."""
    refused: dict[Slot, Failure] = {}

    def change(current: Manifest) -> Manifest:
        # gc moves the pointer before it deletes, so what is there now is still there if the swap succeeds.
        incomplete = zoo.incomplete(result for result in results if isinstance(result, Entry))
        merge = Merge(current, plan, results, hold)
        merge.fail(incomplete, VANISHED)
        merge.reject_regressions()
        merge.keep_families_whole()
        refused.clear()
        refused.update(merge.refused)
        return merge.manifest()

    manifest = commit(zoo, change, "rollback" if hold else "run")
    # The note of an entry that was left out stays, for the next run to publish it and for gc to find its files by.
    done = [r for r in results if (r.lasting if isinstance(r, Failure) else manifest.entry_at.get(r.slot) == r)]
    with suppress(StoreError):  # A note that stays does no harm.
        in_parallel(zoo.store.delete, map(pending_key, done))
    return manifest, refused


class Merge:
    """What another run has published since the plan was made stays, if that run listed the source later."""

    def __init__(self, current: Manifest, plan: Changes, results: Iterable[Entry | Failure], hold: bool) -> None:
        self._current, self._plan, self._hold = current, plan, hold
        self.refused: dict[Slot, Failure] = {}
        self._results: dict[Slot, Entry | Failure] = {}
        held, base = set() if hold else set(current.held), plan.base
        self._removed = {
            slot
            for slot in plan.removed
            if slot[0] not in held and current.entry_at.get(slot) == base.entry_at.get(slot)
        }
        for result in results:
            newcomer = _since(base.entry_at, current.entry_at, result.slot)
            if isinstance(newcomer, Entry) and newcomer.source.origin != result.source.origin:
                self.refused[result.slot] = Failure(**result.inputs, reason=foreign(newcomer), lasting=False)
            elif result.model not in held and not _is_later(newcomer, result):
                self._results[result.slot] = result

    def fail(self, entries: Iterable[Entry], reason: str, keep_verdict: bool = False) -> None:
        for entry in entries:
            if entry.slot in self._results:
                failure = Failure(
                    **entry.inputs, reason=reason, lasting=False, verdict=entry.verdict if keep_verdict else None
                )
                self._results[entry.slot] = self.refused[entry.slot] = failure

    def reject_regressions(self) -> None:
        """A rejected entry's note stays, so each later run compares it again without repeating its job."""
        for slot, result in list(self._results.items()):
            previous = self._current.entry_at.get(slot)
            if isinstance(result, Entry) and (reason := self._plan.find_regression(previous, result)):
                self.fail([result], reason, keep_verdict=True)

    def keep_families_whole(self) -> None:
        """A family moves to another version of its source only if all of it does."""
        entries = self._entries()
        for target in {target for _, target in (*self._results, *self._removed)}:
            known = [*self._current.entries, *self._results.values(), *self._plan.named.values()]
            known = [result for result in known if result.target == target]
            for family in families([result for result in known if isinstance(result, Entry)], absent=known):
                if len(family) > 1:
                    self._keep_whole({(model, target) for model in family}, entries)

    def manifest(self) -> Manifest:
        current, base = self._current, self._plan.base
        failures = {slot: failure for slot, failure in current.failure_at.items() if slot not in self._removed}
        for slot in self._plan.recovered:
            if failures.get(slot) == base.failure_at[slot]:
                del failures[slot]
        for slot, result in self._results.items():
            if _is_later(_since(base.failure_at, current.failure_at, slot), result):
                continue
            if isinstance(result, Entry):
                failures.pop(slot, None)
            elif not self._hold and not (slot in failures and _repeats(result, failures[slot])):
                failures[slot] = result
        changed = [*self._removed, *(slot for slot, result in self._results.items() if isinstance(result, Entry))]
        held = {*current.held, *(model for model, _ in changed if self._hold)}
        return current.holding(self._entries().values(), failures.values(), held)

    def _entries(self) -> dict[Slot, Entry]:
        staying = {slot: entry for slot, entry in self._current.entry_at.items() if slot not in self._removed}
        for slot, cleaned in self._plan.cleaned.items():
            if staying.get(slot) == self._plan.base.entry_at[slot]:
                staying[slot] = cleaned
        return staying | {slot: result for slot, result in self._results.items() if isinstance(result, Entry)}

    def _keep_whole(self, family: set[Slot], entries: dict[Slot, Entry]) -> None:
        present = [entries[slot] for slot in family if slot in entries]
        behind = {entry.model for entry in present if not self._plan.is_as_listed(entry)} | clashes(present).keys()
        behind |= {slot[0] for slot in family if slot in self._plan.named and slot not in entries}
        if not behind:
            return
        self._removed -= family
        for entry in present:
            earlier = self._current.entry_at.get(entry.slot)
            if earlier and earlier.source.served_files == entry.source.served_files:
                continue  # Another build of the same version mixes nothing.
            if others := sorted(behind - {entry.model}):
                reason = (
                    f"it is built, but works together with {some(others)}, and waits until that is at the same "
                    "version; repair that, or unpublish it: delete or exclude it, and use --prune"
                )
            else:
                reason = "its files changed during the run; the next run takes the new version"
            self.fail([entry], reason)


def _since(before: Mapping[Slot, Result], now: Mapping[Slot, Result], slot: Slot) -> Result | None:
    """What another writer has put there."""
    return now.get(slot) if now.get(slot) != before.get(slot) else None


def _is_later(other: Result | None, result: Result) -> bool:
    """Clocks decide only between runs that overlapped, so a driver whose clock is wrong blocks no later run."""
    return other is not None and other.planned > result.planned


def _repeats(failure: Failure, earlier: Failure) -> bool:
    return failure.model_copy(update={"planned": earlier.planned}) == earlier
