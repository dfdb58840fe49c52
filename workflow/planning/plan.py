"""Decides what a run must do, from the config, the sources' listings and what is already published."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from workflow.planning import fingerprint, regressions
from workflow.planning.listing import Listing, is_usable
from workflow.planning.samples import read_samples
from workflow.records.manifest import Entry, Failure, Manifest, Result, Slot, Source, SourceFile
from workflow.records.sample_names import ALIAS, compute_aliases, restore_sample_names
from workflow.records.summary import Outcome
from workflow.report.text import some
from workflow.spec.config import Config
from workflow.spec.config_sections import ModelEntry
from workflow.spec.errors import ConfigError
from workflow.spec.job import Job
from workflow.spec.trial import VERIFICATION
from workflow.store import StoreError, in_parallel, open_source
from workflow.zoo import Zoo
from workflow.zoo.families import with_relatives
from workflow.zoo.publish import foreign
from workflow.zoo.selection import is_selected, require_matches

HELD = "held by a rollback, until `zoofuse release`"
DAMAGED = "its published files are missing or damaged"
MISSING = "its source is gone, and it stays published; restore the source, or unpublish it with `run --prune`"
UNREADABLE_LINK = "a symbolic link that is dangling or leads out of the store"


@dataclass(frozen=True)
class Options:
    force: bool = False
    only: Sequence[str] | None = None
    """Globs of model ids. A model is selected if any of them matches."""
    prune: bool = False
    adopt: bool = False
    """Take the models that were published from another source, under the same store's name, for this config's."""
    despite_holds: bool = False
    allow_interface_change: bool = False
    allow_regressions: bool = False
    """Compare no new entry with the published one."""


@dataclass
class Plan:
    base: Manifest
    """What was published when the plan was made."""
    options: Options = Options()
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    jobs: list[Job] = field(default_factory=list)
    """Largest first."""
    finished: list[Entry | Failure] = field(default_factory=list)
    """Results that only need publishing: those of an earlier run, and refusals that need no worker."""
    settled: list[Outcome] = field(default_factory=list)
    """What needs nothing at all."""
    recovered: list[Slot] = field(default_factory=list)
    """Failures to forget: the published entry is up to date after all, or the source is gone."""
    removed: list[Slot] = field(default_factory=list)
    missing: list[Slot] = field(default_factory=list)
    """Entries whose source is gone. They stay published unless pruned."""
    unnamed: list[Slot] = field(default_factory=list)
    """Entries that this config does not name. They may be another's, so they stay unless pruned."""
    damaged: set[Slot] = field(default_factory=set)
    """Entries whose published files are missing or have the wrong size."""
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """They may name a sample, so they are never stored."""
    cleaned: dict[Slot, Entry] = field(default_factory=dict)
    """Published entries without the side files that no longer qualify. They apply where no result replaces them."""
    named: dict[Slot, Job] = field(default_factory=dict)
    """A job for every model that the config names and its source holds, needed or not."""
    listings: dict[str, Listing] = field(default_factory=dict)

    def listing_of(self, result: Result) -> Listing | None:
        return self.listings.get(result.model.partition("/")[0])

    def is_as_listed(self, entry: Entry) -> bool:
        listing = self.listing_of(entry)
        return listing is not None and listing.again(entry.source).served_files == entry.source.served_files

    def find_regression(self, previous: Entry | None, new: Entry) -> str | None:
        """Return why `new` must not replace the published entry `previous`, or None if it may."""
        if previous is None or self.options.allow_regressions:
            return None
        if reason := regressions.find_source_regression(previous, new, self.options.allow_interface_change):
            return reason
        if new.slot in self.damaged:
            return None
        return regressions.find_speed_regression(previous, new, self.named[new.slot])

    def restore_sample_names(self, slot: Slot, text: str) -> str:
        """Replace the aliases in a message about `slot` by the samples' paths, for local output."""
        job = self.named.get(slot)
        return restore_sample_names(text, job.compute_sample_aliases()) if job and ALIAS.search(text) else text


