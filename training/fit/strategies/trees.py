"""Boosted trees as a teacher: on few rows they find thresholds in numbers that networks blur."""

import numpy as np

from model_store.common.compiled import Doubles
from model_store.features.drift import telling_slots
from training.data.rows import Rows
from training.fit.loop import Fitter

_MAX_CATEGORIES = 64


def _by_outcome(inputs: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A row whose label is a share becomes a clicked and an unclicked one."""
    weights = np.concatenate([rows.labels, 1 - rows.labels]) * np.tile(rows.row_weights, 2)
    kept = np.flatnonzero(weights)
    return inputs[kept % rows.size], kept < rows.size, weights[kept] / weights[kept].mean()


class Trees:
    def __init__(self, fitter: Fitter) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier  # Large logs never need it.

        schema, train = fitter.layout.schema, fitter.train.sample()
        self._schema, self._slots = schema, telling_slots(schema)
        # Each field's commonest rows get a code; the others share one.
        self._codes = {}
        for field, slot in zip(schema.fields, self._slots, strict=True):
            if field.has_vocabulary or field.buckets:
                rows, counts = np.unique(train.ids[:, slot], return_counts=True)
                self._codes[slot] = np.sort(
                    rows[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]]
                )
        inputs, is_category = self._inputs(train)
        self._model = HistGradientBoostingClassifier(
            learning_rate=0.06,
            max_iter=300,
            max_leaf_nodes=15,
            min_samples_leaf=30,
            l2_regularization=1.0,
            max_features=0.5,
            categorical_features=is_category,
            early_stopping=True,
            n_iter_no_change=20,
            random_state=fitter.seed,
        )
        held = _by_outcome(self._inputs(fitter.valid)[0], fitter.valid)
        self._model.fit(
            *_by_outcome(inputs, train), X_val=held[0], y_val=held[1], sample_weight_val=held[2]
        )

    def _inputs(self, rows: Rows) -> tuple[np.ndarray, list[bool]]:
        columns: list[tuple[np.ndarray, bool]] = []
        for field, slot in zip(self._schema.fields, self._slots, strict=True):
            ids = rows.ids[:, slot]
            if slot in self._codes:
                places = np.searchsorted(self._codes[slot], ids) % len(self._codes[slot])
                columns.append(
                    (np.where(self._codes[slot][places] == ids, places, _MAX_CATEGORIES), True)
                )
            elif field.type == "vector":
                columns += [
                    (weights, False)
                    for weights in rows.weights[:, slot : slot + field.slots].T[:64]
                ]
            else:
                # A knot's row plus the next one's share rises with the number.
                columns.append((ids + 1.0 - rows.weights[:, slot], False))
                columns += [
                    (rows.ids[:, each], False) for each in range(slot + 2, slot + field.slots)
                ]
        return np.column_stack([values for values, _ in columns]), [kind for _, kind in columns]

    def logits(self, rows: Rows) -> Doubles:
        return np.asarray(self._model.decision_function(self._inputs(rows)[0]))
