"""Builds candidates in a child process."""

import filecmp
import itertools
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import fusions
from fusions.precisions import FULL
from fusions.recipe import Recipe, variants
from workflow.spec.trial import Candidate, TrialSettings
from workflow.trial.child import Child, ChildError

LOG = logging.getLogger(__name__)


def build_all(child: Child, model: Path, out: Path, settings: TrialSettings) -> list[Candidate]:
    """One candidate for each recipe, first choices first, less those whose bytes repeat an earlier one's."""
    candidates: list[Candidate] = []
    for name, recipe in _recipes(settings).items():
        candidate = build_one(child, model, out, name, recipe)
        if any(_are_alike(out, candidate, earlier) for earlier in candidates):
            shutil.rmtree(out / candidate.name, ignore_errors=True)
        else:
            candidates.append(candidate)
    return candidates


def build_one(child: Child, model: Path, out: Path, name: str, recipe: Recipe) -> Candidate:
    """A build in which no node has the lower precision is neither called by it nor held to its looser limit."""
    LOG.info("building %s", name)
    candidate = build_as_given(child, model, out, name, recipe)
    if recipe.precision == FULL or candidate.failure or candidate.report.lowered:
        return candidate
    shutil.rmtree(out / name)
    at_full_precision = replace(recipe, precision=FULL, variant="default", keep_fp32=(), schemes=None, calibration=None)
    return build_as_given(child, model, out, f"{FULL}-for-{name}", at_full_precision)


def build_as_given(child: Child, model: Path, out: Path, name: str, recipe: Recipe) -> Candidate:
    folder = out.absolute() / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        report = child.call("fusions:build", model.absolute(), folder / model.name, recipe)
    except ChildError as error:
        shutil.rmtree(folder)
        if error.kind == "OSError":  # a full disk says nothing about the model, and must not settle its fate
            raise OSError(str(error)) from None
        cause = "" if error.kind in ("ModelError", "crash", "hang") else f"{error.kind}: "
        failure = f"the build failed: {cause}{error!s:.2500}"
        return Candidate(name=name, recipe=recipe, failure=failure, interrupted=error.kind == "hang")
    return Candidate(name=name, recipe=recipe, report=report)


def first_choices(settings: TrialSettings) -> dict[str, Recipe]:
    """One recipe for each precision and set of fusions, by the start of its candidates' names."""
    named = {}
    for precision in settings.precisions:
        for n, names in enumerate(settings.fusion_sets, 1):
            label = f"{precision}-set{n}" if len(settings.fusion_sets) > 1 else precision
            first = fusions.recipes(settings.provider, precision, names, settings.padding)[0]
            named[label] = replace(first, runtime=settings.runtime)
    return named


def _recipes(settings: TrialSettings) -> dict[str, Recipe]:
    named: dict[str, Recipe] = {}
    for precision, group in itertools.groupby(first_choices(settings).items(), lambda item: item[1].precision):
        for label, first in group:
            names = variants(first.provider, precision)
            named |= {f"{label}-{variant}": replace(first, variant=variant) for variant in names}
        if precision != FULL:  # at the model's own precision, the original is the unfused candidate
            named[f"{precision}-unfused"] = replace(first, fusions=())
    return named


def _are_alike(out: Path, one: Candidate, other: Candidate) -> bool:
    if one.failure or other.failure:
        return one.failure == other.failure
    pairs = zip(one.files, other.files, strict=True)
    return len(one.files) == len(other.files) and all(filecmp.cmp(out / a, out / b, shallow=False) for a, b in pairs)
