"""Going back to an earlier manifest, and letting go of the models that this holds."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from workflow.records.manifest import Entry, Manifest, Slot
from workflow.report.text import some
from workflow.spec.errors import RefusedError
from workflow.store import MissingError
from workflow.zoo import Zoo
from workflow.zoo.families import PIPELINE, clashes, families, role_of, with_relatives
from workflow.zoo.pointer import commit, require_conditional_writes
from workflow.zoo.selection import is_selected, require_matches

EntryFilter = Callable[[Entry], Entry]


@dataclass(frozen=True)
class Rollback:
    manifest: Manifest
    """As it is afterwards."""
    goal: str
    """The id of the manifest that it goes back to."""
    models: list[str]
    """All that it holds: those that it changes, and those that work together with them."""
    removed: dict[str, list[str]]
    """The targets that each model is no longer published for."""


def rollback(
    zoo: Zoo,
    to: str | None = None,
    only: Sequence[str] | None = None,
    dry_run: bool = False,
    prune: bool = False,
    filter_entry: EntryFilter = lambda entry: entry,
) -> list[Rollback]:
    """Return one Rollback for each manifest that the globs in `only` go back to.

    Without `prune`, raises RefusedError if a model would be unpublished, unless it is a `dry_run`.
    Entries are compared and restored as `filter_entry` returns them.
    """
    start = _filter_entries(zoo.published(), filter_entry)
    goals = _find_goals(zoo, start, to, only, filter_entry)

    def compute_rollback(current: Manifest, goal: Manifest, models: list[str]) -> Rollback:
        result = _going_back(zoo, current, goal, models)
        if not to:
            _refuse_halves(current, goal, result)
        if result.removed and not (prune or dry_run):
            raise RefusedError(
                f"going back to {goal.id} would unpublish {some(result.removed)}, which that manifest lacks; add "
                "--prune to allow that, or use --original to publish the source as it is"
            )
        return result

    def commit_rollback(goal: Manifest, models: list[str]) -> Rollback:
        attempts: list[Rollback] = []

        def change(current: Manifest) -> Manifest:
            attempts.append(compute_rollback(current, goal, models))
            return attempts[-1].manifest

        manifest = commit(zoo, change, "rollback", restores=goal.id)
        return replace(attempts[-1], manifest=manifest)

    previews = [compute_rollback(start, goal, models) for goal, models in goals]  # Any refusal precedes every write.
    if dry_run:
        return previews
    require_conditional_writes(zoo.store)
    return [commit_rollback(goal, models) for goal, models in goals]


def _find_goals(
    zoo: Zoo, start: Manifest, to: str | None, only: Sequence[str] | None, filter_entry: EntryFilter
) -> list[tuple[Manifest, list[str]]]:
    """Return the manifests to restore, newest first, each with the models to take from it.

    Without `to`, each glob goes one step back in its own history: its models may have changed in different runs.
    """
    if to:
        goal = _filter_entries(zoo.named(to), filter_entry)
        require_matches(only, {entry.model for entry in (*start.entries, *goal.entries)})
        if not (models := changed_models(start, goal, only)):
            raise RefusedError(f"manifest {goal.id} has the same files as the current one{_for(only)}")
        return [(goal, models)]
    selections = [[glob] for glob in only] if only else [None]
    steps = [(_one_step_back(zoo, start, globs, filter_entry), globs) for globs in selections]
    steps.sort(key=lambda step: (step[0].sequence, step[0].created), reverse=True)
    goals: dict[str, tuple[Manifest, list[str]]] = {}
    assigned = set[str]()
    for goal, globs in steps:
        if models := [model for model in changed_models(start, goal, globs) if model not in assigned]:
            goals.setdefault(goal.id, (goal, []))[1].extend(models)
            assigned |= with_relatives(models, [*start.entries, *goal.entries])
    return list(goals.values())


def release(zoo: Zoo, only: Sequence[str] | None = None) -> list[str]:
    """Returns the models that the next run may change again."""
    start = zoo.published()
    models = {model for model in start.held if is_selected(model, only)}
    if models and models != set(start.held):
        models = with_relatives(models, _last_entries(zoo, start)) & set(start.held)
    if models:
        require_conditional_writes(zoo.store)
        commit(zoo, lambda now: now.holding(now.entries, now.failures, set(now.held) - models), "release")
    return sorted(models)


def changed_models(one: Manifest, other: Manifest, only: Sequence[str] | None = None) -> list[str]:
    """The models for which a consumer would get something else."""
    differing = {model for model, *_ in _served(one) ^ _served(other)}
    return sorted(model for model in differing if is_selected(model, only))


def _served(manifest: Manifest) -> set[tuple[str, str, str, tuple[str, ...]]]:
    return {
        (
            *entry.slot,
            entry.verdict.run.model_dump_json() if entry.verdict.run else "",
            tuple(file.key for file in entry.all_files),
        )
        for entry in manifest.entries
    }


def _going_back(zoo: Zoo, current: Manifest, goal: Manifest, chosen: list[str]) -> Rollback:
    models = with_relatives(chosen, [*current.entries, *goal.entries])
    restored = [entry for entry in goal.entries if entry.model in models]
    if gone := zoo.incomplete(restored):
        raise RefusedError(f"cannot go back to {goal.id}: the files of {gone[0].model} have been deleted")
    if mixed := clashes(restored):
        raise RefusedError(f"cannot go back to {goal.id}: it has two versions of {min(mixed.values())}")
    entries = [entry for entry in current.entries if entry.model not in models] + restored
    failures = [failure for failure in current.failures if failure.model not in models]
    manifest = current.holding(entries, failures, {*current.held, *models})
    return Rollback(manifest, goal.id, sorted(models), by_model(current.entry_at.keys() - manifest.entry_at.keys()))


def by_model(slots: Iterable[Slot]) -> dict[str, list[str]]:
    targets: dict[str, list[str]] = {}
    for model, target in sorted(slots):
        targets.setdefault(model, []).append(target)
    return targets


def _refuse_halves(current: Manifest, goal: Manifest, rollback: Rollback) -> None:
    """An earlier manifest may hold only a part of what now works together. Going there takes a `--to`."""
    for family in families(current.entries) if rollback.removed else ():
        for model in sorted(family & rollback.removed.keys()):
            for target in rollback.removed[model]:
                staying = [entry for other in sorted(family) if (entry := goal.entry_at.get((other, target)))]
                if staying and ((model, target) in goal.failure_at or _needs(staying, current.entry_at[model, target])):
                    raise RefusedError(
                        f"going back to {goal.id} would remove {model} and leave "
                        f"{some(entry.model for entry in staying)}, which works together with it; `--original` serves "
                        f"the source as it is, and `--to {goal.id} --prune` goes back all the same"
                    )


def _needs(staying: list[Entry], leaving: Entry) -> bool:
    """Whether it is their only encoder or decoder, or a part of the very same pipeline."""
    roles = {role_of(entry.model) for entry in staying} - {""}
    indexes = {file.sha256 for file in leaving.side_files if file.path.endswith(f"/{PIPELINE}")}
    is_same_pipeline = any(file.sha256 in indexes for entry in staying for file in entry.side_files)
    return is_same_pipeline or (bool(roles) and role_of(leaving.model) not in {"", *roles})


def _last_entries(zoo: Zoo, start: Manifest) -> list[Entry]:
    """Of the held models. One that a rollback removed has its last entry in an earlier manifest."""
    entries: list[Entry] = []
    sought = set(start.held)
    for manifest in zoo.history(start):
        entries += [entry for entry in manifest.entries if entry.model in sought]
        sought -= {entry.model for entry in manifest.entries}
        if not sought:
            break
    return entries


def _filter_entries(manifest: Manifest, filter_entry: EntryFilter) -> Manifest:
    fields = {name: getattr(manifest, name) for name in Manifest.model_fields}  # A copy would keep the cached indexes.
    return Manifest.model_validate(fields | {"entries": tuple(map(filter_entry, manifest.entries))})


def _one_step_back(zoo: Zoo, start: Manifest, only: Sequence[str] | None, filter_entry: EntryFilter) -> Manifest:
    manifest: Manifest | None = start
    while manifest and not changed_models(start, manifest, only):
        manifest = _before(zoo, manifest, only)
        manifest = manifest and _filter_entries(manifest, filter_entry)
    if manifest is None:
        raise RefusedError(
            f"no earlier manifest has other files{_for(only)}, so there is nothing to go back to; "
            "`--original` serves the source as it is"
        )
    return manifest


def _before(zoo: Zoo, manifest: Manifest, only: Sequence[str] | None) -> Manifest | None:
    """Skips what a rollback undid, so that a second rollback goes further back and not forth again."""
    if not manifest.restores:
        return zoo.parent(manifest)
    with suppress(MissingError):
        restored, undone = zoo.manifest(manifest.restores), zoo.parent(manifest)
        return restored if undone and changed_models(manifest, undone, only) else undone
    return None


def _for(only: Sequence[str] | None) -> str:
    return f" for {some(map(repr, only))}" if only else ""
