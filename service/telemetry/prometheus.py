"""GET /metrics: this replica's counters, and what the store knows of all replicas."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.entities.memory import Memory
from model_store.feedback.accuracy import Accuracy, LiveAccuracy, read_accuracy
from model_store.feedback.backlog import join_lag
from model_store.registry.heartbeats import Heartbeat, live_workers, logged_share
from model_store.registry.jobs import Jobs
from model_store.registry.paths import StorePaths
from model_store.registry.state import Serving
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from service.telemetry import tally
from service.telemetry.comparisons import comparisons
from service.telemetry.drift import measure_drift
from service.telemetry.feed_status import FeedStatus
from service.telemetry.impression_log import ImpressionLog

# Each metric's help text and labels.
_COUNTERS = {
    "requests": ("Requests answered", ["route", "status"]),
    "stage_seconds": ("Time spent in each stage of scoring", ["stage"]),
    "embedding_lookups": ("Embedding rows read from each tier, with Redis configured", ["tier"]),
    "redis_errors": ("Redis calls that failed, ran late or were dropped", ["call"]),
    "field_values": ("Values by how they were read", ["field", "state"]),
    "unused_keys": ("Values sent under a key that the model does not use", ["key"]),
    "swaps": ("Changes of what a worker serves, and versions that it refused", ["result"]),
    "comparisons": ("Requests scored again for a canary or shadow", ["result"]),
    "logged_requests": ("Requests offered to the impression log", ["result"]),
    "background_failures": ("Steps of a worker's threads and tasks that failed", ["task"]),
    "feedback_events": ("Feedback events", ["result"]),
    "events": ("Rows sent to /events", ["result"]),
    "table_lookups": ("Records by whether their id has a row", ["table", "result"]),
    "user_rows": ("Users' rows read from each tier, with Redis configured", ["tier"]),
    "counted_records": ("Records by whether they had their counters", ["state"]),
}
_HISTOGRAMS = {
    "request_seconds": ("Time from a request's headers to its reply", ["route"], tally.SECONDS),
    "batch_records": ("Records scored together", [], tally.RECORDS),
    "score": ("Probabilities returned", ["role"], tally.SCORES),
}


def _gauge(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float]]
) -> Metric:
    family = GaugeMetricFamily(f"ctrserve_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(list(values), value)
    return family


def without_clients_text(totals: dict[tally.Key, Doubles]) -> dict[tally.Key, Doubles]:
    """Clients choose the names of unused keys, and may put anything in them."""
    shown = {key: values for key, values in totals.items() if key[0] != "unused_keys"}
    if hidden := [values for key, values in totals.items() if key not in shown]:
        shown["unused_keys", "(hidden)"] = np.sum(hidden, axis=0)
    return shown


def _replica_metrics(totals: dict[tally.Key, Doubles]) -> Iterator[Metric]:
    for name, (text, labels) in _COUNTERS.items():
        counter = CounterMetricFamily(f"ctrserve_{name}", text, labels=labels)
        for key, values in totals.items():
            if key[0] == name:
                counter.add_metric(key[1:], values[0])
        yield counter
    for name, (text, labels, bounds) in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"ctrserve_{name}", text, labels=labels)
        edges = [*(str(float(bound)) for bound in bounds), "+Inf"]
        for key, values in totals.items():
            if key[0] == name:
                buckets = zip(edges, np.cumsum(values[:-1]), strict=True)
                histogram.add_metric(key[1:], list(buckets), values[-1])
        yield histogram


def _accuracy_metrics(live: LiveAccuracy) -> Iterator[Metric]:
    """The clicks' series have no `outcome` label."""
    found: list[tuple[Accuracy, tuple[str, ...]]] = [(each, ()) for each in live.versions]
    found += [(each, (name,)) for name, own in live.outcomes.items() for each in own]
    shown = [((each.version, each.role, *outcome), each.impressions) for each, outcome in found]
    text = "Impressions behind the live figures"
    yield _gauge("live_impressions", text, ["version", "role", "outcome"], shown)
    for name in ("logloss", "auc", "predicted_over_observed"):
        samples = [
            ((each.version, each.role, bound, *outcome), getattr(estimate, bound))
            for each, outcome in found
            if (estimate := each.estimates[name])
            for bound in ("value", "low", "high")
        ]
        text = f"Live {name.replace('_', ' ')}, with its 95% interval"
        yield _gauge(f"live_{name}", text, ["version", "role", "bound", "outcome"], samples)


