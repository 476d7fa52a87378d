"""Finding columns that give the label away."""

import numpy as np

from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.schema import Schema
from training.common.metrics import auc
from training.data.rows import Rows

_SUSPICIOUS_AUC = 0.97
_FEWEST_CLICKS = 12


def _auc_alone(rows: Rows, slot: int, ordered: bool) -> float:
    """The AUC of one field's click rates, learned on half the rows and tried on the rest."""
    ids, weights = rows.ids[:, slot], rows.slot_weights[:, slot]
    values = np.unique(ids * 2 + (weights == 1), return_inverse=True)[1]
    learning, trying = rows.outcomes.take(slice(0, None, 2)), rows.outcomes.take(slice(1, None, 2))
    size = values.max() + 1
    clicks = np.bincount(values[::2], learning.labels, size) + learning.labels.mean()
    rates = clicks / (np.bincount(values[::2], minlength=size) + 1)
    is_enough = min(trying.class_rows) >= _FEWEST_CLICKS // 2
    found = (is_enough and auc(rates[values[1::2]], trying)) or 0.5
    if ordered:
        by_order = auc(ids + 1.0 - weights, rows.outcomes) or 0.5
        return max(found, by_order, 1 - by_order)
    return found


def _giving_the_label_away(schema: Schema, rows: Rows) -> dict[str, str]:
    if min(rows.labels.sum(), (1 - rows.labels).sum()) < _FEWEST_CLICKS:
        return {}
    aucs = {
        field.name: _auc_alone(rows, slot, bool(field.ordered_rows))
        for field, slot in zip(schema.fields, schema.main_slots, strict=True)
    }
    return {name: f"AUC {each:.3f} alone" for name, each in aucs.items() if each >= _SUSPICIOUS_AUC}


def refuse_leaks(schema: Schema, rows: Rows, kept: list[str], outcomes: dict[str, str]) -> None:
    """`outcomes` are the fields that are suspected already, and why."""
    allowed = set(map(fold_name, kept))
    found = _giving_the_label_away(schema, rows) | outcomes
    if leaks := {name: why for name, why in found.items() if fold_name(name) not in allowed}:
        names = ", ".join(f"{quoted(name)} ({why})" for name, why in leaks.items())
        ignore = " ".join(f"--ignore {quoted(name)}" for name in leaks)
        raise UserError(
            f"The label is all but determined by {names}. A column that is known only after the "
            f"click is an outcome, and no request can supply it. Leave it out with {ignore}; use "
            "it all the same with --keep, if it is known beforehand; or predict it with --also."
        )
