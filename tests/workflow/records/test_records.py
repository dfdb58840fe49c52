import json

from tests.manifests import entry, optimized, publish
from workflow.records import verdict as records
from workflow.spec.stored import NOT_STORED, stored
from workflow.spec.trial import Verdict
from workflow.zoo import manifest_key


def field_paths(kind):
    """Every field at any depth, as `winner.report.files`."""
    schema = kind.model_json_schema(mode="serialization")

    def walk(part, path):
        part = schema["$defs"][part["$ref"].rpartition("/")[2]] if "$ref" in part else part
        for name, field in part.get("properties", {}).items():
            yield ".".join((*path, name))
            yield from walk(field, (*path, name))
        inner = [*part.get("anyOf", ()), part.get("items"), part.get("additionalProperties")]
        for member in inner:
            yield from walk(member, path) if isinstance(member, dict) else ()

    return set(walk(schema, ()))


def is_left_out(path):
    choice = NOT_STORED
    for name in path.split("."):
        choice = choice.get("__all__", choice).get(name, {})
        if choice is True:
            return True
    return False


def test_every_field_of_the_trials_verdict_is_stored_or_left_out_on_purpose():
    internal = field_paths(Verdict)
    assert {"winner.report.applied.id", "entries.timings.low"} < internal
    undeclared = {path for path in internal - field_paths(records.Verdict) if not is_left_out(path)}
    assert undeclared == set(), "declare these in records/verdict.py, with a default, or add them to NOT_STORED"


def test_a_verdict_is_stored_without_its_lists_of_nodes():
    winner = {"name": "fp16", "recipe": {"precision": "fp16"}, "report": {"lowered": ["a"], "clamped": ["b"]}}
    kept = stored(Verdict(status="optimized", reason="", winner=winner, error=0.5))
    assert (kept.winner.recipe.precision, kept.winner.report.clamped, kept.error) == ("fp16", ("b",), 0.5)
    assert "lowered" not in kept.winner.report.model_dump()


def with_news(value):
    """As a later release might write it."""
    if isinstance(value, list):
        return [with_news(item) for item in value]
    if not isinstance(value, dict):
        return value
    is_record = value.keys() & {"format", "model", "path", "url", "status", "name", "provider", "case", "fusion"}
    words = dict.fromkeys(value.keys() & {"status", "outcome", "precision", "action", "inputs", "command"}, "novel")
    return {name: with_news(item) for name, item in value.items()} | words | ({"news": [1]} if is_record else {})


def test_what_a_later_release_adds_is_read_past_and_kept(folder_site):
    site = folder_site
    manifest = publish(site, [entry(site, "zoo/a.onnx", verdict=optimized())])
    later = with_news(manifest.model_dump(mode="json"))
    site.zoo.store.write(manifest_key(manifest.id), json.dumps(later).encode())
    served, page = site.folder / "served", site.folder / "report.html"
    for command in (["show"], ["show", "a.onnx"], ["history"], ["report", "-o", str(page)], ["pull", str(served)]):
        assert site.command(*command).exit_code == 0
    assert (
        json.loads((served / "zoo/a.onnx.run.json").read_text()).items() > later["entries"][0]["verdict"]["run"].items()
    )

    site.add("b.onnx", 1)
    site.configure(models=[{"store": "zoo", "include": "b.onnx"}])
    following = json.loads(site.zoo.store.read(manifest_key(site.publish_originals().id))[0])
    assert following["entries"][0] == later["entries"][0]
