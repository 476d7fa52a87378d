"""Writes that arrive while the disk is busy share the next one."""

import asyncio
from collections.abc import Callable, Sequence


class SharedWrites[Item, Result]:
    def __init__(self, write: Callable[[list[Item]], list[Result]]) -> None:
        """`write` runs on a thread, and gives a result for each item."""
        self._write = write
        self._waiting: list[Item] = []
        self._next_write: asyncio.Task[list[Result]] | None = None
        self._disk = asyncio.Lock()

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        first = len(self._waiting)
        self._waiting += items
        self._next_write = self._next_write or asyncio.create_task(self._write_waiting())
        return (await asyncio.shield(self._next_write))[first : first + len(items)]

    async def _write_waiting(self) -> list[Result]:
        async with self._disk:
            items = self._waiting
            self._waiting = []
            self._next_write = None
            return await asyncio.to_thread(self._write, items)
