"""Keeps a rollback from publishing again a private side file that 0.1 had picked up."""

from collections.abc import Callable
from functools import cache

from workflow.planning.listing import Listing
from workflow.records.manifest import Entry
from workflow.spec.config import Config
from workflow.store import StoreError, Survey, open_source


def create_entry_filter(config: Config) -> Callable[[Entry], Entry]:
    """Return a function that removes from an entry of 0.1 the side files that a run would not publish."""

    @cache
    def list_source(store: str) -> Listing:
        location = config.stores[store].location
        try:
            survey = open_source(location).survey()
        except StoreError:  # A rollback must work while the source is down. File names alone then decide.
            survey = Survey(location)
        return Listing(survey, config.origin(store), [entry for entry in config.models if entry.store == store])

    def filter_entry(entry: Entry) -> Entry:
        store = entry.model.partition("/")[0]
        if entry.source_digest or not entry.side_files or store not in config.sources:
            return entry
        return list_source(store).remove_private_side_files(entry)

    return filter_entry
