"""Turns a store's documents into records. One manifest is nearly the next, so what they share is parsed once."""

import hashlib
from typing import TypeVar

import msgspec
from pydantic import ValidationError

from workflow.records import Record
from workflow.records.manifest import FORMAT, Entry, Manifest

R = TypeVar("R", bound=Record)
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class MalformedError(Exception):
    pass


class Outline(msgspec.Struct):
    """What can be read of a document without parsing all of it."""

    format: int = FORMAT


def format_of(content: bytes) -> int:
    try:
        return msgspec.json.decode(content, type=Outline).format
    except UNREADABLE as error:
        raise MalformedError(str(error)) from None


def parse(content: bytes, kind: type[R], place: tuple[object, ...] = ()) -> R:
    """`place` is where the content lies in its document."""
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (*place, *first["loc"])))
        raise MalformedError(f"{where}: {first['msg']}".removeprefix(": ")) from None


class ManifestParser:
    def __init__(self) -> None:
        self._known: dict[bytes, Entry] = {}
        """The entries of the last manifest, by the hash of their text."""

    def __call__(self, content: bytes) -> Manifest:
        try:
            fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
            texts = msgspec.json.decode(fields.pop("entries", b"[]"), type=list[msgspec.Raw])
        except UNREADABLE as error:
            raise MalformedError(str(error)) from None
        rest = parse(msgspec.json.encode(fields), Manifest)
        hashes = [hashlib.sha256(text).digest() for text in texts]
        self._known = known = {
            digest: self._known.get(digest) or parse(bytes(text), Entry, ("entries", place))
            for place, (digest, text) in enumerate(zip(hashes, texts, strict=True))
        }
        return rest.model_copy(update={"entries": tuple(known[digest] for digest in hashes)})
