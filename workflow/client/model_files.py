"""One model's files in a serving directory, which other processes may also write to."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workflow.architecture import RUN_FILE_KEY, check_host_architecture
from workflow.client import pull
from workflow.compatibility import too_old
from workflow.paths import is_directory
from workflow.records.manifest import Manifest
from workflow.serving.bundle import PLAIN, RUN_FILE_SUFFIX
from workflow.serving.pull import chosen_target
from workflow.serving.record import Hashes, Record, get_zoo_key
from workflow.serving.server import Server
from workflow.serving.stand_in import locked
from workflow.spec.errors import RefusedError, WorkflowError, unknown
from workflow.store import WritableStore
from workflow.zoo import Zoo
from workflow.zoo.families import Member, joined, lasting_ties

log = logging.getLogger("zoofuse")


class ModelFiles:
    def __init__(self, store: WritableStore, directory: Path, model: str, target: str | None) -> None:
        self._store, self._directory, self._model, self._target = store, directory, model, target
        self.graph_path = directory / model
        self.published_hashes: Hashes | None = None
        """Of the model and its family, in the latest manifest that had the model for the target."""
        self.pulled_manifest_id: str | None = None

    def pull_published(self) -> Hashes:
        """Update or repair the directory, and return the hashes that it should now hold."""
        zoo = Zoo(self._store)  # A new one each time, since it keeps its manifest, which can be large.
        pointer, _ = zoo.pointer()
        if pointer and pointer.manifest == self.pulled_manifest_id and self.published_hashes:
            with self.lock_files(self.published_hashes) as is_intact:
                if is_intact:
                    return self.published_hashes
            log.warning("repairing %s: it is damaged, or another target was pulled into its directory", self.graph_path)
        manifest = zoo.published()
        self.pulled_manifest_id, self.published_hashes = None, self._get_family_hashes(manifest)
        pull(zoo, self._directory, target=self._target, only=self._model, manifest=manifest.id)
        self.pulled_manifest_id = manifest.id
        return self.published_hashes

    def find_recorded_hashes(self) -> Hashes | None:
        """Return the hashes of an intact version that an earlier pull wrote for the same store and target."""
        if not is_directory(self._directory):
            return None
        with locked(self._directory):
            record, zoo_key = Record.read(self._directory), get_zoo_key(self._store, PLAIN)
            return record.find_family_hashes(self._directory, zoo_key, self._model, self._target)

    @contextmanager
    def lock_files(self, hashes: Hashes) -> Iterator[bool]:
        """Keep pulls out of the directory, and yield whether its files have `hashes`."""
        if not is_directory(self._directory):
            yield False
            return
        with locked(self._directory):
            yield Record.read(self._directory).has_hashes(self._directory, hashes)

    def check_host(self, hashes: Hashes) -> None:
        """Raise unless this host may serve the files. They may have been pulled on behalf of another."""
        server = Server.installed()
        for path in (path for path in hashes if path.lower().endswith(f".onnx{RUN_FILE_SUFFIX}")):
            model, run = path.removesuffix(RUN_FILE_SUFFIX), json.loads((self._directory / path).read_bytes())
            check_host_architecture(model, run.get(RUN_FILE_KEY))
            cause = server and too_old(server.name, server.onnxruntime, run.get("onnxruntime"))
            if cause and run.get("status") != "original":
                raise WorkflowError(f"cannot open {model}: {cause}")

    def _get_family_hashes(self, manifest: Manifest) -> Hashes:
        target = chosen_target(manifest, self._target)
        entries = {entry.model: entry for entry in manifest.entries if entry.target == target}
        if self._model not in entries:
            if self.published_hashes:
                raise RefusedError(f"manifest {manifest.id} no longer has it")
            if any(entry.model == self._model for entry in manifest.entries):
                raise RefusedError(f"{self._model} is not published for the target '{target}'")
            raise RefusedError(unknown("model", self._model, entries))
        families = joined(lasting_ties(map(Member.of, entries.values())))
        family = next(family for family in families if self._model in family)
        return {path: digest for model in family for path, digest in PLAIN.bundle(entries[model]).hashes.items()}
