"""The files that are published with a graph: those of its format, and those that `side_files` names."""

import re
import tempfile
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import dirname, join, normpath, split

from workflow.planning.model_formats import ModelFormats, get_model_directories, is_format_file
from workflow.spec.config_globs import is_graph, matches
from workflow.spec.config_sections import ModelEntry
from workflow.spec.samples import FOLDER, TEST_DATA_FILE, TEXT_FILE
from workflow.store import Location, StoreError, in_parallel, open_source

MAX_INDEX_BYTES = 16 * 2**20
"""A larger file is not read for its references."""
GRAPH_COMPANION = re.compile(r"\.onnx([._]dat(a|\d)(_\d+)?|\.run\.json)$", re.IGNORECASE)
"""The names that a published graph's weights and run options take, which a side file would replace."""


class UnreadableIndexError(Exception):
    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key


class SideFileFinder:
    def __init__(self, location: Location, sizes: Mapping[str, int], model_entries: Sequence[ModelEntry]) -> None:
        """`sizes` has the size of each file in the store, by key."""
        self._location, self._sizes, self._model_entries = location, sizes, model_entries
        self._sorted_keys = sorted(sizes)
        names_by_directory: dict[str, set[str]] = defaultdict(set)
        for directory, name in map(split, sizes):
            names_by_directory[directory].add(name)
        self._formats = ModelFormats(names_by_directory, self._read_file)
        self._contents: dict[str, bytes | None] = {}
        self._side_files: dict[str, list[str]] = {}

    def prefetch_index_files(self, graphs: Iterable[str]) -> None:
        in_parallel(self._download_file, {key for graph in graphs for key in self._formats.list_index_files(graph)})

    def find_side_files(self, graph: str) -> list[str]:
        """Return their keys, sorted. Raises `UnreadableIndexError` if a file that references others cannot be read."""
        if graph not in self._side_files:
            configured = (key for pattern in self.get_patterns(graph) for key in self.expand_pattern(pattern, graph))
            self._side_files[graph] = sorted(self._formats.find_side_files(graph).union(configured))
        return self._side_files[graph]

    def may_be_side_file(self, key: str, graph: str) -> bool:
        """Decide by the name alone, for a version of `graph` that the store may no longer have."""
        return is_format_file(key, graph) or any(_selects(pattern, graph, key) for pattern in self.get_patterns(graph))

    def get_patterns(self, graph: str) -> list[str]:
        """Of every entry that selects `graph`, since a model has the same side files on all targets."""
        entries = (entry for entry in self._model_entries if entry.side_files and is_selected(graph, [entry]))
        return [pattern for entry in entries for pattern in entry.side_files]

    def expand_pattern(self, pattern: str, graph: str) -> Iterator[str]:
        for directory, _ in _anchor_pattern(pattern, graph):
            # "0" is the character after "/".
            start, end = (bisect_left(self._sorted_keys, directory + separator) for separator in "/0")
            keys = self._sorted_keys[start:end] if directory else self._sorted_keys
            yield from (key for key in keys if _selects(pattern, graph, key))

    def _read_file(self, key: str) -> bytes:
        self._download_file(key)
        if (content := self._contents[key]) is None:
            raise UnreadableIndexError(key)
        return content

    def _download_file(self, key: str) -> None:
        if key in self._contents:
            return
        self._contents[key] = None if self._sizes[key] <= MAX_INDEX_BYTES else b""
        if self._contents[key] is None:
            with suppress(StoreError), tempfile.TemporaryDirectory() as directory:
                open_source(self._location).download(key, path := Path(directory, "index"))
                self._contents[key] = path.read_bytes()


def is_selected(path: str, model_entries: Collection[ModelEntry]) -> bool:
    return any(
        any(matches(pattern, path) for pattern in entry.include) and not entry.excludes(path) for entry in model_entries
    )


def _anchor_pattern(pattern: str, graph: str) -> list[tuple[str, str]]:
    """Return each directory that `pattern` applies to, with the pattern relative to that directory."""
    directory, pattern = dirname(graph), normpath(pattern)
    if not pattern.startswith("../"):
        # Like `include`, a pattern may spell the directory out from the store's root.
        return [(one, pattern.removeprefix(join(one, ""))) for one in get_model_directories(graph)]
    while pattern.startswith("../") and directory:
        directory, pattern = dirname(directory), pattern.removeprefix("../")
    return [(directory, pattern)]


def _selects(pattern: str, graph: str, key: str) -> bool:
    if is_graph(key) or GRAPH_COMPANION.search(key):
        return False
    for directory, relative_pattern in _anchor_pattern(pattern, graph):
        if key.startswith(prefix := join(directory, "")):
            path = key.removeprefix(prefix)
            if relative_pattern == path or (matches(relative_pattern, path) and not _is_hidden_or_sample(path)):
                return True
    return False


def _is_hidden_or_sample(relative_path: str) -> bool:
    parts = relative_path.lower().split("/")
    is_sample = FOLDER in parts[:-1] or parts[-1] == TEXT_FILE or parts[-1].endswith(".npz")
    return is_sample or TEST_DATA_FILE.fullmatch(relative_path) is not None or any(part[0] == "." for part in parts)
