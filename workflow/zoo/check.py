"""Checks the publish store against its manifests, and mends what can be mended without building."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Literal, NamedTuple

from workflow.records.manifest import ArtifactFile, Entry, Manifest, Pointer
from workflow.report.text import some
from workflow.store import ChangedError, MissingError, in_parallel
from workflow.zoo import FIRST_KEY, PENDING_KEY, POINTER, DamagedError, Zoo, manifest_key
from workflow.zoo.garbage import is_abandoned, leftovers
from workflow.zoo.pointer import is_locked, is_postdated, move, require_conditional_writes, unlocked_pointer


@dataclass(frozen=True)
class Finding:
    state: Literal["damaged", "mended", "stray"]
    """What is `stray` does no harm to the published zoo."""
    key: str
    problem: str
    remedy: str


class Fault(NamedTuple):
    finding: Finding
    mend: Callable[[], Finding] | None = None
    """Returns the finding as it stands afterwards."""


class Link(NamedTuple):
    """A manifest's place in the history."""

    sequence: int
    created: datetime
    parent: str | None


def check(zoo: Zoo, repair: bool = False) -> list[Finding]:
    findings, may_write = [], False
    for finding, mend in Inspection(zoo).faults():
        if repair and mend and not may_write:
            require_conditional_writes(zoo.store, unless_full=True)
            may_write = True
        findings.append(mend() if repair and mend else finding)
    return findings


