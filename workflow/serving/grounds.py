"""Where a pull may put its working files, and how it puts a change in place. A destination can span several disks."""

import hashlib
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from workflow.paths import is_mount_point, is_symlink, list_directory, resolve_path
from workflow.serving.moves import Change, is_file, prune, rearrange, status_of
from workflow.serving.stand_in import PART, StandIn, UnsuitedError

WORKSPACE = ".zoofuse-work"
OLD_STAGING = ".zoofuse-staging"
"""What a pull of 0.1.0 left if it was killed."""


class Grounds:
    def __init__(self, root: Path, folders_are_models: bool) -> None:
        self.root, self._folders_are_models = root, folders_are_models
        self._homes = {root: root}

    def home(self, path: Path) -> Path:
        """The nearest folder above the path that is the root, a link or a mount point. Renames stay within it."""
        folder = path.parent
        if folder not in self._homes:
            self._homes[folder] = folder if is_symlink(folder) or is_mount_point(folder) else self.home(folder)
        return self._homes[folder]

    def spare(self, path: Path) -> Path:
        """A new name on the path's disk. It is a hidden file's, since a server may take any folder for a model."""
        return self.home(path) / f"{PART}{uuid.uuid4().hex}"

    def folder_of(self, change: Change) -> Path:
        return Path(os.path.commonpath([path.parent for path in change.paths]))

    def switch(self, change: Change) -> None:
        """Make all of the change, or none of it."""
        try:
            if len(change.paths) == 1 and is_file(path := min(change.paths)):
                _switch_one(path, change.puts.get(path))
            elif not self._switch_by_stand_in(change):
                rearrange(change, self.spare)
        finally:
            for path in change.paths:
                self.prune(path)

    def prune(self, path: Path) -> None:
        prune([path], self.home(path))

    def recover(self, paths: Iterable[Path]) -> None:
        """Finish what a killed pull left on the disks of these paths."""
        for path in paths:
            with suppress(OSError):  # Its model fails when its turn comes.
                self.home(path)
        for home in set(self._homes.values()):
            for workspace in _workspaces(home):
                StandIn(workspace).finish()
        self.sweep()

    def sweep(self) -> None:
        shutil.rmtree(self.root / OLD_STAGING, ignore_errors=True)
        for home in set(self._homes.values()):
            with suppress(OSError):  # The next pull tries again.
                for part in list_directory(home, f"{PART}*"):
                    part.unlink()

    def _switch_by_stand_in(self, change: Change) -> bool:
        homes = {self.home(path) for path in change.paths}
        if len(homes) > 1:
            return False
        home, folder = homes.pop(), self.folder_of(change)
        while not status_of(folder.parent):
            folder = folder.parent
        beside, within = _workspaces(home)
        may_be_within = folder != home and not (self._folders_are_models and home == self.root)

        def real(path: Path) -> Path:
            return real_home / path.relative_to(home)

        real_home = resolve_path(home)
        puts = {real(path): file for path, file in change.puts.items()}
        graphs = {real(graph) for graph in change.graphs if graph.is_relative_to(home)}
        for workspace in (beside, within) if may_be_within else (beside,):
            with suppress(UnsuitedError):
                StandIn(workspace).switch(
                    real(folder), Change(puts, set(map(real, change.drops)), graphs), folder != home
                )
                return True
        return False


def _switch_one(path: Path, new: Path | None) -> None:
    if new:
        new.replace(path)
    else:
        path.unlink()


def _workspaces(home: Path) -> tuple[Path, Path]:
    """The first choice is outside, where no server looks."""
    real = resolve_path(home)
    name = hashlib.sha256(bytes(real)).hexdigest()[:8]
    return real.parent / f"{WORKSPACE}-{name}", real / WORKSPACE
