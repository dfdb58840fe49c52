"""S3 as it really behaves. The proxy plays the parts of AWS and of Ceph that the server lacks."""

import os
import uuid
from types import SimpleNamespace

import pytest

from tests import proxy as faults
from tests.servers import ACCESS_KEY, PUBLIC_BUCKET
from tests.sites import Site, statuses

ALWAYS = float("inf")
DENIED = faults.answer(403, "AccessDenied")

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("untried")]


class Clock:
    """Passes only while someone sleeps."""

    now = 0.0

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("workflow.store.patience.time", SimpleNamespace(sleep=clock.sleep, monotonic=lambda: clock.now))
    monkeypatch.setattr("botocore.endpoint.time", SimpleNamespace(sleep=clock.sleep))
    return clock


def hang_up(request):
    request.close_connection = True


def new_bucket(s3, name=None, **options):
    if s3.kind != "seaweedfs":
        pytest.skip("this needs SeaweedFS")
    s3.client.create_bucket(Bucket=(name := name or uuid.uuid4().hex[:12]), **options)
    return name, {"url": f"s3://{name}/zoo", "endpoint": s3.endpoint}


@pytest.mark.parametrize("fault", [faults.answer(503, "SlowDown"), hang_up], ids=["throttling", "down"])
def test_two_minutes_of_outage_at_each_step_fail_nothing(site, proxy, clock, fault, caplog):
    steps = ["GET .*list-type", "PUT .*/probes/", "GET .*/a.onnx", "PUT .*/pending/", "PUT .*/artifacts/"]
    steps += ["PUT .*/manifests/", "PUT .*/current.json"]
    ends = [0.0]

    def out_for_two_minutes(request):
        ends.append(clock.now + 120)
        fault(request)

    rules = [proxy.on(step, out_for_two_minutes) for step in steps]
    proxy.on("", lambda request: (fault if clock.now < ends[-1] else faults.forward)(request), times=ALWAYS)
    site.add("a.onnx", 1)
    assert statuses(site.run()) == {"a.onnx": "original"}
    assert ([rule.hits for rule in rules], clock.now > 120 * len(steps)) == ([1] * len(steps), True)
    assert "trying again" in caplog.text
    site.assert_serves({"a.onnx": 1})


def test_an_outage_that_lasts_is_given_up_once_and_not_for_every_model(site, proxy, clock):
    for seed in range(3):
        site.add(f"{seed}.onnx", seed)
    proxy.on(r"\.onnx", faults.answer(503, "SlowDown"), times=ALWAYS)
    assert all("outlasted the store's `patience`" in job["reason"] for job in site.run(exit_code=1).values())
    assert 150 <= clock.now < 160


@pytest.mark.parametrize("request_line", ["GET .*list-type", "GET .*/a.onnx", "PUT .*/artifacts/"])
def test_a_request_that_gets_no_answer_is_made_again(site, proxy, request_line):
    site.add("a.onnx", 1)
    site.configure_stores(timeout=1)
    with proxy.on(request_line, faults.Stall()).action as stall:
        assert statuses(site.run()) == {"a.onnx": "original"}
        assert stall.reached.is_set()


@pytest.mark.parametrize(
    ("request_line", "fault", "cause"),
    [
        ("GET .*/a.onnx", faults.answer(403, "InvalidObjectState"), "it is archived"),
        ("(HEAD|GET) .*/a.onnx", faults.answer(400, "ExpiredToken"), "the credentials have expired"),
        ("(HEAD|GET) .*/a.onnx", DENIED, "access is denied"),
        ("(HEAD|GET) .*/a.onnx", faults.answer(404, "NoSuchKey"), "no such file"),
        ("GET .*/a.onnx", faults.answer(403, "AccessDenied", "not authorized to perform: kms:Decrypt"), "the KMS key"),
        ("GET .*/a.onnx", faults.answer(412, "PreconditionFailed"), "changed"),
    ],
)
def test_an_error_names_its_true_cause(site, proxy, request_line, fault, cause):
    site.source.write("a.onnx", bytes(9 * 2**20 if cause == "changed" else 9))  # The larger is fetched in parts.
    proxy.on(request_line, fault, times=ALWAYS)
    reason = site.run(exit_code=1)["a.onnx"]["reason"]
    assert (cause in reason, "check the credentials" in reason) == (True, cause == "access is denied"), reason


