"""Watches a survey's layers on some cases, for what their schemes are fitted to."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fusions.calibration import Observed
from workflow.trial.calibrate.layers import Layer, data_of, features_last, rows_of, taps_of
from workflow.trial.calibrate.survey import Survey
from workflow.trial.inputs.cases import Case
from workflow.trial.spool import Spool, Ticket

MOST_ROWS = 4096
"""Of a layer's inputs that are kept for the fit."""


@dataclass
class _Seen:
    """Each has an entry for each run."""

    rows: list[Ticket] = field(default_factory=list)
    input_counts: list[float] = field(default_factory=list)
    counts: list[float] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)
    inputs: list[tuple[float, float]] = field(default_factory=list)
    outputs: list[tuple[float, float]] = field(default_factory=list)


def observe(survey: Survey, cases: Sequence[Case], folder: Path, *, is_real: bool) -> Iterator[tuple[Layer, Observed]]:
    """Leaves out a layer that gave nothing, or no finite numbers."""
    spool, all_seen = Spool(folder / "rows"), defaultdict[str, _Seen](_Seen)
    for case in cases:
        values = survey.watch(case)
        for layer in survey.layers:
            node, seen = layer.nodes[0], all_seen[layer.id]
            x, y = (features_last(node, values[name]) for name in (data_of(node), layer.result))
            if x.size and y.size:
                seen.inputs.append((float(x.min()), float(x.max())))
                seen.outputs.append((float(y.min()), float(y.max())))
                seen.sizes.append(y.size)
                seen.input_counts.append(math.prod(x.shape[:-1]))
                seen.counts.append(math.prod(y.shape[:-1]))
                seen.rows.append(spool.put(rows_of(layer, x, MOST_ROWS // len(cases))))
    for layer in survey.layers:
        if (seen := all_seen[layer.id]).counts and np.isfinite(seen.inputs + seen.outputs).all():
            low, high = _with_room(seen.outputs)
            observed = Observed(
                role=layer.role,
                is_real=is_real,
                weights=survey.weights(layer),
                taps=taps_of(layer),
                bias=survey.bias(layer),
                rows=np.concatenate([ticket.read() for ticket in seen.rows]),
                input_count=statistics.fmean(seen.input_counts),
                count=statistics.fmean(seen.counts),
                size=statistics.fmean(seen.sizes),
                input_range=_with_room(seen.inputs),
                output_range=(low, min(high, survey.bounds(layer)[1])),
            )
            yield layer, observed


def _with_room(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Another input may go as far beyond the widest of these as that is beyond a usual one."""
    lows, highs = zip(*ranges, strict=True)
    return 2 * min(lows) - statistics.median(lows), 2 * max(highs) - statistics.median(highs)
