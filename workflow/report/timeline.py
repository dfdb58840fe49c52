"""What happened to each model, over the latest manifests."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain, pairwise
from typing import NamedTuple

from workflow.records.manifest import Manifest, Slot
from workflow.report.standing import changes, gain


class Event(NamedTuple):
    manifest: str
    what: str
    state: str
    speedup: float | None
    """Of what was published after it."""


def timelines(manifests: Iterable[Manifest]) -> dict[Slot, list[Event]]:
    """Both are newest first. Only two manifests are held at a time, as each can be large."""
    events = defaultdict(list)
    for manifest, parent in pairwise(chain(manifests, [None])):
        assert manifest is not None
        for change in changes(parent, manifest):
            entry = manifest.entry_at.get(slot := (change.model, change.target))
            what = "earliest shown" if manifest.parent and not parent else change.what
            speedup = gain(entry.verdict).speedup if entry else None
            events[slot].append(Event(manifest.id, what, change.after, speedup))
    return dict(events)
