"""Boosted trees as a teacher: on few rows they find thresholds in numbers that networks blur."""

import numpy as np

from model_store.common.compiled import Doubles
from training.data.rows import Rows, join_rows, magnitudes_of
from training.fit.loop import Fitter

_MAX_CATEGORIES = 64
_MOST_ROWS = 400_000


def _by_outcome(inputs: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A row whose label is a share becomes a clicked and an unclicked one."""
    weights = np.concatenate([rows.labels, 1 - rows.labels]) * np.tile(rows.sample_weights, 2)
    kept = np.flatnonzero(weights)
    return inputs[kept % rows.size], kept < rows.size, weights[kept] / weights[kept].mean()


def _commonest(ids: np.ndarray) -> np.ndarray:
    rows, counts = np.unique(ids, return_counts=True)
    return np.sort(rows[np.argsort(-counts, kind="stable")[:_MAX_CATEGORIES]])


class Trees:
    def __init__(self, fitter: Fitter) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier  # Large logs never need it.

        self._schema = fitter.layout.schema
        train = join_rows(fitter.train)
        train = train.take(slice(None, None, train.size // _MOST_ROWS + 1))
        # Of a field with no order, the commonest rows get a code each and the others share one.
        self._codes = {
            slot: _commonest(train.ids[:, slot])
            for slot, magnitudes in zip(
                self._schema.main_slots, magnitudes_of(train, self._schema), strict=True
            )
            if not magnitudes
        }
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
        """The trees' columns, and which of them are categories."""
        columns: list[tuple[np.ndarray, bool]] = []
        for slot, magnitudes in zip(
            self._schema.main_slots, magnitudes_of(rows, self._schema), strict=True
        ):
            columns += [(values, False) for values in magnitudes]
            if slot in self._codes:
                coded = self._codes[slot]
                ids = rows.ids[:, slot]
                places = np.searchsorted(coded, ids) % len(coded)
                columns.append((np.where(coded[places] == ids, places, _MAX_CATEGORIES), True))
        return np.column_stack([values for values, _ in columns]), [kind for _, kind in columns]

    def logits(self, rows: Rows) -> Doubles:
        return np.asarray(self._model.decision_function(self._inputs(rows)[0]))
