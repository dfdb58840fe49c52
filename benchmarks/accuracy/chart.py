"""Speed against error, with a panel for each model."""

import math
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.accuracy.layout import BUDGETS, OURS, PADDED
from benchmarks.accuracy.score import Result

COLUMNS, LEAST_ERROR = 3, 1e-3
STYLES = {
    OURS: ("#0072b2", "o-"),
    PADDED: ("#56b4e9", "*"),
    "onnxruntime": ("#d55e00", "s"),
    "OpenVINO": ("#009e73", "^"),
}


def draw(results: Sequence[Result], path: Path) -> None:
    models = list(dict.fromkeys(result.model for result in results))
    rows = math.ceil(len(models) / COLUMNS)
    figure = Figure(figsize=(3.3 * COLUMNS, 2.7 * rows + 0.8), layout="constrained")
    panels = figure.subplots(rows, COLUMNS, sharex=True, sharey=True, squeeze=False).ravel()
    for panel, model in zip(panels, models, strict=False):
        _panel(panel, [result for result in results if result.model == model])
    for panel in panels[len(models) :]:
        panel.set_visible(False)
    lines = {line.get_label(): line for panel in panels for line in panel.lines if line.get_label() in STYLES}
    figure.legend(
        list(lines.values()), list(map(str, lines)), loc="outside upper center", ncols=len(lines), frameon=False
    )
    figure.supxlabel("Relative error on unseen inputs", fontsize="medium")
    figure.supylabel("Speed-up on one thread", fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "zoofuse"}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _panel(panel: Axes, results: Sequence[Result]) -> None:
    """A peer that changed nothing has no error, and is left out."""
    for who, (colour, marks) in STYLES.items():
        if points := sorted((one.error, one.speedup) for one in results if one.who == who and one.error > LEAST_ERROR):
            panel.plot(
                *zip(*points, strict=True), marks, color=colour, label=who, markersize=10 if who == PADDED else 6
            )
    panel.set(xscale="log", title=results[0].model.removesuffix("-script"))
    ticks = (0.002, 0.005, *BUDGETS, 0.5)
    panel.set_xticks(ticks, [str(tick) for tick in ticks], fontsize="small")
    panel.minorticks_off()
    panel.grid(color="0.9")
