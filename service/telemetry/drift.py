"""How far the active version's traffic has moved from its training rows."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from model_store.bundle import file_names
from model_store.common.compiled import (
    Bytes,
    Doubles,
    Float,
    IdMatrix,
    Ints,
    WritableDoubles,
    kernel,
)
from model_store.features.drift import BUCKETS, MISSING_BUCKET, UNSEEN_BUCKET, stability_index
from model_store.features.types.base import Field
from model_store.registry.heartbeats import Heartbeat
from model_store.scoring.scorer import Scorer

_FEWEST_RECORDS = 30
_MOVING = 0.1
_DRIFTED = 0.25


@kernel
def _count(
    ids: IdMatrix, sizes: Ints, times: Float, slots: Ints, buckets: Bytes, counts: WritableDoubles
) -> None:
    """A field's last column sums squares. Where a request's records agree, they count as one."""
    for field in range(len(slots)):
        first = 0
        for size in sizes:
            agree = True
            for record in range(first, first + size):
                row = ids[record, slots[field]]
                counts[field, buckets[row]] += 1
                agree &= row == ids[first, slots[field]]
            counts[field, BUCKETS] += size * size * times if agree else size
            first += size


class DriftCounts:
    """One worker's, of every record that it serves."""

    def __init__(self, scorer: Scorer) -> None:
        schema = scorer.bundle.schema
        self._slots = np.asarray(schema.main_slots, np.int64)
        self._buckets = scorer.mapped(file_names.DRIFT_BUCKETS)
        self._counts = np.zeros((len(schema.fields), BUCKETS + 1))

    def add(self, ids: IdMatrix, sizes: Ints, times: float) -> None:
        """`sizes` part the records by request. Each request is `times` as large as its part."""
        _count(ids, sizes, times, self._slots, self._buckets, self._counts)

    def fade(self, factor: float) -> None:
        self._counts[:, :BUCKETS] *= factor
        self._counts[:, BUCKETS] *= factor**2

    def report(self) -> tuple[str, list[float]]:
        """For the heartbeat."""
        counts = self._counts.copy()
        return counts[:, :BUCKETS].astype("<f4").tobytes().hex(), counts[:, BUCKETS].tolist()


class FieldDrift(BaseModel):
    name: str
    state: Literal["too_few", "stable", "moving", "drifted", "building_up"]
    psi: float
    reason: str | None = None
    # Each bucket's share
    expected: list[float]
    seen: list[float]


class Drift(BaseModel):
    version: str
    sampled_records: int
    fields: list[FieldDrift] = []


def _reason(field: Field, expected: Doubles, seen: Doubles) -> str:
    """From each bucket's share."""
    moved = np.abs(seen - expected).sum() / 2
    named = (
        {MISSING_BUCKET: "missing", UNSEEN_BUCKET: "unseen"}
        if field.has_vocabulary
        else {MISSING_BUCKET: "missing"}
    )
    bucket = max(named, key=lambda at: abs(seen[at] - expected[at]))
    if abs(seen[bucket] - expected[bucket]) > moved / 2:
        return (
            f"{seen[bucket]:.0%} of its values are {named[bucket]}, against "
            f"{expected[bucket]:.0%} in training"
        )
    if field.ordered_rows and not field.moves_with_time:
        lag = np.cumsum(expected[1:] / expected[1:].sum() - seen[1:] / max(seen[1:].sum(), 1e-9))
        if abs(lag.sum()) > 0.5 * np.abs(lag).sum():
            return f"its values are {'larger' if lag.sum() > 0 else 'smaller'} than in training"
    return "its values come in another mix than in training"


def _field_drift(field: Field, expected: Doubles, seen: Doubles, squares: float) -> FieldDrift:
    independent = seen.sum() ** 2 / squares
    shares = expected / expected.sum(), seen / seen.sum()
    psi, margin = stability_index(expected, shares[1] * independent)
    drift = FieldDrift(
        name=field.name,
        state="stable",
        psi=psi,
        expected=shares[0].tolist(),
        seen=shares[1].tolist(),
    )
    if independent < _FEWEST_RECORDS or (margin > _MOVING and psi - margin < _DRIFTED):
        drift.state = "too_few"
    elif psi > _MOVING:
        drift.state = "drifted" if psi > _DRIFTED else "moving"
        drift.reason = _reason(field, *shares)
        # Counts and ages grow for weeks past what a short log reaches, whatever the traffic does.
        if field.counted and not field.counted.statistic.startswith("rate"):
            drift.state = "building_up"
    return drift


def measure_drift(active: Scorer, workers: list[Heartbeat]) -> Drift:
    """The recent traffic of all replicas, against the training rows."""
    expected = active.mapped(file_names.DRIFT_COUNTS)
    seen = np.zeros_like(expected)
    squares = np.zeros(len(seen))
    for worker in workers:
        statistics = worker.statistics
        if (
            worker.serving.active == active.version
            and statistics.drift
            and statistics.drift_squares
        ):
            seen += np.frombuffer(bytes.fromhex(statistics.drift), "<f4").reshape(seen.shape)
            squares += statistics.drift_squares
    drift = Drift(version=active.version, sampled_records=round(seen[0].sum()))
    if drift.sampled_records >= _FEWEST_RECORDS:
        drift.fields = [
            _field_drift(field, expected[at], seen[at], squares[at])
            for at, field in enumerate(active.bundle.schema.fields)
            if field.serving_value is None
        ]
    return drift
