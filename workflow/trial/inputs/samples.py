"""Finds the user's samples, beside a model or where the config says, and makes feeds of them."""

import errno
import itertools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workflow.paths import is_directory, is_file, iter_directories, iter_files, list_directory
from workflow.spec.samples import FOLDER, TEXT_FILE, Medium, chosen, medium_of
from workflow.spec.trial import TrialSettings
from workflow.trial.child import Child, ChildError, MachineFaultError, OutOfTimeError
from workflow.trial.edits.graph import Graph
from workflow.trial.errors import DeviceError, SampleError, TrialError
from workflow.trial.inputs.arrays import read_archive, read_folder
from workflow.trial.inputs.decoder import Decoder, Generation, Run
from workflow.trial.inputs.feeds import Feeds, MisfitError, Sample, fit
from workflow.trial.inputs.limits import MAX_TOTAL_BYTES, check_byte_count
from workflow.trial.inputs.prompts import TextInputs
from workflow.trial.inputs.roles import read_roles
from workflow.trial.inputs.signature import Signature
from workflow.trial.redaction import redact_runtime_error

if TYPE_CHECKING:
    from workflow.trial.inputs.text import Text, Tokenized

LOG = logging.getLogger(__name__)
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
FILES_IN_A_BATCH = (1, 1, 1, 1, 2, 2)
LONGEST_PROMPT = 256
"""Of those that a decoder continues, in tokens."""


class Samples:
    def __init__(
        self, model: Path, graph: Graph, signature: Signature, settings: TrialSettings, child: Child, *, alone: bool
    ) -> None:
        """An unreadable sample may be a neighbour's, so it fails only a model that is `alone` or is its namesake."""
        self._model, self._graph, self._signature, self._settings = model, graph, signature, settings
        self._child, self._alone = child, alone
        self._homes = _get_search_directories(model)
        self._notes: list[str] = []
        self.generations: list[Generation] = []

    def read(self, run: Run, notes: list[str]) -> Iterator[Sample]:
        """One at a time. `run` runs the original, and `notes` gets a line on each that is left out."""
        self._notes, found = notes, dict[Medium, dict[str, Path]]()
        # A verdict is published, so it names a sample by its number. File names go only to warnings in the log.
        for number, path in enumerate(list_sample_paths(self._model, self._settings), 1):
            found.setdefault(medium_of(path.name) or "arrays", {})[f"sample {number}"] = path
        total_bytes = 0
        for name, path in found.pop("arrays", {}).items():
            with self._reading(name, [path]):
                arrays = (read_folder if is_directory(path) else read_archive)(path, self._signature)
                feeds = fit(arrays, self._signature)
                total_bytes += sum(value.nbytes for value in feeds.values())
                check_byte_count("it and the samples before it", total_bytes, MAX_TOTAL_BYTES)
                yield Sample(name, feeds)
        for medium, files in found.items():
            name = next(iter(files)) + (f" with {len(files) - 1} more" if len(files) > 1 else "")
            with self._reading(name, list(files.values())):
                yield from self._from_text(files, run) if medium == "text" else self._from_media(medium, files)

    @contextmanager
    def _reading(self, name: str, paths: Sequence[Path]) -> Iterator[None]:
        try:
            yield
        except MisfitError as misfit:
            LOG.warning("%s (%s) is not used: %s", name, paths[0].name, misfit)
            self._notes.append(f"{name} is not used: {misfit}")
        except OutOfTimeError, MachineFaultError:
            raise
        except Exception as error:  # zipfile, zlib, numpy and protobuf each have errors of their own
            LOG.warning("%s (%s) cannot be read: %s", name, paths[0].name, error)
            # zipfile gives EINVAL when it seeks to a corrupt offset. Any other errno says nothing about the sample.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise DeviceError(f"an I/O error occurred while {name} was read: {error.strerror}") from None
            message = f"{name} cannot be read ({_describe_error(error)}): replace or remove it"
            is_named = any(self._settings.samples and path.is_relative_to(self._settings.samples) for path in paths)
            if self._alone or is_named or paths[0].stem == self._model.stem:
                raise TrialError(message) from None
            self._notes.append(message)

    def _from_text(self, files: dict[str, Path], run: Run) -> Iterator[Sample]:
        inputs = TextInputs(self._signature.inputs, read_roles(self._graph, self._signature.inputs))
        tokenized: Tokenized = self._prepare("text:tokenize", files, TOKENIZER_FILES, inputs.length)
        if not tokenized.texts:
            raise MisfitError("it holds no text")
        batches, name = list(inputs.batches(tokenized.texts)), "text samples"
        left = tokenized.pads_left and self._settings.padding != "right"
        for number, batch in enumerate(batches):
            feeds = inputs.padded(batch, tokenized.pad, left=left)
            yield Sample(f"{name}, batch {number + 1}", feeds, calibrates=number % 2 == 1)
        try:
            yield from self._steps(name, inputs, batches, run) if inputs.caches else ()
        except (MisfitError, ChildError) as error:
            cause = redact_runtime_error(error, name) if isinstance(error, ChildError) else str(error)
            self._notes.append(f"no tokens are generated from {name}: {cause:.300}")

    def _steps(self, name: str, inputs: TextInputs, batches: list[list[Text]], run: Run) -> Iterator[Sample]:
        """The last step after the shortest and the longest prompt of each part."""
        decoder, numbers = Decoder(inputs, run, batches[0][0].ids[0]), itertools.count(1)
        for calibrates in (False, True):
            prompts = sorted((text.ids[:LONGEST_PROMPT] for batch in batches[calibrates::2] for text in batch), key=len)
            for prompt in prompts[:1] + prompts[1:][-1:]:
                tokens = []
                for feeds, token in decoder.steps(run, prompt):  # noqa: B007 (the last feeds are the sample)
                    tokens.append(token)
                yield Sample(f"{name}, step {next(numbers)}", feeds, calibrates)
                if not calibrates:
                    self.generations.append(Generation(decoder, prompt, tokens))

    def _from_media(self, medium: Medium, files: dict[str, Path]) -> Iterator[Sample]:
        prepared = self._prepare(f"media:{medium}", files, PREPROCESSOR_FILES)
        waiting = list(zip(files, map(self._by_input, prepared), strict=True))
        takes = next((port.axes[0] for port in self._signature.inputs if port.axes), None)
        for rows in itertools.cycle([takes] if isinstance(takes, int) else FILES_IN_A_BATCH):
            if not waiting:
                return
            name, first = waiting[0]
            alike = [one for one in waiting if all(one[1][key].shape == x.shape for key, x in first.items())][:rows]
            waiting = [one for one in waiting if one[0] not in dict(alike)]
            batch = list(itertools.islice(itertools.cycle(alike), rows if isinstance(takes, int) else len(alike)))
            stacked = {key: np.concatenate([arrays[key] for _, arrays in batch]) for key in first}
            yield Sample(name + (f" with {len(alike) - 1} more" if alike[1:] else ""), fit(stacked, self._signature))

    def _by_input(self, arrays: Feeds) -> Feeds:
        """A model whose one input has another name than the preprocessor's gets its largest array."""
        names = [port.name for port in self._signature.inputs]
        if len(names) == 1 and names[0] not in arrays:
            return {names[0]: max(arrays.values(), key=lambda x: (x.dtype.kind == "f", x.size))}
        return {name: arrays[name] for name in names if name in arrays}

    def _prepare(self, function: str, files: dict[str, Path], needed: Sequence[str], *arguments: Any) -> Any:
        home = next((home for home in self._homes if any(is_file(home / name) for name in needed)), None)
        if home is None:
            raise MisfitError(f"the model has no {needed[0]} beside it")
        try:
            return self._child.call(f"workflow.trial.inputs.{function}", files, home, *arguments)
        except ChildError as error:
            if error.kind in (SampleError.__name__, "crash", "hang"):
                raise
            LOG.warning("%s cannot be applied to the samples: %s", needed[0], error)
            # A missing package is named by an error that has not seen a sample.
            cause = f"{error!s:.300}" if error.kind in ("ImportError", "ModuleNotFoundError") else error.kind
            raise MisfitError(f"the model's {needed[0]} cannot be applied to it: {cause}") from None


