"""The first few hundred random graphs. `python -m tests.fusions.fuzz 20000` runs more."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusions
from tests.fusions.fuzz import judge
from tests.fusions.fuzz.sketch import TRIALS
from tests.fusions.fuzz.values import REGION_KINDS

COUNT = 300


@pytest.mark.parametrize("first", [0, COUNT])
@pytest.mark.slow
def test_no_result_is_wrong_or_fails_to_load(first):
    arguments = [sys.executable, "-m", "tests.fusions.fuzz", str(COUNT), "--first", str(first)]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout + done.stderr
    tally = {name: int(number) for number, name in re.findall(r"(\d+) (.*)", done.stdout)}
    assert tally["rewrites"] > COUNT / 2 and all(tally[f"runs at sizes: {trial}"] > COUNT / 2 for trial in TRIALS)
    assert all(tally[f"runs with unusual values: {kind}"] for kind in REGION_KINDS)


@pytest.mark.parametrize("seed", [4555, 12738, 15690, 16072, 16115, 17272, 19593, 19838, 32983, 11849])
def test_a_graph_that_a_long_run_found_is_right(seed, tmp_path):
    assert judge.judge(seed, tmp_path)["graphs compared"]


def test_a_wrong_result_is_found(monkeypatch, tmp_path):
    build = fusions.build

    def spoil(source, result, recipe):
        report = build(source, result, recipe)
        result.write_bytes(result.read_bytes().replace(b'"\x03Add', b'"\x03Sub'))  # a node's op_type
        return report

    monkeypatch.setattr(fusions, "build", spoil)
    with pytest.raises(judge.Finding, match="wrong"):
        for seed in range(40):
            judge.judge(seed, tmp_path)
