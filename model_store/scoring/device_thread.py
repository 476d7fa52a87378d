"""The one thread of a process that uses the GPU.

ONNX Runtime keeps captured graphs for each thread, and a capture fails if another thread uses the
device meanwhile. Steps run in the order of their arrival, so a load that takes short steps lets
requests pass between them.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import Any

# Not an executor, whose locks a finaliser could meet while its own thread holds them
type _Steps = SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...], Future[Any]]]


def _take_step(steps: _Steps) -> None:
    function, arguments, future = steps.get()
    try:
        future.set_result(function(*arguments))
    except Exception as error:
        future.set_exception(error)


def _work(steps: _Steps) -> None:
    while True:
        _take_step(steps)  # In a frame of its own, so that nothing of a step outlives it


@cache
def _steps() -> _Steps:
    """The thread takes the priority of the first to use it, so that must not be a loader."""
    steps: _Steps = SimpleQueue()
    threading.Thread(target=_work, args=(steps,), name="device", daemon=True).start()
    return steps


def start_on_device[Result](function: Callable[..., Result], *arguments: Any) -> Future[Result]:
    future: Future[Result] = Future()
    _steps().put((function, arguments, future))
    return future


def on_device[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    return start_on_device(function, *arguments).result()
