"""Lists of categories: the mean of the last items' rows, or their weighted sum."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from model_store.common.compiled import Bytes, Ints, KeyMatrix
from model_store.features.cells.from_json import keys_of_markers
from model_store.features.cells.items import Syntax, split_items, split_weights
from model_store.features.cells.values import (
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    LEFT_OUT,
    MISSING,
    UNSEEN,
    Cells,
)
from model_store.features.cells.written_keys import read_keys
from model_store.features.index import find_rows
from model_store.features.types.base import LARGEST_SLOT_WEIGHT, MAX_ITEMS, Column, Guess, Place
from model_store.features.types.sequence import SequenceField

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_LONGEST_DEFAULT = 50
_PADDINGS = ("0", "-1", "<pad>", "<PAD>", "[PAD]", "PAD")


class ListField(SequenceField):
    """Its own rows are the missing row and the unseen row."""

    options = ("delimiter", "brackets", "length", "shares", "weighted", "padding")
    has_vocabulary = True

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        if not sample.list_syntax:
            return None
        return cls.guess(Column(type="list", weighted=sample.has_item_weights), sample)

    @classmethod
    def find_padding(cls, sample: "Sample", syntax: Syntax) -> str | None:
        """In lists of one length, an item that comes in a run at one end and nowhere else."""
        counts = sample.item_counts(syntax)
        length = int(counts.max())
        if not 2 < length <= MAX_ITEMS or np.mean(counts[counts > 0] == length) < 0.99:
            return None
        keys = sample.items(syntax, length).cells.read(AS_CATEGORY).keys
        for padding in _PADDINGS:
            is_padding = keys == keys_of_markers((padding,))[0]
            steps = np.diff(is_padding.astype(np.int8), axis=1)
            is_at_one_end = max((steps >= 0).all(axis=1).mean(), (steps <= 0).all(axis=1).mean())
            if is_at_one_end > 0.95 and (is_padding.sum(axis=1) > 1).mean() > 0.02:
                return padding
        return None

    @staticmethod
    def length_for(longest: int, is_weighted: bool) -> int:
        """A history's latest items stand for it. Weighted features have no order, so all count."""
        return min(longest, MAX_ITEMS if is_weighted else _LONGEST_DEFAULT)

    @classmethod
    def default_length(cls, sample: "Sample", item_counts: Ints) -> int:
        return cls.length_for(super().default_length(sample, item_counts), sample.has_item_weights)

    @property
    def notes(self) -> list[str]:
        notes = [f"last {self.length} items"]
        if self.padding:
            notes.append(f"padded with {self.padding}")
        if self.shares:
            notes.append(f"shares {self.shares}")
        return notes

    def item_counts(self, cells: Cells) -> Ints:
        return split_items(cells, self.syntax, 1).counts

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
        items = self.split(cells).cells
        items, given_weights = split_weights(items) if self.weighted else (items, None)
        keys, _, item_status = items.read(AS_CATEGORY, self.gap_keys)
        if self.counted:
            read_keys(*items, keys)
        rows = find_rows(index, keys, place.vocabulary)
        slot_weights = (item_status == KNOWN).astype(np.float32)
        counts = (item_status != MISSING).sum(axis=1)
        if given_weights:
            _, numbers, weight_status = given_weights.read(AS_NUMBER)
            item_status = np.maximum(item_status, weight_status)
            damped = np.arcsinh(np.nan_to_num(numbers, nan=1.0)) / np.arcsinh(1.0)
            slot_weights *= np.clip(damped, -LARGEST_SLOT_WEIGHT, LARGEST_SLOT_WEIGHT)
        else:
            slot_weights /= np.maximum(counts, 1)[:, None]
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
