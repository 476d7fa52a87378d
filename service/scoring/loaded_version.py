"""A version in a worker's memory: scores batches, and counts what it sees."""

import sys
from collections.abc import Mapping, Sequence
from functools import cache
from time import perf_counter
from typing import NamedTuple, Protocol, cast

import numpy as np

from model_store.common.compiled import DoubleMatrix, Doubles, FloatMatrix, IdMatrix, Ints
from model_store.common.errors import UserError
from model_store.entities.memory import Memory
from model_store.entities.recall import Recall, Recalled
from model_store.entities.served import RecalledRows
from model_store.entities.tables.table import Table
from model_store.features.requests.encoding import EncodedParts, encode_parts
from model_store.features.requests.layouts import KeyLayout, Layouts
from model_store.features.requests.limits import BATCH_BYTES, BATCH_RECORDS
from model_store.features.requests.parts import Part
from model_store.feedback.roles import SERVED_ROLES, ScoreRole
from model_store.scoring.embeddings import Fetched
from model_store.scoring.scorer import Scorer
from service.scoring.ranking import Ranker
from service.telemetry.drift import DriftCounts
from service.telemetry.tally import Tally, count_records

# On a GPU a batch's time goes to reading it, and this takes as long as a CPU's whole batch.
_GPU_BATCH_BYTES = 8 * BATCH_BYTES


class Cached(NamedTuple):
    """What Redis had for a batch."""

    ids: np.ndarray  # In order
    rows: FloatMatrix
    tables: Mapping[str, Table]  # Each with only the rows of the batch's users


class Ready(NamedTuple):
    """Records that lack only their embeddings."""

    found: EncodedParts
    cached: Cached | None
    recalled: Recalled | None
    first: int = 0  # Their place in `recalled`


class Slice(NamedTuple):
    """Some of a heavy request's records. They have a batch to themselves."""

    layout: KeyLayout
    size: int
    request_size: int
    ready: Ready
    encoding_seconds: float
    bytes: int = sys.maxsize


class Scores(NamedTuple):
    probabilities: Doubles
    recalled: Sequence[RecalledRows] = ()
    outcomes: DoubleMatrix | None = None  # A row for each further one


def join_scores(pieces: Sequence[Scores]) -> Scores:
    probabilities = np.concatenate([np.empty(0), *(piece.probabilities for piece in pieces)])
    recalled = [rows for piece in pieces for rows in piece.recalled]
    outcomes = [piece.outcomes for piece in pieces if piece.outcomes is not None]
    return Scores(probabilities, recalled, np.hstack(outcomes) if outcomes else None)


class Tiers(Protocol):
    """Where embeddings and users' rows are read, in a service with Redis."""

    reads_redis: bool

    async def fetch(self, found: EncodedParts) -> Cached | None: ...

    def place(self, ids: IdMatrix, cached: Cached | None) -> Fetched | None: ...


@cache
def _sizes(size: int) -> Ints:
    return np.array([size])


class LoadedVersion:
    def __init__(self, scorer: Scorer, memory: Memory, tally: Tally, tiers: Tiers | None) -> None:
        self.scorer = scorer
        self.name = scorer.version
        self.schema = scorer.bundle.schema
        on_gpu = scorer.device == "cuda"
        self.batch_records = scorer.batch_limit if on_gpu else BATCH_RECORDS
        self.batch_bytes = _GPU_BATCH_BYTES if on_gpu else BATCH_BYTES
        self.layouts = Layouts(scorer.encoder, self.batch_records)
        self.drift = DriftCounts(scorer)
        self.recall = Recall(scorer.encoder, memory) if self.layouts.latest.recalls else None
        self.reads_redis = bool(tiers and tiers.reads_redis)
        self.ranker = Ranker(scorer.bundle, memory)
        self._tiers = tiers
        self._tally = tally
        self._by_field = tally.fields(tuple(field.name for field in self.schema.fields))

    def complete(self, found: EncodedParts, cached: Cached | None = None) -> Ready:
        """Fill in the stored and counted fields. Any thread may call it."""
        if not (self.recall and found.sent):
            return Ready(found, cached, None)
        tables = cached.tables if cached else {}
        return Ready(found, cached, self.recall.fill(found.encoded, found.sent, tables))

    async def fetch(self, found: EncodedParts) -> Cached | None:
        """In one round trip."""
        assert self._tiers
        started = perf_counter()
        cached = await self._tiers.fetch(found)
        self._tally.stage_seconds["embed"] += perf_counter() - started
        return cached

    async def prefetch(self, parts: Sequence[Part]) -> Ready:
        started = perf_counter()
        found = encode_parts(parts)
        self._tally.stage_seconds["encode"] += perf_counter() - started
        return self.complete(found, await self.fetch(found))

    def score(
        self, parts: Sequence[Part | Slice], role: ScoreRole, ready: Ready | None = None
    ) -> list[Scores | UserError]:
        """Score parts of one type and layout as one batch. Without `ready`, Redis is not asked."""
        seconds = self._tally.stage_seconds
        started = perf_counter()
        if type(first := parts[0]) is Slice:
            ready = first.ready
            started -= first.encoding_seconds
        found, cached, recalled, start = ready or self.complete(
            encode_parts(cast("Sequence[Part]", parts))
        )
        after_encoding = perf_counter()
        fetched = self._tiers.place(found.encoded.ids, cached) if self._tiers else None
        embedded = self.scorer.embed(found.encoded, fetched)
        after_embedding = perf_counter()
        scores = self.scorer.infer(embedded)
        probabilities = scores[0]
        outcomes = scores[1:] if len(scores) > 1 else None
        seconds["encode"] += after_encoding - started
        seconds["embed"] += after_embedding - after_encoding
        seconds["model"] += perf_counter() - after_embedding
        self._count(parts, role, found, probabilities)
        if len(parts) == 1 and not recalled:
            return [found.errors.get(0) or Scores(probabilities, (), outcomes)]

        results: list[Scores | UserError] = []
        end = 0
        for at, part in enumerate(parts):
            begin, end = end, end + part.size
            rows = (RecalledRows(recalled, start + begin, start + end),) if recalled else ()
            own = None if outcomes is None else outcomes[:, begin:end]
            results.append(found.errors.get(at) or Scores(probabilities[begin:end], rows, own))
        if recalled and not start and role in SERVED_ROLES:
            self._tally.count_recalled(recalled)
        return results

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
