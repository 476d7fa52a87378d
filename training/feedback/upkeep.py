"""The life of the log's files: open, closed, joined, removed."""

import shutil
from pathlib import Path

from model_store.common.files import is_locked, size_of, sync
from model_store.feedback.ledgers import read_progress
from model_store.feedback.request_ids import TICKS_A_SECOND
from model_store.feedback.settings import LoopSettings, read_window
from model_store.registry.damage import move_aside
from model_store.registry.paths import (
    FEEDBACK_FOLDER_SECONDS,
    OUTCOME_FOLDER_SECONDS,
    Span,
    StorePaths,
)
from model_store.registry.store import Store
from training.feedback.event_index import unreadable_lines
from training.feedback.joining import join_file, keep_aside

# Held while the log's files are joined, moved or removed
LOG_MOVES_LOCK = "log-moves"
# A second opinion comes about a second after its request.
_OPINION_SECONDS = 2.0
_DAY = 86400


def _is_complete(paths: StorePaths, span: Span) -> bool:
    """Whether its writer will add no more requests to it."""
    progress = read_progress(paths, span.writer)
    return not (progress and progress.is_alive and progress.tick < span.last * TICKS_A_SECOND)


def _try_joining(store: Store, requests: Path) -> None:
    span = Span.of(requests)
    requests.touch()  # If it kills the monitor, the others go first next time.
    try:
        # Format 1 left joined requests among the open ones.
        if not store.paths.joined_file(span).exists():
            join_file(store, requests)
    except OSError:
        raise
    except Exception as error:
        move_aside(store.paths, requests, f"joining it raised {type(error).__name__}")
    else:
        requests.rename(store.paths.closed_file(span))


def join_closed(store: Store, now: float) -> int:
    """Returns how many files were joined.

    Moving a file closes it. Feedback is acknowledged only if its request's file was still open
    after the event had reached the disk, so the join sees all of it, whatever the clocks say.
    """
    paths = store.paths
    paths.create_log()
    window = read_window(paths)
    for requests in paths.requests_files():
        span = Span.of(requests)
        if span.last + window + _OPINION_SECONDS < now and _is_complete(paths, span):
            requests.rename(paths.closing_file(span))
    if closing := sorted(paths.closing_files(), key=lambda path: path.stat().st_mtime):
        sync(paths.requests)
    for requests in closing:
        _try_joining(store, requests)
    return len(closing)


def _excess(files: list[Path], megabytes: float, oldest: float, other_bytes: int = 0) -> list[Path]:
    """Those that are too old, and the oldest of the rest for as long as all are too large."""
    sizes = list(map(size_of, files))
    excess = sum(sizes) + other_bytes - megabytes * 2**20
    removed = []
    for path, size in zip(files, sizes, strict=True):
        if excess > 0 or Span.of(path).last < oldest:
            removed.append(path)
            excess -= size
    return removed


def prune_log(paths: StorePaths, settings: LoopSettings, now: float) -> None:
    """Nothing that waits to be joined is ever removed; sampling keeps that within its budget."""
    waiting = map(Span.of, paths.unjoined_files())
    needed = min([now - read_window(paths), *(span.first for span in waiting)])
    for folder, first in paths.feedback_folders().items():
        if first + 2 * FEEDBACK_FOLDER_SECONDS < needed:
            for path in folder.iterdir():
                if lines := unreadable_lines(path):
                    keep_aside(paths, path, "events", lines, "some events cannot be read")
            shutil.rmtree(folder)
    for ledger in paths.writers.glob("*"):
        if ledger.stat().st_mtime + FEEDBACK_FOLDER_SECONDS < needed and not is_locked(ledger):
            ledger.unlink()

    oldest = now - settings.log_max_days * _DAY
    open_bytes = sum(map(size_of, paths.open_files()))
    for path in _excess(paths.closed_files(), settings.log_max_mb, oldest, open_bytes):
        path.unlink()
    for path in _excess(paths.joined_files(), settings.history_max_mb, oldest):
        path.unlink()
    kept = (Span.of(path).first for path in [*paths.joined_files(), *paths.unjoined_files()])
    needed = min([needed, *kept])
    for folder, first in paths.outcomes_folders().items():
        if first + OUTCOME_FOLDER_SECONDS < needed:
            shutil.rmtree(folder)
    for path in paths.damaged_files():
        if path.stat().st_ctime < oldest:
            path.unlink()
