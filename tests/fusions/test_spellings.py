"""Random respellings and near misses of every fusion. `ZOOFUSE_SEEDS=100:150` runs 50 other seeds of each."""

import os

import pytest

from tests.fusions.drafts import KINDS, blank, draw
from tests.fusions.running import check
from tests.fusions.spellings import FAMILIES

SEEDS = range(*map(int, os.environ.get("ZOOFUSE_SEEDS", "6").split(":")))
CASES = [
    pytest.param(
        family,
        seed,
        kind,
        id=f"{family.__name__}-{seed}-{kind}",
        marks=[pytest.mark.gpu] if blank(family, kind, seed).on_cuda else [],
    )
    for family, weight in FAMILIES.items()
    for seed in range(SEEDS.start * weight, SEEDS.stop * weight)
    for kind in KINDS
]


@pytest.mark.parametrize(("family", "seed", "kind"), CASES)
def test_case(family, seed, kind):
    g, model = draw(family, kind, seed)
    print(g.recipe, f"opset {g.opset}", g.dtype)
    report = check(model, g.feeds(), g.recipe, tolerances=g.tolerances, compared=g.compared)
    if kind == "respelling":
        missed = {name for name, count in g.fused.items() if report.counts[name] < count}
        left = set() if g.also else g.gone & report.operators_after.keys()
        assert not missed and not left, f"missed {missed or left}: {report.declined}"
