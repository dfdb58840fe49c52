"""Only a change that matters costs a trial, which is the stage that holds the device."""

import pytest

from tests.sites import statuses
from workflow import job as stages
from workflow.planning import fingerprint, plan


@pytest.fixture
def site(folder_site, tried):
    folder_site.add("gelu.onnx", 1)
    assert statuses(folder_site.run()) == {"gelu.onnx": "optimized"}
    tried.done.clear()
    return folder_site


def upgrade(monkeypatch, *names):
    """As an edit to a comment in the rewriter does, this gives every fusion a new version."""
    now = fingerprint.libraries((None,))
    later = {name: "99" if name.startswith(("fusion ", *names)) else version for name, version in now.items()}
    monkeypatch.setattr(fingerprint, "libraries", lambda _: later)


def steps(worker):
    return [stage for stage, _ in worker.done]


def test_an_upgrade_that_builds_the_same_bytes_costs_no_trial(site, tried, monkeypatch):
    (before,) = site.zoo.current().entries
    upgrade(monkeypatch, "zoofuse")
    assert "byte for byte the same" in site.run()["gelu.onnx"]["reason"]
    (after,) = site.zoo.current().entries
    assert (steps(tried), after.files, after.verdict) == (["build"], before.files, before.verdict)
    assert site.plan().jobs == []


def test_a_source_that_was_only_copied_anew_costs_no_trial(site, tried):
    site.add("gelu.onnx", 1)
    assert (statuses(site.run()), steps(tried)) == ({"gelu.onnx": "unchanged"}, ["build"])


def test_an_upgrade_that_builds_other_bytes_is_tried(site, tried, monkeypatch):
    build = stages.trial.build_candidates

    def build_otherwise(model, out, settings, until):
        candidates = build(model, out, settings, until)
        with (out / candidates[-1].files[0]).open("ab") as graph:
            graph.write(b"\x32\x01!")  # A doc string.
        return candidates

    upgrade(monkeypatch)
    monkeypatch.setattr(stages.trial, "build_candidates", build_otherwise)
    site.run()
    assert steps(tried) == ["build", "judge", "upload"]


def test_another_onnxruntime_is_tried(site, tried, monkeypatch):
    upgrade(monkeypatch, "onnxruntime")
    site.run()
    assert steps(tried) == ["build", "judge", "upload"]


def test_stricter_verification_checks_what_is_published_again(site, tried, monkeypatch):
    for module in (plan, stages):
        monkeypatch.setattr(module, "VERIFICATION", module.VERIFICATION + 1)
    assert [job.why for job in site.plan().jobs] == ["verification has become stricter"]
    site.run()
    assert (steps(tried), site.plan().jobs) == (["build", "judge", "upload"], [])
