"""GET /metrics: this replica's counters, and what the store knows of all replicas."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from model_store.bundle import reader as files
from model_store.common.compiled import Doubles
from model_store.features.drift import stability_index
from model_store.registry.heartbeats import Heartbeat, live_workers
from model_store.registry.jobs import Jobs
from service.scoring.engine import Engine
from service.scoring.trials import comparisons
from service.telemetry import tally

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
    "feedback_events": ("Feedback events", ["result"]),
}
_HISTOGRAMS = {
    "request_seconds": ("Time from a request's headers to its reply", ["route"], tally.SECONDS),
    "batch_records": ("Records scored together", [], tally.RECORDS),
    "score": ("Probabilities returned", ["role"], tally.SCORES),
}
_FEWEST_DRIFT_RECORDS = 30


def measure_drift(engine: Engine, workers: list[Heartbeat]) -> dict[str, Any]:
    """The active version's recent traffic on all replicas, against its training rows."""
    model = engine.follower.ready_routes().active
    expected = model.scorer.mapped(files.DRIFT_COUNTS)
    seen = np.zeros_like(expected)
    for worker in workers:
        if worker.serving.active == model.version and worker.statistics.get("drift"):
            seen += np.frombuffer(bytes.fromhex(worker.statistics["drift"]), "<f4").reshape(
                seen.shape
            )
    sampled = float(seen[0].sum())
    fields = [
        {
            "name": field.name,
            "psi": psi,
            "expected": (before / before.sum()).tolist(),
            "seen": (now / sampled).tolist(),
        }
        for field, psi, before, now in zip(
            model.schema.fields,
            stability_index(expected, seen).tolist(),
            expected,
            seen,
            strict=True,
        )
        if field.serving_value is None and sampled >= _FEWEST_DRIFT_RECORDS
    ]
    return {"version": model.version, "sampled_records": round(sampled), "fields": fields}


def _gauge(
    name: str, text: str, labels: list[str], samples: Iterable[tuple[Iterable[str], float]]
) -> Metric:
    family = GaugeMetricFamily(f"ctrserve_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(list(values), value)
    return family


@dataclass
class _Collector(Collector):
    engine: Engine
    totals: dict[tally.Key, Doubles]

    def collect(self) -> Iterator[Metric]:
        for name, (text, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"ctrserve_{name}", text, labels=labels)
            for key, values in self.totals.items():
                if key[0] == name:
                    counter.add_metric(key[1:], values[0])
            yield counter
        for name, (text, labels, bounds) in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"ctrserve_{name}", text, labels=labels)
            for key, values in self.totals.items():
                if key[0] == name:
                    buckets = zip(
                        [*map(str, map(float, bounds)), "+Inf"], np.cumsum(values[:-1]), strict=True
                    )
                    histogram.add_metric(key[1:], list(buckets), values[-1])
            yield histogram
        with suppress(OSError):  # The counters matter most when the store is in trouble.
            yield from self._from_store()

    def _from_store(self) -> Iterator[Metric]:
        engine, routes = self.engine, self.engine.follower.routes
        workers, jobs = live_workers(engine.store), Jobs(engine.store)
        models = (
            {"active": routes.active, "canary": routes.canary, "shadow": routes.shadow}
            if routes
            else {}
        )
        served = [((role, model.version), 1) for role, model in models.items() if model]
        yield _gauge("model_info", "The versions in service", ["role", "version"], served)
        yield _gauge("ready", "Whether a model is being served", [], [((), routes is not None)])
        yield _gauge("workers", "Live serving workers of all replicas", [], [((), len(workers))])
        yield _gauge(
            "job_worker_alive", "Whether a worker runs jobs", [], [((), jobs.has_worker())]
        )
        states = Counter(job.state for job in jobs.all())
        yield _gauge("jobs", "Jobs in the store", ["state"], [((s,), n) for s, n in states.items()])
        stopped = sum(bool(worker.statistics.get("logging_problem")) for worker in workers)
        stopped = max(stopped, bool(engine.log and engine.log.problem))
        yield _gauge(
            "logging_stopped", "Workers that cannot write impressions", [], [((), stopped)]
        )
        gaps = [
            ((c["role"], c["version"], c["active"]), c["mean_absolute_difference"])
            for c in comparisons(workers)
        ]
        text = "Mean absolute difference from the active version's scores"
        yield _gauge("trial_score_difference", text, ["role", "version", "active"], gaps)
        fields = measure_drift(engine, workers)["fields"] if routes else []
        text = "Population stability index against the training rows"
        yield _gauge("drift_psi", text, ["field"], [((f["name"],), f["psi"]) for f in fields])
        accuracy = engine.loop_files.accuracy().versions
        shown = [((a.version, a.role), a.impressions) for a in accuracy]
        yield _gauge(
            "live_impressions", "Impressions behind the live figures", ["version", "role"], shown
        )
        for name in ("logloss", "auc", "predicted_over_observed"):
            samples = [
                ((a.version, a.role, bound), n)
                for a in accuracy
                for bound, n in getattr(a, name) or ()
            ]
            text = f"Live {name.replace('_', ' ')}, with its 95% interval"
            yield _gauge(f"live_{name}", text, ["version", "role", "bound"], samples)


def render_metrics(engine: Engine) -> bytes:
    snapshots = [engine.share_snapshot()]
    if engine.snapshots:
        others = (path for path in engine.snapshots.glob("[!.]*") if path.name != engine.tag)
        snapshots += [path.read_bytes() for path in others]
    return generate_latest(_Collector(engine, tally.add_snapshots(snapshots)))
