"""Encoded rows, in memory or as shards on disk."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import FloatMatrix, IdMatrix
from model_store.features.schema import Schema
from training.common.outcomes import Outcomes

# Shards are shuffled together in pools of about this size; a log that fits is read only once.
POOL_BYTES = 256 << 20
_SAMPLE_ROWS = 100_000


class Rows(NamedTuple):
    ids: IdMatrix  # (rows, slots)
    slot_weights: FloatMatrix  # (rows, slots): each id's share of its field's vector
    labels: np.ndarray  # (rows,)
    sample_weights: np.ndarray  # (rows,): how much each row counts in the loss

    @property
    def size(self) -> int:
        return len(self.ids)

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.labels.astype(np.float64), self.sample_weights.astype(np.float64))

    def take(self, chosen: np.ndarray | slice) -> "Rows":
        return Rows._make(array[chosen] for array in self)


def join_rows(pieces: Iterable[Rows]) -> Rows:
    return Rows(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


def magnitudes_of(rows: Rows, schema: Schema) -> list[list[np.ndarray]]:
    """For each field, its `magnitudes`."""
    own_slots = (slice(*bounds) for bounds in pairwise(schema.first_slots))
    return [
        field.magnitudes(rows.ids[:, slots], rows.slot_weights[:, slots])
        for field, slots in zip(schema.fields, own_slots, strict=True)
    ]


def load_rows(path: Path) -> Rows:
    with path.open("rb") as file:
        return Rows(*(np.load(file) for _ in Rows._fields))


@dataclass
class Shards:
    """Rows that may not fit in memory."""

    parts: list[Path | Rows] = dataclasses.field(default_factory=list)
    size: int = 0
    size_bytes: int = 0
    _sample: Rows | None = None

    @classmethod
    def of(cls, rows: Rows) -> "Shards":
        return cls([rows], rows.size, sum(array.nbytes for array in rows))

    @classmethod
    def saved(cls, rows: Rows, path: Path) -> "Shards":
        with path.open("wb") as file:
            for array in rows:
                np.save(file, array)
        return replace(cls.of(rows), parts=[path] if rows.size else [])

    def __add__(self, other: "Shards") -> "Shards":
        return Shards(
            self.parts + other.parts, self.size + other.size, self.size_bytes + other.size_bytes
        )

    def __iter__(self) -> Iterator[Rows]:
        return (load_rows(part) if isinstance(part, Path) else part for part in self.parts)

    def pools(self, random: np.random.Generator) -> Iterator[Rows]:
        """Every row once, in pools of shards from all over the log."""
        count = min(-(-self.size_bytes // POOL_BYTES), len(self.parts))
        if count == 1:
            if len(self.parts) > 1 or isinstance(self.parts[0], Path):
                self.parts = [join_rows(self)]
            yield from self
            return
        for chosen in np.array_split(random.permutation(len(self.parts)), count):
            yield join_rows(Shards([self.parts[position] for position in chosen]))

    def sample(self, limit: int = _SAMPLE_ROWS) -> Rows:
        """Up to `limit` rows in random order, from all over the log."""
        if self._sample is None:
            random = np.random.default_rng(0)
            pool = next(self.pools(random))
            self._sample = pool.take(random.permutation(pool.size)[:_SAMPLE_ROWS])
        return self._sample.take(slice(limit))


def without_counters(rows: Rows, schema: Schema, chosen: np.ndarray | slice = slice(None)) -> Rows:
    """The chosen rows as they would be with the feed stopped."""
    ids, slot_weights = rows.ids.copy(), rows.slot_weights.copy()
    for field, place in zip(schema.fields, schema.places, strict=True):
        if field.counted:
            slots = slice(place.first_slot, place.first_slot + field.slots)
            ids[chosen, slots] = place.missing_row
            slot_weights[chosen, slots] = np.arange(field.slots) == 0
    return rows._replace(ids=ids, slot_weights=slot_weights)


def lack_counters(rows: Rows, schema: Schema) -> np.ndarray:
    places = [
        place for field, place in zip(schema.fields, schema.places, strict=True) if field.counted
    ]
    slots, missing_rows = (
        [each.first_slot for each in places],
        [each.missing_row for each in places],
    )
    return np.asarray((rows.ids[:, slots] == missing_rows).all(axis=1))


def before_counted(rows: Rows, schema: Schema) -> Rows:
    """With only the slots of the other fields, which come first."""
    slots = schema.first_slots[-1 - len(schema.counted_fields)]
    return rows._replace(
        ids=rows.ids[:, :slots].copy(), slot_weights=rows.slot_weights[:, :slots].copy()
    )
