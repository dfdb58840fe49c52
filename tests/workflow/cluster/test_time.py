"""A run that can be watched and bounded."""

import json
import math

import pytest

from tests.sites import InProcess
from tests.workflow.trial.graphs import encoder
from workflow import job as stages
from workflow.trial.search.evaluate import Evaluator

pytestmark = pytest.mark.slow

CHECK = """
import pathlib, time

def stall(inputs, original, candidate):
    '''Quick for the original and the first candidate, and endless for the next.'''
    calls = pathlib.Path(__file__).with_name("calls")
    calls.write_text(calls.read_text() + "x")
    if len(calls.read_text()) == 3:
        time.sleep(600)
    return True
"""
SECONDS = 60  # The start of Ray counts, and takes half of that on a busy machine.


def stalling(site, folder, limits=None, **entry):
    (folder / "check.py").write_text(CHECK)
    (folder / "calls").write_text("")
    site.source.write("net/model.onnx", encoder(folder / "in.onnx").read_bytes())
    entry |= {"store": "zoo", "min_speedup": 0, "time_budget": 0.1, "accept": f"{folder}/check.py:stall"}
    site.configure(models=[entry], limits=limits or {})


def jobs(result):
    return [(job["status"], job["reason"]) for job in json.loads(result.stdout)["jobs"]]


def test_a_deadline_publishes_what_is_proven_and_the_next_run_finishes(folder_site, zoofuse, tmp_path):
    stalling(folder_site, tmp_path, limits={"deadline": SECONDS})
    run = zoofuse("run", folder_site.path, "--json")
    assert [status for status, _ in jobs(run)] == ["optimized"], run.stderr
    assert "zoo/net/model.onnx on cpu, 0:" in run.stderr and "judge: verifying fp32-lean" in run.stderr
    (entry,) = json.loads(folder_site.command("show", "--json").stdout)["entries"]
    assert entry["verdict"]["notes"] == ["time ran out after 1 of its candidates"]
    assert "deadline cut its trial short" in folder_site.command("plan").stdout


@pytest.mark.parametrize(("judged", "status"), [(1, "optimized"), (0, "failed")])
def test_a_jobs_own_limit_ends_it_with_what_it_has(folder_site, tmp_path, monkeypatch, judged, status):
    evaluate, done = Evaluator.evaluate, []

    def until_time_is_up(self, proposal):
        self.device.child.until = 0 if len(done) == judged else math.inf
        done.append(proposal)
        return evaluate(self, proposal)

    monkeypatch.setattr(Evaluator, "evaluate", until_time_is_up)
    monkeypatch.setattr("workflow.run.cluster", InProcess(stages.build, stages.judge, stages.upload))
    folder_site.source.write("net/model.onnx", encoder(tmp_path / "in.onnx").read_bytes())
    folder_site.configure(models=[{"store": "zoo", "min_speedup": 0, "time_budget": 0.1}])
    ((outcome, reason),) = jobs(folder_site.command("run", "--json"))
    assert (outcome, "`time_limit`" in reason) == (status, not judged)
    assert bool(folder_site.plan().jobs) == (not judged)


def test_a_failure_keeps_its_workers_log_and_no_job_starts_past_the_deadline(folder_site, zoofuse, tmp_path):
    folder_site.source.write("net/model.onnx", encoder(tmp_path / "in.onnx").read_bytes())
    folder_site.configure(models=[{"store": "zoo", "require": {"rotary": 1}}], limits={"deadline": 0.001})
    assert "deadline came" in jobs(zoofuse("run", folder_site.path, "--json"))[0][1]
    folder_site.configure(limits={})
    assert zoofuse("run", folder_site.path).returncode == 1
    (failure,) = json.loads(folder_site.command("show", "--json").stdout)["failures"]
    assert {"fetching it", "building fp32-default", "verifying fp32-default"} <= set(failure["log"])
