"""Says what to try next. Each strategy reads the history, which has grown by its proposal when it is resumed."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fusions.precisions import FULL
from fusions.recipe import precision_on
from workflow.spec.trial import Candidate
from workflow.trial.build import first_choices
from workflow.trial.search.evaluate import Evaluator, Measurement, Proposal
from workflow.trial.search.mixing import Mixer
from workflow.trial.search.provider_options import propose_provider_options
from workflow.trial.search.repair import Repairer

History = Sequence[Measurement]


def propose(candidates: Sequence[Candidate], history: History, evaluator: Evaluator) -> Iterator[Proposal]:
    repairer = Repairer(evaluator)
    yield from _builds(candidates, history, repairer)
    yield from _mixes(history, evaluator, repairer)
    yield from propose_provider_options(history, evaluator)


def _builds(candidates: Sequence[Candidate], history: History, repairer: Repairer) -> Iterator[Proposal]:
    """Each build as it is and, where no variant of a recipe is right, repaired."""
    for (precision, fusions), group in itertools.groupby(candidates, lambda c: (c.recipe.precision, c.recipe.fusions)):
        variants = list(group)
        yield from (Proposal(variant, has_siblings_to_come=variant is not variants[-1]) for variant in variants)
        is_control = fusions == () and variants[0] is not candidates[0]
        # A variant cut down to size would hardly beat a sibling that is right as it stands, or a mix.
        are_faulty = all(tried.finding.is_faulty for tried in history[-len(variants) :])
        if are_faulty and not is_control and not precision_on(variants[0].recipe.provider, precision).fit:
            yield from repairer.repair(variants)


def _mixes(history: History, evaluator: Evaluator, repairer: Repairer) -> Iterator[Proposal]:
    """For each set of fusions at a calibrated precision, a scheme for each layer. The last resort quantizes none."""
    for label, recipe in first_choices(evaluator.settings).items():
        if precision_on(recipe.provider, recipe.precision).fit:
            yield from Mixer(evaluator, recipe).propose(f"{label}-mixed", history)
            if history[-1].finding.is_faulty:
                yield from repairer.repair([history[-1].candidate])
                if history[-1].finding.right:
                    sound = replace(recipe, skip=history[-1].candidate.recipe.skip)
                    yield from Mixer(evaluator, sound).propose(f"{label}-repaired-mixed", history)
    for precision in evaluator.settings.precisions:
        if precision != FULL and not any(
            t.finding.right and t.candidate.recipe.precision == precision for t in history
        ):
            evaluator.reference.cases.notes.append(f"{precision} changed nothing: no layer took it within the limits")
