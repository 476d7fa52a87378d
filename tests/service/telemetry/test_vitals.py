import time

from model_store.common.failures import Failures
from model_store.feedback.request_ids import TICKS_A_SECOND
from model_store.registry.paths import StorePaths
from service.telemetry import vitals
from service.telemetry.ticks import Ticks


def test_a_loop_that_keeps_failing_or_has_ended_is_broken(tmp_path, monkeypatch):
    monkeypatch.setattr(vitals, "_BROKEN_SECONDS", 0)
    failures = Failures()
    signs = vitals.Vitals(StorePaths(tmp_path), failures, None)
    with failures.caught("comparing"):
        raise KeyError
    assert signs.broken == ["comparing"]
    with failures.caught("comparing"):
        signs.watched = {"watcher": lambda: False, "log": lambda: True}
    assert signs.broken == ["watcher"]
    assert failures.counts == {"comparing": 1}


def test_a_worker_becomes_a_new_writer_when_the_clock_steps_back(monkeypatch):
    ticks = Ticks()
    first, second, writer = ticks.next(), ticks.next(), ticks.writer
    assert first < second
    earlier = time.time_ns() - 3600 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: earlier)
    assert abs(ticks.next() / TICKS_A_SECOND - earlier / 1e9) < 1
    assert ticks.writer != writer
