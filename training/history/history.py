"""A version's history: the ids of its lineage's rows, a sample of those rows, and recent profiles.

It lies beside the bundle, not in it, since it holds users' rows and serving needs none of it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.bundle.reader import Bundle
from model_store.common.compiled import Bytes, Doubles, Ints, Keys
from model_store.common.data_models import Stored
from model_store.common.errors import UserError
from model_store.common.files import replacing, write_model
from model_store.registry.store import Store
from training.common.keys import are_among
from training.history.profile import Profile
from training.history.row_hashes import HashedRows, Run
from training.history.split import RESERVED, in_reserved_band
from training.readers.batch import Batch, in_large_tables

_SUMMARY, _IDS, _TEXTS, _FACTS = "history.json", "ids.npy", "sample.arrow", "sample.npz"
_REMEMBERED_ROWS = 10_000_000
_REMEMBERED_LOGS = 1000
_KEPT_PROFILES = 14
_SOUGHT_RUNS = 256
_PACKED = pa.ipc.IpcWriteOptions(compression="lz4")


class RememberedLog(Stored):
    rows: int
    last_time: float | None = None
    runs: list[Run] = []


class Summary(Stored):
    # The logs whose ids are kept, oldest first.
    logs: list[RememberedLog] = []
    # The last event time of the logs whose ids are not.
    forgotten_until: float | None = None
    profiles: list[Profile] = []
    outcomes: list[str] = []


class SampleFacts(NamedTuple):
    """One entry for each sampled row."""

    ids: Keys
    labels: Doubles
    weights: Doubles  # As they would count had no negatives been dropped
    log_numbers: Ints  # Which of the lineage's logs it came from, counting from 1
    sides: Bytes  # TRAIN, VALID or RESERVED in this version's training


@dataclass
class History:
    folder: Path
    summary: Summary
    ids: Keys
    facts: SampleFacts
    also: Mapping[str, Doubles]  # The sampled rows' labels of each further outcome

    @classmethod
    def of(cls, store: Store, bundle: Bundle) -> "History | None":
        """None for a version that came without one."""
        folder = store.paths.history(bundle.id)
        if not folder.exists():
            return None
        try:
            summary = Summary.model_validate_json((folder / _SUMMARY).read_bytes())
            with np.load(folder / _FACTS) as arrays:
                facts = SampleFacts._make(arrays[name] for name in SampleFacts._fields)
                also = {name: arrays[f"also{at}"] for at, name in enumerate(summary.outcomes)}
            pa.ipc.open_file(folder / _TEXTS)
            return cls(folder, summary, np.load(folder / _IDS), facts, also)
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise UserError(
                f"The history of {bundle.version} is damaged ({error}). Restore {folder} from a "
                "backup, or delete it to go on without its rows."
            ) from None

    def _ids_by_log(self) -> list[Keys]:
        return np.split(self.ids, np.cumsum([log.rows for log in self.summary.logs]))[:-1]

    def _has_ids(self, rows: HashedRows, logs: np.ndarray) -> np.ndarray:
        """Among the logs of this mask."""
        earlier = list(compress(self._ids_by_log(), logs))
        if rows.times is None:
            return reduce(
                np.logical_or, map(rows.shared_with, earlier), np.zeros(len(rows.ids), bool)
            )
        forgotten = rows.times <= (self.summary.forgotten_until or -np.inf)
        return np.asarray(rows.shared_with(np.concatenate([self.ids[:0], *earlier])) | forgotten)

    def _every_row(self, rows: HashedRows) -> np.ndarray | None:
        """Where a log without times has all that was learned and little more, in any order."""
        if rows.times is not None or not len(self.ids) <= len(rows.ids) <= 2 * len(self.ids):
            return None
        known = np.zeros(len(rows.ids), bool)
        for ids in self._ids_by_log():
            found = are_among(rows.take(~known).ids, ids)
            if found.sum() < len(ids):
                return None
            known[~known] = found
        return known

    def knows(self, rows: HashedRows) -> np.ndarray:
        """Which rows the lineage has had, its reserved ones included.

        Files and stretches that come again whole are found first, since that is never chance.
        """
        known = np.zeros(len(rows.ids), bool)
        is_unmatched = np.ones(len(self.summary.logs), bool)
        runs = 0
        for at, log in reversed(list(enumerate(self.summary.logs))):
            if (runs := runs + len(log.runs)) <= _SOUGHT_RUNS:
                found = rows.rows_of(log.runs)
                is_unmatched[at] = found.sum() < log.rows
                known |= found
        if not known.any():
            whole = self._every_row(rows)
            return self._has_ids(rows, is_unmatched) if whole is None else whole
        if not known.all():
            known[~known] = self._has_ids(rows.take(~known), is_unmatched)
        return known

    def sample_batches(self, names: list[str], chosen: np.ndarray) -> Iterator[Batch]:
        """The chosen rows of the sample. A field that came later is missing in them."""
        file = pa.ipc.open_file(self.folder / _TEXTS)
        first = 0
        for place in range(file.num_record_batches):
            table = pa.table(file.get_batch(place))
            rows = np.flatnonzero(chosen[first : first + len(table)])
            first += len(table)
            if len(rows):
                stored = Batch(self.folder, table.take(rows), str)
                gaps = pa.repeat("", len(rows))
                columns = {
                    name: stored.column(name) if stored.has(name) else gaps for name in names
                }
                yield Batch(self.folder, pa.table(columns), str, lenient=True)


def remember(
    earlier: History | None, log: RememberedLog, ids: Keys, profiles: list[Profile]
) -> tuple[Summary, Keys]:
    """The summary and the ids with one more log, less the oldest logs if there are too many."""
    summary = earlier.summary.model_copy(deep=True) if earlier else Summary()
    if len(ids):
        summary.logs.append(log)
    summary.profiles = profiles[-_KEPT_PROFILES:]
    ids = np.concatenate([earlier.ids, ids]) if earlier else ids
    while len(summary.logs) > 1 and (
        len(ids) > _REMEMBERED_ROWS or len(summary.logs) > _REMEMBERED_LOGS
    ):
        oldest = summary.logs.pop(0)
        ids = ids[oldest.rows :]
        summary.forgotten_until = max(
            filter(None, (summary.forgotten_until, oldest.last_time)), default=None
        )
    return summary, ids


def write_history(
    folder: Path,
    summary: Summary,
    ids: Keys,
    facts: SampleFacts,
    also: Mapping[str, Doubles],
    names: list[str],
    sample: Iterable[list[pa.Array]],
) -> None:
    """`sample` has the named columns of the sampled rows, a batch at a time."""
    folder.mkdir(mode=0o700)
    write_model(
        folder / _SUMMARY, summary.model_copy(update={"outcomes": list(also)}), durable=False
    )
    np.save(folder / _IDS, ids)
    labels = {f"also{at}": each for at, each in enumerate(also.values())}
    arrays: dict[str, Any] = facts._asdict() | labels
    np.savez(folder / _FACTS, **arrays)
    schema = pa.schema(dict.fromkeys(names, pa.string()))
    with pa.ipc.new_file(folder / _TEXTS, schema, options=_PACKED) as writer:
        # Or each retrain would leave the sample in more and smaller pieces.
        for table in in_large_tables(pa.table(columns, schema=schema) for columns in sample):
            writer.write(table)


def blank_sampled_rows(folder: Path, choose: Callable[[Batch], np.ndarray]) -> int:
    """Take their weight, and then their values. Either step leaves a history that is whole."""
    source = pa.ipc.open_file(folder / _TEXTS)

    def tables() -> Iterator[pa.Table]:
        return (pa.table(source.get_batch(at)) for at in range(source.num_record_batches))

    masks = [choose(Batch(folder, table, str)) for table in tables()]
    if not (count := int(sum(mask.sum() for mask in masks))):
        return 0
    with np.load(folder / _FACTS) as stored, replacing(folder / _FACTS) as file:
        arrays = dict(stored)
        for name in ("weights", "labels"):
            arrays[name][np.concatenate(masks)] = 0
        np.savez(file, **arrays)
    with (
        replacing(folder / _TEXTS) as file,
        pa.ipc.new_file(file, source.schema, options=_PACKED) as writer,
    ):
        for table, mask in zip(tables(), masks, strict=True):
            writer.write(
                pa.table(
                    [pc.if_else(mask, "", each) for each in table.columns], schema=table.schema
                )
            )
    return count


def learned_by(bundle: Bundle, history: History | None, rows: HashedRows) -> np.ndarray:
    """Which rows a version has been trained or calibrated on."""
    if history:
        waiting = history.facts.ids[history.facts.sides == RESERVED]
        return np.asarray(history.knows(rows) & ~are_among(rows.ids, waiting))
    lineage = bundle.manifest.lineage
    if rows.times is not None and lineage.seen_until is not None:
        return np.asarray(rows.times <= lineage.seen_until)
    if rows.fingerprint != bundle.manifest.fingerprint:
        return np.zeros(len(rows.ids), bool)
    return ~in_reserved_band(rows.hashes) if lineage.reserved else np.ones(len(rows.ids), bool)
