"""Makes a wrong candidate right, by dropping only the rewrites, and restoring only the nodes, that are at fault."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from fusions.precisions import FULL
from fusions.recipe import Recipe
from workflow.spec.trial import Candidate, Culprit
from workflow.trial.search.evaluate import Evaluator, Proposal
from workflow.trial.verify.verifier import Finding

LOG = logging.getLogger(__name__)


def narrow(
    groups: Iterable[Sequence[str]], fault: Callable[[list[str]], str | None], has_time: Callable[[], bool]
) -> dict[str, str]:
    """Find the suspects that must be left out, each with the fault that it causes.

    `fault(left_out)` is None with every suspect left out. Groups are let back in one at a time, and one that brings a
    fault is halved. What is left out has thus been seen to work at every step, even if time runs out.
    """
    pending = deque((list(group), "") for group in groups)
    left_out = dict.fromkeys((suspect for group, _ in pending for suspect in group), "")
    while pending and has_time():
        group, _ = pending.popleft()
        found = fault([suspect for suspect in left_out if suspect not in group])
        if found is None:
            left_out = {suspect: reason for suspect, reason in left_out.items() if suspect not in group}
        elif len(group) == 1:
            left_out[group[0]] = found
        else:
            pending += [(half, found) for half in halves(group)]
    for group, found in pending:
        left_out |= dict.fromkeys(group, f"time ran out before it was cleared{found and f' of this: {found}'}")
    return left_out


def halves(suspects: Sequence[str]) -> list[list[str]]:
    middle = len(suspects) // 2
    return [list(half) for half in (suspects[:middle], suspects[middle:]) if half]


class Repairer:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._probe = evaluator, evaluator.probe
        self._seconds_left = evaluator.settings.repair_seconds
        self._deadline = 0.0
        self._known: dict[tuple[str, str], Culprit] = {}

    def repair(self, variants: list[Candidate]) -> Iterator[Proposal]:
        """Rebuild wrong candidates without their culprits. They tend to share those, so one search serves all."""
        suspected = [wrong for wrong in variants if wrong.report.applied or wrong.report.lowered]
        for wrong in suspected:
            LOG.info("looking for what makes %s wrong", wrong.name)
            self._deadline = time.monotonic() + self._seconds_left
            recipe = self._from_known(wrong)
            if recipe is None and wrong is suspected[0] and self._has_time():
                recipe = self._search(wrong)
            self._seconds_left = self._deadline - time.monotonic()
            if recipe:
                name = f"{wrong.name}-repaired"
                keys = [("dropped", id_) for id_ in recipe.skip] + [("restored", id_) for id_ in recipe.keep_fp32]
                repaired = self._evaluator.build(name, recipe)
                culprits = tuple(self._known[key].model_copy(update={"candidate": repaired.name}) for key in keys)
                yield Proposal(repaired, culprits=culprits)

    def _from_known(self, wrong: Candidate) -> Recipe | None:
        skip = tuple(rewrite.id for rewrite in wrong.report.applied if ("dropped", rewrite.id) in self._known)
        restored = {culprit.id for culprit in self._known.values() if culprit.fusion == wrong.recipe.precision}
        keep_fp32 = tuple(id_ for id_ in wrong.report.lowered if id_ in restored)
        recipe = replace(wrong.recipe, skip=skip, keep_fp32=keep_fp32)
        return recipe if (skip or keep_fp32) and self._probe(recipe)[1].right else None

    def _search(self, wrong: Candidate) -> Recipe | None:
        if recipe := self._restore_nodes(wrong) or self._drop_rewrites(wrong):
            return recipe
        if not wrong.report.lowered:
            return None
        # Both are at fault. Find the wrong rewrites at full precision, then the nodes that cannot be lowered.
        full, finding = self._probe(replace(wrong.recipe, precision=FULL))
        if finding.right or not (sound := self._drop_rewrites(full)):
            return None
        lowered, finding = self._probe(replace(wrong.recipe, skip=sound.skip))
        return lowered.recipe if finding.right else self._restore_nodes(lowered)

    def _restore_nodes(self, wrong: Candidate) -> Recipe | None:
        def fault(ids: Sequence[str]) -> str | None:
            return self._fault(replace(wrong.recipe, keep_fp32=tuple(ids)))

        if not wrong.report.lowered or fault(wrong.report.lowered):
            return None
        culprits = narrow(halves(wrong.report.lowered), fault, self._has_time)
        for id_, reason in culprits.items():
            culprit = Culprit(candidate="", action="restored", fusion=wrong.recipe.precision, id=id_, reason=reason)
            self._known["restored", id_] = culprit
        return replace(wrong.recipe, keep_fp32=tuple(culprits))

    def _drop_rewrites(self, wrong: Candidate) -> Recipe | None:
        def fault(ids: Sequence[str]) -> str | None:
            return self._fault(replace(wrong.recipe, skip=tuple(ids)))

        suspects: dict[str, str] = {}
        bare, finding = wrong, Finding("wrong")
        # Leaving a rewrite out can uncover smaller ones inside it.
        while not finding.right and (
            uncovered := {r.id: r.fusion for r in bare.report.applied if r.id not in suspects}
        ):
            suspects |= uncovered
            bare, finding = self._probe(replace(wrong.recipe, skip=tuple(suspects)))
        if not finding.right:
            return None
        by_fusion = itertools.groupby(sorted(suspects, key=suspects.__getitem__), suspects.__getitem__)
        culprits = narrow([list(ids) for _, ids in by_fusion], fault, self._has_time)
        for id_, reason in culprits.items():
            self._known["dropped", id_] = Culprit(
                candidate="", action="dropped", fusion=suspects[id_], id=id_, reason=reason
            )
        return replace(wrong.recipe, skip=tuple(culprits))

    def _fault(self, recipe: Recipe) -> str | None:
        finding = self._probe(recipe)[1]
        return None if finding.right else finding.reason

    def _has_time(self) -> bool:
        return time.monotonic() < self._deadline