def make_plan(config: Config, zoo: Zoo, **options: Any) -> Plan:
    """Takes the fields of `Options`."""
    # Read in this order, a result that another run publishes meanwhile is seen in one place or the other.
    notes = [result for result in zoo.notes().values() if result]
    planner = Planner(config, zoo.current() or Manifest.empty(), Options(**options))
    listings: list[Callable[[], Any]] = [partial(planner.list_source, store) for store in config.sources]
    artifacts, *_ = in_parallel(lambda request: request(), [zoo.artifact_sizes, *listings])
    entries = [*planner.plan.base.entries, *(result for result in notes if isinstance(result, Entry))]
    return planner.finish(notes, zoo.incomplete(entries, artifacts))


class Planner:
    def __init__(self, config: Config, base: Manifest, options: Options) -> None:
        self.config, self.options = config, options
        self.plan = Plan(base, options)
        self._left: list[Slot] = []
        """The models that have left their source."""
        self._foreign: set[Slot] = set()
        self._unusable: list[Slot] = []
        self._unreadable: list[Slot] = []
        # What is published, by store, less what has been accounted for.
        self._unseen: dict[str, dict[Slot, Result]] = defaultdict(dict)
        for slot, result in (base.failure_at | base.entry_at).items():
            self._unseen[slot[0].partition("/")[0]][slot] = result
        self._settings: dict[tuple[int, str], dict[str, Any]] = {}
        self._read_samples = cache(read_samples)

    def list_source(self, store: str) -> None:
        try:
            survey = open_source(self.config.stores[store].location).survey()
            model_entries = [entry for entry in self.config.models if entry.store == store]
            self.plan.listings[store] = Listing(survey, self.config.origin(store), model_entries)
        except StoreError as error:
            self.plan.problems.append(f"cannot list store '{store}', so its models stay as they are: {error}")
            self._unseen.pop(store, None)

    def finish(self, notes: list[Entry | Failure], incomplete: list[Entry]) -> Plan:
        plan, options = self.plan, self.options
        for store in self.config.sources:
            if store in plan.listings:
                self._add_source(store, plan.listings[store])
        is_wanted, held = self._wanted(), self._held()
        lacks_files = set(map(id, incomplete))
        plan.damaged = {entry.slot for entry in plan.base.entries if id(entry) in lacks_files}
        notes_at: dict[Slot, list[Entry | Failure]] = defaultdict(list)
        for note in sorted(notes, key=lambda note: note.planned, reverse=True):
            notes_at[note.slot] += [] if options.force or id(note) in lacks_files else [note]

        for slot in filter(is_wanted, plan.named):
            entry = plan.base.entry_at.get(slot)
            if entry and slot in self._foreign:
                plan.settled.append(_failed(slot, foreign(entry)))
            elif slot[0] not in held:
                self._decide(plan.named[slot], notes_at[slot], is_damaged=id(entry) in lacks_files)
            elif id(entry) in lacks_files:
                plan.settled.append(_failed(slot, f"{DAMAGED}, and it is {HELD}"))
            else:
                plan.settled.append(_unchanged(slot, HELD, entry))
        for model, target in filter(is_wanted, self._unusable):
            reason = "its key points outside its folder, has an empty part, or is not UTF-8; rename the file"
            plan.settled.append(_failed((model.encode(errors="backslashreplace").decode(), target), reason))

        def is_changeable(slot: Slot) -> bool:
            return is_wanted(slot) and slot[0] not in held

        unnamed = filter(is_changeable, (slot for slots in self._unseen.values() for slot in slots))
        (plan.removed if options.prune else plan.unnamed).extend(unnamed)
        self._handle_missing_sources(list(filter(is_changeable, self._left)))
        if unreadable := sorted({model for model, _ in filter(is_wanted, self._unreadable)}):
            plan.problems.append(f"{some(unreadable)} stays as it is: a source file is behind {UNREADABLE_LINK}")
        self._require_matching_globs()
        plan.jobs.sort(key=lambda job: -job.size)
        return plan

    def _handle_missing_sources(self, slots: list[Slot]) -> None:
        plan = self.plan
        if self.options.prune:
            plan.removed += slots
            return
        plan.missing = [slot for slot in slots if slot in plan.base.entry_at]
        plan.recovered += [slot for slot in slots if slot not in plan.base.entry_at]
        if models := sorted({model for model, _ in plan.missing}):
            plan.problems.append(f"{some(models)}: {MISSING}")

    def _require_matching_globs(self) -> None:
        """Raise RefusedError for a glob of `only` that matches no model. An unlisted store may hold a match."""
        if not self.options.only or len(self.plan.listings) < len(self.config.sources):
            return
        slots = [*self.plan.named, *self.plan.base.entry_at, *self.plan.base.failure_at, *self._unusable]
        require_matches(self.options.only, {model for model, _ in slots})

    def _add_source(self, store: str, listing: Listing) -> None:
        unseen = self._unseen[store]
        ours = dict(unseen) if self.options.adopt else listing.own(unseen)
        # With the published paths among the choices, a pattern whose files have left is not taken for a typo.
        paths = listing.items.keys() | {result.source.graph.path for result in ours.values()}
        self.plan.warnings += (warnings := listing.list_warnings())
        try:
            selected = self.config.select(store, paths)
        except ConfigError as error:  # A link that was not followed may be the cause.
            raise ConfigError("\n".join([str(error), *warnings])) from None
        for path, entries in selected.items():
            for target, model_entry in entries.items():
                slot = f"{store}/{path}", target
                published = unseen.pop(slot, None)
                if slot in ours and _is_unreadable(ours[slot].source, listing):
                    self._unreadable.append(slot)
                elif path not in listing.items:
                    self._left += [slot] if slot in ours else []
                elif not is_usable(slot[0]):
                    self._unusable.append(slot)
                else:
                    self.plan.named[slot] = self._job(slot, listing, model_entry)
                    if published and slot not in ours:
                        self._foreign.add(slot)
        for slot in ours.keys() & self.plan.base.entry_at.keys():
            entry = self.plan.base.entry_at[slot]
            # An entry that this config does not name may have another config's `side_files`, unless 0.1 wrote it.
            may_clean = slot not in unseen or entry.source_digest is None
            if may_clean and (cleaned := listing.remove_private_side_files(entry)) is not entry:
                self.plan.cleaned[slot] = cleaned
                removed_paths = {file.path for file in set(entry.source.side_files) - set(cleaned.source.side_files)}
                if linked_paths := sorted(filter(listing.is_behind_outside_link, removed_paths)):
                    self.plan.problems.append(
                        f"{slot[0]} loses {some(linked_paths)}, behind a link that leaves the store; if hosts need "
                        "that, copy the link's target into the store and run again before they pull"
                    )

    def _wanted(self) -> Callable[[Slot], bool]:
        if not (only := self.options.only):
            return lambda slot: True
        models = self._with_relatives({result.model for result in self._known() if is_selected(result.model, only)})
        return lambda slot: slot[0] in models or is_selected(slot[0], only)

    def _held(self) -> set[str]:
        return set() if self.options.despite_holds else self._with_relatives(set(self.plan.base.held))

    def _with_relatives(self, models: set[str]) -> set[str]:
        return with_relatives(models, self._known()) if models else models

    def _known(self) -> list[Result]:
        return [*self.plan.base.entries, *self.plan.named.values()]

    def _decide(self, job: Job, notes: list[Entry | Failure], is_damaged: bool) -> None:
        plan, force = self.plan, self.options.force
        entry, failure = plan.base.entry_at.get(job.slot), plan.base.failure_at.get(job.slot)
        lasting = failure if failure and failure.lasting else None
        latest = lasting or entry
        notes = [note for note in notes if not _is_incomplete_repeat(note, entry)]
        own = (note for note in notes if note.source.origin == job.source.origin)
        unpublished = (note for note in own if not latest or note.planned > latest.planned)
        if resumed := next((note for note in unpublished if not self._change(note, job)), None):
            plan.finished.append(resumed)
        elif not force and lasting and not self._change(lasting, job):
            plan.settled.append(Outcome.of(lasting))
        elif not force and entry and not is_damaged and not self._change(entry, job):
            plan.settled.append(_unchanged(job.slot, "nothing has changed", entry))
            plan.recovered += [job.slot] if failure else []
        elif refusal := job.refusal():
            plan.finished.append(refusal)
        else:
            attempt = failure or entry
            change = self._change(attempt, job) if attempt else "new"
            why = change or ("forced" if force else DAMAGED if is_damaged else "failed before")
            earlier = [] if force else [*notes, lasting, None if is_damaged else entry]
            history = {
                "why": why,
                "failed_before": failure.reason if failure and not change else None,
                "was_interrupted": any(_was_interrupted(result, job) for result in (failure, entry)),
                "earlier": tuple(result for result in earlier if result and fingerprint.may_stand(result, job)),
            }
            plan.named[job.slot] = job.model_copy(update=history)
            plan.jobs.append(plan.named[job.slot])

    def _change(self, done: Result, job: Job) -> str | None:
        """What differs between an earlier result's inputs and the job's."""
        listing = self.plan.listing_of(job)
        assert listing
        if done.source.origin != listing.origin and self.options.adopt:
            return f"its store has moved from {done.source.origin or done.source.url}"
        same_weights = [file.path for file in done.source.weights] == [file.path for file in job.source.weights]
        source = job.source if same_weights else listing.again(done.source)
        changed = sorted({path for path, _, _ in done.source.served_files ^ source.served_files})
        if done.source.compute_samples_digest() != source.compute_samples_digest():
            changed.append("its samples")
        if changed:
            return f"changed: {some(changed)}"
        return fingerprint.change(done, job)

    def _job(self, slot: Slot, listing: Listing, model_entry: ModelEntry) -> Job:
        model, target = slot
        graph = model.partition("/")[2]
        source = listing.source(graph)
        for earlier in (self.plan.base.failure_at.get(slot), self.plan.base.entry_at.get(slot)):
            if earlier and earlier.source.weights and earlier.source.graph.identity == source.graph.identity:
                source = listing.again(earlier.source)
        return Job(
            model=model,
            target=target,
            source=source,
            planned=self.plan.started,
            size=source.size + (0 if source.weights else listing.likely_weight_bytes(graph)),
            weights_suffix=listing.weights_suffix(graph),
            store=listing.location,
            **self._shared_fields(model_entry, target),
        )

    def _shared_fields(self, model_entry: ModelEntry, target: str) -> dict[str, Any]:
        config, key = self.config, (id(model_entry), target)
        if key not in self._settings:
            trial, accelerator = config.trial_settings(model_entry, target), config.targets[target].accelerator
            samples = self._read_samples(Path(trial.samples)) if trial.samples else {}
            self._settings[key] = {
                "given_samples": samples,
                "given_sample_aliases": compute_aliases(
                    SourceFile(path=name, version=hashlib.sha256(content).hexdigest())
                    for name, content in samples.items()
                ),
                "trial": trial,
                "accelerator": accelerator,
                "settings": fingerprint.settings_hash(trial, accelerator, samples),
                "libraries": fingerprint.libraries(trial.fusion_sets),
                "verification": VERIFICATION,
                "max_size": config.limits.model_size,
                "publish": config.published,
            }
        return self._settings[key]


def _is_incomplete_repeat(note: Entry | Failure, entry: Entry | None) -> bool:
    """Whether `note` is of an incomplete search on the published source. That job is run again."""
    is_incomplete = isinstance(note, Entry) and not note.verdict.is_complete
    return is_incomplete and entry is not None and regressions.have_same_source(note, entry)


def _was_interrupted(result: Entry | Failure | None, job: Job) -> bool:
    if result is None or result.verdict is None or not result.verdict.interrupted:
        return False
    return (result.source.graph, result.settings, result.libraries) == (job.source.graph, job.settings, job.libraries)


def _is_unreadable(source: Source, listing: Listing) -> bool:
    """Whether a file that `source` had is absent from `listing` only because a link was not followed."""
    absent = [file.path for file in source.files if file.version and file.path not in listing.items]
    return any(map(listing.is_behind_skipped_link, absent))


def _unchanged(slot: Slot, reason: str, entry: Entry | None) -> Outcome:
    verdict = entry.verdict if entry else None
    return Outcome(model=slot[0], target=slot[1], status="unchanged", reason=reason, verdict=verdict)


def _failed(slot: Slot, reason: str) -> Outcome:
    return Outcome(model=slot[0], target=slot[1], status="failed", reason=reason)