@pytest.mark.parametrize(("may_list", "cause"), [(True, "nothing is published"), (False, "or it is absent")])
def test_an_empty_zoo_is_not_called_denied(site, proxy, may_list, cause):
    proxy.on("GET .*/current.json" if may_list else "GET", DENIED, times=ALWAYS)
    assert cause in site.command("show").stderr


def test_a_key_that_ends_in_a_line_break_works(site, monkeypatch):
    site.add("a.onnx", 1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", f"{ACCESS_KEY}\r\n")
    assert statuses(site.run()) == {"a.onnx": "original"}


@pytest.mark.parametrize("name", ["AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID"])
@pytest.mark.parametrize("value", ["first-half\n", "first-half\nsecond-half", "first-half\N{EM DASH}"])
def test_a_credential_that_cannot_be_used_is_not_printed(site, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    site.configure_stores(patience=0.1)
    result = site.command("show")
    assert result.exit_code != 0
    assert not [secret for secret in ("-half", ACCESS_KEY, "Signature=") if secret in result.output]


def test_gc_frees_a_bucket_with_versioning(s3, tmp_path):
    name, published = new_bucket(s3)
    s3.client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    site = Site(tmp_path, s3.new_store(), published)
    for seed in (1, 2):
        site.add("a.onnx", seed)
        site.run()
    site.command("gc", "--keep", "1")
    versions = s3.client.list_object_versions(Bucket=name)
    assert {version["Key"].removeprefix("zoo/") for version in versions["Versions"]} == site.stored()
    assert (len(site.stored()), versions.get("DeleteMarkers", [])) == (3, [])
    site.assert_serves({"a.onnx": 2})


def test_a_bucket_with_object_lock(s3, proxy, tmp_path):
    name, published = new_bucket(s3, ObjectLockEnabledForBucket=True)
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    s3.client.put_object_lock_configuration(Bucket=name, ObjectLockConfiguration=lock)
    unchecked = faults.answer(400, "InvalidRequest")
    proxy.on(
        "PUT", lambda request: (faults.forward if "Content-MD5" in request.headers else unchecked)(request), ALWAYS
    )
    site = Site(tmp_path, s3.new_store(), published, proxy.endpoint)
    site.source.write("tokenizer.json", os.urandom(9 * 2**20))  # It goes up in parts.
    for seed in (1, 2):
        site.add("a.onnx", seed)
        site.run()
    assert "The bucket keeps old versions of 2 deleted files" in site.command("gc", "--keep", "1").stdout
    site.assert_serves({"a.onnx": 2})


def test_a_public_source(s3, proxy, tmp_path):
    _, source = new_bucket(s3, PUBLIC_BUCKET)
    site = Site(tmp_path, source, s3.new_store(), proxy.endpoint)
    site.add("a.onnx", 1)
    proxy.on(
        f" /{PUBLIC_BUCKET}", lambda one: (DENIED if "Authorization" in one.headers else faults.forward)(one), ALWAYS
    )
    site.configure(stores=site.config["stores"] | {"zoo": site.config["stores"]["zoo"] | {"anonymous": True}})
    site.run()
    site.assert_serves({"a.onnx": 1})


def test_a_bucket_whose_requester_pays(site, proxy):
    proxy.on(
        "", lambda request: (faults.forward if "x-amz-request-payer" in request.headers else DENIED)(request), ALWAYS
    )
    site.add("a.onnx", 1)
    assert "`requester_pays`" in site.command("run").stderr
    site.configure_stores(requester_pays=True)
    site.run()
    site.assert_serves({"a.onnx": 1})


def test_every_write_names_the_kms_key(site, proxy):
    keys = []

    def note_the_key(request):
        keys.append(request.headers["x-amz-server-side-encryption-aws-kms-key-id"])
        request.reply(200, {"ETag": '"1"'}, b"")

    proxy.on("PUT", note_the_key, times=ALWAYS)
    site.configure_stores(kms_key="alias/zoo")
    store = site.configured_zoo().store
    store.write("a", b"1")
    store.swap("a", b"1", None)
    store.upload("a", site.path)
    assert keys == ["alias/zoo"] * 3


def test_a_server_that_refuses_a_quoted_etag(site, proxy):
    refuse = faults.answer(412, "PreconditionFailed")
    proxy.on("PUT", lambda one: (refuse if '"' in one.headers.get("If-Match", "") else faults.forward)(one), ALWAYS)
    for seed in (1, 2):
        site.add("a.onnx", seed)
        site.run()
    site.assert_serves({"a.onnx": 2})
