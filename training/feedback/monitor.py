"""Runs beside a logging service: counts and joins feedback, measures, and keeps the schedule."""

import threading
import time
from itertools import accumulate
from pathlib import Path

from model_store.common.failures import Failures
from model_store.common.files import write_model
from model_store.feedback.joined import read_joined
from model_store.feedback.settings import LoopSettings, read_window, set_window
from model_store.registry.jobs import Jobs, RetrainRequest
from model_store.registry.schedule import read_schedule
from model_store.registry.store import Store
from training.feedback.feeding import Feeder
from training.feedback.live_accuracy import measure_accuracy
from training.feedback.upkeep import LOG_MOVES_LOCK, join_closed, prune_log

_SHORTEST_SLEEP_SECONDS, _LONGEST_SLEEP_SECONDS = 0.5, 30
_FEEDING_SECONDS = 0.1


def keep_schedule(store: Store, now: float) -> None:
    """Queue a retrain once the interval has passed and enough new rows have come."""
    if not (schedule := read_schedule(store.paths)):
        return
    jobs = Jobs(store)
    earlier = [job for job in jobs.all() if job.request.get("feedback")]
    last = earlier[-1].created.timestamp() if earlier else 0.0
    due = max(last, store.paths.schedule.stat().st_mtime) + schedule.every_seconds
    if now < due or any(job.is_open for job in earlier):
        return
    fresh = read_joined(store.paths, last - read_window(store.paths), ["time"])
    if any(total >= schedule.min_new_rows for total in accumulate(map(len, fresh))):
        job = jobs.submit(RetrainRequest.stored(schedule.request))
        store.audit("retrain", actor="schedule", job=job.job_id, request=job.request)


class _Monitor:
    def __init__(self, store: Store, settings: LoopSettings, failures: Failures) -> None:
        self._store = store
        self._settings = settings
        self._measured = 0.0
        self.window = read_window(store.paths)
        self.feeder = Feeder(store.paths)
        self.feeder.catch_up(failures)  # Before the join lets its events be removed

    def join(self, now: float) -> None:
        paths = self._store.paths
        window = read_window(paths)
        if paths.window.exists():
            self.window = window
        elif window != self.window:  # Its file has been damaged or deleted.
            set_window(paths, self.window)
        with self._store.lock(LOG_MOVES_LOCK):
            if join_closed(self._store, now):
                self._measured = 0.0

    def prune(self, now: float) -> None:
        with self._store.lock(LOG_MOVES_LOCK):
            prune_log(self._store.paths, self._settings, now)

    def measure(self, now: float) -> None:
        paths, seconds = self._store.paths, self._settings.monitor_seconds
        if abs(now - self._measured) > seconds / 10:
            write_model(paths.live_accuracy, measure_accuracy(self._store, now, seconds))
            self._measured = now

    def schedule(self, now: float) -> None:
        keep_schedule(self._store, now)

    def step(self, failures: Failures) -> None:
        for step in (self.join, self.prune, self.measure, self.schedule):
            with failures.caught(self._store.qualified(f"the monitor's {step.__name__}")):
                step(time.time())


def _feed(monitors: dict[Path, _Monitor], failures: Failures) -> None:
    while True:
        for monitor in list(monitors.values()):
            monitor.feeder.catch_up(failures)
        time.sleep(_FEEDING_SECONDS)


def run_monitor(store: Store, settings: LoopSettings) -> None:
    """One replica's monitor works at a time; the others wait to take over."""
    monitors: dict[Path, _Monitor] = {}
    failures = Failures()
    with store.lock("monitor"):
        monitors[store.root] = first = _Monitor(store, settings, failures)
        threading.Thread(target=_feed, args=[monitors, failures], daemon=True).start()
        due = 0.0
        while True:
            with failures.caught("finding the endpoints"):
                endpoints = {each.root: each for each in store.every_endpoint()}
                for root in monitors.keys() - endpoints.keys():
                    del monitors[root]
                for root in endpoints.keys() - monitors.keys():
                    monitors[root] = _Monitor(endpoints[root], settings, failures)
            if time.monotonic() >= due:
                for monitor in monitors.values():
                    monitor.step(failures)
                due = time.monotonic() + min(first.window / 20, _LONGEST_SLEEP_SECONDS)
            time.sleep(_SHORTEST_SLEEP_SECONDS)
