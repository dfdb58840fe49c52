"""Finds the axes along which a request can be padded without changing its real outputs, by trying the original."""

from dataclasses import replace

import numpy as np

from workflow.runtime.padding import MaskRule, PaddedAxis, Place, along, pad, trim
from workflow.spec.trial import TrialSettings
from workflow.trial.inputs.cases import Case, tensors
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.groups import Group, resized
from workflow.trial.inputs.values import Pattern
from workflow.trial.verify.difference import MismatchError, excess
from workflow.trial.verify.reference import Reference

RULES: dict[MaskRule, tuple[Pattern, ...]] = {
    "first visible": ("batched", "right", "holed"),
    "no empty row": ("left",),
    "any": ("empty",),
}
"""Each rule admits the masks of those before it, and these."""
WITHOUT_MASKS: dict[MaskRule, tuple[Pattern, ...]] = {"any": ("batched",)}


def find_padded_axes(reference: Reference, settings: TrialSettings) -> dict[Group, PaddedAxis]:
    found = {}
    for group in reference.groups:
        masks = [name for name, _ in group.places + group.sums if name in reference.maker.having("mask")]
        axis = PaddedAxis(group.places + group.sums, masks=() if group.kind == "batch" else tuple(dict.fromkeys(masks)))
        if group.kind == "past":  # new tokens are joined on at a cache's end
            if settings.padding == "right":
                continue
            axis = replace(axis, side="start")
        if shown := _widest_rule(reference, group, axis, settings):
            found[group] = shown
    return found


def _widest_rule(reference: Reference, group: Group, axis: PaddedAxis, settings: TrialSettings) -> PaddedAxis | None:
    small = reference.small.shapes
    size, most = group.size(small), max(group.size(case.shapes) for case in reference.cases.timed)
    # By a little; from the least; and to the most, since some models change their ways past a length.
    trials = [(size, group.step), (group.step, 2 * group.step), (size, max(most - size, group.step))]
    rules = RULES if reference.maker.having("mask") else WITHOUT_MASKS
    shown, outputs = None, set[tuple[Place, ...] | None]()
    for rule, patterns in rules.items():
        for pattern in patterns:
            for length, added in trials if shown is None else trials[:1]:
                shapes = resized(small, {group: length})
                feeds = reference.maker.feeds(shapes, replace(reference.maker.style, mask=pattern))
                if case := reference.cases.attempt("unpadded", feeds):
                    case.odd_mask = rule != "first visible"
                    outputs.add(_padded_outputs(reference, case, axis, added))
                if None in outputs or len(outputs) > 1:
                    return shown if axis.masks else None  # with no mask on this axis, a rule could not be checked
        if not outputs:
            return None
        (places,) = outputs
        shown = replace(axis, outputs=places or (), accepts=rule)
        if settings.padding == "right":
            break
    return shown


def _padded_outputs(reference: Reference, case: Case, axis: PaddedAxis, added: int) -> tuple[Place, ...] | None:
    """The outputs' axes that grow with the padding, or None if the padding changes a real value."""
    edge = pad(case.feeds, ((axis, added),))
    places = None
    # Repeating the edge leaves a maximum as it was, and a mean of equal rows too. Other values would not.
    for feeds in (edge, _with_other_padding(reference, edge, axis, added)):
        if (padded := reference.cases.attempt("padded", feeds)) is None or padded.outputs.keys() != case.outputs.keys():
            return None
        places = tuple(
            (name, index)
            for name, output in case.outputs.items()
            for index, (before, after) in enumerate(zip(output.shape, padded.outputs[name].shape, strict=False))
            if after == before + added
        )
        trimmed = trim(tensors(padded.reference), ((replace(axis, outputs=places), added),))
        limit = reference.floats.tolerance
        try:
            if any(excess(found, limit) for found in reference.differences(case, trimmed).values()):
                return None
        except MismatchError:
            return None
    return places


def _with_other_padding(reference: Reference, padded: Feeds, axis: PaddedAxis, added: int) -> Feeds:
    others, mixed = reference.maker.varied(padded, "right"), {name: np.array(x) for name, x in padded.items()}
    for name, index in axis.inputs:
        if name not in axis.masks:
            region = along(index, axis.region(added, real=False))
            mixed[name][region] = others[name][region]
    return mixed
