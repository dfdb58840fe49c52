"""Reads the samples that a config names. They travel with each job, since a worker may not see the driver's disk."""

from pathlib import Path

from workflow.paths import is_directory, is_file, iter_files
from workflow.spec.errors import ConfigError
from workflow.spec.samples import SUFFIXES, TEST_DATA_FILE, chosen

MOST_BYTES = 2**29


def read_samples(place: Path) -> dict[str, bytes]:
    """Their contents, by their paths within the folder, or by name for a single file."""
    try:
        is_folder = is_directory(place)
        place.stat()
        root = place if is_folder else place.parent
        files = [str(path.relative_to(root)) for path in (iter_files(place) if is_folder else [place]) if is_file(path)]
        names = [*chosen(files), *sorted(filter(TEST_DATA_FILE.fullmatch, files))]
        if not names:
            known = " ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
            raise ConfigError(f"`samples` names {place}, which holds none: their names end in one of {known}")
        if sum((root / name).stat().st_size for name in names) > MOST_BYTES:
            raise ConfigError(f"`samples` names {place}, which holds over {MOST_BYTES >> 20} MiB: a few dozen will do")
        return {name: (root / name).read_bytes() for name in names}
    except OSError as error:
        raise ConfigError(f"`samples` names {place}, but {error.filename} cannot be read: {error.strerror}") from None
