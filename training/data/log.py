"""A log parsed once and parked on disk, to be passed over many times in bounded memory."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice, pairwise
from pathlib import Path

import loky
import numpy as np
import pyarrow as pa

from model_store.common.compiled import Keys
from model_store.common.names import fold_name
from model_store.features.cells.values import AS_CATEGORY
from training.history.row_hashes import repeat_share
from training.readers.batch import Batch, column_named

_COUNTED_KEYS = 1_000_000


def map_in_threads[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Results in order, with only a few items in hand at a time."""
    threads = loky.cpu_count()
    items = iter(items)
    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(work, item) for item in islice(items, threads + 1)]
        while running:
            result = running.pop(0).result()
            running += [pool.submit(work, item) for item in islice(items, 1)]
            yield result


class Log:
    def __init__(self, batches: Iterable[Batch], folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._parked: list[tuple[Batch, Path, slice]] = []
        self._names: dict[str, str] = {}
        self._present: dict[str, int] = {}
        self._folder = folder
        self._file_numbers = count()
        self.rows = self.size_bytes = 0
        self.extend(batches)
        self.columns = list(self._names.values())
        self.file_starts = [
            rows.start
            for (before, _, _), (header, _, rows) in pairwise(self._parked)
            if header.path != before.path
        ]
        self.numbers = {name for header, _, _ in self._parked for name in header.numbers}
        self.weighted_items = any(header.weighted_items for header, _, _ in self._parked)

    def change(self, work: Callable[[Batch], Batch]) -> None:
        """Put each batch through `work`, which keeps its rows and may add columns."""
        changed = self.map(lambda batch, _: work(batch))
        before = self._parked
        self._parked = []
        self._present = {}
        self.rows = self.size_bytes = 0
        for batch, (_, path, _) in zip(changed, before, strict=True):
            self.extend([batch])
            path.unlink()
        self.columns = list(self._names.values())

    def extend(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            path = self._folder / f"{next(self._file_numbers)}.arrow"
            with pa.ipc.new_file(path, batch.table.schema) as writer:
                writer.write(batch.table)
            header = replace(batch, table=batch.table.schema.empty_table())
            self._parked.append((header, path, slice(self.rows, self.rows + len(batch))))
            self.rows += len(batch)
            self.size_bytes += batch.table.nbytes
            for name, column in zip(batch.table.column_names, batch.table.columns, strict=True):
                name = self._names.setdefault(fold_name(name), name)
                self._present[name] = self._present.get(name, 0) + len(batch) - column.null_count

    def repeat_share(self, name: str) -> float:
        """The share of a column's values that an earlier row has too."""
        # Choosing by key keeps all the rows of each chosen value.
        one_in = np.uint64(self.rows // _COUNTED_KEYS + 1)

        def some_keys(batch: Batch, _: slice) -> Keys:
            keys = batch.cells([name]).read(AS_CATEGORY).keys[:, 0]
            return np.asarray(keys[(keys > 0) & (keys % one_in == 0)])

        return repeat_share(np.concatenate(list(self.map(some_keys))))

    def has(self, name: str) -> bool:
        return fold_name(name) in self._names

    def name(self, name: str, purpose: str) -> str:
        return column_named(name, self.columns, purpose)

    def is_left_out(self, name: str) -> bool:
        """Whether some records of a JSON Lines or libsvm file omit the column."""
        ragged = any(header.ragged for header, _, _ in self._parked)
        return ragged and self._present.get(self._names.get(fold_name(name), ""), 0) < self.rows

    def map[Result](self, work: Callable[[Batch, slice], Result]) -> Iterator[Result]:
        """Apply `work` to each batch and its range of the log's rows."""

        def load(parked: tuple[Batch, Path, slice]) -> Result:
            header, path, rows = parked
            table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
            return work(replace(header, table=table), rows)

        return map_in_threads(load, self._parked)

    def pick(self, limit: int, among: np.ndarray | None = None) -> np.ndarray:
        """A mask of at most about `limit` rows, spread evenly over the whole log."""
        among = np.ones(self.rows, bool) if among is None else among
        draws = np.random.default_rng(0).random(self.rows, np.float32)
        return np.asarray(among & (draws < limit / max(int(among.sum()), 1)))

    def take_by_batch(self, mask: np.ndarray, names: list[str]) -> Iterator[list[pa.Array]]:
        def take_rows(batch: Batch, rows: slice) -> list[pa.Array]:
            chosen = np.flatnonzero(mask[rows])
            return [batch.column(name).take(chosen) for name in names]

        return self.map(take_rows)

    def take(self, mask: np.ndarray, names: list[str]) -> dict[str, pa.Array]:
        pieces = zip(*self.take_by_batch(mask, names), strict=True)
        return {name: pa.concat_arrays(piece) for name, piece in zip(names, pieces, strict=True)}
