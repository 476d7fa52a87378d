"""How often an endpoint's threads look for work, so that idle endpoints cost next to nothing."""

import time

_BUSY_SECONDS = 5.0
# Short enough that a change still reaches every worker within a second
IDLE_POLL_SECONDS = 0.7


class Pace:
    def __init__(self, may_rest: bool) -> None:
        self._may_rest = may_rest
        self.asked_at = time.time()  # Each request sets it.

    @property
    def is_idle(self) -> bool:
        return self._may_rest and time.time() - self.asked_at > _BUSY_SECONDS

    def pause(self, seconds: float) -> float:
        """That of a loop which waits `seconds` while the endpoint is busy."""
        return IDLE_POLL_SECONDS if self.is_idle else seconds
