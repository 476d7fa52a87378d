"""Threads for work that grows with a request's size, so that the event loop is never held long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from model_store.common.errors import Overloaded

# Work that has waited this long is refused, since its client has probably gone.
LONGEST_WAIT_SECONDS = 10.0
# A second thread lets one slow request be passed. More would only take memory and the GIL.
_THREADS = ThreadPoolExecutor(2, "side")


def expired() -> Overloaded:
    return Overloaded(f"The request waited over {LONGEST_WAIT_SECONDS:.0f} s; try again shortly.")


async def aside[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    deadline = perf_counter() + LONGEST_WAIT_SECONDS

    def run() -> Result:
        if perf_counter() > deadline:
            raise expired()
        return function(*arguments)

    return await asyncio.get_running_loop().run_in_executor(_THREADS, run)
