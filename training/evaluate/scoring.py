"""A version's scores of some of a log's rows."""

import numpy as np

from model_store.common.compiled import DoubleMatrix, Doubles
from model_store.scoring.scorer import Scorer
from training.data.encoding import encode_with_gaps
from training.data.log import Log
from training.readers.batch import Batch

_MAX_ROWS = 500_000


def some_of(log: Log, rows: np.ndarray, limit: int = _MAX_ROWS) -> np.ndarray:
    """A mask over the whole log, from one over its own rows, which precede any replayed ones."""
    return log.pick(limit, np.pad(rows, (0, log.rows - len(rows))))


def score_all(scorer: Scorer, log: Log, chosen: np.ndarray) -> DoubleMatrix:
    """(outcomes, chosen rows), with the click's first."""

    def score(batch: Batch, span: slice) -> DoubleMatrix:
        rows = np.flatnonzero(chosen[span])
        if not len(rows):
            return np.empty((1 + len(scorer.bundle.schema.outcomes), 0))
        return scorer.score_all(encode_with_gaps(scorer.encoder, batch.take(rows)))

    return np.hstack(list(log.map(score)))


def score_rows(scorer: Scorer, log: Log, chosen: np.ndarray) -> Doubles:
    return np.asarray(score_all(scorer, log, chosen)[0])
