"""Under `padding: right`, which of an output's values callers read."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workflow.trial.inputs.cases import Case
from workflow.trial.inputs.maker import Maker


class Layout(NamedTuple):
    """How an output lines up with a mask."""

    mask: str
    only_new_tokens: bool
    batch: int
    position: int


class Visibility:
    def __init__(self, cases: Sequence[Case], maker: Maker) -> None:
        self._maker, self._layouts = maker, dict[str, Layout]()
        masks = [name for name in maker.having("mask") if len(cases[0].shapes[name]) == 2]
        for name, output in cases[0].outputs.items():
            pairs = [(batch, position) for position in range(len(output.shape)) for batch in range(position)]
            layouts = (Layout(mask, new, *pair) for new, mask, pair in itertools.product((False, True), masks, pairs))
            if found := next((one for one in layouts if all(self._fits(one, case, name) for case in cases)), None):
                self._layouts[name] = found

    def of(self, case: Case, output: str) -> np.ndarray | None:
        """True where the output is read, in a shape that broadcasts to it. None if all of it is."""
        layout = self._layouts.get(output)
        if layout is None or case.kind == "irregular" or not self._fits(layout, case, output):
            return None
        visible = case.feeds[layout.mask][:, self._skipped(layout, case) :] != 0
        others = [n for n in range(len(case.outputs[output].shape)) if n not in (layout.batch, layout.position)]
        return np.expand_dims(visible, others)

    def _fits(self, layout: Layout, case: Case, output: str) -> bool:
        shape = case.outputs[output].shape if output in case.outputs else ()
        rows, length = case.shapes[layout.mask]
        wanted = rows, length - self._skipped(layout, case)
        return len(shape) > layout.position and (shape[layout.batch], shape[layout.position]) == wanted

    def _skipped(self, layout: Layout, case: Case) -> int:
        return self._maker.axes.past_length(case.shapes) if layout.only_new_tokens else 0
