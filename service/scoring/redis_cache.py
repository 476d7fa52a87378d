"""The connection to Redis, which only ever holds copies of what the store has."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from operator import methodcaller
from threading import BoundedSemaphore
from typing import Any
from urllib.parse import urlsplit

import redis
import structlog
from redis.backoff import NoBackoff
from redis.retry import Retry

from model_store.bundle import file_names
from model_store.bundle.reader import Bundle
from model_store.bundle.values import embedding_rows
from model_store.common.errors import UserError
from model_store.entities.forgotten import ForgottenValue
from model_store.entities.memory import Memory, folder_name
from model_store.registry.store import Store
from service.settings import Settings
from service.telemetry.tally import Tally

_REST_SECONDS = 0.5
_SOCKET_SECONDS = 1.0
_PENDING_FILLS = 8
_PURGE_RETRY_SECONDS = 5.0
_PURGE_WAIT_SECONDS = 0.25
_log = structlog.get_logger()


def check_url(url: str) -> None:
    """No error quotes the URL, since a stray character makes any part of it the password."""
    try:
        parts = urlsplit(url)
        if "@" in parts.path + parts.fragment or ("@" in parts.query and "@" not in parts.netloc):
            raise ValueError
        redis.ConnectionPool.from_url(url)
    except ValueError:
        raise UserError(
            "The Redis URL must have the form redis://[user:password@]host:port/db, or rediss:// "
            "or unix://. In a password, write / as %2F, ? as %3F and # as %23."
        ) from None


def embeddings_prefix(bundle: Bundle) -> bytes:
    """The braces put a version's keys in one cluster slot."""
    return b"ctrserve:{%b}:" % bundle.manifest.checksums[file_names.EMBEDDINGS][:16].encode()


def rows_key(table_key: str, key: int) -> bytes:
    return b"ctrserve:%b:%016x" % (folder_name(table_key).encode(), key)


def _keys_holding(store: Store, values: list[ForgottenValue]) -> list[bytes]:
    keys = [rows_key(value.field, value.key) for value in values]
    for bundle in (bundle for each in store.every_endpoint() for bundle in each.bundles()):
        rows = (row for value in values for row in embedding_rows(bundle, value.field, value.key))
        keys += [b"%b%d" % (embeddings_prefix(bundle), row) for row in rows]
    return keys


class RedisCache:
    """Redis is only ever called from other threads, so that no socket or name lookup can hold
    the event loop, or a request past its deadline."""

    def __init__(self, settings: Settings, tally: Tally) -> None:
        self._settings = settings
        self._tally = tally
        self._counters = tally.counters
        self._reader, self._filler = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._fills = BoundedSemaphore(_PENDING_FILLS)
        self._client: Any = None
        self._rest_until = 0.0
        self._failing = False
        self._purged = 0  # How many of the forgotten values
        self._next_purge = 0.0
        # Until this call has ended, a read would only wait behind it.
        self._slow_call: Future[Any] = self._reader.submit(self._greet)

    def _greet(self) -> None:
        """With the whole table local, this is the only call that can show a wrong URL."""
        try:
            self._call(lambda client: client.ping())
        except Exception as error:
            self._note_failure("connect", error)

    def _note_failure(self, call: str, error: BaseException) -> None:
        self._counters["redis_errors", call] += 1
        if not self._failing:
            is_refused = isinstance(error.__cause__ or error, redis.AuthenticationError)
            cause = "the password was refused" if is_refused else type(error).__name__
            _log.warning("Redis failed; reading from the store", cause=cause)
        self._failing = True

    def _call(self, command: Callable[[Any], Any]) -> Any:
        if self._client is None:
            kind = redis.RedisCluster if self._settings.redis_cluster else redis.Redis
            self._client = kind.from_url(
                self._settings.redis_url or "",
                socket_timeout=_SOCKET_SECONDS,
                socket_connect_timeout=_SOCKET_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
        return command(self._client)

    async def read(self, keys: list[bytes], in_one_slot: bool = True) -> list[bytes | None] | None:
        """The keys' values, or None if Redis did not answer in time."""
        if not self._slow_call.done() or time.monotonic() < self._rest_until:
            return None
        # Keys in several slots go to their nodes side by side.
        command = "mget" if in_one_slot or not self._settings.redis_cluster else "mget_nonatomic"
        reading = self._reader.submit(self._call, methodcaller(command, keys))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._settings.redis_deadline_ms / 1000):
                    await asyncio.wrap_future(reading)
            # A busy loop may notice the deadline before an answer that came in time.
            values: list[bytes | None] = reading.result(0)
        except Exception as error:  # Whatever went wrong, the file has the same rows.
            self._note_failure("read", error)
            self._slow_call = reading
            self._rest_until = time.monotonic() + _REST_SECONDS
            return None
        self._failing = False
        return values

    def fill(self, keys: list[bytes], values: list[bytes]) -> None:
        def write(client: Any) -> None:
            pipeline = client.pipeline(transaction=False)
            for key, value in zip(keys, values, strict=True):
                pipeline.set(key, value, ex=self._settings.redis_ttl_seconds)
            pipeline.execute()

        def finish(done: Future[Any]) -> None:
            self._fills.release()
            if done.exception():
                self._counters["redis_errors", "fill"] += 1

        if self._fills.acquire(blocking=False):
            self._filler.submit(self._call, write).add_done_callback(finish)
        else:
            self._counters["redis_errors", "fill_dropped"] += 1

    def forget(self, store: Store, memory: Memory) -> None:
        """Delete what is cached of newly forgotten values. If that fails, a later call does it."""
        values = memory.forgotten.values[self._purged :]
        if not values or time.monotonic() < self._next_purge:
            return
        expired = time.time() - self._settings.redis_ttl_seconds

        def purge(client: Any) -> None:
            recent = [value for value in values if value.time > expired]
            if keys := _keys_holding(store, recent):
                client.delete(*keys)
            # A value in any other column may be in any row of a table.
            for field in {value.field for value in recent}:
                for table in memory.tables:
                    if table.manifest.column_of_field(field) not in (
                        -1,
                        table.manifest.column_of(table.manifest.key),
                    ):
                        pattern = rows_key(table.manifest.key, 0)[:-16] + b"*"
                        found = client.scan_iter(pattern, 10_000)
                        while some := list(islice(found, 10_000)):
                            client.delete(*some)

        def finish(done: Future[Any]) -> None:
            if error := done.exception():
                self._note_failure("forget", error)
            else:
                self._purged = purged
            self._next_purge = time.monotonic() + (_PURGE_RETRY_SECONDS if error else 0)

        purged = self._purged + len(values)
        self._next_purge = math.inf
        purging = self._filler.submit(self._call, purge)  # Behind any fill that is waiting
        purging.add_done_callback(finish)
        with suppress(Exception):
            purging.result(_PURGE_WAIT_SECONDS)
