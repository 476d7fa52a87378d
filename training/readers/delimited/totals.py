"""The rows in which an ad platform's report adds up its other rows."""

import numpy as np

from model_store.features.cells.values import AS_NUMBER
from training.readers.batch import Batch, matching
from training.readers.reading import Reading
from training.readers.source import MAX_LINE_BYTES

# Not a campaign that is named "Total Gym".
_TOTAL = r"(?i)^\s*(grand |sub)?(totals?|totale|totaal|gesamt|summe|итого|合計|总计)\s*($|:|[-—] )"
_PERHAPS_TOTAL = r"(?i)^\s*(total|all|sum|results)\b"
_NAMELESS = r"^\s*-*\s*$"
_ROUNDING = 0.98
_NEAR_AN_END = 5


class Totals:
    """For one file."""

    def __init__(self, reading: Reading, impressions: str) -> None:
        self._reading = reading
        self._impressions = impressions
        self._sum = 0.0  # Of the named rows so far

    def without_them(self, batch: Batch) -> Batch:
        if not len(batch):
            return batch
        columns = [batch.column(name) for name in batch.table.column_names]
        is_empty = [matching(column, _NAMELESS) for column in columns]
        # A total says so in its first cell that has anything.
        firsts = np.argmin(is_empty, axis=0)
        is_total = np.zeros(len(batch), bool)
        for position in np.unique(firsts):
            is_total |= (firsts == position) & matching(columns[position], _TOTAL)
        numbers = np.nan_to_num(batch.cells([self._impressions]).read(AS_NUMBER).numbers[:, 0])
        is_nameless = (is_empty[0] | matching(columns[0], _PERHAPS_TOTAL)) & ~is_total
        # Of such rows only the largest can be the sum of all the others.
        is_nameless[_NEAR_AN_END:-_NEAR_AN_END] = False
        is_nameless &= numbers == numbers[~is_total].max(initial=0)
        is_named = ~is_nameless & ~is_total
        self._sum += numbers[is_named].sum()
        if self._sum > numbers[is_named].max(initial=0):
            # The rest of a long file is yet to be added up.
            most = np.inf if batch.table.nbytes > MAX_LINE_BYTES / 2 else self._sum / _ROUNDING
            is_total |= is_nameless & (numbers >= _ROUNDING * self._sum) & (numbers <= most)
        self._reading.count("Rows skipped as totals", is_total.sum())
        return batch.without(is_total)
