"""Work that reads users' files or rewrites the store, which a worker leaves to a child process."""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from pydantic import ImportString

from model_store.common.data_models import Strict
from model_store.common.errors import NotReady
from model_store.common.processes import exit_with_parent

_NICENESS = 7
_ONE_AT_A_TIME = asyncio.Lock()

Chore = Callable[..., dict[str, Any]]


class Chores(Strict):
    """The command line supplies them, since the service imports nothing of training."""

    put_table: ImportString[Chore]
    forget: ImportString[Chore]


def _begin(parent: int) -> None:
    exit_with_parent(parent, signal.SIGKILL)
    os.nice(_NICENESS)


def _run(chore: Chore, arguments: tuple[Any, ...]) -> dict[str, Any]:
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _begin, (os.getpid(),)
    ) as pool:
        try:
            return pool.submit(chore, *arguments).result()
        except BrokenProcessPool:
            raise NotReady(
                "The process that did this was killed, as when memory runs out."
            ) from None


async def in_child(chore: Chore, *arguments: Any) -> dict[str, Any]:
    async with _ONE_AT_A_TIME:
        return await asyncio.to_thread(_run, chore, arguments)
