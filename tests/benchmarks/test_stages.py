import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from benchmarks.__main__ import choose_models, parse
from benchmarks.stages.output import joined_logs
from benchmarks.stages.plan import Plan
from benchmarks.stages.schedule import Scheduler
from benchmarks.stages.steps import Progress, Step
from benchmarks.stages.tools import find_tools
from benchmarks.workspace import ROOT, BenchmarkError, Workspace, read_json_lines


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path, tmp_path / "zoo", "cuda", "fp16")


def shell(name, script="true", stage="stage", **keys):
    """A step that leaves its name in the file `trace` if its script succeeds."""
    return Step(name, stage, ["sh", "-c", f"{script} && echo {name} >> trace"], **keys)


def call(workspace, steps, seconds=60, stages=("stage",), report=lambda: None):
    """Like each call of the command, it knows only what is in the work folder."""
    progress = Progress(workspace)
    Scheduler(progress, workspace.folder, "v", 2, report).run(progress.left(steps, stages), time.monotonic() + seconds)
    return progress


def trace(workspace):
    return (workspace.folder / "trace").read_text().split()


def test_an_interrupted_call_ends_its_processes_and_the_next_goes_on_from_there(workspace, monkeypatch):
    monkeypatch.setattr("benchmarks.stages.schedule.REPORT_EVERY", 0)
    monkeypatch.setattr("benchmarks.stages.schedule.GRACE", 0.2)
    stubborn = "test -e pid || { trap '' TERM; sleep 60 & echo said so; echo $! > new; mv new pid; wait; false; }"
    steps = [shell("first"), shell("failing", "echo the reason; false"), shell("slow", f"({stubborn})"), shell("last")]

    def interrupt():
        if (workspace.folder / "pid").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        call(workspace, steps, report=interrupt)
    assert trace(workspace) == ["first"]
    with suppress(psutil.NoSuchProcess):
        stray, deadline = psutil.Process(int((workspace.folder / "pid").read_text())), time.monotonic() + 20
        while stray.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
    progress = call(workspace, steps)
    assert trace(workspace) == ["first", "slow", "last"]
    assert [progress.failure(step) for step in steps] == [None, "exit status 1: the reason", None, None]
    assert "said so" in joined_logs(workspace.folder / "logs")


def test_a_step_that_meets_the_time_limit_has_not_ended_but_one_that_meets_its_own_has_failed(workspace):
    assert call(workspace, [shell("slow", "exec sleep 60")], seconds=0.1).ended == {}
    hanging = shell("hanging", "exec sleep 60", timeout=0.1)
    assert call(workspace, [hanging]).failure(hanging) == "took over 0.1 s"


def test_a_timing_has_the_machine_to_itself(workspace):
    steps = [
        shell("needed", lane="background"),
        shell("busy", "sleep 0.3", lane="background"),
        shell("timing", "sleep 0.1", needs=("needed",), lane="alone"),
        shell("later", needs=("needed",), lane="background"),
    ]
    call(workspace, steps)
    assert trace(workspace) == ["needed", "busy", "timing", "later"]


def test_a_batch_shares_a_process_and_each_model_has_its_own_outcome(workspace):
    script = """echo "$#" >> trace; mkdir -p results; echo '{"failure": "wrong"}' > results/b"""
    steps = [Step(name, "stage", ["sh", "-c", script, "sh"], model=name, batch=2) for name in "abc"]
    progress = call(workspace, steps)
    assert trace(workspace) == ["2", "1"]
    assert [progress.failure(step) for step in steps] == [None, "wrong", None]


def test_nothing_is_tried_on_a_machine_that_does_not_work(workspace):
    steps = [shell("machine", "test -e mended", essential=True), shell("work")]
    with pytest.raises(BenchmarkError, match="machine"):
        call(workspace, steps)
    (workspace.folder / "mended").touch()
    call(workspace, steps)
    assert trace(workspace) == ["machine", "work"]


def test_the_plan_follows_the_choice_of_stages_and_redoes_what_was_built_on_a_failure(workspace):
    options = parse(["out", "--peers", "ort"])
    options.models = choose_models(["bert-script", "minilm", "resnet50-script"], None)
    steps, progress = Plan(workspace, find_tools(ROOT, None, mock=False), options).steps(), Progress(workspace)

    def left(*stages):
        return [step.name for step in progress.left(steps, stages)]

    in_turn = [step.stage for step in progress.left(steps, options.stages) if step.lane != "background"]
    assert list(dict.fromkeys(in_turn)) == ["machine", "smoke", "tests", "zoo", "race"]
    exports, runs = (["export.minilm-dynamo", "export.resnet50-script"], ["run.minilm-dynamo", "run.resnet50-script"])
    assert left("smoke") == ["machine", *exports, *runs]
    assert left("race") == ["machine"]  # Nothing is published yet.
    for step in steps:
        progress.record(step, "wrong" if step.name == "run.bert-script" else None)
    progress.forget(steps, ["failed"])
    assert left(*options.stages) == ["machine", "run.bert-script", "race.bert-script"]


def test_tests_resume_where_they_stopped_and_a_crash_costs_only_its_own(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os\n"
        "def test_earlier(): assert False\n"
        "def test_crash(): os._exit(1)\n"
        "def test_wrong(): assert 1 == 2, 'the reason'\n"
        "def test_right(): pass\n"
    )
    record = tmp_path / "record"
    record.write_text(json.dumps({"test": "test_some.py::test_earlier", "outcome": "passed"}) + "\n")
    plug_ins = ["--disable-plugin-autoload", "-p", "xdist.plugin", "-p", "benchmarks.stages.recorder"]
    command = [sys.executable, "-m", "pytest", *plug_ins, f"--record={record}", "-n", "1"]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    tests = sorted(read_json_lines(record), key=lambda test: test["test"])
    assert [test["outcome"] for test in tests] == ["failed", "passed", "passed", "failed"], done.stdout
    assert "crashed" in tests[0]["message"] and "the reason" in tests[3]["message"]


def test_a_flood_in_one_log_leaves_the_others_whole(tmp_path):
    (tmp_path / "flood").write_text("start" + "x" * 100_000 + "end")
    (tmp_path / "short").write_text("y" * 400)
    joined = joined_logs(tmp_path, most_bytes=1000)
    assert len(joined) < 1100
    assert all(part in joined for part in ("start", "end", "y" * 400))
