"""The life of the log's files: open, closed, joined, removed."""

import shutil
from pathlib import Path

from model_store.common.files import is_locked, size_of, sync
from model_store.feedback.ledgers import read_progress
from model_store.feedback.request_ids import TICKS_A_SECOND
from model_store.feedback.settings import LoopSettings, read_window
from model_store.registry.damage import move_aside
from model_store.registry.paths import FEEDBACK_FOLDER_SECONDS, Span, StorePaths
from model_store.registry.store import Store
from training.feedback.joining import join_file

# A second opinion comes about a second after its request.
_OPINION_SECONDS = 2.0
_DAY = 86400


def _is_complete(paths: StorePaths, span: Span) -> bool:
    """Whether its writer will add no more requests to it."""
    progress = read_progress(paths, span.writer)
    return not (progress and progress.is_alive and progress.tick < span.last * TICKS_A_SECOND)


def _unjoined(paths: StorePaths) -> list[Path]:
    joined = {path.stem for path in paths.joined_files()}
    return [path for path in paths.closed_files() if path.stem not in joined]


def _try_joining(store: Store, requests: Path) -> None:
    requests.touch()  # If it kills the monitor, the others go first next time.
    try:
        join_file(store, requests)
    except OSError:
        raise
    except Exception as error:
        move_aside(store.paths, requests, f"joining it raised {type(error).__name__}")


def join_closed(store: Store, now: float) -> int:
    """Returns how many files were joined.

    Moving a file closes it. Feedback is acknowledged only if its request's file was still open
    after the event had reached the disk, so the join sees all of it, whatever the clocks say.
    """
    paths = store.paths
    paths.create_log()
    window = read_window(paths)
    cut_short = sorted(_unjoined(paths), key=lambda path: path.stat().st_mtime)
    count = 0
    for requests in paths.requests_files():
        span = Span.of(requests)
        if span.last + window + _OPINION_SECONDS < now and _is_complete(paths, span):
            closed = requests.rename(paths.closed_file(span))
            sync(paths.requests)
            if not paths.joined_file(span).exists():  # Format 1 left joined requests in place.
                _try_joining(store, closed)
                count += 1
    for closed in cut_short:
        _try_joining(store, closed)
    return count + len(cut_short)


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
    unjoined = set(_unjoined(paths))
    waiting = [Span.of(path) for path in [*paths.requests_files(), *unjoined]]
    needed = min([now - read_window(paths), *(span.first for span in waiting)])
    for folder, first in paths.feedback_folders().items():
        if first + 2 * FEEDBACK_FOLDER_SECONDS < needed:
            shutil.rmtree(folder)
    for ledger in paths.writers.glob("*"):
        if ledger.stat().st_mtime + FEEDBACK_FOLDER_SECONDS < needed and not is_locked(ledger):
            ledger.unlink()

    oldest = now - settings.log_max_days * _DAY
    done = [path for path in paths.closed_files() if path not in unjoined]
    open_bytes = sum(map(size_of, paths.open_files()))
    for path in _excess(done, settings.log_max_mb, oldest, open_bytes):
        path.unlink()
    for path in _excess(paths.joined_files(), settings.history_max_mb, oldest):
        paths.closed_file(Span.of(path)).unlink(missing_ok=True)  # Or it would be joined again.
        path.unlink()
    for path in paths.damaged_files():
        if path.stat().st_ctime < oldest:
            path.unlink()
