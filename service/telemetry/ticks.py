"""Gives each of a worker's requests a tick of its own."""

import secrets
import time

from model_store.feedback.request_ids import TICKS_A_SECOND


class Ticks:
    """A writer's ticks only rise. So when the clock steps back, the worker becomes a new writer."""

    def __init__(self) -> None:
        self.writer = secrets.token_hex(4)
        self._last = 0

    def next(self) -> int:
        now = time.time_ns() // 1_000_000 << 12
        if now > self._last:
            self._last = now
        elif self._last - now > TICKS_A_SECOND:
            self.writer = secrets.token_hex(4)
            self._last = now
        else:
            self._last += 1
        return self._last
