"""A source store's files at one moment, and which of them belong to which graph."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename, dirname

from workflow.planning.model_formats import CONFIG_FILES, TOKENIZER_FILES, get_model_directories
from workflow.planning.side_files import SideFileFinder, UnreadableIndexError, is_selected
from workflow.records.manifest import Entry, Result, Slot, Source, SourceFile, is_inside
from workflow.spec.config_globs import is_graph, reaches
from workflow.spec.config_sections import ModelEntry
from workflow.spec.job import WEIGHTS_SUFFIXES
from workflow.spec.samples import FOLDER, TEST_DATA_FILE, TEXT_FILE, chosen
from workflow.store import Survey

CROWD = 10
"""In a folder with more graphs than this, a sample that is named after one of them belongs to it alone."""
MAX_LINK_WARNINGS = 20


@dataclass
class Folder:
    graphs: set[str] = field(default_factory=set)
    """Their keys, less the `.onnx`."""
    samples: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))
    """By the graph that they belong to; under None, those of every graph."""
    raw_samples: list[str] = field(default_factory=list)
    """Its samples.txt and what lies under its samples/. These also serve the graphs in its onnx/."""
    other_bytes: dict[str | None, int] = field(default_factory=lambda: defaultdict(int))

    def namesake(self, key: str) -> str | None:
        """The graph that a file is named after, as `a.onnx.data` and `a_1.npz` are after `a.onnx`."""
        stems = (key[: separator.start()] for separator in reversed(list(re.finditer(r"[._-]", key))))
        return next((stem for stem in stems if stem in self.graphs), None)


class Listing:
    def __init__(self, survey: Survey, origin: str, model_entries: Sequence[ModelEntry] = ()) -> None:
        """`model_entries` are the config's `models` entries for this store."""
        self.survey, self.origin, self._model_entries = survey, origin, model_entries
        self.location, self.url = survey.location, survey.location.url
        self.items = {item.key: item for item in survey.items}
        self._folders: dict[str, Folder] = defaultdict(Folder)
        keys = sorted(filter(is_usable, self.items))
        self.graphs = list(filter(is_graph, keys))
        for key in self.graphs:
            self._folders[dirname(key)].graphs.add(_stem(key))
        for key in keys:
            self._sort(key)
        self._sort_raw_samples(keys)
        self._selected_graphs = [graph for graph in self.graphs if is_selected(graph, model_entries)]
        self._side_file_finder = SideFileFinder(
            self.location, {key: self.items[key].size for key in keys}, model_entries
        )
        self._side_file_finder.prefetch_index_files(self._selected_graphs)

    def source(self, graph: str, weights: Iterable[str] = ()) -> Source:
        folder = self._folders[dirname(graph)]
        weights, side_files = list(weights), self._list_side_files(graph)
        return Source(
            url=self.url,
            origin=self.origin,
            alone=len(folder.graphs) <= 1,
            graph=self._file(graph),
            weights=tuple(map(self._file, weights)),
            samples=tuple(map(self._file, self._samples(graph))),
            side_files=side_files,
        )

    def again(self, earlier: Source) -> Source:
        """The same model's files as they are now."""
        return self.source(earlier.graph.path, [file.path for file in earlier.weights])

    def own(self, published: Mapping[Slot, Result]) -> dict[Slot, Result]:
        """Those of the results that came from this source, and not from another that has the same name."""
        sources = [result.source for result in published.values()]
        origins = {source.origin for source in sources if source.url == self.url}
        if self.location.kind == "s3":
            # The same bucket and prefix under another endpoint: a file in common shows that the server is the same.
            alike = (source for source in sources if source.origin not in (None, self.origin))
            origins &= {None, *(source.origin for source in alike if self._file(source.graph.path) == source.graph)}

        def is_own(source: Source) -> bool:
            if _without_revision(source.origin or source.url) == _without_revision(self.origin):
                return True
            return source.url == self.url and source.origin in origins

        return {slot: result for slot, result in published.items() if is_own(result.source)}

    def is_behind_skipped_link(self, path: str) -> bool:
        """Return whether `path` is at or under a dead link, or is a graph behind a link that leaves the store."""
        if not self.survey.dead_links.isdisjoint((path, *folders_above(path))):
            return True
        return is_graph(path) and self.is_behind_outside_link(path)

    def is_behind_outside_link(self, path: str) -> bool:
        return not self.survey.outside_links.isdisjoint((path, *folders_above(path)))

    def remove_private_side_files(self, entry: Entry) -> Entry:
        """Return `entry` without the side files that a run would not publish, or `entry` itself if it has none."""
        graph = entry.source.graph.path
        # If the whole model is behind a link, its side files came from the same directory as its graph.
        links = self.survey.outside_links.difference(folders_above(graph))
        private_paths = {
            file.path
            for file in entry.source.side_files
            if not self._side_file_finder.may_be_side_file(file.path, graph)
            or (graph not in links and not links.isdisjoint((file.path, *folders_above(file.path))))
        }
        if not private_paths:
            return entry
        sources = tuple(file for file in entry.source.side_files if file.path not in private_paths)
        artifacts = tuple(file for file in entry.side_files if file.path.partition("/")[2] not in private_paths)
        source = entry.source.model_copy(update={"side_files": sources})
        return entry.model_copy(update={"source": source, "side_files": artifacts})

    def list_warnings(self) -> list[str]:
        """Describe the links that were not followed, and the `side_files` patterns that match nothing."""
        causes = dict.fromkeys(self.survey.dead_links, "has no target")
        causes |= dict.fromkeys(self.survey.outside_links, "leaves the store; copy its target into the store")
        links = sorted(filter(self._is_relevant_link, causes))
        warnings = [f"{self.url}/{key} is left out: it is a link that {causes[key]}" for key in links]
        if len(warnings) > MAX_LINK_WARNINGS:
            warnings[MAX_LINK_WARNINGS:] = [f"{len(links) - MAX_LINK_WARNINGS} more links in {self.url} are left out"]
        finder, patterns, matched_patterns = self._side_file_finder, set[str](), set[str]()
        for graph in self._selected_graphs:
            patterns.update(unmatched := set(finder.get_patterns(graph)) - matched_patterns)
            matched_patterns.update(pattern for pattern in unmatched if any(finder.expand_pattern(pattern, graph)))
        return warnings + [
            f"the `side_files` pattern '{pattern}' matches no file of a model in {self.url}"
            for pattern in sorted(patterns - matched_patterns)
        ]

    def weights_suffix(self, graph: str) -> str:
        """A name for the weights that we write, which no other graph, published as it is, can be reading."""
        free = next((suffix for suffix in WEIGHTS_SUFFIXES if graph + suffix not in self.items), WEIGHTS_SUFFIXES[-1])
        if free == WEIGHTS_SUFFIXES[0]:
            return free
        readers = sum(len(self._folders[folder].graphs) for folder in ("", *folders_above(graph)))
        return free if readers > 1 else WEIGHTS_SUFFIXES[0]

    def likely_weight_bytes(self, graph: str) -> int:
        """Only the graph says which files hold its weights, so before it is fetched their size is a guess."""
        folder = self._folders[dirname(graph)]
        return folder.other_bytes[_stem(graph)] or folder.other_bytes[None] // len(folder.graphs)

    def _sort(self, key: str) -> None:
        if test_data := TEST_DATA_FILE.fullmatch(key):
            self._folders[test_data[1] or ""].samples[None].append(key)
            return
        folder = self._folders[dirname(key)]
        if key.lower().endswith(".npz"):
            folder.samples[folder.namesake(key) if len(folder.graphs) > CROWD else None].append(key)
        elif not is_graph(key) and basename(key) not in CONFIG_FILES and basename(key) not in TOKENIZER_FILES:
            folder.other_bytes[folder.namesake(key)] += self.items[key].size

    def _sort_raw_samples(self, keys: list[str]) -> None:
        within = defaultdict(list)
        for key in keys:
            if basename(key).lower() == TEXT_FILE:
                self._folders[dirname(key)].raw_samples.append(key)
            for folder in folders_above(key) if f"{FOLDER}/" in key else ():
                if basename(folder) == FOLDER:
                    within[folder].append(key.removeprefix(f"{folder}/"))
        for folder, names in within.items():
            self._folders[dirname(folder)].raw_samples += [f"{folder}/{name}" for name in chosen(names)]

    def _samples(self, graph: str) -> list[str]:
        here = dirname(graph)
        folder = self._folders[here]
        above = self._folders[dirname(here)].raw_samples if basename(here) == "onnx" else []
        return [*folder.samples[None], *folder.samples[_stem(graph)], *folder.raw_samples, *above]

    def _list_side_files(self, graph: str) -> tuple[SourceFile, ...]:
        try:
            return tuple(map(self._file, self._side_file_finder.find_side_files(graph)))
        except UnreadableIndexError as error:
            # With no version, its job fails in `fetch`, so the model is not published without the referenced files.
            return (SourceFile(path=error.key),)

    @cached_property
    def _model_directories(self) -> set[str]:
        return {directory for graph in self._selected_graphs for directory in get_model_directories(graph)}

    def _is_relevant_link(self, key: str) -> bool:
        """Return whether a selected graph, or a file of one, could be at or under `key`."""
        entries = [entry for entry in self._model_entries if not entry.excludes(key)]
        if entries and not self._model_directories.isdisjoint((dirname(key), dirname(dirname(key)))):
            return True
        return any(reaches(pattern, key) for entry in entries for pattern in entry.include)

    def _file(self, key: str) -> SourceFile:
        item = self.items.get(key)
        return SourceFile(path=key, version=item.version, size=item.size) if item else SourceFile(path=key)


def is_usable(key: str) -> bool:
    """Python stands in for the bytes of a file name that is not UTF-8 with surrogates, which JSON cannot hold."""
    return is_inside(key) and not re.search("[\ud800-\udfff]", key)


def folders_above(path: str) -> Iterator[str]:
    """The nearest first, and without the store's root."""
    while path := path.rpartition("/")[0]:
        yield path


def _without_revision(origin: str) -> str:
    """Another revision of a repository is another version of the same source."""
    return re.sub(r"@(refs/(pr|convert)/)?[^/]+", "", origin, count=1) if origin.startswith("hf://") else origin


def _stem(graph: str) -> str:
    return graph[: -len(".onnx")]
