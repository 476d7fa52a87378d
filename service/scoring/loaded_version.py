"""A version in a worker's memory: scores batches, and counts what it sees."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from time import perf_counter
from typing import Protocol, cast

import numpy as np

from model_store.common.compiled import Doubles, IdMatrix, Ints
from model_store.common.errors import UserError
from model_store.features.requests.encoding import EncodedParts, encode_parts
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part
from model_store.feedback.roles import SERVED_ROLES, ScoreRole
from model_store.scoring.embeddings import Fetched
from model_store.scoring.scorer import Scorer
from service.scoring.slices import Slice
from service.telemetry.drift import DriftCounts
from service.telemetry.tally import Tally, count_records

Prefetched = tuple[EncodedParts, Fetched | None]


class Tiers(Protocol):
    """Where a table's rows are read, in a service with Redis."""

    reads_redis: bool

    def count_local(self, lookups: int) -> None: ...

    async def fetch(self, ids: IdMatrix) -> Fetched | None: ...


@cache
def _sizes(size: int) -> Ints:
    return np.array([size])


class LoadedVersion:
    def __init__(self, scorer: Scorer, tally: Tally, tiers: Tiers | None) -> None:
        self.scorer = scorer
        self.name = scorer.version
        self.schema = scorer.bundle.schema
        self.layouts = Layouts(scorer.encoder)
        self.drift = DriftCounts(scorer)
        self.reads_redis = bool(tiers and tiers.reads_redis)
        self._tiers = tiers
        self._tally = tally
        self._by_field = tally.fields(tuple(field.name for field in self.schema.fields))

    def _encode(self, parts: Sequence[Part | Slice]) -> EncodedParts:
        started = perf_counter()
        first = parts[0]
        if type(first) is Slice:
            found = first.found
            started -= first.encoding_seconds
        else:
            found = encode_parts(cast("Sequence[Part]", parts))
        self._tally.stage_seconds["encode"] += perf_counter() - started
        return found

    async def prefetch(self, parts: Sequence[Part | Slice]) -> Prefetched:
        assert self._tiers
        found = self._encode(parts)
        started = perf_counter()
        fetched = await self._tiers.fetch(found.encoded.ids)
        self._tally.stage_seconds["embed"] += perf_counter() - started
        return found, fetched

    def score(
        self, parts: Sequence[Part | Slice], role: ScoreRole, ready: Prefetched | None = None
    ) -> list[Doubles | UserError]:
        """Score parts of one type and layout as one batch. Rows not `ready` come from the file."""
        found, fetched = ready or (self._encode(parts), None)
        started = perf_counter()
        embedded = self.scorer.embed(found.encoded, fetched)
        after_embedding = perf_counter()
        probabilities = self.scorer.infer(embedded)
        seconds = self._tally.stage_seconds
        seconds["embed"] += after_embedding - started
        seconds["model"] += perf_counter() - after_embedding
        if self._tiers and not self.reads_redis:
            self._tiers.count_local(found.encoded.ids.size)
        self._count(parts, role, found, probabilities)
        if len(parts) == 1:
            return [found.errors.get(0, probabilities)]
        ends = zip(parts, accumulate(part.size for part in parts), strict=True)
        return [
            found.errors.get(at) or probabilities[end - part.size : end]
            for at, (part, end) in enumerate(ends)
        ]

    def _count(
        self,
        parts: Sequence[Part | Slice],
        role: ScoreRole,
        found: EncodedParts,
        probabilities: Doubles,
    ) -> None:
        tally = self._tally
        ids, _, status = found.encoded
        first = parts[0]
        sizes = _sizes(first.size) if len(parts) == 1 else np.array([part.size for part in parts])
        if found.errors:
            is_good = [at not in found.errors for at in range(len(parts))]
            kept = np.repeat(is_good, sizes)
            sizes = sizes[is_good]
            ids, status, probabilities = ids[kept], status[kept], probabilities[kept]
        if role in SERVED_ROLES:
            count_records(status, probabilities, self._by_field, tally.scores(role))
            tally.batch_records.observe(len(found.encoded.ids))
            tally.count_unused(found.unused_keys)
            self.drift.add(
                ids, sizes, first.request_size / first.size if type(first) is Slice else 1.0
            )
        elif role == "shadow":
            count_records(status, probabilities, np.zeros_like(self._by_field), tally.scores(role))
