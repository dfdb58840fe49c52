"""An S3 store recovers from a failed credential lookup and from rotated keys. Every server is on loopback."""

import json
import multiprocessing
import os

import pytest

from tests import proxy as faults
from tests.servers import ACCESS_KEY, SECRET_KEY
from workflow.store import Location, StoreError, open_store

ALWAYS = float("inf")
ROLE_CREDENTIALS = {
    "AccessKeyId": ACCESS_KEY,
    "SecretAccessKey": SECRET_KEY,
    "Token": "",
    "Expiration": "2999-01-01T00:00:00Z",
}


def reply_with(body):
    return lambda request: request.reply(200, {}, body)


def remove_environment_keys(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


@pytest.fixture
def store(s3, proxy):
    """A store that holds the key `a` and has made no request yet."""
    url = s3.new_store()["url"]
    open_store(Location(url, endpoint=s3.endpoint)).write("a", b"content")
    return open_store(Location(url, endpoint=proxy.endpoint))


@pytest.fixture
def metadata_service(store, monkeypatch):
    """A mock of the instance metadata service, which is then the only source of credentials."""
    with faults.proxy_for("http://unused") as server:
        server.on("PUT /latest/api/token", reply_with(b"token"), times=ALWAYS)
        server.on("/security-credentials/$", reply_with(b"role"), times=ALWAYS)
        server.on("", reply_with(json.dumps(ROLE_CREDENTIALS).encode()), times=ALWAYS)
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.endpoint)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        remove_environment_keys(monkeypatch)
        yield server


def fail_lookups(metadata_service, times):
    metadata_service.rules.insert(0, faults.Rule("/security-credentials/$", faults.answer(503, "Busy"), times, skip=0))


OPERATIONS = {
    "read": lambda store, _: store.read("a")[0] == b"content",
    "stat": lambda store, _: store.stat("a").size == 7,
    "list": lambda store, _: [item.key for item in store.list()] == ["a"],
    "download": lambda store, path: store.download("a", path) or path.read_bytes() == b"content",
    "swap": lambda store, _: store.swap("b", b"new", None) or store.read("b")[0] == b"new",
    "delete": lambda store, _: store.delete("a") and not list(store.list()),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_one_failed_lookup_fails_no_request(store, metadata_service, operation, tmp_path):
    fail_lookups(metadata_service, times=1)
    assert OPERATIONS[operation](store, tmp_path / "downloaded")
    assert metadata_service.rules[0].hits == 1


def test_the_cached_store_signs_once_the_lookup_succeeds(store, metadata_service):
    fail_lookups(metadata_service, times=ALWAYS)
    with pytest.raises(StoreError, match="no AWS credentials were found"):
        store.read("a")
    del metadata_service.rules[0]
    assert open_store(store.location).read("a")[0] == b"content"


def test_a_public_bucket_costs_one_lookup(store, metadata_service, proxy):
    fail_lookups(metadata_service, times=ALWAYS)
    proxy.on("GET", lambda request: request.reply(200, {"ETag": "1"}, b"public"), times=ALWAYS)
    assert [store.read("a")[0] for _ in range(3)] == [b"public"] * 3
    assert metadata_service.rules[0].hits == 1


def test_rotated_keys_in_a_credentials_file_are_used(store, monkeypatch, tmp_path):
    credentials_path = tmp_path / "credentials"
    remove_environment_keys(monkeypatch)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials_path))
    credentials_path.write_text("[default]\naws_access_key_id = revoked\naws_secret_access_key = revoked\n")
    with pytest.raises(StoreError, match="access is denied"):
        store.read("a")
    credentials_path.write_text(f"[default]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n")
    assert store.read("a")[0] == b"content"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_use_its_parents_connection(store, proxy):
    client_ports = []

    def record_port(request):
        client_ports.append(request.client_address[1])
        faults.forward(request)

    proxy.on("GET", record_port, times=ALWAYS)
    store.read("a")
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(store.read("a")[0] != b"content"))
    child.start()
    child.join()
    store.read("a")
    assert child.exitcode == 0
    assert client_ports[0] == client_ports[2] != client_ports[1]


def test_a_listing_continues_past_the_first_page(store, proxy):
    def limit_page_size(request):
        page = b"<IsTruncated>true</IsTruncated><NextContinuationToken>second</NextContinuationToken>"
        key = store.url.split("/", 3)[3] + ("/b" if "continuation-token=second" in request.path else "/a")
        contents = f"<Contents><Key>{key}</Key><ETag>1</ETag><Size>1</Size></Contents>".encode()
        request.reply(200, {}, b"<ListBucketResult>%b%b</ListBucketResult>" % (page * key.endswith("a"), contents))

    proxy.on("GET", limit_page_size, times=2)
    assert [item.key for item in store.list()] == ["a", "b"]
