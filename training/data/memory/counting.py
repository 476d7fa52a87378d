"""A log's own rows as events, on top of earlier counters and without changing those."""

import math
import shutil
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from model_store.common.compiled import DoubleMatrix, Doubles
from model_store.common.names import fold_name
from model_store.entities.counters.events import EPOCH
from model_store.entities.counters.feed import Feed, counters_of
from model_store.entities.counters.overlap import FedRows
from model_store.entities.counters.runs import (
    Run,
    due_for_merging,
    in_pieces,
    merge_pieces,
    run_of,
    unseen,
    write_run,
)
from model_store.entities.counters.values import Counts
from model_store.entities.forgotten import Forgotten
from model_store.features.schema import Schema
from model_store.recipe import Recipe
from model_store.registry.paths import created
from training.data.labels import read_outcomes
from training.data.log import Log
from training.data.memory.recalling import Recaller, Tables, category_keys, clock_times
from training.readers.batch import Batch
from training.readers.label_names import find_label


def amounts_of(batch: Batch, schema: Schema, negative_rate: float) -> DoubleMatrix:
    """Each row's impressions and clicks, as in full traffic. Sample weights are no part of that."""
    labels, weights, *_ = read_outcomes(batch, schema, Recipe()).before_sampling(negative_rate)
    return np.stack([weights, weights * labels], axis=1)


class Counting:
    """Its runs are files in a scratch folder, so a log of any size fits."""

    def __init__(
        self, earlier: Counts, tables: Tables, forgotten: Forgotten | None, folder: Path
    ) -> None:
        self._earlier = earlier
        self._recaller = Recaller(earlier.feed.rows, tables)
        self._forgotten = forgotten
        self._folder = folder
        shutil.rmtree(folder, ignore_errors=True)  # From a run that was interrupted
        self._fed_rows = FedRows(earlier) if earlier.is_fed else None
        self._names = count()
        self._runs: dict[Path, Run] = {}

    @property
    def counts(self) -> Counts:
        return replace(self._earlier, runs=[*self._earlier.runs, *self._runs.values()])

    def _write(self, runs: list[Run]) -> None:
        part = created(self._folder / str(next(self._names)))
        self._runs[part] = write_run(part, (merge_pieces(pieces, 0) for pieces in in_pieces(runs)))

    def add(self, batch: Batch, amounts: DoubleMatrix) -> None:
        feed = self._earlier.feed
        batch = self._recaller.with_stored(batch)
        keys = category_keys(
            batch, feed.rows, {fold_name(field.name) for field in feed.rows.fields}
        )
        seconds = clock_times(batch, feed.rows)
        if not (is_timed := ~np.isnan(seconds)).any():
            return
        keys, seconds, amounts = keys[is_timed], seconds[is_timed], amounts[is_timed]
        ids = feed.ids(keys, seconds)
        events = feed.events(ids, keys, seconds, amounts, self._forgotten, is_past=True)
        if self._fed_rows:
            impressions = events._replace(amounts=events.amounts * [1, 0])
            is_known = ~unseen(impressions, self._earlier.runs)[1]
            events = events.take(~self._fed_rows.among(events, is_known))
        self._write([run_of(unseen(events, self.counts.runs)[0])])
        parts = list(self._runs)
        if due := [
            parts[at] for at in sorted(due_for_merging([r.size for r in self._runs.values()]))
        ]:
            self._write([self._runs.pop(part) for part in due])
            for part in due:
                shutil.rmtree(part)

    def add_batches(self, batches: Iterable[Batch], schema: Schema, recipe: Recipe) -> None:
        """`schema` is the version's, which says how a log names its label."""
        for batch in filter(len, batches):
            label, impressions = find_label(batch.table.column_names, recipe, schema)
            own = schema.model_copy(update={"label": label, "impressions": impressions})
            self.add(batch, amounts_of(batch, own, recipe.negative_rate))


def walking_forward(
    schema: Schema,
    tables: Tables,
    counts: Counts | None,
    labelled: Iterable[Batch],
    recipe: Recipe,
    folder: Path,
    forgotten: Forgotten | None = None,
) -> Recaller:
    """For rows that go on from `counts`. Each then sees the labels of the earlier ones."""
    if counts and schema.live:
        counting = Counting(counts, tables, forgotten, folder)
        counting.add_batches(labelled, schema, recipe)
        counts = counting.counts
    return Recaller(schema, tables, counts)


def start_of(times: Iterable[Doubles]) -> float:
    """When some rows begin, going by all but a few strays."""
    seconds = np.concatenate([np.zeros(0), *times])
    return float(np.nanquantile(seconds, 0.01)) if not np.isnan(seconds).all() else math.inf


def counts_reaching(start: float, schema: Schema, candidates: Iterable[Counts | None]) -> Counts:
    """The first that reaches back to `start`. Without one, the rows bring their own past."""
    assert schema.live
    needed = counters_of(schema)
    for counts in filter(None, candidates):
        has_all = set(needed) <= set(counts.feed.counters.values())
        if has_all and start - schema.live.delay + EPOCH >= counts.horizon:
            return counts
    return Counts(Feed.of(schema, needed))


def counts_before(log: Log, schema: Schema, candidates: Iterable[Counts | None]) -> Counts:
    """With only the counters of this schema."""
    start = start_of(log.map(lambda batch, _: clock_times(batch, schema)))
    counts = counts_reaching(start, schema, candidates)
    return replace(counts, feed=Feed.of(schema, counters_of(schema), counts.feed))
