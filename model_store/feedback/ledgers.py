"""How far each writer of the impression log has put its requests on the disk."""

import os
from contextlib import ExitStack
from typing import NamedTuple

from model_store.common.files import is_locked, locked, sync
from model_store.registry.paths import StorePaths


class Ledger:
    """The writer's side. It holds the file's lock for as long as it may write more."""

    def __init__(self, paths: StorePaths, writer: str, tick: int = 0) -> None:
        paths.create_log()
        path = paths.ledger(writer)
        with ExitStack() as stack:
            stack.enter_context(locked(path))
            self._file = stack.enter_context(path.open("r+b", buffering=0))
            self.record(tick)  # Later writes then need no free space.
            sync(path.parent)
            self.close = stack.pop_all().close

    @property
    def is_deleted(self) -> bool:
        return not os.fstat(self._file.fileno()).st_nlink

    def record(self, tick: int) -> None:
        os.pwrite(self._file.fileno(), b"%016x" % tick, 0)
        os.fsync(self._file.fileno())
        self.tick = tick


class Progress(NamedTuple):
    tick: int  # Every logged request up to this one is on the disk.
    is_alive: bool


def read_progress(paths: StorePaths, writer: str) -> Progress | None:
    path = paths.ledger(writer)
    is_alive = is_locked(path)  # First, since a dead writer's tick is final.
    try:
        return Progress(int(path.read_bytes(), 16), is_alive)
    except FileNotFoundError:
        return None
    except ValueError:
        return Progress(0, is_alive)


def count_writers(paths: StorePaths) -> int:
    return sum(map(is_locked, paths.writers.glob("*")))
