"""The publish store: its pointer, its manifests and their history, and the results that await a manifest."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from workflow.records import Record
from workflow.records.manifest import FORMAT, MANIFEST_ID, ArtifactFile, Entry, Failure, Manifest, Pending, Pointer
from workflow.spec.errors import RefusedError
from workflow.store import Location, MissingError, WritableStore, in_parallel, open_store
from workflow.zoo.parsing import MalformedError, ManifestParser, format_of, parse

POINTER = "current.json"
MANIFEST_KEY = re.compile(rf"manifests/({MANIFEST_ID})\.json")
PENDING_KEY = re.compile(r"pending/[0-9a-f]{64}\.json")
FIRST_KEY = re.compile(rf"pending/first-({MANIFEST_ID})")
PROBE_KEY = re.compile(r"probes/(\d+)-[0-9a-f]{32}")

R = TypeVar("R", bound=Record)


class DamagedError(RefusedError):
    def __init__(self, damage: str) -> None:
        super().__init__(f"{damage}; `zoofuse check --repair` mends the store")
        self.damage = damage


def manifest_key(manifest_id: str) -> str:
    return f"manifests/{manifest_id}.json"


def pending_key(result: Entry | Failure) -> str:
    name = f"{result.slot} {result.planned.isoformat()} {[file.key for file in getattr(result, 'files', ())]}"
    return f"pending/{hashlib.sha256(name.encode()).hexdigest()}.json"


def first_key(manifest_id: str) -> str:
    """Stands while a store's first manifest awaits its pointer, which is then not taken for lost."""
    return f"pending/first-{manifest_id}"


class Zoo:
    def __init__(self, store: WritableStore) -> None:
        self.store = store
        self._latest: Manifest | None = None
        self._parse_manifest = ManifestParser()

    @classmethod
    def at(cls, location: Location) -> "Zoo":
        return cls(open_store(location))

    def pointer(self) -> tuple[Pointer, str] | tuple[None, None]:
        """The pointer, and the token for swapping it. None only for a store in which nothing was ever published."""
        with suppress(MissingError):
            return self.read(POINTER, Pointer)
        manifests = set(self.manifest_ids())
        if not manifests or manifests <= set(self._names("pending", FIRST_KEY)):
            return None, None
        with suppress(MissingError):  # A first run may have just published.
            return self.read(POINTER, Pointer)
        raise DamagedError(f"{self.store.url}/{POINTER} is missing, though the store holds manifests")

    def current(self) -> Manifest | None:
        pointer, _ = self.pointer()
        return self.pointed_at(pointer) if pointer else None

    def pointed_at(self, pointer: Pointer) -> Manifest:
        with suppress(MissingError):
            return self.manifest(pointer.manifest)
        if (now := self.pointer()[0]) and now.manifest != pointer.manifest:  # It was replaced, and gc was quick.
            return self.pointed_at(now)
        raise DamagedError(f"{self.store.url}/{POINTER} names the manifest {pointer.manifest}, which is missing")

    def published(self) -> Manifest:
        """The current manifest, for a command that needs one."""
        if manifest := self.current():
            return manifest
        raise RefusedError(f"nothing is published in {self.store.url} yet; `zoofuse run` does that")

    def named(self, manifest_id: str) -> Manifest:
        """By an id that the user gave."""
        if re.fullmatch(MANIFEST_ID, manifest_id):
            with suppress(MissingError):
                return self.manifest(manifest_id)
        raise RefusedError(f"there is no manifest '{manifest_id}'; `zoofuse history` lists them")

    def manifest(self, manifest_id: str) -> Manifest:
        manifest = self._latest
        if manifest is None or manifest.id != manifest_id:
            manifest, _ = self._read(key := manifest_key(manifest_id), self._parse_manifest)
            if manifest.id != manifest_id:
                raise DamagedError(f"{self.store.url}/{key} is damaged: it holds another manifest")
            self._latest = manifest
        return manifest

    def manifest_ids(self) -> list[str]:
        """Of every manifest in the store, oldest first. Some may never have been current."""
        return sorted(self._names("manifests", MANIFEST_KEY))

    def parent(self, manifest: Manifest) -> Manifest | None:
        """None for the first manifest, and for the oldest that `gc` has kept."""
        try:
            return self.manifest(manifest.parent) if manifest.parent else None
        except MissingError:
            return None

    def history(self, start: Manifest | None = None) -> Iterator[Manifest]:
        """Every manifest that was once current, newest first."""
        manifest = start or self.current()
        while manifest:
            yield manifest
            manifest = self.parent(manifest)

    def note(self, result: Entry | Failure) -> None:
        self.store.write(pending_key(result), Pending(result=result).model_dump_json().encode())

    def notes(self) -> dict[str, Entry | Failure | None]:
        """By key. None stands for one that is damaged, whose job is simply done again."""

        def read(key: str) -> dict[str, Entry | Failure | None]:
            try:
                return {key: self.read(key, Pending)[0].result}
            except MissingError:  # Another run has just published it.
                return {}
            except DamagedError:
                return {key: None}

        keys = [item.key for item in self.store.list("pending") if PENDING_KEY.fullmatch(item.key)]
        return {key: result for found in in_parallel(read, keys) for key, result in found.items()}

    def artifact_sizes(self) -> dict[str, int]:
        return {item.key: item.size for item in self.store.list("artifacts")}

    def incomplete(self, entries: Iterable[Entry], listed: dict[str, int] | None = None) -> list[Entry]:
        """Those of the entries that name a file which the store lacks. `listed` spares asking for each file."""
        entries, listed = list(entries), listed or {}
        unseen = {file.key: file for entry in entries for file in entry.all_files if listed.get(file.key) != file.size}
        lacking = {key for key, held in zip(unseen, in_parallel(self.holds, unseen.values()), strict=True) if not held}
        return [entry for entry in entries if lacking and any(file.key in lacking for file in entry.all_files)]

    def holds(self, file: ArtifactFile) -> bool:
        with suppress(MissingError):
            return self.store.stat(file.key).size == file.size
        return False

    def holds_intact(self, file: ArtifactFile) -> bool:
        """Reads all of it."""
        with suppress(MissingError):
            return self.holds(file) and self.store.sha256(file.key) == file.sha256
        return False

    def read(self, key: str, kind: type[R]) -> tuple[R, str]:
        return self._read(key, partial(parse, kind=kind))

    def _read(self, key: str, parser: Callable[[bytes], R]) -> tuple[R, str]:
        content, token = self.store.read(key)
        where = f"{self.store.url}/{key}"
        try:
            if (found := format_of(content)) > FORMAT:
                raise RefusedError(f"{where} has format {found}, which is newer than {FORMAT}; upgrade zoofuse")
            return parser(content), token
        except MalformedError as error:
            raise DamagedError(f"{where} is damaged, or was not written by zoofuse: {error}") from None

    def _names(self, folder: str, pattern: re.Pattern[str]) -> list[str]:
        return [match[1] for item in self.store.list(folder) if (match := pattern.fullmatch(item.key))]
