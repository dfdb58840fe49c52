"""Where each model stands in a manifest, and what changed since the one before."""

from dataclasses import dataclass
from statistics import geometric_mean
from typing import NamedTuple

from workflow.records.manifest import Entry, Failure, Manifest
from workflow.records.sample_names import hide_stored_sample_names
from workflow.records.verdict import Verdict
from workflow.report.story import precision
from workflow.report.text import times
from workflow.spec.config_globs import matches
from workflow.spec.errors import RefusedError, unknown


@dataclass(frozen=True)
class Standing:
    """A model on a target. It has an entry, a failure, or both: a failure leaves the previous entry published."""

    model: str
    target: str
    entry: Entry | None
    failure: Failure | None
    held: bool

    @property
    def status(self) -> str:
        return self.entry.verdict.status if self.entry and not self.failure else "failed"

    @property
    def label(self) -> str:
        return self.status + (", held" if self.held else "")

    @property
    def verdict(self) -> Verdict | None:
        """That of what is published."""
        return self.entry.verdict if self.entry else None

    @property
    def reason(self) -> str:
        return self.failure.reason if self.failure else self.verdict.reason if self.verdict else ""


class Gain(NamedTuple):
    speedup: float
    low: float
    high: float


class Change(NamedTuple):
    model: str
    target: str
    what: str
    before: str
    after: str


def standings(manifest: Manifest) -> list[Standing]:
    """Failures first, then by name."""
    held = set(manifest.held)
    found = [
        Standing(*slot, manifest.entry_at.get(slot), manifest.failure_at.get(slot), slot[0] in held)
        for slot in manifest.entry_at | manifest.failure_at
    ]
    return sorted(found, key=lambda one: (not one.failure, one.model, one.target))


def narrow(manifest: Manifest, wanted: str) -> Manifest:
    """The manifest with only the models that an id, the end of one, or a pattern names."""
    models = {model for model, _ in manifest.entry_at | manifest.failure_at}
    chosen = models & {wanted} or {model for model in models if matches(f"**/{wanted}", model)}
    chosen = chosen or {model for model in models if matches(f"**/{wanted}.onnx", model)}
    if not chosen:
        raise RefusedError(unknown("model", wanted, models))
    narrowed = {
        "entries": [entry for entry in manifest.entries if entry.model in chosen],
        "failures": [failure for failure in manifest.failures if failure.model in chosen],
        "held": [model for model in manifest.held if model in chosen],
    }
    return Manifest.model_validate({name: getattr(manifest, name) for name in Manifest.model_fields} | narrowed)


def gain(verdict: Verdict) -> Gain:
    """The published speed-up, between the geometric means of the bounds at each size."""
    if verdict.status != "optimized" or not verdict.speedup:
        return Gain(1.0, 1.0, 1.0)
    lows = [timing.low for timing in verdict.timings] or [verdict.speedup]
    highs = [timing.high for timing in verdict.timings] or [verdict.speedup]
    return Gain(verdict.speedup, geometric_mean(lows), geometric_mean(highs))


def changes(previous: Manifest | None, manifest: Manifest) -> list[Change]:
    """New failures first."""
    old = {(one.model, one.target): one for one in standings(previous)} if previous else {}
    new = {(one.model, one.target): one for one in standings(manifest)}
    found = [
        Change(one.model, one.target, what, _describe(old.get(slot)), _describe(new.get(slot)))
        for slot, one in (old | new).items()
        if (what := _what_changed(old.get(slot), new.get(slot), manifest.command))
    ]
    return sorted(found, key=lambda change: (change.what != "failed", change.what, change.model))


def _what_changed(old: Standing | None, new: Standing | None, command: str) -> str | None:
    if new is None:
        return "removed"
    if new.failure and not (old and old.failure):
        return "failed"
    if old is None:
        return "added"
    is_replaced = old.entry != new.entry and (old.entry and hide_stored_sample_names(old.entry)) != new.entry
    if command == "rollback" and is_replaced:
        return "rolled back"
    if old.failure and not new.failure:
        return "recovered"
    if old.entry and new.entry and is_replaced:
        causes = {"source": "source changed", "settings": "settings changed", "libraries": "libraries changed"}
        before, after = _get_inputs(old.entry), _get_inputs(new.entry)
        return next((cause for name, cause in causes.items() if before[name] != after[name]), "rebuilt")
    if old.held != new.held:
        return "held" if new.held else "released"
    return None


def _get_inputs(entry: Entry) -> dict[str, object]:
    return entry.inputs | {"source": (entry.source.served_files, entry.source.compute_samples_digest())}


def _describe(one: Standing | None) -> str:
    if one and one.verdict and one.status == "optimized":
        return f"{precision(one.verdict)}, {times(one.verdict.speedup)}"
    return one.status if one else "absent"
