import json
import random

import pytest

from tests.manifests import entry, failure
from workflow.records.manifest import Manifest
from workflow.zoo.parsing import MalformedError, ManifestParser, format_of


def manifest(versions):
    entries = [entry(None, f'zoo/{n} "}},{{é.onnx', version=version) for n, version in enumerate(versions)]
    return Manifest.empty().holding(entries, [failure("zoo/bad.onnx", "no")], ["zoo/held.onnx"])


def test_what_two_manifests_share_is_parsed_once():
    parser, written = ManifestParser(), [manifest([1, 1, 1]), manifest([1, 2, 1])]
    first, second = (parser(one.model_dump_json().encode()) for one in written)
    assert [first, second] == written
    assert [a is b for a, b in zip(first.entries, second.entries, strict=True)] == [True, False, True]


def test_another_layout_and_unknown_fields_are_read_whole():
    document = manifest([1, 2]).model_dump(mode="json") | {"later": {"entries": [1]}}
    document["entries"][1]["later"] = 3
    assert ManifestParser()(json.dumps(document, indent=2).encode()).model_dump(mode="json") == document


def test_damage_is_placed():
    document = manifest([1, 2]).model_dump(mode="json")
    del document["entries"][1]["verdict"]["status"]
    with pytest.raises(MalformedError, match=r"entries\.1\.verdict\.status: Field required"):
        ManifestParser()(json.dumps(document).encode())


def test_a_spoiled_manifest_is_refused_or_read_as_if_it_were_parsed_whole():
    chance, parser, content = random.Random(0), ManifestParser(), manifest([1, 2]).model_dump_json().encode()
    places = (chance.randrange(len(content)) for _ in range(500))
    spoiled = [content[:place] + chance.randbytes(1) + content[place + 1 :] for place in places]
    for text in [*spoiled, b"", b"[]", b'{"entries": null}', b'{"a": ' + b"[" * 100_000]:
        try:
            format_of(text)
            found = parser(text)
        except MalformedError:
            with pytest.raises(ValueError, match="validation error"):
                Manifest.model_validate_json(text)
        else:
            assert found == Manifest.model_validate_json(text)
