"""Keeps the names of samples out of the publish store, whose readers may not be allowed to see the source.

A message names a sample by an alias: a hash of its path and version, which only a reader of the source can compute.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

from workflow.records.manifest import Entry, Failure, SourceFile

ResultType = TypeVar("ResultType", bound=Entry | Failure)

ALIAS = re.compile(r"sample-[0-9a-f]{8}\b")
TEST_DATA_DIRECTORY = re.compile(r"(?:.*/)?test_data_set_[^/]*(?=/)", re.DOTALL)
TRUNCATED_PATH = re.compile(rf"(?<=/samples/)(?!{ALIAS.pattern})[^\s'\"`]+")
MESSAGE_FIELDS = {"verdict", "reason", "log"}
MODEL_FIELDS = {"winner", "run", "takes", "gives", "degenerate_outputs"}
"""The fields of a verdict that hold the model's own names, and no message."""

FIRST_ANONYMOUS_VERIFICATION = 3
"""A result with a lower `verification` may name files of the config's `samples`, which it lists nowhere."""
UNLISTED_NAME = re.compile(
    r"(?:^|the sample |generated from |on `|^`)"
    r"((?:(?!the sample |generated from )[^`\n])*?"
    r"(?:\.(?:npz|txt|tsv|jpe?g|png|webp|bmp|gif|tiff?|wav|flac|ogg|mp3)|test_data_set_[^\s/`,:]*))"
    r"(?=$|`|, | with \d+ more| of `samples`| is not used| cannot be read|: )",
    re.IGNORECASE,
)
"""The positions at which 0.1 put a sample's name in a message."""


def compute_alias(path: str, version: str) -> str:
    return f"sample-{hashlib.sha256(json.dumps([path, version]).encode()).hexdigest()[:8]}"


def compute_aliases(files: Iterable[SourceFile]) -> dict[str, str]:
    """Return the alias of each file by its path. A `test_data_set_*` directory is one sample, and has one too."""
    aliases = {}
    for file in files:
        aliases[file.path] = compute_alias(file.path, file.version)
        if directory := TEST_DATA_DIRECTORY.match(file.path):
            aliases.setdefault(directory[0], compute_alias(directory[0], file.version))
    return aliases


def hide_sample_names(result: ResultType, aliases: Mapping[str, str]) -> ResultType:
    """Return `result` with a digest in place of its list of samples, and with `aliases` in its messages."""
    source = result.source
    if source.samples:
        source = source.model_copy(update={"samples": (), "samples_digest": source.compute_samples_digest()})
        result = cast(ResultType, result.model_copy(update={"source": source}))
    if not aliases:
        return result
    fields = result.model_dump()
    spellings = _select_spellings(aliases, "\n".join(_iter_strings(_get_messages(fields))))
    alternatives = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)")

    def replace_names(value: Any) -> Any:
        if isinstance(value, str):
            return TRUNCATED_PATH.sub("...", pattern.sub(lambda match: spellings[match[0]], value))
        if isinstance(value, dict):
            return {key: item if key in MODEL_FIELDS else replace_names(item) for key, item in value.items()}
        return list(map(replace_names, value)) if isinstance(value, list | tuple) else value

    cleaned = type(result).model_validate(fields | replace_names(_get_messages(fields)))
    # Through JSON, so that it equals the record that is read back from the store.
    return cast(ResultType, type(result).model_validate_json(cleaned.model_dump_json()))


def hide_stored_sample_names(result: ResultType) -> ResultType:
    """Clean a result that 0.1 stored. One that names no sample is returned as it is."""
    aliases = compute_aliases(result.source.samples)
    if 0 < result.verification < FIRST_ANONYMOUS_VERIFICATION:
        messages = set(_iter_strings(_get_messages(result.model_dump())))
        listed = _select_spellings(aliases, "\n".join(messages))
        names = {match[1].removeprefix("../") for message in messages for match in UNLISTED_NAME.finditer(message)}
        aliases = dict.fromkeys(names - listed.keys(), "a sample") | aliases
    return hide_sample_names(result, aliases)


def restore_sample_names(text: str, aliases: Mapping[str, str]) -> str:
    """Replace each known alias in `text` by its path, for output on the operator's machine."""
    paths = {alias: path for path, alias in aliases.items()}
    return ALIAS.sub(lambda match: paths.get(match[0], match[0]), text)


def _select_spellings(aliases: Mapping[str, str], text: str) -> dict[str, str]:
    """Return the alias for each way in which `text` spells a path: whole, relative to a parent, or escaped."""
    spellings: dict[str, str] = {}
    for path, alias in aliases.items():
        parts = path.split("/")
        for start in range(len(parts)):
            name = "/".join(parts[start:])
            if start and "." not in name and "test_data_set_" not in name:
                break  # A bare word would match ordinary text.
            for spelling in (name, repr(name)[1:-1], ascii(name)[1:-1], json.dumps(name)[1:-1]):
                if spelling in text and (start == 0 or spelling not in spellings):
                    spellings[spelling] = alias
    return spellings


def _get_messages(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in MESSAGE_FIELDS}


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iter_strings([item for key, item in value.items() if key not in MODEL_FIELDS])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_strings(item)
