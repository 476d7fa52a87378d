"""Runs beside a logging service: joins feedback, measures accuracy and keeps the schedule."""

import os
import time
from datetime import UTC, datetime
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import structlog

from model_store.common.errors import UserError
from model_store.common.files import write_model
from model_store.feedback.joined import read_joined
from model_store.feedback.log import Accuracy, Estimate, LiveAccuracy, LoopFiles, LoopSettings
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.store import Store
from training.common import metrics
from training.data.labels import Outcomes
from training.feedback.joining import join_closed, prune_log

_MAX_ROWS = 500_000
_SCORES = ["version", "role", "probability"]


def _accuracy(version: str, role: str, probabilities: np.ndarray, clicked: np.ndarray) -> Accuracy:
    outcomes = Outcomes(clicked.astype(float), np.ones(len(clicked)))
    summary = metrics.summarise(probabilities, outcomes)

    def estimate(name: str, interval: tuple[float, float] | None) -> Estimate | None:
        value = summary[name]
        return (
            None
            if value is None or not interval
            else Estimate(value=value, low=interval[0], high=interval[1])
        )

    loss = estimate(
        "logloss",
        metrics.ratio_interval(metrics.losses(probabilities, outcomes.labels), outcomes.weights),
    )
    assert loss
    return Accuracy(
        version=version,
        role=role,
        impressions=len(clicked),
        clicks=int(clicked.sum()),
        logloss=loss,
        auc=estimate("auc", metrics.auc_interval(probabilities, outcomes)),
        predicted_over_observed=estimate(
            "predicted_over_observed", metrics.ratio_interval(probabilities, outcomes.labels)
        ),
        reliability=metrics.reliability(probabilities, outcomes),
    )


def measure_accuracy(files: LoopFiles, since: float) -> LiveAccuracy:
    compared = [f"compared_{name}" for name in _SCORES]
    tables: list[pa.Table] = []
    for table in read_joined(files, since, ["time", "clicked", *_SCORES, *compared]):
        second = table.select(["clicked", *compared]).rename_columns(["clicked", *_SCORES])
        tables.append(pa.concat_tables([table.select(second.column_names), second.drop_null()]))
        while sum(map(len, tables[1:])) > _MAX_ROWS:
            del tables[0]
    live = LiveAccuracy(updated=datetime.now(UTC))
    if tables:
        table = pa.concat_tables(tables)
        for pair in (
            table.group_by(["version", "role"], use_threads=False).aggregate([]).to_pylist()
        ):
            rows = table.filter(
                (pc.field("version") == pair["version"]) & (pc.field("role") == pair["role"])
            )
            live.versions.append(
                _accuracy(
                    pair["version"],
                    pair["role"],
                    rows["probability"].to_numpy(),
                    rows["clicked"].to_numpy(),
                )
            )
    return live


def keep_schedule(store: Store, files: LoopFiles, settings: LoopSettings, now: float) -> None:
    """Queue a retrain once the interval has passed and enough new rows have come."""
    if not (schedule := files.schedule()):
        return
    jobs = Jobs(store)
    earlier = [job for job in jobs.all() if job.request.get("feedback")]
    last = earlier[-1].created.timestamp() if earlier else 0.0
    due = max(last, files.schedule_path.stat().st_mtime) + schedule.every_seconds
    if now < due or any(job.is_open for job in earlier):
        return
    fresh = read_joined(files, last - settings.attribution_seconds, ["time"])
    if any(total >= schedule.min_new_rows for total in accumulate(map(len, fresh))):
        job = jobs.submit(
            RetrainRequest(feedback=True, last_seconds=schedule.last_seconds, **schedule.settings)
        )
        store.audit("retrain", actor="schedule", job=job.job_id, request=job.request)


def run_monitor(store: Store, settings: LoopSettings) -> None:
    """One replica's monitor works at a time; the others wait to take over."""
    os.nice(10)
    files, measured, problem = LoopFiles(store), 0.0, ""
    with store.lock("monitor"):
        while True:
            now = time.time()
            try:
                prune_log(files, settings, now)
                if (
                    join_closed(files, settings, now)
                    or now - measured > settings.monitor_seconds / 10
                ):
                    since = now - settings.attribution_seconds - settings.monitor_seconds
                    write_model(files.accuracy_path, measure_accuracy(files, since), durable=False)
                    measured = now
                keep_schedule(store, files, settings, now)
            except (OSError, UserError) as error:
                if problem != (problem := str(error)):
                    structlog.get_logger().error("the monitor failed", cause=problem)
            time.sleep(min(max(settings.attribution_seconds / 20, 0.5), 30))
