"""One worker's counters and histograms, in plain Python so that a request pays almost nothing."""

import math
import time
from bisect import bisect_left
from collections import defaultdict

import msgspec
import numpy as np

from model_store.common.compiled import ByteMatrix, Doubles, WritableDoubles, kernel
from model_store.common.failures import Failures
from model_store.entities.counters.values import COUNTED, FEED_STOPPED, STATE_NAMES
from model_store.entities.recall import Recalled
from model_store.entities.tables.rows import NO_ROW
from model_store.features.cells.values import UNSEEN
from model_store.registry.heartbeats import Traffic

SECONDS: tuple[float, ...] = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1)
SECONDS += (0.25, 0.5, 1.0, 2.5, 10.0)
RECORDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
SCORES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_SCORE_BOUNDS = np.array(SCORES)
_MAX_UNUSED_KEYS = 100

# A metric's name, then its labels' values.
Key = tuple[str, ...]


class Histogram:
    """`counts` has a place for each bound, one for larger values, and last their sum."""

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0.0] * (len(bounds) + 2)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.counts[-1] += value


@kernel
def count_records(
    status: ByteMatrix, probabilities: Doubles, by_field: WritableDoubles, by_score: WritableDoubles
) -> None:
    """Add to each field's known, missing and unseen counts, and to a histogram of scores."""
    for record in range(len(status)):
        for field in range(status.shape[1]):
            if status[record, field] <= UNSEEN:
                by_field[field, status[record, field]] += 1
        by_score[0, np.searchsorted(_SCORE_BOUNDS, probabilities[record])] += 1
        by_score[0, -1] += probabilities[record]


class Tally:
    """The event loop writes; other threads only add to keys of their own, and take snapshots."""

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self.counters: defaultdict[Key, float] = defaultdict(float)
        self.latency: defaultdict[str, Histogram] = defaultdict(lambda: Histogram(SECONDS))
        self.batch_records = Histogram(RECORDS)
        self.stage_seconds = dict.fromkeys(("decode", "encode", "embed", "model"), 0.0)
        self._by_score: dict[str, WritableDoubles] = {}
        self._by_field: dict[tuple[str, ...], WritableDoubles] = {}
        self._unused_keys: set[str] = set()
        # When a batch last had, and last lacked, its counters
        self.counted_at = self.uncounted_at = -math.inf

    def scores(self, role: str) -> WritableDoubles:
        if role not in self._by_score:
            self._by_score[role] = np.zeros((1, len(SCORES) + 2))
        return self._by_score[role]

    def fields(self, names: tuple[str, ...]) -> WritableDoubles:
        return self._by_field.setdefault(names, np.zeros((len(names), UNSEEN + 1)))

    def count_unused(self, keys: dict[str, int]) -> None:
        """Clients choose these names, so only so many become labels."""
        for key, count in keys.items():
            if len(self._unused_keys) < _MAX_UNUSED_KEYS:
                self._unused_keys.add(key)
            self.counters["unused_keys", key if key in self._unused_keys else "(other)"] += count

    def count_recalled(self, recalled: Recalled) -> None:
        for joined in recalled.joined:
            absent = int(np.count_nonzero(joined.places[joined.which] == NO_ROW))
            key = joined.fields[0].table or ""
            self.counters["table_lookups", key, "found"] += len(joined.which) - absent
            self.counters["table_lookups", key, "absent"] += absent
        if recalled.values:
            counts = np.bincount(recalled.values.states, minlength=len(STATE_NAMES)).tolist()
            for state, count in zip(STATE_NAMES, counts, strict=True):
                self.counters["counted_records", state] += count
            if counts[COUNTED]:
                self.counted_at = time.monotonic()
            elif counts[FEED_STOPPED]:
                self.uncounted_at = time.monotonic()

    def traffic(self) -> Traffic:
        """Totals for the scoring routes, small enough for a heartbeat."""

        def scores(route: str) -> bool:
            return route.endswith(("/predict", "/infer"))

        counts = [
            (key[2], n)
            for key, n in self.counters.copy().items()
            if key[0] == "requests" and scores(key[1])
        ]
        latencies = [each.counts for route, each in self.latency.copy().items() if scores(route)]
        return Traffic(
            requests=sum(n for _, n in counts),
            failures=sum(n for status, n in counts if status != "200"),
            records=self.batch_records.counts[-1],
            latency=np.sum([Histogram(SECONDS).counts, *latencies], axis=0)[:-1].tolist(),
        )

    def snapshot(self) -> bytes:
        series: list[tuple[Key, list[float]]] = [
            (key, [n]) for key, n in self.counters.copy().items()
        ]
        series += [
            (("request_seconds", route), h.counts) for route, h in self.latency.copy().items()
        ]
        series += [(("stage_seconds", stage), [n]) for stage, n in self.stage_seconds.items()]
        series += [(("score", role), n[0].tolist()) for role, n in self._by_score.copy().items()]
        series += [
            (("background_failures", task), [n]) for task, n in dict(self._failures.counts).items()
        ]
        series.append((("batch_records",), self.batch_records.counts))
        for names, counts in self._by_field.copy().items():
            for name, row in zip(names, counts.tolist(), strict=True):
                states = zip(("known", "missing", "unseen"), row, strict=True)
                series += [(("field_values", name, state), [n]) for state, n in states]
        return msgspec.msgpack.encode(series)
