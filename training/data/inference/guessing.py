"""A column's type, guessed from a sample of its values."""

from model_store.common.errors import UserError, quoted
from model_store.common.names import declared_type
from model_store.features.cells.values import ARRAY_MARK, OBJECT_MARK
from model_store.features.types.base import Column, Guess
from model_store.features.types.boolean import BooleanField
from model_store.features.types.category import CategoryField, guess_category
from model_store.features.types.lists import ListField
from model_store.features.types.number import NumberField
from model_store.features.types.sample import Sample
from model_store.features.types.timestamp import TimeField
from model_store.features.types.vector import VectorField
from training.readers.sparse import QUERY

# The first that recognises the column decides.
_SEQUENCES = (VectorField, ListField)
_ANY = (BooleanField, TimeField, NumberField, *_SEQUENCES)
# From twelve digits on, a spreadsheet shows a number as 4.10001E+12, and saves it so.
_ROUNDED_ID = r"^\d(\.\d{1,9}[Ee]|E)\+(1[1-9]|[2-9]\d)$"


_ODD_SHARE = 0.001  # One odd id should not stop a night's retrain.


def _as_declared(kind: str, sample: Sample) -> Guess:
    reason = f"declared as {kind}"
    if kind == "token":
        return guess_category(sample, reason)
    if kind == "float":
        return TimeField.infer(sample) or Guess(Column(type="number"), reason)
    vector = VectorField.infer(sample) if kind == "float_seq" else None
    return vector or Guess(ListField.complete(Column(type="list", delimiter=" "), sample), reason)


def guess_type(sample: Sample, is_number: bool = False) -> Guess:
    """`is_number` if the file's format says so."""
    if sample.matching(f"^{chr(OBJECT_MARK)}").any():
        return Guess(None, "lists of objects or lists, or objects whose keys vary")
    has_gaps = sample.missing_share > 0
    if sample.distinct == 0 or (sample.distinct == 1 and not has_gaps):
        return Guess(None, "constant" if sample.distinct else "empty")
    if sample.has_item_weights and sample.name == QUERY:
        return Guess(None, "a query's id")
    if kind := "float" if is_number else declared_type(sample.name):
        return _as_declared(kind, sample)
    holds_arrays = sample.matching(f"^{chr(ARRAY_MARK)}").any()
    guesses = (kind.infer(sample) for kind in (_SEQUENCES if holds_arrays else _ANY))
    return next(filter(None, guesses), None) or CategoryField.infer(sample)


def refuse_rounded_ids(sample: Sample, remedy: str) -> None:
    if sample.share(rounded := sample.matching(_ROUNDED_ID)) > _ODD_SHARE:
        raise UserError(
            f"Column {quoted(sample.name)} has ids such as "
            f"{quoted(sample.texts.filter(rounded)[0].as_py())}, which a spreadsheet has rounded, "
            f"so that different ids have become one. {remedy}."
        )
