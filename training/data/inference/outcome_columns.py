"""Columns that are known only after the click, found by how they depend on it."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from model_store.common.compiled import Doubles, Keys
from model_store.common.names import name_words
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.values import AS_CATEGORY, AS_NUMBER, AS_SEQUENCE, LEFT_OUT, MISSING
from model_store.features.schema import Schema
from model_store.features.types.base import Field
from training.common.outcomes import Outcomes
from training.data.log import Log
from training.readers.batch import Batch, matching
from training.readers.reading import Reading
from training.readers.shown_lists import ITEM_NAMES

_SAMPLE_ROWS = 20_000
_CHANCE = 1e-5
# How many times the odds of a click rise where such a column departs from its resting value
_ODDS_FACTOR = 20
_SURE_SHARE, _SHARE_IF_NAMED = 0.95, 0.7
_RESTING_SHARE = 0.97
_FEW_VALUES = 10
_FEWEST_REPORT_ROWS = 20
_EMPTY_LIST = r"^(\x1e|\[\]|\{\})$"
_OUTCOME_WORDS = {
    *("conversion", "conversions", "conv", "converted", "purchase", "purchased", "order", "sale"),
    *("revenue", "install", "installed", "dwell", "like", "liked", "ctr", "cvr", "cpc", "cpa"),
    *("roas", "cost", "spend", "spent", "interactions"),
}
_STATE_WORDS = {"status", "state", "outcome", "result", "action", "event", "exit", "stage"}
_MEASURE_WORDS = {
    *("avg", "average", "total", "all", "per", "click", "link", "value", "rate", "amount"),
    *("metrics", "micros", "usd", "eur", "gbp"),
}
_BEFOREHAND_WORDS = {
    *("hist", "historical", "history", "past", "prev", "previous", "prior", "last", "lag", "d"),
    *("max", "bid", "target", "expected", "exp", "predicted", "pred", "budget", "strategy"),
}


def _is_named_as_outcome(name: str) -> bool:
    words = set(name_words(name))
    return bool(words & _OUTCOME_WORDS) and not words & _BEFOREHAND_WORDS


def _value_keys(field: Field, column: pa.Array) -> Keys:
    """One key for each value. Every kind of gap has the key 0, and so has the number 0."""
    cells = cells_of([column])
    _, numbers, status = cells.read(AS_NUMBER, field.gap_keys)
    is_resting = (status == MISSING) | (status == LEFT_OUT) | (numbers == 0)
    if field.rule == AS_SEQUENCE:
        is_resting |= matching(column, _EMPTY_LIST)[:, None]
    keys = np.maximum(cells.read(AS_CATEGORY).keys, 1)
    return np.asarray(np.where(is_resting, 0, keys)[:, 0])


def _resting_values(keys: Keys) -> Keys | None:
    """Those of the unclicked rows, if there is all but one, or only a few."""
    values, counts = np.unique(keys, return_counts=True)
    if counts.max() >= _RESTING_SHARE * counts.sum():
        return np.asarray(values[[counts.argmax()]])
    return values if len(values) <= _FEW_VALUES and counts.min() >= _FEW_VALUES else None


def _follows_clicks(field: Field, departs: np.ndarray, clicked: np.ndarray) -> str | None:
    """Whether it departs from its resting values only in clicked rows."""
    rows, hits = int(departs.sum()), int(clicked[departs].sum())
    rate, is_named = clicked.mean(), _is_named_as_outcome(field.name)
    if not rows or hits / rows < max(_SHARE_IF_NAMED if is_named else _SURE_SHARE, rate):
        return None
    elsewhere = clicked[~departs].mean() if rows < len(clicked) else rate
    odds_factor = hits * (1 - elsewhere) / max((rows - hits) * elsewhere, 1e-12)
    # Chernoff's bound on the chance that as many of these rows are clicked by luck
    shares = ((hits / rows, rate), (1 - hits / rows, 1 - rate))
    log_chance = -rows * sum(own * math.log(own / usual) for own, usual in shares if own)
    if (is_named or odds_factor >= _ODDS_FACTOR) and log_chance < math.log(_CHANCE):
        return f"set in {rows:,} rows, of which {hits:,} have a click"
    return None


def _set_only_when_clicked(
    log: Log, fields: list[Field], rows: np.ndarray, clicked: np.ndarray
) -> Iterator[tuple[str, str | None]]:
    """Among `rows`. A sample finds the likely fields, and the whole log decides."""
    if not fields or clicked[rows].all() or not clicked[rows].any():
        return
    unclicked = log.take(log.pick(_SAMPLE_ROWS, rows & ~clicked), [each.name for each in fields])
    for field in fields:
        if (resting := _resting_values(_value_keys(field, unclicked[field.name]))) is not None:
            keys = np.concatenate(list(log.map(partial(_keys_of, field))))[rows]
            departs = ~np.isin(keys, resting)
            # One of a feature's few values may just always be clicked.
            is_told = (_STATE_WORDS | _OUTCOME_WORDS).intersection(name_words(field.name))
            if len(resting) == 1 or is_told or len(np.unique(keys[departs])) > 2 * len(resting):
                yield field.name, _follows_clicks(field, departs, clicked[rows])


def _keys_of(field: Field, batch: Batch, _rows: slice) -> Keys:
    return _value_keys(field, batch.column(field.name))


def _rank_correlation(first: Doubles, second: Doubles) -> float:
    ranks = [np.searchsorted(np.sort(each), each) for each in (first, second)]
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1]) if all(map(np.ptp, ranks)) else 0.0


def _follows_counts(field: Field, column: pa.Array, outcomes: Outcomes) -> str | None:
    """In a report, a column that is worked out from the clicks, or grows with them."""
    words = set(name_words(field.name))
    is_a_result = words & _OUTCOME_WORDS and words <= _OUTCOME_WORDS | _MEASURE_WORDS
    if field.type == "number" and is_a_result:
        return "named as a result, beside counts of clicks"
    numbers = cells_of([column]).read(AS_NUMBER, field.gap_keys).numbers[:, 0]
    known = np.isfinite(numbers) & (outcomes.weights > 0)
    if known.sum() < _FEWEST_REPORT_ROWS:
        return None
    numbers, rates, impressions = numbers[known], outcomes.labels[known], outcomes.weights[known]
    with_rate = _rank_correlation(numbers, rates)
    if with_rate > 0.99:
        return "it is the click rate"
    with_clicks = _rank_correlation(numbers, rates * impressions)
    with_impressions = _rank_correlation(numbers, impressions)
    grows = with_clicks > max(0.8, with_rate, with_impressions) and with_impressions > 0.2
    if grows and _rank_correlation(numbers / impressions, rates) > 0.6:
        return "it grows with the clicks"
    return None


def find_outcome_columns(
    log: Log, schema: Schema, outcomes: Outcomes, reading: Reading
) -> dict[str, str]:
    """Each such field, and the evidence. Those that a version already has are trusted."""
    trusted = {field.name for field in reading.schema.fields} if reading.schema else set()
    fields = [field for field in schema.fields if field.name not in trusted]
    if not fields or not outcomes.has_both_classes:
        return {}
    found = list(_set_only_when_clicked(log, fields, np.ones(log.rows, bool), outcomes.labels > 0))
    if sum(reading.request_sizes) == log.rows:  # A request's outcome is copied to all of its items.
        sizes = np.array(reading.request_sizes)
        firsts = np.cumsum(sizes) - sizes
        clicked = np.repeat(np.maximum.reduceat(outcomes.labels, firsts) > 0, sizes)
        shared = [field for field in fields if field.name not in ITEM_NAMES]
        found += _set_only_when_clicked(log, shared, np.isin(np.arange(log.rows), firsts), clicked)
    if schema.impressions:
        chosen = log.pick(_SAMPLE_ROWS)
        columns, sampled = log.take(chosen, [each.name for each in fields]), outcomes.take(chosen)
        found += [
            (each.name, _follows_counts(each, columns[each.name], sampled)) for each in fields
        ]
    return {name: why for name, why in found if why}
