"""Subprocesses that are killed at each step of a trial."""

import os
import signal
from pathlib import Path

import pytest

import fusions
from tests.workflow.trial.graphs import run_trial, save
from workflow.load_check import LoadCheck
from workflow.trial.child import Child, MachineFaultError

pytestmark = pytest.mark.slow

GATED = """(float[b, 8] x) => (float[b, 8] y) { gate = MatMul(x, w)  open = Sigmoid(gate)  y = Mul(gate, open) }"""


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "in/model.onnx", GATED, w=(8, 8))


@pytest.fixture
def kill_before(monkeypatch):
    """Kills the subprocess before each attempt at a call for which `should_kill(step, arguments)` is true."""
    call_once = Child._call_once

    def install(should_kill):
        def kill_and_call(child, call, probe_timeout):
            function, arguments = call
            if should_kill(arguments[0] if function.endswith("native:call") else function, arguments):
                os.kill(call_once(child, ("os:getpid", ()), None), signal.SIGKILL)
            return call_once(child, call, probe_timeout)

        monkeypatch.setattr(Child, "_call_once", kill_and_call)

    return install


def test_one_kill_at_each_step_changes_nothing(model, kill_before):
    remaining_steps = {"fusions:build", "run", "time_rounds", "memory"}
    kill_before(lambda step, _: step in remaining_steps and not remaining_steps.remove(step))
    verdict = run_trial(model, race_seconds=0.05)
    assert not remaining_steps
    assert (verdict.status, verdict.lasting, verdict.interrupted) == ("optimized", True, False)
    assert {entry.outcome for entry in verdict.entries} <= {"won", "right"}


def test_a_lack_of_speedup_after_a_kill_is_not_final(model, kill_before):
    remaining_steps = {"time_rounds"}
    kill_before(lambda step, _: step in remaining_steps and not remaining_steps.remove(step))
    verdict = run_trial(model, race_seconds=0.05, min_speedup=1000)
    assert (verdict.status, verdict.interrupted) == ("original", True)


def test_a_candidate_that_is_always_killed_is_not_blamed(model, kill_before):
    kill_before(lambda step, arguments: step == "open" and arguments[1].path != model)
    verdict = run_trial(model)
    assert (verdict.status, verdict.lasting, verdict.interrupted, verdict.culprits) == ("original", False, True, ())
    assert {entry.outcome for entry in verdict.entries} == {"not shown"}
    assert "SIGKILL" in verdict.reason


def test_an_original_that_is_always_killed_is_not_a_lasting_failure(model, kill_before):
    kill_before(lambda step, _: step == "open")
    verdict = run_trial(model)
    assert (verdict.status, verdict.lasting, "SIGKILL" in verdict.reason) == ("failed", False, True)


def test_a_build_that_is_always_killed_is_a_machine_fault(model, kill_before):
    kill_before(lambda step, _: step == "fusions:build")
    with pytest.raises(MachineFaultError, match="SIGKILL"):
        run_trial(model)


def test_the_load_check_of_fuse_retries_and_blames_no_rewrite(model, tmp_path, monkeypatch):
    markers = [tmp_path / f"kill-{index}" for index in range(4)]
    for marker in markers:
        marker.touch()

    def load_unless_killed(*_):
        for marker in filter(Path.exists, markers):
            marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return ""

    monkeypatch.setattr("workflow.load_check._load", load_unless_killed)
    check = LoadCheck(model, "cpu")
    with pytest.raises(ChildProcessError, match="SIGKILL"):
        fusions.build(model, tmp_path / "out.onnx", fusions.Recipe("cpu"), check)
    assert not fusions.build(model, tmp_path / "out.onnx", fusions.Recipe("cpu"), check).faults
    assert not markers[-1].exists()
