"""A new source is compared with the published one, and an incomplete search never replaces a faster entry."""

import json
import math

import numpy as np
import onnx
import pytest

from tests.manifests import entry, optimized
from tests.sites import NOT_TRIED, InProcess, statuses, tiny_model, with_renamed_output
from workflow import job as stages
from workflow.planning import plan as planning
from workflow.planning.interface import find_breaking_changes
from workflow.planning.regressions import find_source_regression
from workflow.records.verdict import Port
from workflow.spec.trial import Attempt, Candidate, Timing, Verdict

FLOAT, INT64 = "tensor(float)", "tensor(int64)"
X, Y, Z = ("x", FLOAT, ("batch", 16)), ("y", FLOAT, ("batch", 4)), ("z", INT64, ("batch",))


def make_entry(inputs=(X,), outputs=(Y, Z), version=1, verification=3, **fields):
    takes, gives = (
        [Port(name=name, type=kind, shape=shape) for name, kind, shape in side] for side in (inputs, outputs)
    )
    result = entry(None, "zoo/a.onnx", verdict=optimized(takes=takes, gives=gives, **fields), version=version)
    return result.model_copy(update={"verification": verification})


@pytest.mark.parametrize(
    ("inputs", "outputs", "expected"),
    [
        ([X], [Y, Z], []),
        ([("x", FLOAT, ("n", 16))], [("y", FLOAT, (None, 4)), Z], []),
        ([("x", FLOAT, ("batch", "width"))], [("y", FLOAT, ("batch", "classes")), Z], []),
        ([("x", FLOAT, ())], [Y, Z], []),
        ([("x", f"optional({FLOAT})", X[2])], [Y, Z], []),
        ([("mask", f"optional({INT64})", ()), X], [Y, Z], []),
        ([X], [Y, Z, ("extra", FLOAT, ())], []),
        ([], [Y, Z], ["input `x` was removed or renamed"]),
        ([X, ("mask", INT64, ())], [Y, Z], ["input `mask` is new and required"]),
        ([("x", INT64, X[2])], [Y, Z], ["input `x` changed from tensor(float) to tensor(int64)"]),
        ([("x", FLOAT, (1, 16))], [Y, Z], ["input `x` changed from shape [batch, 16] to [1, 16]"]),
        ([("x", FLOAT, ("batch", 32))], [Y, Z], ["input `x` changed from shape [batch, 16] to [batch, 32]"]),
        ([("x", FLOAT, (None, 1, 16))], [Y, Z], ["input `x` changed from shape [batch, 16] to [?, 1, 16]"]),
        ([X], [("logits", *Y[1:]), Z], ["output `y` was removed or renamed"]),
        ([X], [Y], ["output `z` was removed or renamed"]),
        ([X], [Y, ("z", FLOAT, Z[2])], ["output `z` changed from tensor(int64) to tensor(float)"]),
        ([X], [("y", FLOAT, ("batch", 5)), Z], ["output `y` changed from shape [batch, 4] to [batch, 5]"]),
        ([X], [Y, ("z", INT64, ())], ["output `z` changed from shape [batch] to []"]),
        ([X], [Z, Y], ["output `y` moved from index 0 to 1", "output `z` moved from index 1 to 0"]),
    ],
)
def test_breaking_changes(inputs, outputs, expected):
    assert find_breaking_changes(make_entry(), make_entry(inputs, outputs)) == expected


def test_an_unverified_entry_is_compared_by_what_it_declares():
    declared = make_entry([("x", "sequence", ())], [("y", FLOAT, ())], verification=0)
    assert find_breaking_changes(declared, make_entry([("x", f"seq({FLOAT})", ())], [Y])) == []
    assert len(find_breaking_changes(declared, make_entry([("x", FLOAT, ())], [Z]))) == 2
    assert find_breaking_changes(make_entry([], []), make_entry()) == []


