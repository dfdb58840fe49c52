"""Applies `saturation.py` to chains of convolutions, sums and poolings whose tensors stay in 8 bits.

One If corrects all the layers of a *stage*: those with the same number of dequantizations on their longest path from
the model's inputs. No input of a stage depends on one of its corrections, so the graph stays acyclic.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from fusions.graph.nodes import FLOAT, kind, operands, with_inner
from fusions.lower.builder import Builder
from fusions.passes.int8.layers import Quantized, typed
from fusions.passes.int8.nonfinite import is_nonnegative
from fusions.passes.int8.patches import move_channels_first, move_channels_last
from fusions.passes.int8.saturation import CheckedInput, build_corrections

FloatFunction = Callable[[Sequence[ir.Value], ir.Value], ir.Value]
"""Adds a layer's float equivalent, for its inputs and the `runtime_one` of `dequantize_weights`."""
_LAYOUT_AGNOSTIC = ("Add", "Clip", "Relu")


@dataclass(frozen=True, eq=False)
class StaticLayer:
    inputs: tuple[StaticLayer | CheckedInput, ...]
    compute_in_floats: FloatFunction
    rank: int
    quantized: Quantized
    dequantized: ir.Value


def correct_chains(layers: Sequence[StaticLayer], build: Builder) -> None:
    """`layers` are in topological order, and in the main graph."""
    stage_indices, stages = _get_stage_indices(layers, build.model.graph), defaultdict(list)
    for layer in layers:
        stages[stage_indices[layer]].append(layer)
    exported = {layer for layer in layers if layer.dequantized.uses()} | {
        source
        for layer in layers
        for source in layer.inputs
        if isinstance(source, StaticLayer) and stage_indices[source] != stage_indices[layer]
    }
    corrector = _Corrector(build)
    for _, stage in sorted(stages.items()):
        corrector.correct_stage(stage, [layer for layer in stage if layer in exported])


class _Corrector:
    """Tensors cross into and out of a branch channels-last where onnxruntime has them so, which cancels Transposes."""

    def __init__(self, build: Builder) -> None:
        self._build = build
        self._corrections: dict[StaticLayer, tuple[ir.Value, ir.Value]] = {}
        """For each layer of an earlier stage, the stage's condition and the layer's channels-last correction."""
        self._corrected: dict[ir.Value, ir.Value] = {}

    def correct_stage(self, layers: Sequence[StaticLayer], exported: Sequence[StaticLayer]) -> None:
        build, anchor = self._build, layers[0].quantized.whole.producer()
        assert anchor is not None
        build.begin(anchor, "check")
        ranks = {source: layer.rank for layer in layers for source in layer.inputs if source not in layers}
        captured = {source: self._capture_input(source, rank) for source, rank in ranks.items()}

        def compute_corrections(runtime_one: ir.Value) -> list[ir.Value]:
            pairs = {source: compute_pair() for source, (_, compute_pair) in captured.items()}
            for layer in layers:
                exact, saturated = zip(*(pairs[source] for source in layer.inputs), strict=True)
                pairs[layer] = tuple(layer.compute_in_floats(inputs, runtime_one) for inputs in (exact, saturated))
            return [move_channels_last(build.op("Sub", *pairs[layer]), layer.rank, build) for layer in exported]

        conditions = list(dict.fromkeys(condition for condition, _ in captured.values()))
        output_ranks = [layer.rank for layer in exported]
        condition, corrections = build_corrections(anchor, conditions, output_ranks, compute_corrections, build)
        for layer, correction in zip(exported, corrections, strict=True):
            self._corrections[layer] = condition, correction
            if uses := tuple(layer.dequantized.uses()):
                corrected = build.op("Add", layer.dequantized, move_channels_first(correction, layer.rank, build))
                self._corrected[layer.dequantized] = corrected
                for consumer, index in uses:
                    consumer.replace_input_with(index, corrected)

    def _capture_input(
        self, source: StaticLayer | CheckedInput, rank: int
    ) -> tuple[ir.Value, Callable[[], tuple[ir.Value, ...]]]:
        """Return whether `source` has an outlier, and a function that adds its exact and its saturated values."""
        build = self._build
        if isinstance(source, StaticLayer):
            condition, correction = self._corrections[source]
            quantized = source.quantized._replace(whole=move_channels_last(source.quantized.whole, source.rank, build))

            def compute_corrected_pair() -> tuple[ir.Value, ...]:
                saturated = quantized.real(build)
                exact = build.op("Add", saturated, correction)
                return tuple(move_channels_first(value, source.rank, build) for value in (exact, saturated))

            return condition, compute_corrected_pair
        x = typed(self._corrected.get(source.x, source.x), FLOAT)
        is_transposed = _is_channels_last_at_runtime(x)
        checked = replace(source, x=move_channels_last(x, rank, build) if is_transposed else x)

        def compute_checked_pair() -> tuple[ir.Value, ...]:
            pair = checked.x, checked.saturate_outliers(build)
            return tuple(move_channels_first(value, rank, build) for value in pair) if is_transposed else pair

        return checked.detect_outliers(build, is_nonnegative=is_nonnegative(x)), compute_checked_pair


def _is_channels_last_at_runtime(x: ir.Value) -> bool:
    """A guess, which only affects speed: whether onnxruntime computes `x` from a quantized convolution's layout."""
    producer = x.producer()
    while producer is not None and kind(producer) in _LAYOUT_AGNOSTIC:
        producer = operands(producer)[0].producer()
    return producer is not None and kind(producer) in ("DequantizeLinear", "Transpose")


def _get_stage_indices(layers: Sequence[StaticLayer], graph: ir.Graph) -> dict[StaticLayer, int]:
    graph.sort()
    dequantized = {layer.dequantized for layer in layers}
    depths: dict[ir.Value | None, int] = {}
    for node in graph:
        depth = max((depths.get(value, 0) for inner in with_inner(node) for value in inner.inputs), default=0)
        depths.update((output, depth + (output in dequantized)) for output in node.outputs)
    return {layer: depths[layer.quantized.whole] for layer in layers}
