"""Supplying a published version's stored and counted fields, without changing the store."""

from collections.abc import Iterator
from pathlib import Path

from model_store.bundle.reader import Bundle
from model_store.common.errors import UserError
from model_store.common.names import JOINED_LABEL, are_other_outcomes
from model_store.entities.counters.values import Counts
from model_store.entities.memory import Memory
from model_store.features.cells.values import AS_NUMBER, LEFT_OUT, MISSING
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.registry.tables import read_memory, require_memory_for
from training.data.labelled import read_labelled
from training.data.log import Log
from training.data.memory.counting import counts_before, counts_reaching, start_of, walking_forward
from training.data.memory.keeping import lineage_counts
from training.data.memory.recalling import Recaller, Tables, clock_times
from training.readers import read_batches
from training.readers.batch import Batch
from training.readers.label_names import find_label, schema_for_logs
from training.readers.reading import Reading


def _candidates(store: Store, bundle: Bundle, memory: Memory) -> Iterator[Counts | None]:
    yield memory.counters.current
    yield lineage_counts(store, bundle)


def _has_label(batch: Batch, schema: Schema, recipe: Recipe) -> bool:
    """Not merely a column that could be one, as a feature named `y` could."""
    try:
        label, _ = find_label(batch.table.column_names, recipe, schema)
    except UserError:
        return False
    return label in (JOINED_LABEL, recipe.label) or not are_other_outcomes(label, schema.label)


def _labelled(paths: list[Path], bundle: Bundle, described: Recipe) -> Iterator[Batch]:
    """The rows that have a label. Rows to be scored may have none."""
    schema = schema_for_logs(bundle)
    first = next(read_batches(paths, Reading.for_version(bundle, described)))
    if _has_label(first, schema, described):
        for batch in read_labelled(paths, Reading.for_version(bundle, described)):
            if _has_label(batch, schema, described):
                label, _ = find_label(batch.table.column_names, described, schema)
                is_open = batch.cells([label]).read(AS_NUMBER).status[:, 0]
                yield batch.without((is_open == MISSING) | (is_open == LEFT_OUT))


def recaller_for_files(
    store: Store, bundle: Bundle, paths: list[Path], described: Recipe, folder: Path
) -> Recaller:
    """It walks forward from the store's counters or, for older rows, from the version's own."""
    require_memory_for(store, bundle)
    memory, schema = read_memory(store), schema_for_logs(bundle)
    if not schema.live:
        return Recaller(schema, memory.table)
    batches = read_batches(paths, Reading.for_version(bundle, described))
    start = start_of(clock_times(batch, schema) for batch in batches)
    counts = counts_reaching(start, schema, _candidates(store, bundle, memory))
    labelled = _labelled(paths, bundle, described)
    return walking_forward(
        schema, memory.table, counts, labelled, described, folder, memory.forgotten
    )


def supply_fields(
    log: Log, store: Store, bundle: Bundle, tables: Tables, recipe: Recipe, folder: Path
) -> None:
    """Add to a labelled log whichever of the version's it lacks, so that the gate is fair to it."""
    schema = schema_for_logs(bundle)
    if all(log.has(field.name) for field in schema.fields if field.is_recalled):
        return
    counts = None
    if schema.live:
        candidates = _candidates(store, bundle, read_memory(store))
        counts = counts_before(log, schema, candidates)
    log.change(
        walking_forward(schema, tables, counts, log.map(lambda batch, _: batch), recipe, folder)
    )
