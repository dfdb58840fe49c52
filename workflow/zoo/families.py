"""Which graphs work together, and so are published, pulled and rolled back as one.

It is read off the records alone, so it holds for the manifests of every release.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from posixpath import basename, dirname
from typing import NamedTuple

from workflow.records.manifest import Entry, Result

PIPELINE = "model_index.json"
TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|vocab)\.json|(vocab|merges)\.txt|.*\.(model|spm)|bpe\.codes", re.DOTALL
)
ROLE = re.compile(r"(?<![a-z])(encoder|decoder|joiner)(?![a-z])(?=[^/]*(/[^/]+)?$)")
"""In the name of the file, or of its folder."""

Tie = tuple[str, Hashable]
"""A model, and something that binds it to every other model that has the same."""


class Member(NamedTuple):
    """One version of a model. Paths begin with the store's name."""

    model: str
    weights: Sequence[str]
    side_files: Mapping[str, str]
    """The version of each."""

    @classmethod
    def of(cls, result: Result) -> "Member":
        store = result.model.partition("/")[0]
        weights = [f"{store}/{file.path}" for file in result.source.weights]
        weights += [file.path for file in result.files[1:]] if isinstance(result, Entry) else []
        return cls(result.model, weights, {f"{store}/{file.path}": file.version for file in result.source.side_files})


def families(results: Iterable[Result], absent: Iterable[Result] = ()) -> list[set[str]]:
    """The models' ids, in groups. Give both versions of a model that is to change.

    `absent` are models that have no files to serve, and so none that could clash with another's.
    """
    members = [Member.of(result) for result in results]
    return joined([*lasting_ties([*members, *map(Member.of, absent)]), *_ties_of_change(members)])


def with_relatives(models: Iterable[str], results: Iterable[Result]) -> set[str]:
    chosen = set(models)
    return chosen.union(*(family for family in families(results) if not family.isdisjoint(chosen)))


def lasting_ties(members: Iterable[Member]) -> Iterator[Tie]:
    """A weight file, a tokenizer, a pipeline's index, or the names of an encoder and its decoders."""
    casts: dict[str, dict[str, str]] = defaultdict(dict)
    for model, weights, side_files in members:
        yield model, model
        yield from ((model, path) for path in weights)
        yield from ((model, path) for path in side_files if _binds(basename(path)))
        if role := ROLE.search(model.lower()):
            # `t5-encoder` goes with `t5-decoder`. Beside a config, what comes before the role does not matter.
            casts[model[: role.start()]][model] = role_of(model)
            if side_files:
                casts[f"{dirname(model)}/"][model] = role_of(model)
    for name, cast in casts.items():
        if len(set(cast.values())) > 1:
            yield from ((model, ("cast", name)) for model in cast)


def joined(ties: Iterable[Tie]) -> list[set[str]]:
    family_of: dict[str, set[str]] = {}
    first_with: dict[Hashable, str] = {}
    for model, bond in ties:
        own = family_of.setdefault(model, {model})
        smaller, larger = sorted((own, family_of[first_with.setdefault(bond, model)]), key=len)
        if smaller is not larger:
            larger |= smaller
            family_of.update(dict.fromkeys(smaller, larger))
    return list({id(family): family for family in family_of.values()}.values())


def role_of(model: str) -> str:
    """The last that the name gives: SAM's `prompt_encoder_mask_decoder` is a decoder. Empty if it gives none."""
    return "".join([match[1] for match in ROLE.finditer(model.lower())][-1:])


def clashes(entries: Iterable[Entry]) -> dict[str, str]:
    """The models that need another content at some path than another model of their target does, with that path."""
    readers: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for entry in entries:
        for file in entry.all_files:
            readers[entry.target, file.path][entry.model] = file.sha256
    return {model: path for (_, path), of in readers.items() if len(set(of.values())) > 1 for model in of}


def _binds(name: str) -> bool:
    return name == PIPELINE or TOKENIZER.fullmatch(name) is not None


def _ties_of_change(members: list[Member]) -> Iterator[Tie]:
    """Any other side file, such as a list of labels, binds its readers only while it comes, goes or changes."""
    versions: dict[str, str] = {}
    paths_of: dict[str, set[str]] = {}
    changing = set[str]()
    for model, _, side_files in members:
        changing.update(path for path, version in side_files.items() if versions.setdefault(path, version) != version)
        changing |= paths_of.setdefault(model, set(side_files)) ^ set(side_files)
    yield from ((member.model, path) for member in members for path in changing.intersection(member.side_files))