def list_sample_paths(model: Path, settings: TrialSettings) -> list[Path]:
    """Return the sample files of `model`, and its `test_data_set_*` directories. Item n - 1 is called `sample n`."""
    directories = _get_search_directories(model)
    paths = [path for path in sorted(directories[0].iterdir()) if _holds_arrays(path)]
    for directory in directories:
        paths += [path for path in sorted(directory.iterdir()) if path.name.lower() == TEXT_FILE]
        paths += _within(directory / FOLDER)
    if settings.samples:
        configured = Path(settings.samples)
        paths += _within(configured) + _list_test_data_sets(configured) if is_directory(configured) else [configured]
    return paths


def _get_search_directories(model: Path) -> list[Path]:
    directory = model.absolute().parent
    return [directory, directory.parent] if directory.name == "onnx" else [directory]  # the Hugging Face layout


def _holds_arrays(path: Path) -> bool:
    return path.name.startswith("test_data_set_") if is_directory(path) else medium_of(path.name) == "arrays"


def _within(folder: Path) -> list[Path]:
    names = (str(path.relative_to(folder)) for path in iter_files(folder) if is_file(path))
    return [folder / name for name in chosen(names)]


def _list_test_data_sets(directory: Path) -> list[Path]:
    paths = (path for child in list_directory(directory) for path in iter_directories(child))
    return sorted(filter(_holds_arrays, paths))


def _describe_error(error: Exception) -> str:
    """A library's message may quote a file's name or content, so only its type is kept."""
    kind = error.kind if isinstance(error, ChildError) else type(error).__name__
    return str(error) if kind == SampleError.__name__ else kind
