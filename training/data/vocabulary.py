"""The values that have embeddings, counted on training rows and ordered most common first."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import KeyMatrix, Keys
from model_store.features.cells.from_arrow import cells_of, texts_of
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.index import build_index
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from training.common.keys import are_among
from training.readers.batch import Batch

# `idle` counts the retrains since a value was last seen.
_COLUMNS = pa.schema(
    {
        "field": pa.int32(),
        "key": pa.uint64(),
        "value": pa.string(),
        "count": pa.int64(),
        "idle": pa.int32(),
    }
)


def count_values(batch: Batch, schema: Schema, rows: np.ndarray) -> pa.Table:
    tables = [_COLUMNS.empty_table()]
    for field, place in zip(schema.fields, schema.places, strict=True):
        if field.has_vocabulary and len(rows) and not (field.counted or field.is_only_a_key):
            texts, counts = pc.value_counts(batch.column(field.name).take(rows)).flatten()
            items = field.vocabulary_items(cells_of([texts]))
            keys = items.read(AS_CATEGORY, field.gap_keys).keys.ravel()
            counts = np.repeat(counts, field.slots)
            owners = np.full(len(keys), place.vocabulary, np.int32)
            idle = np.zeros(len(keys), np.int32)
            table = pa.table([owners, keys, texts_of(items), counts, idle], _COLUMNS)
            tables.append(table.filter(keys > 0))
    return pa.concat_tables(tables)


def _field_keys(table: pa.Table) -> Keys:
    return np.asarray(table["key"].to_numpy() + table["field"].to_numpy().astype(np.uint64))


def _merged(tables: list[pa.Table]) -> pa.Table:
    """One line for each field and key, with the first spelling and the first `idle`."""
    table = pa.concat_tables(tables)
    if not table.num_rows:
        return table
    keys = _field_keys(table)
    order = np.argsort(keys)
    firsts = np.flatnonzero(np.diff(keys[order], prepend=~keys[order[:1]]))
    counts = np.add.reduceat(table["count"].to_numpy()[order], firsts)
    return table.take(np.minimum.reduceat(order, firsts)).set_column(3, "count", [counts])


def _most_common(table: pa.Table, limit: int) -> pa.Table:
    """A value counts half for each retrain that it has been absent from."""
    recent_counts = table["count"].to_numpy() * 0.5 ** table["idle"].to_numpy()
    return table.take(np.argsort(-recent_counts, kind="stable")[:limit])


def add_counts(counted: Iterable[pa.Table], recipe: Recipe) -> pa.Table:
    tables = [_COLUMNS.empty_table()]
    for table in counted:
        tables.append(table)
        if sum(map(len, tables[1:])) > max(len(tables[0]) // 2, 2_000_000):
            tables = [_merged(tables)]
            # Past this many candidates the rarest are dropped early, and lose their count so far.
            if len(tables[0]) > 2 * recipe.max_values:
                tables = [_most_common(tables[0], recipe.max_values)]
    return _merged(tables)


def carry_counts(fresh: pa.Table, known: pa.Table, replayed: pa.Table) -> pa.Table:
    """Add the counts of a log to the parent's vocabulary.

    A value that the parent found too rare may have been in the replayed rows; that counts too.
    """
    known = known.set_column(4, "idle", [known["idle"].to_numpy() + np.int32(1)])
    keys = _field_keys(replayed)
    too_rare = are_among(keys, _field_keys(fresh)) & ~are_among(keys, _field_keys(known))
    return _merged([fresh, known, replayed.filter(too_rare)])


def choose_vocabulary(counts: pa.Table, recipe: Recipe) -> pa.Table:
    wanted = (pc.field("count") >= recipe.min_count) & (pc.field("idle") < recipe.retire_after)
    return _most_common(counts.filter(wanted), recipe.max_values).combine_chunks()


def index_of(vocabulary: pa.Table, schema: Schema) -> KeyMatrix:
    fields = vocabulary["field"].to_numpy().astype(np.int64)
    return build_index(vocabulary["key"].to_numpy(), fields, schema.first_rows[-1])


def values_of(vocabulary: pa.Table, field: int) -> pa.ChunkedArray:
    return vocabulary["value"].filter(pc.equal(vocabulary["field"], field))


def write_vocabulary(vocabulary: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(path, _COLUMNS) as writer:
        writer.write(vocabulary)


def read_vocabulary(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
