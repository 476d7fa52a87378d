"""A column's type, guessed from a sample of its values."""

from model_store.features.cells.values import OBJECT_MARK
from model_store.features.types.base import Guess
from model_store.features.types.boolean import BooleanField
from model_store.features.types.category import CategoryField
from model_store.features.types.lists import ListField
from model_store.features.types.number import NumberField
from model_store.features.types.sample import Sample
from model_store.features.types.timestamp import TimeField
from model_store.features.types.vector import VectorField

# The first that recognises the column decides.
_SEQUENCES = (VectorField, ListField)
_ANY = (BooleanField, TimeField, NumberField, *_SEQUENCES)


def guess_type(sample: Sample) -> Guess:
    has_gaps = sample.missing_share > 0
    if sample.distinct == 0 or (sample.distinct == 1 and not has_gaps):
        return Guess(None, "constant" if sample.distinct else "empty")
    if sample.matching(f"^{chr(OBJECT_MARK)}").any():
        return Guess(None, "holds objects or nested lists")
    for field_type in _SEQUENCES if sample.holds_arrays else _ANY:
        if guess := field_type.infer(sample):
            return guess
    return CategoryField.infer(sample)