class Inspection:
    def __init__(self, zoo: Zoo) -> None:
        self._zoo = zoo
        self._links: dict[str, Link] = {}
        self._damaged: list[str] = []
        self._files: dict[str, ArtifactFile] = {}
        self._named_by: dict[str, str] = {}
        """The latest manifest that names each file."""
        self._current = Manifest.empty()
        # They are read before the pointer, so that a run beside this cannot make the pointer look old.
        for manifest_id in zoo.manifest_ids():
            with suppress(MissingError):
                self._read(manifest_id)

    def faults(self) -> Iterator[Fault]:
        yield from self._pointer_faults()
        for key in self._damaged:
            finding = Finding("damaged", key, "it cannot be read", "--repair moves it under damaged/")
            yield Fault(finding, partial(self._set_aside, finding))
        yield from self._note_faults()
        yield from self._artifact_faults()

    def _read(self, manifest_id: str) -> None:
        try:
            manifest = self._zoo.manifest(manifest_id)
        except DamagedError:
            self._damaged.append(manifest_key(manifest_id))
            return
        self._links[manifest_id] = Link(manifest.sequence, manifest.created, manifest.parent)
        for entry in manifest.entries:
            for file in entry.all_files:
                self._files[file.key], self._named_by[file.key] = file, manifest_id

    def _pointer_faults(self) -> Iterator[Fault]:
        zoo, token = self._zoo, None
        with suppress(MissingError):
            _, token = zoo.store.read(POINTER)
        try:
            pointer, _ = zoo.pointer()
            self._current = zoo.pointed_at(pointer) if pointer else self._current
            # One manifest that follows it may be that of a killed run. Two show that the pointer has been there.
            following = {manifest for manifest, link in self._links.items() if link.parent == self._current.id}
            if any(link.parent in following for link in self._links.values()):
                raise DamagedError(f"it names the manifest {self._current.id}, though later ones were published")
        except DamagedError as error:
            latest = self._latest()
            self._current = zoo.manifest(latest) if latest else Manifest.empty()
            remedy = f"--repair points it at {latest}" if latest else "no manifest is left, so --repair starts anew"
            problem = error.damage.removeprefix(f"{zoo.store.url}/").replace(POINTER, "it", 1)
            finding = Finding("damaged", POINTER, problem, remedy)
            yield Fault(finding, partial(self._restore, finding, latest, token))
            return
        if pointer and pointer.locked_until and (is_postdated(pointer) or not is_locked(pointer)):
            problem = f"it holds a lease of gc's until {pointer.locked_until:%Y-%m-%d %H:%M %Z}"
            finding = Finding("damaged" if is_locked(pointer) else "stray", POINTER, problem, "--repair ends it")
            yield Fault(finding, partial(self._end_lease, finding))

    def _note_faults(self) -> Iterator[Fault]:
        zoo = self._zoo
        for key, result in zoo.notes().items():
            if result is None:
                finding = Finding("damaged", key, "the note cannot be read", "--repair deletes it")
                yield Fault(finding, partial(self._delete, replace(finding, state="mended", remedy="deleted")))
            elif is_abandoned(result, self._current):
                yield Fault(Finding("stray", key, f"no run will publish this note on {result.model}", "gc deletes it"))
            if isinstance(result, Entry):
                self._files = {file.key: file for file in result.all_files} | self._files
        for key in leftovers(zoo) if self._current.id else ():
            yield Fault(Finding("stray", key, "a run that was killed left it", "gc deletes it"))
        for item in zoo.store.list("pending"):
            if not (PENDING_KEY.fullmatch(item.key) or FIRST_KEY.fullmatch(item.key)):
                yield Fault(Finding("stray", item.key, "zoofuse did not write it", "it is ignored"))

    def _artifact_faults(self) -> Iterator[Fault]:
        readers: dict[str, set[str]] = defaultdict(set)
        for entry in self._current.entries:
            for file in entry.all_files:
                self._files[file.key] = file
                readers[file.key].add(entry.model)
        stored = self._zoo.artifact_sizes()
        present = [file for key, file in self._files.items() if key in stored]
        corrupt = {file.key for file in in_parallel(self._if_corrupt, present) if file}
        for key in sorted(corrupt | (self._files.keys() - stored.keys())):
            problem = "it is corrupt" if key in corrupt else "it is missing"
            if models := sorted(readers[key]):
                held = "; as a rollback holds that, release it first" if set(models) & set(self._current.held) else ""
                finding = Finding("damaged", key, f"{problem}, and {some(models)} needs it", f"run rebuilds it{held}")
                deleted = replace(finding, remedy=f"deleted, so that the next {finding.remedy}")
            elif key in self._named_by or key in corrupt:
                use = f"a rollback to {self._named_by[key]} needs it" if key in self._named_by else "a note names it"
                finding = Finding("stray", key, f"{problem}, and {use}", "no published model needs it")
                deleted = replace(finding, state="mended", remedy="deleted")
            else:
                continue  # A note comes before its files.
            if key in corrupt:
                finding = replace(finding, state="damaged", remedy=f"--repair deletes it; {finding.remedy}")
            yield Fault(finding, partial(self._delete, deleted) if key in corrupt else None)

    def _if_corrupt(self, file: ArtifactFile) -> ArtifactFile | None:
        with suppress(MissingError):  # gc has just deleted it.
            return file if self._zoo.store.sha256(file.key) != file.sha256 else None
        return None

    def _latest(self) -> str | None:
        """Of two with the same parent, the earlier is that of a run that was killed before its swap."""
        parents = {link.parent for link in self._links.values()}
        ends = [manifest for manifest in self._links if manifest not in parents]
        return max(ends, key=lambda end: (self._links[end].sequence, self._links[end].created), default=None)

    def _restore(self, finding: Finding, latest: str | None, token: str | None) -> Finding:
        if latest is None:
            return self._delete(replace(finding, state="mended", remedy="deleted, as no manifest is left"))
        # The old revision is unknown, and the clock gives one that the pointer has never had.
        restored = Pointer(manifest=latest, revision=time.time_ns() // 10**6)
        with suppress(ChangedError):  # Another repair came first, or the reply to our own write was lost.
            move(self._zoo, restored, token)
        return replace(finding, state="mended", remedy=f"it now names {self._zoo.published().id}")

    def _end_lease(self, finding: Finding) -> Finding:
        pointer, token = unlocked_pointer(self._zoo)
        if pointer and pointer.locked_until:
            with suppress(ChangedError):  # Any other write replaces it too.
                move(self._zoo, pointer, token)
        return replace(finding, state="mended", remedy="ended")

    def _set_aside(self, finding: Finding) -> Finding:
        store = self._zoo.store
        store.write(f"damaged/{finding.key}", store.read(finding.key)[0])
        return self._delete(replace(finding, state="mended", remedy=f"moved to damaged/{finding.key}"))

    def _delete(self, finding: Finding) -> Finding:
        self._zoo.store.delete(finding.key)
        return finding
