"""Chooses the shapes to capture as CUDA graphs, and the cases that show whether replaying them is right."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from workflow.runtime.replay import supports_replay
from workflow.spec.trial import TrialSettings
from workflow.trial.edits.graph import bodies
from workflow.trial.inputs.cases import Case, InputShapes, elements
from workflow.trial.inputs.groups import Group, largest, resized
from workflow.trial.load import Replay
from workflow.trial.verify.padding import find_padded_axes
from workflow.trial.verify.reference import Reference

MOST_SHAPES = 16
"""Each has buffers of its own for the inputs and outputs, and lengthens the opening of the model."""
SHORTEST, ALIGNMENT = 16, 8


@dataclass(frozen=True)
class Captures:
    replay: Replay
    cases: tuple[Case, ...]
    """For each shape, inputs that reach its graph. They run after all others, which might have disturbed it."""


def plan_captures(reference: Reference, settings: TrialSettings) -> list[Captures]:
    """With padding, if any axis allows it, and then without. None at all for a model that cannot be replayed."""
    if not _can_replay(reference):
        return []
    timed = [case.shapes for case in reference.cases.timed]
    plans = [Captures(_replay(timed), tuple(reference.cases.timed))]
    if axes := find_padded_axes(reference, settings):
        cases = {str(case.shapes): [case] for case in reference.cases.timed}
        tops = [] if settings.shapes else largest(timed, reference.groups)
        smaller = (shapes for top in tops for shapes in _ladder(top, list(axes), MOST_SHAPES // len(tops)))
        for shapes in smaller:
            if str(shapes) not in cases and (case := _attempt(reference, shapes, "replay")):
                cases[str(shapes)] = [case]
        for exact, *_ in list(cases.values()):
            sizes = {group: size - group.step for group in axes if (size := group.size(exact.shapes)) > group.step}
            if sizes and (case := _attempt(reference, resized(exact.shapes, sizes), "padded replay")):
                cases[str(exact.shapes)].append(case)
        replay = Replay(_replay([exact.shapes for exact, *_ in cases.values()]).shapes, tuple(axes.values()))
        plans.insert(0, Captures(replay, tuple(itertools.chain(*cases.values()))))
    return plans


def _can_replay(reference: Reference) -> bool:
    """A graph holds no branch, and would repeat its random numbers."""
    if not supports_replay(reference.device.native.runtime_version()):
        return False
    ports = reference.signature.inputs + reference.signature.outputs
    if reference.random_names or any(map(bodies, reference.source.nodes)):
        return False
    if any(port.containers or port.dtype is None or port.dtype.kind not in "biuf" for port in ports):
        return False
    # A graph is captured on zeros. An input that it fails to read again shows only if some case has other values.
    for timed in reference.cases.timed:
        unchanged = {port.name for port in reference.signature.inputs if math.prod(timed.shapes[port.name])}
        for case in (case for case in reference.cases.kept if unchanged and case.shapes == timed.shapes):
            unchanged -= {name for name, value in case.feeds.items() if value.any()}
        if unchanged:
            return False
    return True


def _ladder(top: InputShapes, groups: Sequence[Group], most: int) -> list[InputShapes]:
    """Each size, halved again and again in turn, in every combination. Padding then at most doubles an axis."""
    rungs = {group: [group.size(top)] for group in groups}
    growing = sorted(groups, key=lambda group: group.kind == "batch")
    while growing:
        group = growing.pop(0)
        unit = group.step if group.kind == "batch" else math.lcm(group.step, ALIGNMENT)
        half = unit * math.ceil(rungs[group][-1] / 2 / unit)
        count = math.prod(len(sizes) + (other is group) for other, sizes in rungs.items())
        if half < rungs[group][-1] and (group.kind == "batch" or half >= SHORTEST) and count <= most:
            rungs[group].append(half)
            growing.append(group)
    return [resized(top, dict(zip(rungs, sizes, strict=True))) for sizes in itertools.product(*rungs.values())]


def _attempt(reference: Reference, shapes: InputShapes, purpose: str) -> Case | None:
    sizes = " x ".join(str(group.size(shapes)) for group in reference.groups)
    return reference.cases.attempt(f"{purpose} of {sizes}", reference.maker.feeds(shapes))


def _replay(shapes: Sequence[InputShapes]) -> Replay:
    """Largest first, so that the others fit into the memory that it leaves."""
    return Replay(tuple(tuple(one.items()) for one in sorted(shapes, key=elements, reverse=True)))
