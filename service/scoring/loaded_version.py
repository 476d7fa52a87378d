"""A version in a worker's memory: scores batches, and counts what it sees."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from time import perf_counter
from typing import cast

import numpy as np

from model_store.common.compiled import Doubles, Ints
from model_store.common.errors import UserError
from model_store.features.requests.encoding import EncodedParts, encode_parts
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part
from model_store.feedback.roles import SERVED_ROLES, ScoreRole
from model_store.scoring.scorer import Scorer
from service.scoring.slices import Slice
from service.telemetry.drift import DriftCounts
from service.telemetry.tally import Tally, count_records


@cache
def _sizes(size: int) -> Ints:
    return np.array([size])


class LoadedVersion:
    def __init__(self, scorer: Scorer, tally: Tally) -> None:
        self.scorer = scorer
        self.name = scorer.version
        self.schema = scorer.bundle.schema
        self.layouts = Layouts(scorer.encoder)
        self.drift = DriftCounts(scorer)
        self._tally = tally
        self._by_field = tally.fields(tuple(field.name for field in self.schema.fields))

    def score(self, parts: Sequence[Part | Slice], role: ScoreRole) -> list[Doubles | UserError]:
        """Score parts of one type and layout as one batch."""
        started = perf_counter()
        first = parts[0]
        if type(first) is Slice:
            found = first.found
            started -= first.encoding_seconds
        else:
            found = encode_parts(cast("Sequence[Part]", parts))
        after_encoding = perf_counter()
        embedded = self.scorer.embed(found.encoded)
        after_embedding = perf_counter()
        probabilities = self.scorer.infer(embedded)
        seconds = self._tally.stage_seconds
        seconds["encode"] += after_encoding - started
        seconds["embed"] += after_embedding - after_encoding
        seconds["model"] += perf_counter() - after_embedding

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
