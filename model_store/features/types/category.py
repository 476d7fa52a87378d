"""Text and ids: a row for each value of the vocabulary, and one for all others."""

from typing import TYPE_CHECKING, Self

import numpy as np

from model_store.common.compiled import KeyMatrix
from model_store.features.index import encode_categories
from model_store.features.types.base import Column, EncodingStep, Field, Guess, Place

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample


ROW_ID = "a different value in nearly every row"


class CategoryField(Field):
    """Its own rows are the missing row and the unseen row."""

    has_vocabulary = True

    @classmethod
    def infer(cls, sample: "Sample") -> Guess:
        return guess_category(sample, "text")

    @property
    def own_rows(self) -> int:
        return 2

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        plan = np.array(places)
        return lambda batch: encode_categories(index, batch.keys, plan, batch.ids, batch.status)


def guess_category(sample: "Sample", reason: str) -> Guess:
    if sample.distinct >= 0.99 * len(sample.which):
        return Guess(None, ROW_ID)
    return Guess(Column(type="category"), reason)
