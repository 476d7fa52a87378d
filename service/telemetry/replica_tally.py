"""The counters of all of a replica's workers, which share them through files."""

import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from model_store.common.compiled import Doubles
from model_store.common.files import replacing
from service.telemetry.tally import Key, Tally

SNAPSHOT_SECONDS = 0.25
_SNAPSHOT = msgspec.msgpack.Decoder(list[tuple[Key, list[float]]])


class ReplicaTally:
    def __init__(self, own: Tally, folder: Path | None, name: str) -> None:
        """A replica with one worker needs no folder."""
        self._own = own
        self._folder = folder
        self._name = name

    async def share(self) -> None:
        """Every worker calls this each `SNAPSHOT_SECONDS`."""
        if self._folder:
            await asyncio.to_thread(self._snapshot)

    async def wait_for_others(self) -> None:
        """Until every worker has shared what it had counted at the call."""
        if self._folder:
            await asyncio.sleep(1.5 * SNAPSHOT_SECONDS)

    def _snapshot(self) -> bytes:
        snapshot = self._own.snapshot()
        if self._folder:
            with suppress(OSError), replacing(self._folder / self._name, durable=False) as file:
                file.write(snapshot)
        return snapshot

    def totals(self) -> dict[Key, Doubles]:
        shared = self._folder.glob("[!.]*") if self._folder else ()
        others = [path.read_bytes() for path in shared if path.name != self._name]
        totals: dict[Key, Doubles] = {}
        for snapshot in [self._snapshot(), *others]:
            for key, values in _SNAPSHOT.decode(snapshot):
                totals[key] = totals.get(key, 0.0) + np.array(values)
        return totals
