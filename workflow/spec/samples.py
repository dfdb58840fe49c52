"""Which files are samples. The plan, which fetches them, and the trial, which reads them, must agree on that."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Literal

Medium = Literal["arrays", "text", "images", "audio"]
SUFFIXES: dict[Medium, tuple[str, ...]] = {
    "arrays": (".npz",),
    "text": (".txt", ".tsv"),
    "images": (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".ogg", ".mp3"),
}
MOST_FILES: dict[Medium, int] = {"text": 1024, "images": 32, "audio": 16}
TEXT_FILE, FOLDER = "samples.txt", "samples"
"""What they are called beside a model."""
TEST_DATA_FILE = re.compile(r"(?:(.*)/)?test_data_set_[^/]*/[^/]+", re.DOTALL)
TOKENIZERS_TEXT = ("vocab.txt", "merges.txt", "labels.txt")


def medium_of(path: str) -> Medium | None:
    """By a path within the folder of samples. What is hidden there, or in a hidden folder, is none."""
    file = PurePosixPath(path.lower())
    if any(part.startswith(".") for part in file.parts) or file.name in TOKENIZERS_TEXT:
        return None
    return next((medium for medium, suffixes in SUFFIXES.items() if file.suffix in suffixes), None)


def chosen(paths: Iterable[str]) -> list[str]:
    """The samples among a folder's files. Where a medium has too many, they are taken at even steps."""
    listed, taken = sorted(paths), []
    for medium in SUFFIXES:
        files = [path for path in listed if medium_of(path) == medium]
        count = min(len(files), MOST_FILES.get(medium, len(files)))
        taken += [files[n * len(files) // count] for n in range(count)]
    return taken
