"""Builds one random graph, and compares the result with its source wherever onnxruntime runs that."""

from collections import Counter
from contextlib import suppress

import numpy as np
import onnx

import fusions
from fusions.passes.safeguards.ties import CHECK
from fusions.recipe import precision_on
from tests.fusions.fuzz import quirks
from tests.fusions.fuzz.draw import draw
from tests.fusions.fuzz.sketch import TRIALS
from tests.fusions.fuzz.values import check_unusual_values
from tests.fusions.graphs import all_nodes
from tests.fusions.running import interface, runner

TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2, "bf16": 0.16, "int8": 0.2, "int4": 0.4}
"""Of the largest ordinary number in an output. A large whole number beside it gets no more room."""
ORDINARY = 1000
MAX_OUTPUT_SIZE = 1 << 24
"""Elements in one output. A comparison holds several copies of it, and must stay within the memory limit."""


class Finding(Exception):
    pass


def judge(seed, folder, on_result=lambda: None):
    """Count what was compared, or raise a Finding. `on_result` is called once the source has run."""
    g, model = draw(seed)
    source, result = folder / "source.onnx", folder / "result.onnx"
    onnx.save(model, source)
    cases = {trial: g.lengths(trial) for trial in range(len(TRIALS))}
    feeds = {trial: g.feed(lengths, trial) for trial, lengths in cases.items()}
    reference = _or_none(runner, source)
    answers = {trial: _or_none(reference, feed) for trial, feed in feeds.items()} if reference else {}
    answers = {trial: outputs for trial, outputs in answers.items() if outputs is not None}
    answers = {trial: outputs for trial, outputs in answers.items() if all(y.size <= MAX_OUTPUT_SIZE for y in outputs)}
    if not answers:
        return Counter(["graphs that onnxruntime does not run"])
    on_result()
    report = fusions.build(source, result, g.recipe)
    if report.faults:
        raise Finding(f"a fault in {report.faults[0].fusion}: {report.faults[0].traceback}")
    if interface(onnx.load(result)) != interface(model):
        raise Finding("the interface changed")
    optimized = g.maybe()
    run = _runner(result, g.recipe, optimized)
    tally = Counter({"graphs compared": 1, "rewrites": len(report.applied)})
    target = f"{g.recipe.provider} {g.recipe.precision} {g.recipe.variant}{' optimized' * optimized}"
    passed_tolerances, operators = {}, {node.op_type for node in all_nodes(model.graph)}
    for trial, wanted in answers.items():
        tolerance = max(TOLERANCES[g.recipe.precision], g.tolerances[trial] if g.tolerances else 0)
        problem = _problem(run, feeds[trial], wanted, tolerance)
        if problem is None:
            tally[f"runs at sizes: {TRIALS[trial]}"] += 1
            passed_tolerances[trial] = tolerance
        elif quirks.joins_tensors_that_do_not_fit(model, feeds[trial]):
            tally["runs where the source's Concat takes an empty tensor that does not fit"] += 1
        elif problem.startswith("error") and _stretches_a_namesake(g, cases[trial], trial, reference, problem):
            tally["errors where an axis of 1 meets its namesake"] += 1
        elif _has_attention_or_a_group_norm(model) and quirks.keeps_an_axis_in_place_of_a_computed_zero(
            model, feeds[trial]
        ):
            tally["known differences: a computed 0 in a Reshape beside attention or a group norm"] += 1
        elif optimized and _optimizer_is_to_blame(source, feeds[trial], wanted, tolerance):
            tally["runs that onnxruntime's optimizer spoils in the source too"] += 1
        else:
            shapes = {name: data.shape for name, data in feeds[trial].items()}
            raise Finding(f"{target}, {TRIALS[trial]}, {shapes}: {problem}")
    is_16_bit = precision_on(g.recipe.provider, g.recipe.precision).computes_in != "FLOAT"
    # These two operators drop a NaN or give it any rank, which makes an overflow look like independence.
    sorts_overflows = operators & {"TopK", "MaxPool"} and (is_16_bit or "Exp" in operators)
    if sorts_overflows:
        return tally
    passed_feeds = {trial: feeds[trial] for trial in passed_tolerances if all(x.size for x in feeds[trial].values())}
    with np.errstate(all="ignore"):
        value_tally, mismatch = check_unusual_values(
            seed, passed_feeds, reference, run, passed_tolerances, g.masking, is_16_bit
        )
    if mismatch:
        raise Finding(f"{target}, {mismatch}")
    return tally + value_tally


def _runner(result, recipe, optimized):
    """The stand-in for a GPU is also what really rounds to fp16, which it does with the optimizer off."""
    if recipe.provider == "cpu" and (optimized or recipe.precision != "fp16"):
        return runner(result, "cpu", optimized)
    model, nameless = onnx.load(result), result.with_name("nameless.onnx")
    for dim in (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        dim.ClearField("dim_param")  # it drops the declarations that tell namesakes apart
    onnx.save(model, nameless)
    return runner(nameless, "cuda", optimized and recipe.precision == "fp32")


def _or_none(function, argument):
    with suppress(Exception):  # onnxruntime's errors share no other base
        return function(argument)


def _problem(run, feed, wanted, tolerance):
    try:
        got = run(feed)
    except Exception as error:
        return f"error: {error!r}"
    for index, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"wrong: output {index} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        room = tolerance * np.abs(b[np.abs(b) < ORDINARY]).max(initial=1) if b.dtype.kind == "f" else 0
        # Where the source gives NaN, it defines no result.
        if not (right := np.isclose(a, b, 2e-7, room) | np.isnan(b)).all():
            return f"wrong: output {index} holds {a[~right][0]}, not {b[~right][0]}"
    return None


def _has_attention_or_a_group_norm(model):
    made = {name for node in all_nodes(model.graph) if node.op_type != "Constant" for name in node.output}
    return any(
        node.op_type in ("Einsum", "InstanceNormalization", "Softmax")
        or (node.op_type == "MatMul" and node.input[1] in made)
        for node in all_nodes(model.graph)
    )


def _stretches_a_namesake(g, lengths, trial, reference, problem):
    """Whether the graph itself combines an axis of 1 with another of its name: it then refuses any other length."""
    axes = g.axes()
    differing = {name for place, name in axes.items() if lengths[place] != 1}
    ones = [place for place, name in axes.items() if lengths[place] == 1 and name in differing]
    if ones and "running If node" in problem and CHECK in problem:  # another length may take the other branch
        return True
    return bool(ones) and _or_none(reference, g.feed(lengths | dict.fromkeys(ones, 11), trial)) is None


def _optimizer_is_to_blame(source, feed, wanted, tolerance):
    return _problem(lambda feed: runner(source, optimized=True)(feed), feed, wanted, tolerance) is not None
