"""The output folder: six files, each small enough to send, that hold everything so far.

They are made from the work folder, so a call can be given an empty one.
"""

import json
from pathlib import Path
from typing import Any

from benchmarks.stages.steps import Progress, Step
from benchmarks.stages.summary import Findings, summarize
from benchmarks.workspace import read_json, read_json_lines, write_json, write_whole

MOST_BYTES = 12 * 2**20


def write_output(out: Path, progress: Progress, steps: list[Step], heading: str) -> str:
    """Returns the summary."""
    workspace = progress.workspace

    def results(kind: str) -> dict[str, Path]:
        paths = sorted((workspace.folder / "results").glob(f"{kind}.*"))
        return {path.name.removeprefix(f"{kind}."): path for path in paths}

    findings = Findings(
        machine=read_json(workspace.result("machine")),
        runs={model: read_json(path) for model, path in results("run").items()},
        tests={name: read_json_lines(path) for name, path in results("tests").items()},
        races={model: read_json(path) for model, path in results("race").items()},
    )
    write_whole(out / "log.txt", joined_logs(workspace.folder / "logs"))
    write_json(out / "steps.json", {"machine": findings.machine, "steps": progress.ended})
    write_whole(out / "runs.json", json.dumps(findings.runs))
    write_whole(out / "tests.json", _fitted_tests(findings.tests))
    write_json(out / "races.json", findings.races)
    summary = summarize(heading, findings, progress, steps)
    write_whole(out / "summary.md", summary)
    return summary


def joined_logs(folder: Path, most_bytes: int = MOST_BYTES) -> str:
    """In the order of their last lines. If they are too long together, the longest lose their middles."""
    logs = {path: path.stat() for path in folder.glob("*")}
    room, texts = most_bytes, {}
    for done, path in enumerate(sorted(logs, key=lambda path: logs[path].st_size)):
        content = _ends(path, logs[path].st_size, room // (len(logs) - done))
        room -= len(content)
        texts[path] = f"==== {path.name}\n{content.decode(errors='ignore')}\n"
    return "".join(texts[path] for path in sorted(logs, key=lambda path: logs[path].st_mtime))


def _ends(path: Path, size: int, room: int) -> bytes:
    with path.open("rb") as file:
        if size <= room:
            return file.read(size)
        start = file.read(room // 2)
        file.seek(size - room // 2)
        return start + b"\n[%d bytes are left out]\n" % (size - room) + file.read(room // 2)


def _fitted_tests(records: dict[str, list[dict[str, Any]]]) -> str:
    """Where thousands fail, each keeps only the end of its message."""
    text, length = json.dumps(records, indent=1), 2048
    while len(text) > MOST_BYTES and length:
        shortened = {
            name: [test | {key: test[key][-length:] for key in ("message", "output") if key in test} for test in tests]
            for name, tests in records.items()
        }
        text, length = json.dumps(shortened, indent=1), length // 2
    return text
