"""Background loops go on after a failure of any kind, and say so."""

import time
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from model_store.common.errors import UserError

_log = structlog.get_logger()


def log_failure(event: str, error: Exception) -> None:
    """An unforeseen error's text may quote a feature value, so only its type and place are told."""
    if isinstance(error, OSError | UserError):
        _log.error(event, cause=str(error))
    else:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{frame.filename}:{frame.lineno}" for frame in frames]
        _log.error(event, cause=type(error).__name__, trace=places)


class Failures:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._since: dict[str, float] = {}

    @contextmanager
    def caught(self, task: str) -> Iterator[None]:
        """Around one step of a loop. Of the failures in a row, only the first is logged."""
        try:
            yield
        except Exception as error:
            self.counts[task] += 1
            if task not in self._since:
                self._since[task] = time.monotonic()
                log_failure(f"{task} failed", error)
        else:
            self._since.pop(task, None)

    def lasting(self, seconds: float) -> list[str]:
        """The tasks that have only failed for this long."""
        now = time.monotonic()
        return [task for task, since in self._since.copy().items() if now - since >= seconds]
