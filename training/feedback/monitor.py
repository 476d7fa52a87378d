"""Runs beside a logging service: joins feedback, measures accuracy and keeps the schedule."""

import os
import time
from itertools import accumulate

import structlog

from model_store.common.errors import UserError
from model_store.common.files import write_model
from model_store.feedback.joined import read_joined
from model_store.feedback.settings import LoopSettings
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.schedule import read_schedule
from model_store.registry.store import Store
from training.feedback.joining import join_closed, prune_log
from training.feedback.live_accuracy import measure_accuracy


def keep_schedule(store: Store, settings: LoopSettings, now: float) -> None:
    """Queue a retrain once the interval has passed and enough new rows have come."""
    if not (schedule := read_schedule(store.paths)):
        return
    jobs = Jobs(store)
    earlier = [job for job in jobs.all() if job.request.get("feedback")]
    last = earlier[-1].created.timestamp() if earlier else 0.0
    due = max(last, store.paths.schedule.stat().st_mtime) + schedule.every_seconds
    if now < due or any(job.is_open for job in earlier):
        return
    fresh = read_joined(store.paths, last - settings.attribution_seconds, ["time"])
    if any(total >= schedule.min_new_rows for total in accumulate(map(len, fresh))):
        job = jobs.submit(RetrainRequest.stored(schedule.request))
        store.audit("retrain", actor="schedule", job=job.job_id, request=job.request)


def run_monitor(store: Store, settings: LoopSettings) -> None:
    """One replica's monitor works at a time; the others wait to take over."""
    os.nice(10)
    paths = store.paths
    measured = 0.0
    problem = ""
    with store.lock("monitor"):
        while True:
            now = time.time()
            try:
                prune_log(paths, settings, now)
                if (
                    join_closed(paths, settings, now)
                    or now - measured > settings.monitor_seconds / 10
                ):
                    since = now - settings.attribution_seconds - settings.monitor_seconds
                    write_model(paths.live_accuracy, measure_accuracy(paths, since), durable=False)
                    measured = now
                keep_schedule(store, settings, now)
            except (OSError, UserError) as error:
                if str(error) != problem:
                    problem = str(error)
                    structlog.get_logger().error("the monitor failed", cause=problem)
            time.sleep(min(max(settings.attribution_seconds / 20, 0.5), 30))
