"""Vectors: a learned projection. Each entry has a row, which its standardised value weighs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from model_store.common.compiled import Bytes, FloatMatrix, IdMatrix, KeyMatrix
from model_store.features.cells.values import AS_NUMBER, KNOWN, MISSING, NOT_A_VECTOR, Cells
from model_store.features.types.base import LARGEST_SLOT_WEIGHT, MAX_ITEMS, Column, Guess, Place
from model_store.features.types.sequence import SequenceField

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

_MOST_MAGNITUDES = 64


class VectorField(SequenceField):
    """Its own rows are the missing row and one for each entry."""

    means: list[float] = []
    deviations: list[float] = []

    options = ("delimiter", "brackets", "length")
    is_exact = False
    tensor_datatype = "FP64"

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        """Sequences of one length that hold fractions, or that say yes or no at each place."""
        if not (syntax := sample.list_syntax):
            return None
        counts = sample.item_counts(syntax)
        length = cls.default_length(sample, counts)
        if not 1 < length <= MAX_ITEMS or np.mean(counts[counts > 0] == length) <= 0.99:
            return None
        items, counts = sample.items(syntax, length)
        numbers = items.read(AS_NUMBER).numbers[counts == length]
        finite = numbers[np.isfinite(numbers)]
        is_vector = (finite % 1 > 0).any() or (length > 2 and np.isin(finite, (0, 1)).all())
        if len(finite) > 0.99 * numbers.size and is_vector:
            return cls.guess(Column(type="vector"), sample)._replace(is_sure=True)
        return None

    @property
    def needs_fitting(self) -> bool:
        return not self.means

    def fit(self, cells: Cells, knots: int, is_event_time: bool) -> None:
        numbers = self.split(cells).cells.read(AS_NUMBER).numbers
        numbers = numbers[(np.abs(numbers) < 1e150).all(axis=1)]
        numbers = numbers if len(numbers) else np.zeros((1, self.length))
        self.means = numbers.mean(axis=0).tolist()
        self.deviations = np.where(numbers.std(axis=0) > 0, numbers.std(axis=0), 1).tolist()

    def inherit(self, parent: Self) -> None:
        if parent.length == self.length:
            self.means, self.deviations = parent.means, parent.deviations

    @property
    def own_rows(self) -> int:
        return 1 + self.length

    @property
    def largest_total_weight(self) -> float:
        return LARGEST_SLOT_WEIGHT * self.length

    def encode_items(
        self, cells: Cells, place: Place, index: KeyMatrix
    ) -> tuple[np.ndarray, np.ndarray, Bytes]:
        items, counts = self.split(cells)
        numbers = items.read(AS_NUMBER).numbers
        complete = (counts == self.length) & np.isfinite(numbers).all(axis=1)
        status = np.where(complete, KNOWN, NOT_A_VECTOR).astype(np.uint8)
        status[counts == 0] = MISSING
        with np.errstate(over="ignore"):
            standard = np.nan_to_num((numbers - self.means) / self.deviations)
        bounded = np.clip(standard, -LARGEST_SLOT_WEIGHT, LARGEST_SLOT_WEIGHT)
        rows = place.missing_row + 1 + np.arange(self.length, dtype=np.int32)
        return rows, bounded / np.sqrt(self.length), status

    def magnitudes(self, ids: IdMatrix, slot_weights: FloatMatrix) -> list[np.ndarray]:
        return list(slot_weights.T[:_MOST_MAGNITUDES])

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        return random.normal(self.means, self.deviations).tolist()

    def make_example(self, category: str) -> Any:
        return [0.0] * self.length

    @property
    def tensor_shape(self) -> list[int]:
        return [-1, self.length]
