"""How far the active version's traffic has moved from its training rows."""

import numpy as np
from pydantic import BaseModel

from model_store.bundle import file_names
from model_store.common.compiled import IdMatrix
from model_store.features.drift import BUCKETS, count_buckets, stability_index
from model_store.registry.heartbeats import Heartbeat
from model_store.scoring.scorer import Scorer

# Drift is measured on every seventh record.
_STRIDE = 7
_WAITING_RECORDS = 256
_FEWEST_RECORDS = 30


class DriftSampler:
    """One worker's counts. Sampled records wait in a buffer, to be counted many at a time."""

    def __init__(self, scorer: Scorer) -> None:
        schema = scorer.bundle.schema
        self._slots = schema.main_slots
        self._buckets = scorer.mapped(file_names.DRIFT_BUCKETS)
        self._counts = np.zeros((len(schema.fields), BUCKETS))
        self._waiting = np.empty((_WAITING_RECORDS, schema.first_slots[-1]), np.int32)
        self._filled = 0
        self._to_skip = 0

    def add(self, ids: IdMatrix) -> None:
        if self._to_skip < len(ids):
            sampled = ids[self._to_skip :: _STRIDE][:_WAITING_RECORDS]
            if self._filled + len(sampled) > _WAITING_RECORDS:
                self.count_waiting()
            self._waiting[self._filled : self._filled + len(sampled)] = sampled
            self._filled += len(sampled)
        self._to_skip = (self._to_skip - len(ids)) % _STRIDE

    def count_waiting(self, fade: float = 1.0) -> None:
        counts = count_buckets(self._waiting[: self._filled], self._slots, self._buckets)
        self._counts = self._counts * fade + counts
        self._filled = 0

    def report(self) -> str:
        """For the heartbeat."""
        return self._counts.astype("<f4").tobytes().hex()


class FieldDrift(BaseModel):
    name: str
    psi: float
    # Each bucket's share
    expected: list[float]
    seen: list[float]


class Drift(BaseModel):
    version: str
    sampled_records: int
    fields: list[FieldDrift] = []


def measure_drift(active: Scorer, workers: list[Heartbeat]) -> Drift:
    """The recent traffic of all replicas, against the training rows."""
    expected = active.mapped(file_names.DRIFT_COUNTS)
    seen = np.zeros_like(expected)
    for worker in workers:
        if worker.serving.active == active.version and (report := worker.statistics.drift):
            seen += np.frombuffer(bytes.fromhex(report), "<f4").reshape(seen.shape)
    sampled = float(seen[0].sum())
    drift = Drift(version=active.version, sampled_records=round(sampled))
    if sampled >= _FEWEST_RECORDS:
        indexes = stability_index(expected, seen)
        drift.fields = [
            FieldDrift(
                name=field.name,
                psi=indexes[at],
                expected=(expected[at] / expected[at].sum()).tolist(),
                seen=(seen[at] / sampled).tolist(),
            )
            for at, field in enumerate(active.bundle.schema.fields)
            if field.serving_value is None
        ]
    return drift
