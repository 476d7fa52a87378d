"""What lists and vectors share: a value is several items, each with a slot."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from model_store.common.compiled import Bytes, Ints, KeyMatrix
from model_store.features.cells.items import Items, split_items
from model_store.features.cells.values import AS_SEQUENCE, KNOWN, MISSING, Cells
from model_store.features.types.base import Column, Encoding, EncodingStep, Field, Place

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample


class SequenceField(Field):
    length: int

    rule = AS_SEQUENCE

    @staticmethod
    def find_syntax(sample: "Sample") -> tuple[str | None, str] | None:
        """For a column of sequences, their delimiter (None for arrays) and the reason."""
        if sample.holds_arrays:
            return None, "arrays"
        if sample.delimiter:
            return sample.delimiter, f"items parted by {sample.delimiter!r}"
        return None

    @classmethod
    def default_length(cls, item_counts: Ints) -> int:
        return max(int(item_counts.max()), 1)

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        delimiter = column.delimiter or sample.delimiter
        length = column.length or cls.default_length(sample.item_counts(delimiter))
        return column.model_copy(update={"delimiter": delimiter, "length": length})

    @property
    def slots(self) -> int:
        return self.length

    def split(self, cells: Cells) -> Items:
        return split_items(cells, self.delimiter, self.length)

    @abstractmethod
    def encode_items(
        self, cells: Cells, place: Place, index: KeyMatrix
    ) -> tuple[np.ndarray, np.ndarray, Bytes]:
        """The ids, slot weights and status of a column's values."""

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        def encode(batch: Encoding) -> None:
            for field, place in zip(fields, places, strict=True):
                cells = batch.cells.column(place.column)
                ids, slot_weights, found = field.encode_items(cells, place, index)
                status = batch.status[:, place.column]
                np.copyto(status, found, where=status == KNOWN)
                present = (status != MISSING)[:, None]
                slots = slice(place.first_slot, place.first_slot + field.length)
                np.copyto(batch.ids[:, slots], ids, where=present)
                np.copyto(batch.slot_weights[:, slots], slot_weights, where=present)

        return encode
