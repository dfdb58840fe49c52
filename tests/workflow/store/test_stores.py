import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import proxy as faults
from tests.servers import ACCESS_KEY
from workflow.scratch import LOCK, scratch
from workflow.spec.config_sections import StoreConfig
from workflow.spec.errors import redact
from workflow.store import ChangedError, MissingError, StoreError, open_store


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    config = request.getfixturevalue("s3").new_store() if request.param == "s3" else {"url": str(tmp_path / "store")}
    return open_store(StoreConfig(**config).location)


@pytest.fixture
def flaky(s3, proxy):
    return open_store(StoreConfig(**s3.new_store() | {"endpoint": proxy.endpoint}).location)


def test_a_file_comes_back_as_it_went(store, tmp_path):
    key, content = "modèles/a b+c%20.onnx", os.urandom(9 * 2**20)  # Large enough for a multipart upload.
    (tmp_path / "up").write_bytes(content)
    store.upload(key, tmp_path / "up")
    store.download(key, tmp_path / "down")
    assert (tmp_path / "down").read_bytes() == content
    assert list(store.list("modèles")) == [store.stat(key)]
    assert list(store.list("mod")) == []


def test_the_version_follows_the_content(store):
    store.write("a", b"1")
    first = store.stat("a").version
    store.write("a", b"2")
    assert store.stat("a").version != first


def test_a_missing_key(store, tmp_path):
    store.write("a", b"")
    store.delete("a")
    store.delete("a")
    for request in (store.stat, store.read, lambda key: store.download(key, tmp_path / "down")):
        with pytest.raises(MissingError):
            request("a")


def test_swap_needs_the_current_token(store):
    store.swap("pointer", b"1", None)
    _, first = store.read("pointer")
    store.swap("pointer", b"2", first)
    for key, token in [("pointer", None), ("pointer", first), ("absent", first)]:
        with pytest.raises(ChangedError):
            store.swap(key, b"3", token)
    assert store.read("pointer")[0] == b"2"


def test_one_of_many_racing_swaps_wins_in_a_folder(tmp_path):
    store = open_store(StoreConfig(url=str(tmp_path)).location)
    with ThreadPoolExecutor(8) as pool:
        swaps = [pool.submit(store.swap, "pointer", bytes([writer]), None) for writer in range(32)]
    assert [writer for writer, swap in enumerate(swaps) if not swap.exception()] == list(store.read("pointer")[0])


def test_a_replacement_that_keeps_size_and_date_is_seen(tmp_path):
    store, path = open_store(StoreConfig(url=str(tmp_path)).location), tmp_path / "a"
    path.write_bytes(b"1")
    os.utime(path, (0, 0))
    first, changed = store.stat("a"), path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed:  # Until the file system's clock ticks.
        path.write_bytes(b"2")
        os.utime(path, (0, 0))
    assert store.stat("a") != first


def test_a_folder_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / "a").touch()
    (tmp_path / "linked").symlink_to("blobs")
    (tmp_path / "blobs" / "circle").symlink_to("..")
    (tmp_path / "dangling").symlink_to("nowhere")
    assert {item.key for item in open_store(StoreConfig(url=str(tmp_path)).location).list()} == {"blobs/a", "linked/a"}


def test_a_folder_that_is_not_there_is_an_error_and_not_empty(tmp_path):
    with pytest.raises(StoreError, match="No such file"):
        open_store(StoreConfig(url=str(tmp_path / "unmounted")).location).survey()


def test_a_key_cannot_leave_its_folder(tmp_path):
    with pytest.raises(StoreError, match="points outside"):
        open_store(StoreConfig(url=str(tmp_path / "store")).location).write("../escaped", b"")
    assert not (tmp_path / "escaped").exists()


def test_a_body_that_is_cut_short_is_read_again(flaky, proxy):
    flaky.write("a", b"0123456789" * 1000)
    rule = proxy.on("GET .*/a", faults.cut_short, times=2)
    assert flaky.read("a")[0] == b"0123456789" * 1000
    assert rule.hits == 2


@pytest.mark.parametrize("method", ["read", "download", "upload"])
def test_an_error_does_not_repeat_the_servers_words(flaky, proxy, tmp_path, method):
    flaky.write("a", b"1")
    (tmp_path / "a").touch()
    proxy.on("GET|PUT", faults.answer(403, "InvalidAccessKeyId", f"{ACCESS_KEY} is unknown"))
    with pytest.raises(StoreError, match=r"403 \(InvalidAccessKeyId\); access is denied") as error:
        getattr(flaky, method)("a", *([] if method == "read" else [tmp_path / "a"]))
    assert ACCESS_KEY not in str(error.value)


def test_redaction(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    text = "hf_0123456789 at https://me:word@host/a?X-Amz-Signature=abc&part=1 of hf://owner/name@main"
    assert redact(text) == "*** at https://***@host/a?***&part=1 of hf://owner/name@main"


def test_scratch_of_a_dead_owner_goes_and_that_of_a_live_one_stays(tmp_path):
    dead, foreign = tmp_path / "zoofuse-dead", tmp_path / "zoofuse-checkout"
    dead.mkdir()
    foreign.mkdir()
    (dead / LOCK).touch()
    with scratch(tmp_path) as first, scratch(tmp_path) as second:
        assert set(tmp_path.iterdir()) == {foreign, first, second}
    assert list(tmp_path.iterdir()) == [foreign]
