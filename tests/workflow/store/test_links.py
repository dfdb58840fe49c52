"""A source directory publishes nothing from outside itself, except a Hugging Face cache's blobs."""

import pytest

from tests.sites import Site, statuses, tiny_model, with_external_weights
from workflow.store import Location, StoreError, open_source, source_directory

pytestmark = pytest.mark.usefixtures("untried")

GRAPH = tiny_model().SerializeToString()
BLOB_HASH = "ab" * 32


def create_tree(root, tree):
    """A `str` value is a link's target, and a `bytes` value is a file's content."""
    for name, value in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(value) if isinstance(value, str) else (root / name).write_bytes(value)


def create_site(directory, source):
    return Site(directory, {"url": str(directory / source)}, {"url": str(directory / "published")})


def list_warnings(site):
    return site.plan().listings["zoo"].list_warnings()


@pytest.mark.parametrize(
    "links",
    [
        {"a/config.json": "../../models-private/config.json"},
        {"a/config.json": "indirect", "a/indirect": "../../models-private/config.json"},
        {"a/other.onnx": "../../models-private/model.onnx"},
        {"a/input.npz": "../../models-private/input.npz"},
        {"a/samples": "../../models-private"},
        {"b": "../models-private"},
        {"a/parent": "../.."},
    ],
    ids=["side file", "chain", "graph", "sample", "sample directory", "directory", "ancestor"],
)
def test_a_link_out_of_the_store_is_left_out_and_named(tmp_path, links):
    create_tree(tmp_path / "models-private", {"config.json": b"secret", "model.onnx": GRAPH, "input.npz": b"secret"})
    create_tree(tmp_path / "models", {"a/model.onnx": GRAPH} | links)
    site = create_site(tmp_path, "models")
    assert site.plan().listings["zoo"].items.keys() == {"a/model.onnx"}
    assert list_warnings(site) == [
        f"{tmp_path}/models/{key} is left out: it is a link that leaves the store; copy its target into the store"
        for key in links
    ]
    assert "is left out" in site.command("run").output
    assert site.pulled().keys() == {"a/model.onnx"}


@pytest.mark.parametrize(("location", "link"), [("weights", "weights"), ("data/weights", "data")])
def test_weights_behind_a_link_out_of_the_store_fail_the_model(tmp_path, location, link):
    graph, weights = with_external_weights(tiny_model(), location)
    create_tree(tmp_path, {f"private/{location}": weights, "models/model.onnx": graph})
    create_tree(tmp_path, {f"models/{link}": f"../private/{link}"})
    site = create_site(tmp_path, "models")
    assert "behind a link that leaves the store" in site.run(exit_code=1)["model.onnx"]["reason"]
    assert site.stored("artifacts") == set()


@pytest.mark.parametrize("swapped", ["a", "a/config.json"])
def test_a_link_that_appears_after_the_check_is_not_followed(tmp_path, monkeypatch, swapped):
    create_tree(tmp_path, {"models/a/config.json": b"public", "private/a/config.json": b"secret"})
    open_without_links = source_directory._open_without_links

    def swap_and_open(real_path):
        (tmp_path / "models" / swapped).rename(tmp_path / "moved")
        (tmp_path / "models" / swapped).symlink_to(tmp_path / "private" / swapped)
        return open_without_links(real_path)

    monkeypatch.setattr(source_directory, "_open_without_links", swap_and_open)
    with pytest.raises(StoreError):
        open_source(Location(str(tmp_path / "models"))).download("a/config.json", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize("source", ["snapshots/commit", "snapshots", ".", ".."])
def test_a_hugging_face_cache_follows_only_its_own_links(tmp_path, source):
    repository = tmp_path / "hub/models--owner--name"
    create_tree(tmp_path, {f"hub/blobs/ab/{BLOB_HASH}": GRAPH, "token": b"secret"})
    create_tree(
        repository,
        {
            "blobs/config": b"config",
            "blobs/graph": f"../../blobs/ab/{BLOB_HASH}",
            "blobs/escape": "../../../token",
            "snapshots/commit/config.json": "../../blobs/config",
            "snapshots/commit/onnx/model.onnx": "../../../blobs/graph",
            "snapshots/commit/vocab.txt": "../../blobs/escape",
            "snapshots/commit/merges.txt": "../../../../token",
        },
    )
    site = create_site(tmp_path, repository / source)
    site.run()
    pulled = {path.rpartition("/")[2]: content for path, content in site.pulled().items()}
    assert pulled == {"model.onnx": GRAPH, "config.json": b"config"}


def test_a_directory_that_imitates_a_cache_reaches_nothing_outside(tmp_path):
    create_tree(tmp_path, {"private/key": b"secret", "models/models--a--b/blobs": "../../private"})
    create_tree(tmp_path, {"models/models--a--b/snapshots/commit/config.json": "../../blobs/key"})
    assert open_source(Location(str(tmp_path / "models"))).survey().items == []


def test_a_kubernetes_volume_lists_each_model_once(tmp_path):
    create_tree(tmp_path / "models/..2027_01_01", {"a/model.onnx": GRAPH, "a/config.json": b"config"})
    create_tree(tmp_path / "models", {"..data": "..2027_01_01", "a": "..data/a"})
    site = create_site(tmp_path, "models")
    assert (statuses(site.run()), list_warnings(site)) == ({"a/model.onnx": "original"}, [])
    assert site.pulled() == {"a/model.onnx": GRAPH, "a/config.json": b"config"}


def test_a_root_that_is_a_link_follows_the_links_within_it(tmp_path):
    create_tree(tmp_path, {"disk/a/model.onnx": GRAPH, "disk/shared.json": b"shared", "models": "disk"})
    create_tree(
        tmp_path, {"disk/a/config.json": f"{tmp_path}/models/shared.json", "disk/a/vocab.json": "../shared.json"}
    )
    site = create_site(tmp_path, "models")
    site.run()
    assert site.pulled() == {"a/model.onnx": GRAPH, "a/config.json": b"shared", "a/vocab.json": b"shared"}


def test_only_links_that_concern_a_selected_model_are_reported(tmp_path):
    links = {"a/vocab.txt": "vocab.txt", "a/logs": "/absent", "other/link": "/absent"}
    create_tree(tmp_path / "models", {"a/onnx/model.onnx": GRAPH} | links)
    site = create_site(tmp_path, "models")
    site.configure(models=[{"store": "zoo", "include": "a/onnx/model.onnx", "exclude": "a/logs"}])
    assert list_warnings(site) == [f"{tmp_path}/models/a/vocab.txt is left out: it is a link that has no target"]
