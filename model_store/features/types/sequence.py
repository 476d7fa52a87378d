"""What lists and vectors share: a value is several items, each with a slot."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from model_store.common.compiled import Bytes, Ints, KeyMatrix
from model_store.common.errors import UserError, quoted
from model_store.features.cells.items import Items, Syntax, split_items
from model_store.features.cells.values import AS_SEQUENCE, KNOWN, MISSING, Cells
from model_store.features.types.base import Column, Encoding, EncodingStep, Field, Guess, Place

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample


class SequenceField(Field):
    length: int

    rule = AS_SEQUENCE

    @classmethod
    def default_length(cls, sample: "Sample", item_counts: Ints) -> int:
        return max(int(item_counts.max()), 1)

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        found = sample.list_syntax or Syntax(sample.likeliest_delimiter)
        syntax = Syntax(
            column.delimiter or found.delimiter,
            column.brackets or found.brackets,
            column.padding or cls.find_padding(sample, found),
        )
        length = column.length or cls.default_length(sample, sample.item_counts(syntax))
        return column.model_copy(update=syntax._asdict() | {"length": length})

    @classmethod
    def find_padding(cls, sample: "Sample", syntax: Syntax) -> str | None:
        return None

    @classmethod
    def guess(cls, column: Column, sample: "Sample") -> Guess:
        """For a column that has a syntax."""
        if sample.matching(r"^\[.* \.\.\. .*\]$").any():
            raise UserError(
                f"Column {quoted(sample.name)} has arrays that NumPy shortened with `...`, so "
                "their items are lost. Save them as lists, or leave the column out with --ignore."
            )
        column = cls.complete(column, sample)
        if column.brackets or not column.delimiter:
            return Guess(column, "arrays")
        return Guess(column, f"items parted by {column.delimiter!r}", column.delimiter not in ", ")

    @property
    def slots(self) -> int:
        return self.length

    @property
    def syntax(self) -> Syntax:
        return Syntax(self.delimiter, self.brackets, self.padding)

    def split(self, cells: Cells) -> Items:
        return split_items(cells, self.syntax, self.length)

    @abstractmethod
    def encode_items(
        self, cells: Cells, place: Place, index: KeyMatrix
    ) -> tuple[np.ndarray, np.ndarray, Bytes]:
        """The ids, slot weights and status of a column's values."""

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        def encode(batch: Encoding) -> None:
            for field, place in zip(fields, places, strict=True):
                if field.is_recalled and (batch.status[:, place.column] == MISSING).all():
                    continue
                cells = batch.cells.column(place.column)
                ids, slot_weights, found = field.encode_items(cells, place, index)
                status = batch.status[:, place.column]
                np.copyto(status, found, where=status == KNOWN)
                present = (status != MISSING)[:, None]
                slots = slice(place.first_slot, place.first_slot + field.length)
                np.copyto(batch.ids[:, slots], ids, where=present)
                np.copyto(batch.slot_weights[:, slots], slot_weights, where=present)

        return encode