@pytest.mark.parametrize(
    ("before", "after", "outputs", "is_rejected"),
    [
        ({}, {"y": "non-finite"}, [Y, Z], True),
        ({}, {"y": "partly non-finite"}, [Y, Z], True),
        ({"y": "partly non-finite"}, {"y": "non-finite"}, [Y, Z], True),
        ({"y": "partly non-finite"}, {"y": "partly non-finite"}, [Y, Z], False),
        ({}, {"z": "constant"}, [Y, Z], True),
        (None, {"z": "constant"}, [Y, Z], True),
        ({"y": "constant"}, {"y": "non-finite"}, [Y, Z], True),
        ({"z": "constant"}, {"y": "constant", "z": "constant"}, [Y, Z], True),
        ({}, {"w": "constant"}, [("w", *Y[1:]), Z], True),
        ({}, {"w": "non-finite"}, [Y, Z, ("w", *Y[1:])], True),
        ({}, {"w": "constant"}, [Y, Z, ("w", *Y[1:])], False),
        ({"y": "constant"}, {"w": "constant"}, [("w", *Y[1:]), Z], False),
        ({"z": "constant"}, {"z": "constant"}, [Y, Z], False),
        ({"y": "non-finite"}, {}, [Y, Z], False),
        (None, {}, [Y, Z], False),
    ],
)
def test_degenerate_outputs(before, after, outputs, is_rejected):
    previous, new = make_entry(degenerate_outputs=before), make_entry([X], outputs, 2, degenerate_outputs=after)
    assert bool(find_source_regression(previous, new, allow_interface_change=True)) == is_rejected


def test_the_same_source_is_not_rejected_for_what_an_old_entry_did_not_record():
    previous, new = make_entry(verification=2), make_entry(degenerate_outputs={"z": "constant"})
    assert find_source_regression(previous, new, allow_interface_change=False) is None


def test_a_renamed_output_fails_on_every_run_until_it_is_allowed(folder_site, untried):
    site = folder_site
    for name in ("t5/encoder.onnx", "t5/decoder.onnx"):
        site.add(name, 1)
    site.run()
    before = site.pulled()
    site.source.write("t5/encoder.onnx", renamed := with_renamed_output(tiny_model(2)).SerializeToString())
    site.add("t5/decoder.onnx", 2)
    for arguments in ([], [], ["--force"], ["--only", "zoo/t5/decoder.onnx"]):
        jobs = site.run(*arguments, exit_code=1)
        assert "output `y` was removed or renamed" in jobs["t5/encoder.onnx"]["reason"]
        assert "works together with" in jobs["t5/decoder.onnx"]["reason"]
        assert site.command("gc", "--keep", "1").exit_code == 0
        assert site.pulled() == before
    actions = {step["model"]: step["action"] for step in json.loads(site.command("plan", "--json").stdout)["others"]}
    assert actions["zoo/t5/encoder.onnx"] == "failed"
    untried.done.clear()
    site.run("--allow-interface-change")
    assert (site.pulled()["t5/encoder.onnx"], untried.done, site.zoo.current().failures) == (renamed, [], ())


def test_the_note_of_a_killed_run_is_compared_too(folder_site, untried):
    folder_site.add("a.onnx", 1)
    folder_site.run()
    folder_site.source.write("a.onnx", with_renamed_output(tiny_model(2)).SerializeToString())
    list(untried.run(folder_site.plan().jobs, math.inf, None))
    assert statuses(folder_site.run(exit_code=1)) == {"a.onnx": "failed"}
    assert folder_site.command("rollback", "--original").exit_code == 1
    folder_site.assert_serves({"a.onnx": 1})


@pytest.mark.parametrize(("weight", "expected"), [(np.nan, "is NaN or infinite"), (0, "is constant")])
def test_degenerate_weights_never_replace_a_working_model(folder_site, tried, weight, expected):
    site = folder_site
    site.add("a.onnx", 1)
    site.run()
    model = tiny_model()
    model.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(np.full((16, 16), weight, np.float32), "w"))
    site.source.write("a.onnx", model.SerializeToString())
    for arguments in ([], [], ["--allow-interface-change"]):
        assert f"output `y` {expected}" in site.run(*arguments, exit_code=1)["a.onnx"]["reason"]
    assert site.command("rollback", "--original").exit_code == 1
    site.assert_serves({"a.onnx": 1})
    assert site.command("rollback", "--original", "--force").exit_code == 0
    assert site.pulled() == {"a.onnx": model.SerializeToString()}


@pytest.fixture
def run_with(folder_site, monkeypatch):
    """Runs every stage, with a search that returns a verdict with the given `speedup` and fields."""
    monkeypatch.setattr("workflow.cluster.connect", InProcess(stages.build, stages.judge, stages.upload).connect)

    def run(speedup, *arguments, exit_code=0, name=None, **fields):
        def judge(model, out, candidates, *_):
            winner = candidates[0]
            if name:
                (out / winner.name).rename(out / name)
                winner = Candidate(name=name, recipe=winner.recipe, report=winner.report)
            figures = {"status": "optimized", "winner": winner, "speedup": speedup, "error": 1e-7} if speedup else {}
            return Verdict(**dict(NOT_TRIED) | figures | fields)

        monkeypatch.setattr(stages.trial, "judge", judge)
        return folder_site.run(*arguments, exit_code=exit_code)["a.onnx"]

    folder_site.add("a.onnx", 1)
    return run


