"""Categories without a vocabulary: each value falls into one of a fixed number of buckets."""

from typing import TYPE_CHECKING, Any, Self

import numpy as np

from model_store.common.compiled import ByteMatrix, IntMatrix, KeyMatrix, Keys, WritableIds, kernel
from model_store.features.cells.values import KNOWN
from model_store.features.types.base import Column, EncodingStep, Field, Place

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_DEFAULT_BUCKETS = 1 << 18


@kernel
def _encode(
    keys: KeyMatrix, status: ByteMatrix, places: IntMatrix, buckets: Keys, ids: WritableIds
) -> None:
    for field, (column, slot, missing_row, _) in enumerate(places):
        for record in range(len(keys)):
            if status[record, column] == KNOWN:
                bucket = np.int64(keys[record, column] % buckets[field])
                ids[record, slot] = missing_row + 1 + bucket


class HashedField(Field):
    """Its own rows are the missing row and the buckets. It is never inferred."""

    buckets: int

    options = ("buckets",)

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        return column.model_copy(update={"buckets": column.buckets or _DEFAULT_BUCKETS})

    @property
    def own_rows(self) -> int:
        return 1 + self.buckets

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        plan = np.array(places)
        buckets = np.array([field.buckets for field in fields], np.uint64)
        return lambda batch: _encode(batch.keys, batch.status, plan, buckets, batch.ids)

    def explain(self, number: float, rows: np.ndarray, slot_weights: np.ndarray) -> dict[str, Any]:
        return {"bucket": int(rows[0]) - 1}
