"""Valid models that sit on the edge of some rule. Each must build, load and give its source's results."""

import pytest

import fusions
from tests.fusions.graphs import Graph
from tests.fusions.running import check
from tests.fusions.traps import TRAPS

RECIPES = [fusions.recipes(*target)[0] for target in (("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "fp16"))]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: f"{recipe.provider}-{recipe.precision}")
@pytest.mark.parametrize(("write", "opset"), TRAPS)
def test_trap(write, opset, recipe):
    g = Graph(opset)
    outputs = write(g)
    check(g.model(*outputs if isinstance(outputs, list) else [outputs]), g.feeds(), recipe)
