"""Removing a value from a version's history: its sample of rows, and its counters."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import numpy as np

from model_store.common.names import loose_name
from model_store.entities.counters.edits import counts_by, without_value
from model_store.entities.counters.stored import StoredCounters
from model_store.features.cells.values import AS_CATEGORY
from training.data.memory.keeping import stored_in_history
from training.history.history import blank_sampled_rows
from training.readers.batch import Batch


def scrub_counters(counters: StoredCounters, field: str, key: int) -> bool:
    """Says whether any of them goes by the field."""
    if not (counts := counters.current) or not counts_by(counts.feed, field):
        return False
    counters.rewrite(partial(without_value, counts.feed, field, key))
    return True


def scrub_history(folder: Path, field: str, key: int, other_names: Collection[str] = ()) -> int:
    """Returns how many sampled rows held it."""
    names = set(map(loose_name, (field, *other_names)))

    def holds_it(batch: Batch) -> np.ndarray:
        if not (
            columns := [name for name in batch.table.column_names if loose_name(name) in names]
        ):
            return np.zeros(len(batch), bool)
        return np.asarray((batch.cells(columns).read(AS_CATEGORY).keys == key).any(axis=1))

    counters = stored_in_history(folder)
    scrub_counters(counters, field, key)
    counters.sweep(grace=0)
    return blank_sampled_rows(folder, holds_it)
