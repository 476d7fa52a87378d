"""Lists of categories: the mean of the last items' rows, or their weighted sum."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from model_store.common.compiled import Bytes, Ints, KeyMatrix
from model_store.features.cells.items import split_weights
from model_store.features.cells.values import (
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    LEFT_OUT,
    MISSING,
    UNSEEN,
    Cells,
)
from model_store.features.index import find_rows
from model_store.features.types.base import LARGEST_SLOT_WEIGHT, Column, Guess, Place
from model_store.features.types.sequence import SequenceField

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_LONGEST_DEFAULT = 50


class ListField(SequenceField):
    """Its own rows are the missing row and the unseen row."""

    options = ("delimiter", "length", "shares", "weighted")
    has_vocabulary = True

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        if not (syntax := cls.find_syntax(sample)):
            return None
        delimiter, reason = syntax
        length = cls.default_length(sample.item_counts(delimiter))
        weighted = sample.has_item_weights
        return Guess(
            Column(type="list", delimiter=delimiter, length=length, weighted=weighted), reason
        )

    @classmethod
    def default_length(cls, item_counts: Ints) -> int:
        return min(super().default_length(item_counts), _LONGEST_DEFAULT)

    @property
    def notes(self) -> list[str]:
        kept = f"last {self.length} items"
        return [kept, f"shares {self.shares}"] if self.shares else [kept]

    @property
    def main_slot(self) -> int:
        """The latest item's."""
        return self.length - 1

    @property
    def own_rows(self) -> int:
        return 2

    @property
    def largest_total_weight(self) -> float:
        return LARGEST_SLOT_WEIGHT * self.length if self.weighted else 1

    def vocabulary_items(self, cells: Cells) -> Cells:
        items = self.split(cells).cells
        return split_weights(items)[0] if self.weighted else items

    def encode_items(
        self, cells: Cells, place: Place, index: KeyMatrix
    ) -> tuple[np.ndarray, np.ndarray, Bytes]:
        """A list counts as unseen when all of its items are."""
        items, counts = self.split(cells)
        items, given_weights = split_weights(items) if self.weighted else (items, None)
        keys, _, item_status = items.read(AS_CATEGORY)
        rows = find_rows(index, keys, place.vocabulary)
        slot_weights = (item_status == KNOWN).astype(np.float32)
        if given_weights:
            _, numbers, weight_status = given_weights.read(AS_NUMBER)
            item_status = np.maximum(item_status, weight_status)
            damped = np.arcsinh(np.nan_to_num(numbers, nan=1.0)) / np.arcsinh(1.0)
            slot_weights *= np.clip(damped, -LARGEST_SLOT_WEIGHT, LARGEST_SLOT_WEIGHT)
        else:
            slot_weights /= np.clip(counts, 1, self.length)[:, None]
        status = np.where(rows.any(axis=1), KNOWN, UNSEEN)
        status[counts == 0] = MISSING
        worst = item_status.max(axis=1)
        status = np.where(worst >= LEFT_OUT, worst, status).astype(np.uint8)
        return np.where(rows, rows, place.missing_row + 1), slot_weights, status

    def explain(self, number: float, rows: np.ndarray, slot_weights: np.ndarray) -> dict[str, Any]:
        used = rows[slot_weights != 0]
        return {"items": len(used), "unseen_items": int((used == 1).sum())}

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        return [draw_category() for _ in range(random.integers(1, 4))]

    def make_example(self, category: str) -> Any:
        return [category]

    @property
    def tensor_shape(self) -> list[int]:
        return [-1, -1]
