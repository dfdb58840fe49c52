"""Runs the original on the unusual values that callers send. These cases are neither timed nor calibrated on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workflow.trial.edits.graph import Graph
from workflow.trial.inputs import perturbations
from workflow.trial.inputs.additive_masks import MASK_FILLS, fill_additive_masks, find_additive_masks
from workflow.trial.inputs.cases import Case, Cases, InputShapes, elements, tensors
from workflow.trial.inputs.feeds import Feeds
from workflow.trial.inputs.groups import Group, resized
from workflow.trial.inputs.maker import Maker
from workflow.trial.inputs.perturbations import Region
from workflow.trial.spool import Spool, Ticket
from workflow.trial.verify.dependence import Dependence, find_changes, find_dependence

SLOW_RUN_SECONDS = 0.2
"""A model that takes longer on the small case gets two rows, on a CPU."""
MAX_LARGE_IMAGE_SECONDS = 1.0


@dataclass(frozen=True, eq=False)
class PerturbedCase:
    """A case that differs from `base` in one region."""

    case: Case
    base: Case
    input_names: tuple[str, ...]
    fill_value: float | None
    """None where the region holds other valid integers."""
    stored_dependence: Ticket

    @property
    def dependence(self) -> dict[str, Dependence]:
        """For each output whose shape does not depend on the region."""
        return self.stored_dependence.read()


class ValueCases:
    def __init__(self, cases: Cases, maker: Maker, spool: Spool) -> None:
        self._cases, self._maker, self._spool = cases, maker, spool
        self.perturbed: list[PerturbedCase] = []
        self.masks: list[Case] = []
        """Cases with unusual masks. They are compared with the original as other cases are."""

    @property
    def names(self) -> list[str]:
        return [case.name for case in (*self.masks, *(perturbed.case for perturbed in self.perturbed))]

    def add_perturbations(self, small: Case, groups: Sequence[Group], *, on_gpu: bool, pads_right: bool) -> None:
        maker, is_slow = self._maker, small.seconds > SLOW_RUN_SECONDS and not on_gpu
        # A GPU compiles plans for each new shape, so it keeps those of `small`.
        two_rows = {group: 2 for group in groups if is_slow and group.kind == "batch" and group.size(small.shapes) > 2}
        feeds = perturbations.create_base_feeds(maker, resized(small.shapes, two_rows), pads_right=pads_right)
        regions = [
            *perturbations.find_element_regions(maker, feeds, perturbations.ELEMENT_FILLS),
            *perturbations.find_row_regions(maker, feeds, perturbations.ROW_FILLS),
            *perturbations.find_masked_regions(maker, feeds),
        ]
        self._add_regions(feeds, regions)
        if shapes := self._find_larger_image(small):
            feeds = perturbations.create_base_feeds(maker, shapes, pads_right=pads_right)
            regions = list(perturbations.find_element_regions(maker, feeds, perturbations.SHORT_ELEMENT_FILLS))
            self._add_regions(feeds, [replace(one, description=f"{one.description}, larger image") for one in regions])

    def add_additive_masks(self, graph: Graph, small: Case, *, pads_right: bool) -> None:
        floats = [name for name in self._maker.having("data") if small.feeds[name].dtype.kind == "f"]
        if not (names := find_additive_masks(graph, [name for name in floats if small.shapes[name]])):
            return
        feeds = self._maker.feeds(small.shapes, replace(self._maker.style, mask="right" if pads_right else "left"))
        attempts = (
            self._attempt_odd_mask(f"{names[0]} masked with {fill:.3g}", fill_additive_masks(feeds, names, fill))
            for fill in MASK_FILLS
        )
        cases = [case for case in attempts if case]
        stored_positions = self._spool.put(_find_fill_independent_positions(cases))
        for case in cases:
            case.stored_fill_independent_positions = stored_positions
        self.masks += cases

    def add_padding_violations(self, small: Case) -> None:
        """Add masks that `padding: right` rules out. A candidate must answer them correctly or raise an error."""
        maker = self._maker
        names = [name for name in maker.having("mask") if len(small.shapes[name]) > 1 and small.shapes[name][-1] > 2]
        if not names:
            return
        left_padded, with_hole = (
            maker.feeds(small.shapes, replace(maker.style, mask="left")),
            maker.feeds(small.shapes, replace(maker.style, mask="batched")),
        )
        for name in names:
            with_hole[name][-1, ..., :3] = (1, 0, 1)
        for description, feeds in (("left padding", left_padded), ("a hole in one mask row", with_hole)):
            if case := self._attempt_odd_mask(f"{description} despite padding: right", feeds):
                case.may_refuse = case.violates_padding = True
                self.masks.append(case)

    def _attempt_odd_mask(self, name: str, feeds: Feeds) -> Case | None:
        if case := self._cases.attempt(name, feeds, "far-fetched"):
            case.odd_mask = True
        return case

    def _find_larger_image(self, small: Case) -> InputShapes | None:
        """Return a timed shape with larger images, if the outputs are spatial: a receptive field may cover `small`."""
        timed = min(self._cases.timed, key=lambda case: elements(case.shapes))
        is_spatial = any(
            len(output.shape) > 2 and name in small.outputs and output.shape[1:] != small.outputs[name].shape[1:]
            for name, output in timed.outputs.items()
        )
        is_larger = elements(timed.shapes) > elements(small.shapes)
        is_affordable = timed.seconds < MAX_LARGE_IMAGE_SECONDS
        return timed.shapes if self._maker.axes.is_image and is_spatial and is_larger and is_affordable else None

    def _add_regions(self, feeds: Feeds, regions: Sequence[Region]) -> None:
        if not regions or (base := self._cases.attempt("base input of the value checks", feeds)) is None:
            return
        for region in regions:
            variants = perturbations.create_mild_variants(self._maker, feeds, region)
            attempts = (self._cases.attempt(f"other values in {region.description}", one) for one in variants)
            if not (mild_cases := [case for case in attempts if case]):
                continue
            if not region.fill_values:
                self._add_perturbed(mild_cases[0], base, mild_cases, region, None)
            for value in region.fill_values:
                filled = perturbations.fill_region(feeds, region, value)
                if case := self._cases.attempt(f"{value:g} in {region.description}", filled, "far-fetched"):
                    self._add_perturbed(case, base, mild_cases, region, value)

    def _add_perturbed(
        self, case: Case, base: Case, mild_cases: Sequence[Case], region: Region, fill_value: float | None
    ) -> None:
        base_outputs, outputs, *mild_outputs = (tensors(one.reference) for one in (base, case, *mild_cases))
        first_shape = base.shapes[next(iter(region.indices))]
        row_count = max(self._maker.axes.batch_size(base.shapes), 1 if self._maker.axes.kinds else first_shape[0])
        dependence = {
            name: find_dependence(
                base_outputs[name], [mild[name] for mild in mild_outputs], outputs[name], region, row_count
            )
            for name in _list_same_shaped_outputs([base, case, *mild_cases])
        }
        self.perturbed.append(PerturbedCase(case, base, tuple(region.indices), fill_value, self._spool.put(dependence)))


def _list_same_shaped_outputs(cases: Sequence[Case]) -> Iterable[str]:
    for name, output in cases[0].outputs.items() if cases else ():
        if output.glimpse.size and all(
            name in one.outputs and one.outputs[name].shape == output.shape for one in cases
        ):
            yield name


def _find_fill_independent_positions(cases: Sequence[Case]) -> dict[str, np.ndarray]:
    """Return, for each output, where the original gives one result for all of the finite MASK_FILLS."""
    results = [tensors(case.reference) for case in cases[: len(MASK_FILLS) - 1]]
    return {
        name: ~np.logical_or.reduce([find_changes(results[0][name], other[name]) for other in results])
        for name in _list_same_shaped_outputs(cases)
    }
