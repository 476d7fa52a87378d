"""Putting a version's tables and counters into the store, so that it can serve."""

from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.common.errors import Conflict, quoted
from model_store.common.names import are_other_outcomes
from model_store.entities.counters.feed import counters_of
from model_store.entities.counters.overlap import span_of
from model_store.entities.counters.stored import StoredCounters
from model_store.entities.counters.values import Counts
from model_store.registry.paths import counters_in
from model_store.registry.store import Store
from model_store.registry.tables import (
    check_replacement,
    memory_of,
    read_memory,
    replace_table,
    serving_bundles,
)
from training.data.memory.table_files import StagedTable

# Held while a value is forgotten, and while a version is published
FORGETTING_LOCK = "forgetting"


def save_lineage_counts(history: Path, counts: Counts) -> None:
    """A later log needs the counters as this one left them, however far the store's have gone."""
    StoredCounters(counters_in(history)).adopt(counts)


def stored_in_history(history: Path) -> StoredCounters:
    stored = StoredCounters(counters_in(history))
    stored.refresh()
    return stored


def lineage_counts(store: Store, bundle: Bundle) -> Counts | None:
    return stored_in_history(store.paths.history(bundle.id)).current


def _is_other_outcome(store: Store, counts: Counts) -> bool:
    """Whether the store counts something else, which no serving version may then need."""
    stored = read_memory(store).counters.current
    if not stored:
        return False
    before, now = stored.feed.live.label, counts.feed.live.label
    if are_other_outcomes(before, now):
        for bundle in serving_bundles(store):
            if bundle.schema.live:
                raise Conflict(
                    f"The store counts {quoted(before)} for {bundle.version}, which is serving, so "
                    f"it cannot count {quoted(now)}. Use another store."
                )
    return stored.feed.synthetic or are_other_outcomes(before, now)


def check_memory(store: Store, tables: list[StagedTable], counts: Counts | None) -> None:
    """Before any time is spent on fitting."""
    for staged in tables:
        check_replacement(store, staged.table, set())
    if counts:
        _is_other_outcome(store, counts)


def note_on_gap(store: Store, counts: Counts | None) -> str | None:
    """The store keeps no events, so a new counter cannot catch up with its feed."""
    stored = read_memory(store).counters.current
    if not (counts and stored and stored.is_fed):
        return None
    new = set(counts.feed.counters.values()) - set(stored.feed.counters.values())
    seconds = span_of(stored)[1] - span_of(counts)[1]
    if not new or seconds <= counts.feed.live.longest_gap:
        return None
    names = ", ".join(sorted(quoted("*".join(each.by)) for each in new))
    return (
        f"The counters by {names} are new, and will lack the {seconds / 3600:,.1f} hours of events "
        "that were fed after this log's end. A log that reaches the present leaves no gap."
    )


def keep_memory(store: Store, tables: list[StagedTable], counts: Counts | None, actor: str) -> None:
    for staged in tables:
        replace_table(store, staged.table, staged.folder, actor)
    if counts:
        needed = {each for bundle in store.bundles() for each in counters_of(bundle.schema)}
        counters = memory_of(store).counters
        counters.adopt(counts, needed, anew=_is_other_outcome(store, counts))
