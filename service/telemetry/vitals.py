"""Whether anything that runs beside a worker's requests has stopped or fallen behind."""

from collections.abc import Callable

from model_store.common.failures import Failures
from model_store.feedback.backlog import BEHIND_SECONDS, join_lag
from model_store.registry.paths import StorePaths
from service.telemetry.impression_log import ImpressionLog

_BROKEN_SECONDS = 10


class Vitals:
    def __init__(self, paths: StorePaths, failures: Failures, log: ImpressionLog | None) -> None:
        self._paths = paths
        self._failures = failures
        self._log = log
        self._store_problems: list[str] = []
        # Each thread and task, and whether it still runs
        self.watched: dict[str, Callable[[], bool]] = {}

    def look_at_store(self, known_problems: list[str]) -> None:
        """Off the event loop, so that a store that hangs holds up no health check."""
        problems = list(known_problems)
        if self._log and (lag := join_lag(self._paths)) > BEHIND_SECONDS:
            problems.append(f"Joining feedback is {lag:.0f} s behind.")
        if damaged := self._paths.damaged_files():
            problems.append(f"The store's folder `damaged` holds {len(damaged)} set-aside files.")
        self._store_problems = problems

    @property
    def broken(self) -> list[str]:
        """What a restart of the worker may mend."""
        ended = [name for name, is_running in self.watched.items() if not is_running()]
        return ended + self._failures.lasting(_BROKEN_SECONDS)

    @property
    def problems(self) -> list[str]:
        """What it would not."""
        stopped = ["Impression logging has stopped."] if self._log and self._log.problem else []
        return stopped + self._store_problems
