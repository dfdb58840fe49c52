"""Cuts an archive into parts, and joins them again wherever they arrive, together or one by one."""

import hashlib
import shutil
from pathlib import Path

from benchmarks.workspace import BenchmarkError

PART_SIZE = 45 * 2**20
Checksums = dict[str, str]
"""The SHA-256 of each part, by its name, in order."""


def split(archive: Path, folder: Path, size: int = PART_SIZE) -> Checksums:
    checksums: Checksums = {}
    with archive.open("rb") as file:
        while content := file.read(size):
            name = f"{len(checksums) + 1:02}.part"
            (folder / name).write_bytes(content)
            checksums[name] = hashlib.sha256(content).hexdigest()
    return checksums


def collect(checksums: Checksums, arrivals: Path, kept: Path) -> list[str]:
    """Keeps each sound part that has arrived, and returns the names of those still missing."""
    kept.mkdir(parents=True, exist_ok=True)
    damaged = []
    for name, checksum in checksums.items():
        # A part is kept under its checksum, so that two bundles' parts never mix.
        if (kept / checksum).exists() or not (arrivals / name).exists():
            continue
        copy = shutil.copyfile(arrivals / name, kept / "unchecked")
        if hashlib.sha256(copy.read_bytes()).hexdigest() == checksum:
            copy.rename(kept / checksum)
        else:
            damaged.append(name)
    if damaged:
        raise BenchmarkError(f"{', '.join(damaged)} in {arrivals}: damaged, or from another bundle. Send it again.")
    return [name for name, checksum in checksums.items() if not (kept / checksum).exists()]


def join(checksums: Checksums, kept: Path, archive: Path) -> None:
    with archive.open("wb") as file:
        for checksum in checksums.values():
            file.write((kept / checksum).read_bytes())
