"""The versions that a worker has loaded, and which one a request goes to."""

import random
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from model_store.bundle import reader as files
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.features import drift
from model_store.features.cells.values import AS_CATEGORY, Cells
from model_store.features.requests import EncodedParts, KeyLayout, RequestDecoder
from model_store.features.schema import fold_name
from model_store.feedback.log import SERVED_ROLES
from model_store.registry.store import Serving
from model_store.scoring.scorer import Scorer
from service.telemetry.tally import Tally, count_records

# Drift is measured on every seventh record.
_DRIFT_STRIDE = 7


class Scorable(Protocol):
    """Consecutive records of one request, in any format."""

    @property
    def layout(self) -> KeyLayout: ...
    @property
    def size(self) -> int: ...
    @property
    def cells(self) -> Cells: ...
    @staticmethod
    def encode_together(parts: Sequence[Any]) -> EncodedParts: ...


class Model:
    def __init__(self, scorer: Scorer, tally: Tally) -> None:
        self.scorer, self.version, self.schema = scorer, scorer.version, scorer.bundle.schema
        self.decoder = RequestDecoder(scorer.encoder)
        self._tally = tally
        self._by_field = tally.fields(tuple(field.name for field in self.schema.fields))
        self._drift_slots = drift.telling_slots(self.schema)
        self._drift_buckets = scorer.mapped(files.DRIFT_BUCKETS)
        self.drift_counts = np.zeros((len(self.schema.fields), drift.BUCKETS))
        self._drift_sample = np.empty((256, self.schema.first_slots[-1]), np.int32)
        self._sampled = self._skip = 0

    def score(self, parts: Sequence[Scorable], role: str) -> list[Doubles | UserError]:
        """Score parts of one layout as one batch."""
        tally, started = self._tally, perf_counter()
        encoded, errors, unused = parts[0].encode_together(parts)
        after_encoding = perf_counter()
        embedded = self.scorer.embed(encoded)
        after_embedding = perf_counter()
        probabilities = self.scorer.infer(embedded)
        seconds = tally.stage_seconds
        seconds["encode"] += after_encoding - started
        seconds["embed"] += after_embedding - after_encoding
        seconds["model"] += perf_counter() - after_embedding

        ids, status, counted = encoded.ids, encoded.status, probabilities
        if errors:
            kept = np.repeat(
                [at not in errors for at in range(len(parts))], [p.size for p in parts]
            )
            ids, status, counted = ids[kept], status[kept], counted[kept]
        if role in SERVED_ROLES:
            count_records(status, counted, self._by_field, tally.scores(role))
            tally.batch_records.observe(len(probabilities))
            tally.count_unused(unused)
            if self._skip < len(ids):
                self._sample_for_drift(ids[self._skip :: _DRIFT_STRIDE])
            self._skip = (self._skip - len(ids)) % _DRIFT_STRIDE
        elif role == "shadow":
            count_records(status, counted, np.zeros_like(self._by_field), tally.scores(role))
        if len(parts) == 1:
            return [errors.get(0, probabilities)]
        ends = zip(parts, accumulate(part.size for part in parts), strict=True)
        return [
            errors.get(at) or probabilities[end - part.size : end]
            for at, (part, end) in enumerate(ends)
        ]

    def _sample_for_drift(self, ids: np.ndarray) -> None:
        if self._sampled + len(ids) > len(self._drift_sample):
            self.count_drift()
        ids = ids[: len(self._drift_sample)]
        self._drift_sample[self._sampled : self._sampled + len(ids)] = ids
        self._sampled += len(ids)

    def count_drift(self, fade: float = 1.0) -> None:
        sample, self._sampled = self._drift_sample[: self._sampled], 0
        counts = drift.count_buckets(sample, self._drift_slots, self._drift_buckets)
        self.drift_counts = self.drift_counts * fade + counts


@dataclass(frozen=True)
class Routes:
    """Replaced whole at a swap. A request keeps the one that it began with."""

    serving: Serving
    active: Model
    canary: Model | None = None
    shadow: Model | None = None

    def goes_to_canary(self, first: Scorable | None) -> bool:
        """With a sticky field, its value in the first record decides, alike on every replica."""
        canary = self.serving.canary
        assert canary
        names = [fold_name(field.name) for field in self.active.schema.fields]
        if first and canary.sticky_field and (name := fold_name(canary.sticky_field)) in names:
            keys = first.cells.column(names.index(name)).read(AS_CATEGORY)[0]
            if key := int(keys[0, 0]):
                # The version moves the cut, so that the same users are not in every trial.
                return (key + zlib.crc32(canary.version.encode())) % 2**32 < canary.share * 2**32
        return random.random() < canary.share
