"""Hugging Face's own client, against a small Hub on loopback that can be made to falter."""

import hashlib
import json
import re
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, get_session, hf_api

from tests import proxy as faults
from tests.sites import statuses, tiny_model
from workflow.store import Location, MissingError, open_source

FIRST, SECOND = "1" * 40, "2" * 40
ALWAYS = float("inf")


class Hub:
    """One repository, whatever name is asked for."""

    def __init__(self, server):
        self.server, self.refs = server, {"main": FIRST, "refs/pr/3": SECOND}
        self.commits = {
            commit: {"onnx/a.onnx": tiny_model(seed).SerializeToString(), "config.json": b"%d" % seed}
            for seed, commit in ((1, FIRST), (2, SECOND))
        }

    def __call__(self, request):
        route = r"/(?:api/models/)?owner/[^/]+(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        kind, revision, path = re.fullmatch(route, request.path.partition("?")[0]).groups()
        commit = self.refs.get(unquote(revision or "main"), revision)
        if commit not in self.commits:
            return request.reply(404, {"X-Error-Code": "RevisionNotFound"}, b"")
        files = self.commits[commit]
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "resolve" and path not in files:
            return request.reply(404, {"X-Error-Code": "EntryNotFound"}, b"")
        if kind == "resolve":
            return request.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{hashes[path]}"'}, files[path])
        tree = [{"type": "file", "path": name, "oid": hashes[name], "size": len(files[name])} for name in files]
        return request.reply(200, {}, json.dumps(tree if kind == "tree" else {"id": "owner/a", "sha": commit}).encode())

    def on(self, pattern, action, times=1):
        self.server.rules.insert(0, rule := faults.Rule(pattern, action, times, skip=0))
        return rule


@pytest.fixture
def hub(monkeypatch, untried):
    with faults.proxy_for("http://unused") as server:
        server.on("", hub := Hub(server), times=ALWAYS)
        # The client reads HF_ENDPOINT only as it is imported.
        template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", server.endpoint)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy-token")
        yield hub


def read_from(site, url="hf://owner/a", **keys):
    site.configure(stores=site.config["stores"] | {"zoo": {"url": url} | keys})
    return site


@pytest.mark.parametrize(
    ("url", "seeds"),
    [
        ("hf://models/owner/a", {"onnx/a.onnx": 1}),
        ("hf://owner/a@refs/pr/3", {"onnx/a.onnx": 2}),
        ("hf://owner/a@refs/pr/3/onnx", {"a.onnx": 2}),
    ],
)
def test_addresses(folder_site, hub, url, seeds):
    read_from(folder_site, url).run()
    folder_site.assert_serves(seeds)


def test_a_run_reads_one_commit(folder_site, hub):
    def push(request):
        hub.refs["main"] = SECOND
        hub(request)

    hub.on("/tree/", push)
    for seed in (1, 2):
        read_from(folder_site).run()
        folder_site.assert_serves({"onnx/a.onnx": seed})
        assert folder_site.pulled()["config.json"] == b"%d" % seed


def test_throttling_discards_no_download(folder_site, hub):
    def throttle_from_now(request):
        rules.append(hub.on("HEAD .*a.onnx", faults.answer(429, "TooManyRequests"), times=2))
        hub(request)

    rules = [hub.on("GET .*a.onnx", throttle_from_now), hub.on("/tree/", faults.answer(503, "Unavailable"))]
    assert statuses(read_from(folder_site).run()) == {"onnx/a.onnx": "original"}
    assert [rule.hits for rule in rules] == [1, 1, 2]
    assert sum(line.startswith("GET") and line.endswith("a.onnx") for line in hub.server.seen) == 1


def test_a_listing_that_stalls_is_asked_for_again(folder_site, hub):
    with hub.on("/tree/", faults.Stall()).action as stall:
        assert statuses(read_from(folder_site, timeout=0.5).run()) == {"onnx/a.onnx": "original"}
        assert stall.reached.is_set()


@pytest.mark.parametrize("request_line", ["HEAD .*a.onnx", "GET .*a.onnx"])
def test_the_stores_timeout_overrides_the_environments(hub, monkeypatch, request_line, tmp_path):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(constants, name, 1_500_000_000)  # In milliseconds, this overflows poll's argument.
    with hub.on(request_line, faults.Stall()).action as stall:
        open_source(Location("hf://owner/a", timeout=0.3)).download("onnx/a.onnx", tmp_path / "a.onnx")
        assert stall.reached.is_set()
    assert (tmp_path / "a.onnx").read_bytes() == hub.commits[FIRST]["onnx/a.onnx"]


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {"X-Error-Code": "GatedRepo"}, "the repository is gated"),
        (404, {"X-Error-Code": "RepoNotFound"}, "no such repository"),
        (404, {"X-Error-Code": "RevisionNotFound"}, "no such revision"),
        (401, {"X-Error-Message": "hf_dummy-token is expired"}, "HF_TOKEN has expired"),
    ],
)
def test_an_error_names_its_true_cause(folder_site, hub, status, headers, cause):
    hub.on("", lambda request: request.reply(status, dict(headers), b""), times=ALWAYS)
    result = read_from(folder_site).command("run")
    assert (result.exit_code, cause in result.stdout, "dummy-token" in result.output) == (1, True, False)


@pytest.mark.slow
def test_the_real_hub(tmp_path):
    try:
        get_session().head(constants.ENDPOINT, timeout=5)
    except Exception as error:
        pytest.skip(f"Hugging Face is out of reach: {type(error).__name__}")
    survey = open_source(Location("hf://Xenova/all-MiniLM-L6-v2")).survey()
    items, store = {item.key: item for item in survey.items}, open_source(survey.location)
    # A job compares the two, for files in Git and in LFS alike.
    for key in ("config.json", "onnx/model.onnx"):
        assert store.stat(key) == items[key]
    store.download("config.json", tmp_path / "down")
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [items["config.json"].size]
    with pytest.raises(MissingError):
        store.stat("onnx/model.onnx_data")
