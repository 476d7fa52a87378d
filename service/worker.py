"""One worker process: its endpoints, which come and go, and what they share."""

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path

from model_store.common.errors import NotFound, quoted
from model_store.common.failures import Failures
from model_store.registry.store import Store
from model_store.scoring.runtime import Device
from service.chores import Chores
from service.endpoint import Endpoint, Shared
from service.scoring.memory_watcher import MemoryWatcher
from service.settings import Settings
from service.telemetry.replica_tally import SNAPSHOT_SECONDS
from service.telemetry.tally import Tally

_FIRST_LOAD_SECONDS = 20.0
_FINDING_SECONDS = 0.2
# The folder of endpoints is listed this often even if it seems unchanged.
_LISTING_SECONDS = 5
# How long the loop may wait for the GIL while another thread loads a version or answers an admin.
_GIL_TURN_SECONDS = 0.0002


def _is_running(task: asyncio.Task[None]) -> bool:
    return not task.done()


class Worker:
    def __init__(self, settings: Settings, device: Device, folder: Path, chores: Chores) -> None:
        """The workers of one replica share `folder`."""
        self.chores = chores
        self.settings = settings
        self.device = device
        store = Store(settings.store)
        # What belongs to the whole worker is counted with the default endpoint.
        failures = Failures()
        tally = Tally(failures)
        cache = None
        if settings.redis_url and device == "cpu":
            from service.scoring.redis_cache import RedisCache

            cache = RedisCache(settings, tally)
        self._memory = MemoryWatcher(store, folder, cache, failures)
        self._shared = Shared(settings, device, folder, self._memory, cache)
        self.default = Endpoint(store, self._shared, tally, failures)
        self._named: dict[str, Endpoint] = {}
        self._memory.endpoints = [self.default.memory]
        self._listed: tuple[int, int] | None = None

    def endpoints(self) -> list[Endpoint]:
        """The default one first."""
        return [self.default, *self._named.values()]

    def endpoint(self, name: str | None) -> Endpoint:
        if name is None or name == self.settings.name:
            return self.default
        if endpoint := self._named.get(name):
            return endpoint
        raise NotFound(
            f"There is no endpoint or model {quoted(name)}. The default one is "
            f"{self.settings.name!r}, and /admin/endpoints lists the others."
        )

    def _list_if_changed(self) -> list[Store] | None:
        store = self.default.store
        changed = 0
        with suppress(FileNotFoundError):
            changed = store.paths.endpoints.stat().st_mtime_ns
        stamp = changed, int(time.monotonic() / _LISTING_SECONDS)
        if stamp == self._listed:
            return None
        stores = store.named_endpoints()
        self._listed = stamp
        return stores

    async def _open(self, store: Store) -> None:
        failures = Failures()
        endpoint = await asyncio.to_thread(Endpoint, store, self._shared, Tally(failures), failures)
        endpoint.start()
        await asyncio.to_thread(endpoint.wait_until_started, _FIRST_LOAD_SECONDS)
        self._named[store.endpoint or ""] = endpoint

    async def _find_endpoints(self) -> None:
        if (stores := await asyncio.to_thread(self._list_if_changed)) is None:
            return
        roots = {store.root for store in stores}
        for name, endpoint in list(self._named.items()):
            if endpoint.store.root not in roots:
                await self._named.pop(name).stop()
        for store in stores:
            if store.endpoint not in self._named:
                await self._open(store)
        self._memory.endpoints = [each.memory for each in self.endpoints()]
        self.default.watcher.report_endpoints(
            [each.store.root.name for each in self._named.values()]
        )

    async def _follow_endpoints(self) -> None:
        while True:
            await asyncio.sleep(_FINDING_SECONDS)
            with self.default.failures.caught("finding the endpoints"):
                await self._find_endpoints()

    async def _keep_statistics(self) -> None:
        while True:
            await asyncio.sleep(SNAPSHOT_SECONDS)
            for endpoint in self.endpoints():
                await endpoint.keep_statistics()

    def _wait_for_first_loads(self) -> None:
        deadline = time.monotonic() + _FIRST_LOAD_SECONDS
        self.default.wait_until_started(_FIRST_LOAD_SECONDS)
        for endpoint in self.endpoints():
            endpoint.watcher.first_load_ended.wait(deadline - time.monotonic())

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        if self.settings.log_impressions:
            import_module("model_store.feedback.requests_log")  # Before any request waits for it
        self.default.watcher.report_endpoints([])
        self.default.start()
        for thread in self._memory.threads:
            thread.start()
        with self.default.failures.caught("finding the endpoints"):
            await self._find_endpoints()
        await asyncio.to_thread(self._wait_for_first_loads)
        sys.setswitchinterval(_GIL_TURN_SECONDS)
        gc.freeze()  # Later collections then skip everything that the imports made.
        tasks = [
            asyncio.create_task(self._follow_endpoints(), name="endpoints"),
            asyncio.create_task(self._keep_statistics(), name="statistics"),
        ]
        watched = self.default.vitals.watched
        watched |= {thread.name: thread.is_alive for thread in self._memory.threads}
        watched |= {task.get_name(): partial(_is_running, task) for task in tasks}
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            for endpoint in self.endpoints():
                await endpoint.stop()
            for thread in self._memory.threads:
                thread.stop()
