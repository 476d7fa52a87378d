"""Processes that start quickly, and do not outlive the one that started them."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

_RESTART_SECONDS = 2.0


@contextmanager
def quick_imports() -> Iterator[None]:
    """Imports make many objects and no garbage, so the collector skips them, now and later."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def exit_with_parent(parent: int, how: signal.Signals = signal.SIGTERM) -> None:
    """After a kill -9 of the parent, an orphan would keep its port or its job."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), how)

    threading.Thread(target=watch, name="parent-watch", daemon=True).start()


def _run_child(parent: int, target: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    exit_with_parent(parent, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    target(*arguments)


def start_child(
    target: Callable[..., object], *arguments: Any, method: str = "spawn"
) -> BaseProcess:
    """`method` is multiprocessing's start method."""
    context: Any = multiprocessing.get_context(method)
    process: BaseProcess = context.Process(target=_run_child, args=(os.getpid(), target, arguments))
    process.start()
    return process


@contextmanager
def supervised(target: Callable[..., object], *arguments: Any) -> Iterator[None]:
    """Keep a child running for the length of the block, and start it again if it dies."""
    stopping = threading.Event()

    def keep_running() -> None:
        process = None
        while not stopping.wait(_RESTART_SECONDS if process else 0):
            if not (process and process.is_alive()):
                process = start_child(target, *arguments)
        if process:
            process.terminate()
            process.join(10)
            process.kill()

    thread = threading.Thread(target=keep_running, name="supervisor")
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
