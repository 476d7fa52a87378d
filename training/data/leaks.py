"""Finding columns that give the label away."""

import numpy as np

from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.schema import Schema
from training.common.metrics import auc
from training.data.rows import Rows

_SUSPICIOUS_AUC = 0.97
_FEWEST_CLICKS = 10


def _auc_alone(rows: Rows, slot: int, ordered: bool) -> float:
    """The AUC of one field's click rates, learned on half the rows and tried on the rest."""
    ids, weights = rows.ids[:, slot], rows.slot_weights[:, slot]
    values = np.unique(ids * 2 + (weights == 1), return_inverse=True)[1]
    learning, trying = rows.outcomes.take(slice(0, None, 2)), rows.outcomes.take(slice(1, None, 2))
    size = values.max() + 1
    clicks = np.bincount(values[::2], learning.labels, size) + learning.labels.mean()
    rates = clicks / (np.bincount(values[::2], minlength=size) + 1)
    found = auc(rates[values[1::2]], trying) or 0.5
    if ordered:
        by_order = auc(ids[1::2] + 1.0 - weights[1::2], trying) or 0.5
        return max(found, by_order, 1 - by_order)
    return found


def refuse_leaks(schema: Schema, rows: Rows, kept: list[str]) -> None:
    if min(rows.labels.sum(), (1 - rows.labels).sum()) < 2 * _FEWEST_CLICKS:
        return
    leaks = {}
    for field, slot in zip(schema.fields, schema.main_slots, strict=True):
        if fold_name(field.name) in map(fold_name, kept):
            continue
        if (found := _auc_alone(rows, slot, bool(field.ordered_rows))) >= _SUSPICIOUS_AUC:
            leaks[quoted(field.name)] = found
    if leaks:
        names = ", ".join(f"{name} (AUC {found:.3f} alone)" for name, found in leaks.items())
        first_name = next(iter(leaks))
        raise UserError(
            f"The label is all but determined by {names}. A column that is filled in after the "
            f"click leaks it. Train with --ignore {first_name}, or with --keep {first_name} if it "
            "is known when scoring."
        )
