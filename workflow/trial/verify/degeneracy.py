"""Finds the outputs of the original that are non-finite or constant, as those of a model with damaged weights are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np
import onnx

from workflow.trial.child import ChildError
from workflow.trial.edits.graph import DECISIONS, FLOAT_TYPES, Graph, raw_bytes, reads_values
from workflow.trial.inputs.cases import Case, summarise
from workflow.trial.verify.evidence import has_varying_values, select_summaries
from workflow.trial.verify.reference import Reference

Degeneracy = Literal["non-finite", "partly non-finite", "constant"]

DISCRETE_OPS = DECISIONS | {"ArgMax", "ArgMin", "Floor", "Hardmax", "NonMaxSuppression", "Round", "Sign", "TopK"}
"""Operators whose result can hide a NaN, and can be constant by chance although their input varies."""
MIN_SAMPLES_FOR_CONSTANT_LABEL = 8


def find_degenerate_outputs(reference: Reference) -> dict[str, Degeneracy]:
    graph, cases = reference.graph, reference.cases
    typical_cases = cases.samples or [case for case in cases.regular if case.is_plausible]
    # With real samples, an output that varies only at extreme amplitudes is constant for its users.
    compared_cases = reference.initial_cases if len(cases.samples) > 1 else cases.regular
    nan_values = graph.downstream(_find_nan_weights(reference), reads_values)
    degenerate_outputs: dict[str, Degeneracy] = {}
    for port in reference.signature.outputs:
        if port.name in nan_values or _is_always_non_finite(port.name, typical_cases):
            degenerate_outputs[port.name] = "non-finite"
        elif not has_varying_values(port.name, compared_cases) and (
            degeneracy := _classify_constant_output(reference, port.name, compared_cases)
        ):
            degenerate_outputs[port.name] = degeneracy
        elif any(_is_always_non_finite(port.name, [case]) for case in typical_cases if not case.odd_mask):
            degenerate_outputs[port.name] = "partly non-finite"
    return degenerate_outputs


def _is_always_non_finite(name: str, cases: Sequence[Case]) -> bool:
    summaries = [select_summaries(name, case) for case in cases]
    non_empty = [parts for parts in summaries if parts]
    return bool(non_empty) and all(any(part.is_non_finite for part in parts) for parts in non_empty)


def _find_nan_weights(reference: Reference) -> list[str]:
    """Return the weights that hold a NaN. One in an embedding table affects only some inputs."""
    names, directory = [], reference.baseline.path.parent
    for name, tensor in reference.source.constants.items():
        if tensor.data_type in FLOAT_TYPES:
            values = raw_bytes(tensor, directory).view(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            if values.size > 1 and np.isnan(values).any():  # a scalar NaN is a deliberate fill value
                names.append(name)
    return names


def _classify_constant_output(reference: Reference, output_name: str, cases: Sequence[Case]) -> Degeneracy | None:
    """Classify an output that is the same on all `cases`, by the scores from which it is selected if it has any."""
    score_names = _find_score_values(reference.graph, output_name, list(reference.maker.roles))
    scored_cases = _compute_values(reference, score_names, cases) if score_names else []
    if not scored_cases:
        # A tree ensemble or another classifier operator exposes no scores.
        is_opaque = any(node.domain == "ai.onnx.ml" for node in reference.graph.nodes)
        return None if is_opaque and not _has_enough_samples(reference) else "constant"
    if any(_is_always_non_finite(name, scored_cases) for name in score_names):
        return "non-finite"
    scores_vary = any(has_varying_values(name, scored_cases) for name in score_names)
    return None if scores_vary and not _has_enough_samples(reference) else "constant"


def _has_enough_samples(reference: Reference) -> bool:
    row_count = sum(reference.maker.axes.batch_size(case.shapes) for case in reference.cases.samples)
    return row_count >= MIN_SAMPLES_FOR_CONSTANT_LABEL


def _find_score_values(graph: Graph, output_name: str, input_names: list[str]) -> list[str]:
    """Return the input-dependent float values that the last discrete operators before `output_name` read."""
    candidates = graph.floats() & graph.downstream(input_names, reads_values)
    candidates &= {name for node in graph.model.graph.node for name in node.output}

    def is_score(node: onnx.NodeProto, input_index: int) -> bool:
        return node.op_type in DISCRETE_OPS and node.input[input_index] in candidates

    tail = graph.upstream([output_name], lambda node, index: reads_values(node, index) and not is_score(node, index))
    nodes = (graph.makers[name] for name in tail if name in graph.makers)
    return sorted({name for node in nodes for index, name in enumerate(node.input) if is_score(node, index)})


def _compute_values(reference: Reference, names: Sequence[str], cases: Sequence[Case]) -> list[Case]:
    """Return two of `cases` that have equal shapes, with the intermediate values `names` as their outputs."""
    model = reference.graph.edit(lambda node, writer: None)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    device = reference.device
    load = device.edited(reference.exact, model)
    with suppress(ChildError):
        return [replace(case, outputs=summarise(device.native.run(load, case.request))) for case in _select_pair(cases)]
    return []


def _select_pair(cases: Sequence[Case]) -> Sequence[Case]:
    by_shapes: Mapping[str, list[Case]] = {
        str(case.shapes): [other for other in cases if other.shapes == case.shapes] for case in cases
    }
    return next((group[:2] for group in by_shapes.values() if len(group) > 1), [])