@dataclass
class MetricsPage:
    """One endpoint's."""

    totals: dict[tally.Key, Doubles]
    store: Store
    # This worker's own view, which holds when it cannot write its heartbeat.
    serving: Serving
    active: Scorer | None
    log: ImpressionLog | None
    memory: Memory
    feed: FeedStatus | None

    def collect(self) -> Iterator[Metric]:
        yield from _replica_metrics(self.totals)
        roles = [(pair, 1) for pair in self.serving.roles.items()]
        yield _gauge("model_info", "The versions in service", ["role", "version"], roles)
        # Where only named endpoints are used, the default one is not missed.
        is_expected = self.active or self.store.versions() or not self.store.named_endpoints()
        ready = [((), bool(self.active))] if is_expected else []
        yield _gauge("ready", "Whether a model is being served", [], ready)
        with suppress(OSError, UserError):  # The counters matter most when the store is in trouble.
            yield from self._worker_metrics(live_workers(self.store))
            yield from self._job_metrics(Jobs(self.store))
            yield from _accuracy_metrics(read_accuracy(self.store.paths))
            yield from self._loop_metrics(self.store.paths)
        yield from self._memory_metrics()

    def _memory_metrics(self) -> Iterator[Metric]:
        rows = [((table.manifest.key,), table.size) for table in self.memory.tables]
        rows = [] if self.store.endpoint else rows
        yield _gauge("table_rows", "Rows in each stored table", ["table"], rows)
        counts, feed = self.memory.counters.current, self.feed
        entries = [((), counts.entries)] if counts else []
        yield _gauge("counter_entries", "Entries that the counters hold", [], entries)
        text = "Whether the active version scores without its counters"
        yield _gauge("feed_stopped", text, [], [((), feed.state == "stopped")] if feed else [])
        age = feed and feed.seconds_since_event
        yield _gauge(
            "feed_age_seconds", "Time since an event last came", [], [((), age)] if age else []
        )

    def _loop_metrics(self, paths: StorePaths) -> Iterator[Metric]:
        text = "Files that have been set aside"
        yield _gauge("damaged_files", text, [], [((), len(paths.damaged_files()))])
        text = "How long the oldest closed attribution window has waited to be joined"
        yield _gauge("join_lag_seconds", text, [], [((), join_lag(paths))] if self.log else [])

    def _worker_metrics(self, workers: list[Heartbeat]) -> Iterator[Metric]:
        yield _gauge("workers", "Live serving workers of all replicas", [], [((), len(workers))])
        stopped = sum(bool(worker.statistics.logging_problem) for worker in workers)
        text = "Workers that cannot write impressions"
        own = bool(self.log and self.log.problem)
        yield _gauge("logging_stopped", text, [], [((), max(stopped, own))])
        if (share := logged_share(workers)) is not None:
            yield _gauge("logged_share", "The share of requests being logged", [], [((), share)])
        gaps = [
            ((c.role, c.version, c.active), c.mean_absolute_difference)
            for c in comparisons(workers)
        ]
        text = "Mean absolute difference from the active version's scores"
        yield _gauge("trial_score_difference", text, ["role", "version", "active"], gaps)
        fields = measure_drift(self.active, workers).fields if self.active else []
        text = "Population stability index against the training rows"
        yield _gauge(
            "drift_psi",
            text,
            ["field"],
            [((f.name,), f.psi) for f in fields if f.state not in ("too_few", "building_up")],
        )

    @staticmethod
    def _job_metrics(jobs: Jobs) -> Iterator[Metric]:
        yield _gauge(
            "job_worker_alive", "Whether a worker runs jobs", [], [((), jobs.has_worker())]
        )
        every_job = jobs.all()
        ended = [job for job in reversed(every_job) if job.state in ("succeeded", "failed")]
        held = len(list(takewhile(lambda job: job.is_suspect, ended)))
        yield _gauge(
            "suspect_logs", "The latest jobs in a row that held their log", [], [((), held)]
        )
        stale = len(list(takewhile(lambda job: not job.activated, ended)))
        text = "The latest jobs in a row that put no version live"
        yield _gauge("jobs_since_activation", text, [], [((), stale)])
        states = Counter(job.state for job in every_job)
        yield _gauge("jobs", "Jobs in the store", ["state"], [((s,), n) for s, n in states.items()])


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render(pages: Iterable[MetricsPage]) -> bytes:
    """The default endpoint's series have no `endpoint` label."""
    families: dict[str, Metric] = {}
    for page in pages:
        for family in page.collect():
            if name := page.store.endpoint:
                family.samples = [
                    sample._replace(labels={"endpoint": name, **sample.labels})
                    for sample in family.samples
                ]
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
    return generate_latest(_Families(families.values()))