TIMED_OUT, INTERRUPTED = {"timed_out": True, "lasting": False}, {"interrupted": True}


def get_speedup(site):
    return site.zoo.current().entries[0].verdict.speedup


@pytest.mark.parametrize("fault", [TIMED_OUT, INTERRUPTED])
@pytest.mark.parametrize("speedup", [None, 1.1])
def test_an_incomplete_search_keeps_the_faster_entry_and_is_retried(folder_site, run_with, fault, speedup):
    run_with(1.41)
    folder_site.add("a.onnx", 1)  # The same content, under another version.
    folder_site.configure(models=[{"store": "zoo", "time_limit": 60, "timeout": 30}])
    for _ in range(3):
        job = run_with(speedup, exit_code=1, name="other", **fault)
        assert ("with 1.41x for the same source" in job["reason"], job["timed_out"]) == (True, fault is TIMED_OUT)
        assert get_speedup(folder_site) == 1.41
    assert run_with(1.2)["speedup"] == get_speedup(folder_site) == 1.2


@pytest.mark.parametrize("change", ["source", "min_speedup", "tolerance", "wrong", "damaged", "faster", "retimed"])
def test_an_entry_that_is_no_longer_valid_is_not_kept_for_its_speed(folder_site, run_with, change):
    site, fields = folder_site, dict(TIMED_OUT)
    run_with(1.41)
    (previous,) = site.zoo.current().entries
    match change:
        case "source":
            site.add("a.onnx", 2)
        case "min_speedup":
            site.configure(models=[{"store": "zoo", "min_speedup": 2}])
        case "tolerance":
            site.configure(models=[{"store": "zoo", "tolerance": 1e-8}])
        case "wrong":
            fields["entries"] = [Attempt(name=previous.verdict.winner.name, outcome="wrong")]
        case "retimed":
            timing = Timing(case="a", shapes={}, original_ms=1, ms=1, speedup=1, low=1, high=1, rounds=12)
            fields["entries"] = [Attempt(name=previous.verdict.winner.name, outcome="right", timings=[timing])]
        case "damaged":
            site.zoo.store.delete(previous.files[0].key)
    expected = 1.5 if change == "faster" else None
    run_with(expected, "--force", **fields)
    assert get_speedup(site) == expected


@pytest.mark.parametrize(("speedup", "failure_count"), [(1.1, 0), (None, 1)])
def test_an_entry_from_weaker_verification_gives_way(folder_site, run_with, monkeypatch, speedup, failure_count):
    run_with(1.41)
    for module in (planning, stages):
        monkeypatch.setattr(module, "VERIFICATION", module.VERIFICATION + 1)
    for _ in range(failure_count):
        run_with(speedup, exit_code=1, name="other", **TIMED_OUT)
    run_with(speedup, name="other", **TIMED_OUT)
    assert get_speedup(folder_site) == speedup


@pytest.mark.parametrize("status", ["original", "failed"])
def test_an_interrupted_first_result_is_retried_once(folder_site, run_with, status):
    for expected_job_count in (1, 0):
        run_with(None, exit_code=int(status == "failed"), status=status, **INTERRUPTED)
        assert len(folder_site.plan().jobs) == expected_job_count


def test_the_summary_has_the_figures_and_says_that_a_search_timed_out(folder_site, run_with):
    job = run_with(1.41, **TIMED_OUT)
    expected = {"speedup": 1.41, "error": 1e-7, "size_bytes": len(folder_site.pulled()["a.onnx"]), "timed_out": True}
    assert job.items() > expected.items()
    assert folder_site.run()["a.onnx"].items() > expected.items()
    output = folder_site.command("run").stdout
    assert "zoo/a.onnx on cpu: its search was cut short" in output and "1 unchanged (1 timed out)" in output
    original = run_with(None, "--force")
    assert (original["speedup"], original["error"], original["timed_out"]) == (1, 0, False)


def test_a_job_that_times_out_before_any_candidate_says_so(folder_site, tried):
    folder_site.add("a.onnx", 1)
    folder_site.configure(models=[{"store": "zoo", "time_limit": 1e-6}])
    job = folder_site.run(exit_code=1)["a.onnx"]
    assert (job["status"], job["timed_out"], job["speedup"]) == ("failed", True, None)
