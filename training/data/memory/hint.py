"""Whether a model that was trained without counters would gain from them."""

import math

import numpy as np

from model_store.common.compiled import DoubleMatrix, Doubles, Keys
from model_store.common.errors import quoted
from model_store.common.hashing import scramble
from model_store.entities.counters.events import NO_COLUMN, Events, counter_keys, event_stamps
from model_store.entities.counters.feed import key_fields
from model_store.entities.counters.fold import SPANS
from model_store.entities.counters.runs import run_of
from model_store.entities.counters.values import totals_of
from model_store.entities.storage.ordered import triples_of
from model_store.features.cells.from_arrow import cells_of
from model_store.features.counted import HALF_LIVES
from model_store.features.schema import Schema
from model_store.scoring.scorer import sigmoid
from training.common.metrics import logit
from training.common.outcomes import Outcomes
from training.data.log import Log

_FIELDS = 3
_FEWEST_VALUES = 20
_PRIOR_CLICKS = 3.0
_SPAN = list(HALF_LIVES).index("1d")
# Of the log loss, and in standard errors
_WORTH_SAYING, _SURE = 0.005, 2


def _corrections(keys: Keys, seconds: Doubles, amounts: DoubleMatrix, delay: float) -> Doubles:
    """In logits: how each value's earlier clicks compare with those that the model expected."""
    pairs = counter_keys(keys[:, None].copy(), np.array([[1, 0, NO_COLUMN]]))
    stamps = event_stamps(seconds)
    run = run_of(
        Events(scramble(2 * np.arange(len(keys), dtype=np.uint64)), stamps, stamps, amounts, pairs)
    )
    totals = totals_of(
        [run], triples_of(pairs[0, :, 0], 0, stamps - np.uint64(math.ceil(delay) + 1))
    )
    return np.log((totals[:, SPANS + _SPAN] + _PRIOR_CLICKS) / (totals[:, _SPAN] + _PRIOR_CLICKS))


def hint_at_counters(
    log: Log,
    schema: Schema,
    rows: np.ndarray,
    seconds: Doubles,
    logits: Doubles,
    outcomes: Outcomes,
    delay: float,
) -> str | None:
    """`rows` is a mask of the validation rows, of which the other arrays are."""
    fields = [each for each in key_fields(schema) if not each.table]
    columns = log.take(rows, [each.name for each in fields]) if fields else {}
    keys = {each.name: each.read(cells_of([columns[each.name]])).keys[:, 0] for each in fields}
    sizes = {name: len(np.unique(own)) for name, own in keys.items()}
    names = [
        name
        for name in sorted(sizes, key=lambda name: -sizes[name])
        if sizes[name] >= _FEWEST_VALUES
    ]
    labels, weights = outcomes.labels, outcomes.weights / outcomes.weights.mean()
    logits = (
        logits
        + logit(outcomes.click_rate)
        - logit(float(np.average(sigmoid(logits), weights=weights)))
    )
    amounts = np.stack([weights * sigmoid(logits), weights * labels], axis=1)

    def losses(own: Doubles) -> Doubles:
        return np.asarray(weights * (np.logaddexp(0, own) - labels * own))

    before = losses(logits)
    best, best_gain = "", 0.0
    for name in names[:_FIELDS]:
        gains = before - losses(logits + _corrections(keys[name], seconds, amounts, delay))
        if gains.sum() > max(best_gain, _SURE * gains.std() * len(gains) ** 0.5):
            best, best_gain = name, gains.sum()
    if best_gain < _WORTH_SAYING * before.sum():
        return None
    return (
        f"Recent clicks by {quoted(best)} alone would lower the validation log loss by "
        f"{best_gain / before.sum():.1%}. If the service can be fed events, train with --live."
    )
