"""Turns files of text into tokens, with the model's own tokenizer. It runs in the child process."""

import codecs
import hashlib
import heapq
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from tokenizers import Tokenizer

from workflow.paths import is_file
from workflow.trial.errors import SampleError
from workflow.trial.inputs.limits import MAX_LINE_CHARACTERS

MOST_TEXTS = 512
LONGEST = 512
"""Tokens."""
MOST_CHARACTERS = 16 * LONGEST


@dataclass(frozen=True)
class Text:
    ids: list[int]
    segments: list[int]
    """Which text of a pair each token belongs to."""


@dataclass(frozen=True)
class Tokenized:
    texts: list[Text]
    pad: int
    pads_left: bool


def tokenize(files: Mapping[str, Path], home: Path, longest: int | None) -> Tokenized:
    """`files` is keyed by sample name, `home` is the tokenizer's directory, and `longest` the graph's fixed length."""
    settings, model = _settings(home / "tokenizer_config.json"), _settings(home / "config.json")
    tokenizer = _tokenizer(home)
    pad_token = settings.get("pad_token") or settings.get("eos_token") or (tokenizer.padding or {}).get("pad_token")
    pad = tokenizer.token_to_id(pad_token["content"] if isinstance(pad_token, dict) else pad_token or "")
    limits = longest, settings.get("model_max_length"), model.get("max_position_embeddings"), model.get("n_positions")
    tokenizer.no_padding()
    tokenizer.enable_truncation(int(min([LONGEST, *filter(None, limits)])))
    encodings = (tokenizer.encode(*parts) for parts in _drawn(files))
    texts = [Text(encoding.ids, encoding.type_ids) for encoding in encodings if encoding.ids]
    return Tokenized(texts, pad or 0, settings.get("padding_side") == "left")


def _tokenizer(home: Path) -> Tokenizer:
    if is_file(home / "tokenizer.json"):
        return Tokenizer.from_str((home / "tokenizer.json").read_text("utf-8-sig"))
    from transformers import AutoTokenizer  # It builds one from the older files, such as vocab.txt.

    return AutoTokenizer.from_pretrained(home, local_files_only=True, trust_remote_code=False).backend_tokenizer


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if is_file(path) else {}


def _drawn(files: Mapping[str, Path]) -> list[tuple[str, ...]]:
    """Distinct texts from all over the files, shuffled by their hashes: the same ones in any order of lines."""
    kept: dict[bytes, tuple[str, ...]] = {}
    for parts in (parts for name, file in files.items() for parts in _lines(name, file)):
        kept[hashlib.sha256("\t".join(parts).encode()).digest()] = parts
        if len(kept) > 4 * MOST_TEXTS:
            kept = dict(heapq.nsmallest(MOST_TEXTS, kept.items()))
    return [parts for _, parts in heapq.nsmallest(MOST_TEXTS, kept.items())]


def _lines(sample_name: str, path: Path) -> Iterator[tuple[str, ...]]:
    """Each line's text, or its pair of texts."""
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    try:
        with path.open(encoding="utf-16" if is_wide else "utf-8") as file:
            for line in _read_truncated_lines(file):
                if "\0" in line:
                    raise UnicodeError
                if text := line.replace("\ufeff", "").strip():  # files that were joined have a mark at each seam
                    yield tuple(part.strip()[:MOST_CHARACTERS] for part in text.split("\t", 1))
    except UnicodeError:
        raise SampleError(f"{sample_name} is not UTF-8 text") from None


def _read_truncated_lines(file: TextIO) -> Iterator[str]:
    """Yield the first MAX_LINE_CHARACTERS of each line, without holding a longer line in memory."""
    is_line_start = True
    while chunk := file.readline(MAX_LINE_CHARACTERS):
        if is_line_start:
            yield chunk
        is_line_start = chunk.endswith("\n")
