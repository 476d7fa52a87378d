"""Keeping forgotten values out of training."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from model_store.common.errors import UserError
from model_store.entities.forgotten import Forgotten, as_identifier
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.schema import Schema
from training.readers.batch import Batch
from training.readers.reading import Reading


def has_forgotten(batch: Batch, forgotten: Forgotten) -> np.ndarray:
    """Which rows hold such a value."""
    found = np.zeros(len(batch), bool)
    for name in batch.table.column_names:
        if len(forgotten.keys(name)):
            found |= forgotten.holds(name, batch.cells([name]).read(AS_CATEGORY).keys[:, 0])
    return found


def without_forgotten_rows(
    batches: Iterable[Batch], forgotten: Forgotten, reading: Reading
) -> Iterator[Batch]:
    rows = 0
    for batch in batches:
        is_gone = has_forgotten(batch, forgotten)
        reading.count("Rows skipped as holding a forgotten value", is_gone.sum())
        if not is_gone.all():
            rows += len(batch)
            yield batch.without(is_gone)
    if not rows:
        raise UserError("Every row of the log holds a forgotten value.")


def without_forgotten_values(
    vocabulary: pa.Table, schema: Schema, forgotten: Forgotten
) -> pa.Table:
    """A parent's vocabulary has them still, and so may a list that shares a field's."""
    is_gone = np.zeros(len(vocabulary), bool)
    for column, field in enumerate(schema.fields):
        for name in filter(None, (field.name, field.table_column, as_identifier(field.name))):
            if len(forgotten.keys(name)):
                is_own = vocabulary["field"].to_numpy() == column
                is_gone |= is_own & forgotten.holds(name, vocabulary["key"].to_numpy())
    return vocabulary.filter(~is_gone).combine_chunks() if is_gone.any() else vocabulary
