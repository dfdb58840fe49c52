"""Passes and fusions run in their declared order, and each pass leaves the model as it promises."""

import onnx
import onnx_ir as ir
import pytest

import fusions
from fusions import catalog
from fusions.algebra.dims import shape
from fusions.algebra.inference import taken_branch
from fusions.algebra.ties import is_alias
from fusions.graph.nodes import FLOAT16, graphs, kind, made_by, tensor, walk
from fusions.passes.contract import Pass, State, Work, in_order, run_passes
from fusions.passes.order import PASSES
from tests.fusions.graphs import Graph
from tests.fusions.models import encoder, save


def is_prepared(model):
    guarded = all(made_by(value, "Identity") for graph in graphs(model.graph) for value in graph.outputs)
    return guarded and not model.functions and not any(map(tensor, model.graph.initializers.values()))


def is_valid(model):
    declared = ir.to_proto(model)
    for output in declared.graph.output:
        output.type.tensor_type.shape.SetInParent()  # the checker wants a shape, and the source gives none
    onnx.checker.check_model(declared)
    return True


HOLDS = {
    State.PREPARED: is_prepared,
    State.OWN_TYPES: lambda model: all(node.outputs[0].dtype != FLOAT16 for node in walk(model.graph)),
    State.INFERRED: lambda model: all(shape(value) is not None for value in model.graph.outputs),
    State.SETTLED: lambda model: not any(kind(node) == "If" and taken_branch(node) for node in walk(model.graph)),
    State.NO_ALIASES: lambda model: not any(map(is_alias, walk(model.graph))),
    State.VALID: is_valid,
}


def branches():
    """One If is settled by a fixed size. The other ties two axes, and so gets aliases."""
    g = Graph()
    x, other = g.input("batch", 4), g.input("batch", 4)
    (y,) = g.branch(lambda: [(x + other) @ g.matrix(4, 4)], lambda: [x])
    is_wide = g.Equal(g.Gather(g.Shape(x), 1), 4)
    return g.model(g.If(is_wide, then_branch=g.body(lambda: [g.Relu(y)]), else_branch=g.body(lambda: [y])))


@pytest.mark.parametrize("model", [encoder(layers=1)[0], branches()], ids=["encoder", "branches"])
def test_what_a_pass_ensures_holds_until_another_ends_it(model, tmp_path):
    loaded = fusions.load(save(model, tmp_path / "model.onnx"))
    work = Work(loaded, fusions.Recipe("cuda", "fp16"), fusions.Report(), catalog.select(None))
    state = State.NOTHING
    for step in PASSES:
        step.run(work)
        state = step.state_after(state)
        assert [part for part, holds in HOLDS.items() if part in state and not holds(loaded)] == [], step.name
    assert State.VALID in state and work.report.lowered


@pytest.mark.parametrize(("moved", "before"), [("infer", "prepare"), ("precision", "fuse"), ("finish", "safeguard")])
def test_a_pass_out_of_order_is_refused(moved, before):
    by_name = {step.name: step for step in PASSES}
    others = [step for step in PASSES if step.name != moved]
    others.insert(others.index(by_name[before]), by_name[moved])
    with pytest.raises(ValueError, match=f"the pass '{moved}' requires"):
        in_order(*others)


def test_an_error_names_its_pass():
    with pytest.raises(ZeroDivisionError, match="in the pass 'divide'"):
        run_passes([Pass("divide", lambda work: 1 / 0)], None)


def test_a_fusion_out_of_order_is_refused(monkeypatch):
    entries = catalog._entries()
    monkeypatch.setattr(catalog, "_entries", lambda: {"attention": entries["attention"]} | entries)
    with pytest.raises(ValueError, match="attention must run after einsum"):
        catalog.load_fusion("attention")
