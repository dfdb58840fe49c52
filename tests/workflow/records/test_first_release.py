"""A store, and a pulled folder, that 0.1.0 really wrote: see `write_first_release.py`."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.sites import Site, statuses
from workflow.store import in_parallel

pytestmark = pytest.mark.slow

WRITTEN = Path(__file__).with_name("first_release")
MANUAL = Path(__file__).parents[3] / "docs/manifest.md"
SEEDS = {"bert/model.onnx": 1, "weighted/model.onnx": 2, "held.onnx": 3}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def site(tmp_path, s3):
    """At the very URLs, which the records name."""
    site = Site(tmp_path, *({"url": f"s3://models/{name}", "endpoint": s3.endpoint} for name in ("raw", "optimized")))
    for name, store in (("raw", site.source), ("optimized", site.zoo.store)):
        in_parallel(store.delete, [item.key for item in store.list()])
        files = files_in(WRITTEN / name)
        in_parallel(store.write, files, files.values())
    return site


def consume(s3):
    """Runs the manual's own code."""
    saved = {}
    code = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    exec(code, {"s3": s3.client, "json": json, "hashlib": hashlib, "save": saved.__setitem__})
    return saved


def holds_all_of(now, written):
    if isinstance(written, dict):
        return all(name in now and holds_all_of(now[name], value) for name, value in written.items())
    if isinstance(written, list):
        return len(now) == len(written) and all(map(holds_all_of, now, written, strict=False))
    return now == written


def test_it_opens_whole(site, s3):
    history = list(site.zoo.history())
    assert [manifest.command for manifest in history] == ["rollback", "run", "run"]
    for manifest in history:
        written = json.loads((WRITTEN / f"optimized/manifests/{manifest.id}.json").read_text())
        assert holds_all_of(manifest.model_dump(mode="json"), written)
    assert [note.model for note in site.zoo.notes().values()] == ["zoo/late.onnx"]
    page = str(site.folder / "report.html")
    for command in (["show"], ["show", "bert/model.onnx"], ["history"], ["report", "-o", page], ["plan"], ["check"]):
        assert site.command(*command).exit_code == 0, command
    served = files_in(WRITTEN / "served")
    assert consume(s3) == {path: data for path, data in served.items() if not path.endswith(("run.json", "pull.json"))}


def test_its_pulled_folder_is_taken_over_and_its_history_can_be_gone_back_to(site):
    shutil.copytree(WRITTEN / "served", site.folder / "served")
    before = site.pulled()
    assert site.command("rollback", "--to", site.zoo.current().parent).exit_code == 0
    assert site.command("gc", "--keep", "1").exit_code == 0
    assert [path for path, content in site.pulled().items() if content != before[path]] == ["held.onnx"]
    site.assert_serves(SEEDS | {"held.onnx": 4})


def test_all_that_it_verified_is_tried_again_and_its_holds_stand(site, s3, tried):
    why = {job.model.removeprefix("zoo/"): job.why for job in site.plan().jobs}
    stricter = ("bert/model.onnx", "weighted/model.onnx", "broken.onnx")
    assert why == dict.fromkeys(stricter, "verification has become stricter") | {"late.onnx": "new"}
    jobs = statuses(site.run(exit_code=1))
    assert (jobs.pop("held.onnx"), jobs.pop("broken.onnx"), set(jobs.values())) == (
        "unchanged",
        "failed",
        {"optimized"},
    )
    assert {model for stage, model in tried.done if stage == "judge"} == {f"zoo/{name}" for name in jobs}
    site.assert_serves(SEEDS | {"late.onnx": 5})
    assert {f"zoo/{name}" for name in jobs} < consume(s3).keys()
    assert site.plan().jobs == []
