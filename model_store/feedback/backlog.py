"""How far the join has fallen behind, as the store's files show it."""

import time

from model_store.feedback.settings import read_window
from model_store.registry.paths import Span, StorePaths

# The monitor looks at least every 30 s.
BEHIND_SECONDS = 120


def join_lag(paths: StorePaths) -> float:
    """Seconds since the window closed on the oldest requests that have not been joined."""
    ends = [Span.of(path).last for path in paths.unjoined_files()]
    return max(time.time() - min(ends) - read_window(paths), 0) if ends else 0.0
