"""Every pass of a build, in running order."""

import pkgutil

from fusions.algebra.inference import infer_model
from fusions.passes.contract import Pass, State, Work, in_order
from fusions.passes.fuse import Fuser
from fusions.passes.prepare import finish, prepare
from fusions.passes.refused_constants import mend_refused_constants
from fusions.passes.safeguards import add_safeguards
from fusions.passes.safeguards.ties import remove_aliases
from fusions.passes.simplify import inline_settled_branches, simplify
from fusions.report import Applied

CLEAN_UP = Applied("simplify", "simplify@")
"""The clean-up before the fusions, which is left out like a rewrite if it spoils the file."""
_EDITABLE = State.PREPARED | State.INFERRED | State.SETTLED


def _simplify(work: Work) -> None:
    if CLEAN_UP.id not in work.recipe.skip:
        simplify(work.model, work.builder)


def _fuse(work: Work) -> None:
    fuser = Fuser(work.builder, work.report, work.limit)
    for name in work.fusions:
        fuser.apply(name)


def _apply_precision(work: Work) -> None:
    if function := work.builder.precision.apply:
        pkgutil.resolve_name(function)(work.model, work.builder, work.report)


PASSES = in_order(
    Pass("prepare", lambda work: prepare(work.model), ensures=State.PREPARED | State.OWN_TYPES),
    Pass("infer", lambda work: infer_model(work.model), requires=State.PREPARED, ensures=State.INFERRED),
    Pass("settle", lambda work: inline_settled_branches(work.model), requires=State.INFERRED, ensures=State.SETTLED),
    Pass("simplify", _simplify, requires=_EDITABLE | State.OWN_TYPES),
    Pass("fuse", _fuse, requires=_EDITABLE | State.OWN_TYPES, ensures=State.FUSED),
    Pass("remove aliases", lambda work: remove_aliases(work.model), requires=State.FUSED, ensures=State.NO_ALIASES),
    Pass(
        "precision",
        _apply_precision,
        requires=_EDITABLE | State.OWN_TYPES | State.NO_ALIASES,
        ensures=State.FINAL_TYPES,
        ends=State.OWN_TYPES,
    ),
    Pass(
        "mend constants",
        lambda work: mend_refused_constants(work.model, work.builder),
        requires=_EDITABLE | State.FINAL_TYPES,
    ),
    Pass(
        "safeguard",
        lambda work: add_safeguards(work.model, work.builder),
        requires=_EDITABLE | State.FINAL_TYPES,
        ensures=State.SAFEGUARDED,
        ends=State.SETTLED,
    ),
    Pass(
        "finish",
        lambda work: finish(work.model),
        requires=State.PREPARED | State.SAFEGUARDED,
        ensures=State.VALID,
        ends=State.PREPARED | State.INFERRED,
    ),
)
