"""Which requests to log, when traffic outruns the log's budget."""

import math
import time

from model_store.common.files import size_of
from model_store.feedback.ledgers import count_writers
from model_store.feedback.settings import read_window
from model_store.registry.paths import StorePaths

_LOOK_SECONDS = 1.0


class LogSampler:
    """The share is the room that is left, over what the recent traffic would take.

    So nothing is dropped until about half of the budget is in use, and the budget is never
    reached. The share depends on no request's own content, and so biases no click rate.
    """

    def __init__(self, paths: StorePaths, budget_bytes: float) -> None:
        self.share = 1.0
        self.used_bytes = 0
        self._paths = paths
        self._budget = budget_bytes
        self._recent_bytes = 0.0
        self._recent_seconds = 1.0
        self._stored_a_byte = 1.0  # After compression
        self._writers = 1
        self._updated = time.monotonic()
        self._looked = -math.inf

    def update(self, offered: int, taken: int, stored: int) -> None:
        """With the bytes, since the last update, of all requests, of those taken, and of files."""
        now = time.monotonic()
        if taken and stored:
            self._stored_a_byte += 0.2 * (stored / taken - self._stored_a_byte)
        self.used_bytes += stored * self._writers
        self._recent_bytes *= math.exp((self._updated - now) / self._recent_seconds)
        self._recent_bytes += offered
        self._updated = now
        if now - self._looked >= _LOOK_SECONDS:
            self._looked = now
            self.used_bytes = sum(map(size_of, self._paths.open_files()))
            self._writers = max(count_writers(self._paths), 1)
            # A quarter of the time for which a file stays open
            self._recent_seconds = (1.1 * read_window(self._paths) + 4) / 4
        wanted = self._recent_bytes * self._stored_a_byte * self._writers
        self.share = min(max(self._budget - self.used_bytes, 0) / max(wanted, 1), 1)
