"""A pytest plug-in that writes down each test as it ends, and leaves out those that are written down already."""

import json
from pathlib import Path
from typing import Any

import pytest

from benchmarks.workspace import read_json_lines

MESSAGE_LENGTH = 6000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="a file with a line of JSON for each test")
    parser.addoption("--failed-in", type=Path, help="run only the tests that failed in this record")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("record")))


def pytest_collection_modifyitems(config: Any, items: list[pytest.Item]) -> None:
    recorded = set(config.workerinput["recorded"])
    items[:] = [item for item in items if item.nodeid not in recorded]
    if earlier := config.getoption("failed_in"):
        failed = _failures(earlier)
        items[:] = [item for item in items if item.nodeid in failed]


class Recorder:
    """In xdist's controller, which also hears of a worker that crashed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        # Read once: a worker that replaces a crashed one must collect the same tests as the others.
        self.recorded = [test["test"] for test in read_json_lines(path)]

    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["recorded"] = self.recorded

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            # After some errors CUDA fails all that follows in the process, which the worker's name shows.
            test = {"test": report.nodeid, "outcome": report.outcome, "worker": report.node.gateway.id}
            if not report.passed:
                test["message"] = report.longreprtext[-MESSAGE_LENGTH:]
                test["output"] = (report.capstdout + report.capstderr)[-MESSAGE_LENGTH:]
            with self.path.open("a") as record:
                record.write(json.dumps(test) + "\n")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """The exit status is that of the whole record, whichever call ran its tests."""
        if session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED if _failures(self.path) else pytest.ExitCode.OK


def _failures(record: Path) -> set[str]:
    return {test["test"] for test in read_json_lines(record) if test["outcome"] == "failed"}
