"""Embeddings past the local tier come from Redis, or else from the bundle's file.

The table is ordered most common first, so the local tier is simply its first rows, in pages that
every worker maps.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from threading import BoundedSemaphore
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import redis
import structlog
from redis.backoff import NoBackoff
from redis.retry import Retry

from model_store.bundle import file_names
from model_store.common.compiled import FloatMatrix, IdMatrix
from model_store.common.errors import UserError
from model_store.scoring.embeddings import Fetched
from model_store.scoring.scorer import Scorer
from service.settings import MEGABYTE, Settings
from service.telemetry.tally import Tally

_REST_SECONDS = 0.5
_SOCKET_SECONDS = 1.0
_PENDING_FILLS = 8
_PAGE_BYTES = 4096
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
        # Until this call has ended, a read would only wait behind it.
        self._slow_call: Future[Any] = self._reader.submit(self._greet)

    def tiers_of(self, scorer: Scorer) -> "TieredRows":
        content = scorer.bundle.manifest.checksums[file_names.EMBEDDINGS]
        return TieredRows(scorer.table, content, self, self._settings, self._tally)

    def _greet(self) -> None:
        """With the whole table local, this is the only call that can show a wrong URL."""
        try:
            self._call(lambda client: client.ping())
        except Exception as error:
            self._note_failure("connect", error)

    def _note_failure(self, call: str, error: Exception) -> None:
        self._counters["redis_errors", call] += 1
        if not self._failing:
            is_refused = isinstance(error.__cause__ or error, redis.AuthenticationError)
            cause = "the password was refused" if is_refused else type(error).__name__
            _log.warning("Redis failed; reading embeddings from the bundle", cause=cause)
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

    async def read(self, keys: list[bytes]) -> list[bytes | None] | None:
        """The keys' values, or None if Redis did not answer in time."""
        if not self._slow_call.done() or time.monotonic() < self._rest_until:
            return None
        reading = self._reader.submit(self._call, lambda client: client.mget(keys))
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


class TieredRows:
    """Where each row of one table is read."""

    def __init__(
        self,
        table: FloatMatrix,
        content_hash: str,
        cache: RedisCache,
        settings: Settings,
        tally: Tally,
    ) -> None:
        self._table = table
        self._cache = cache
        self._counters = tally.counters
        self._local_rows = min(int(settings.local_tier_mb * MEGABYTE / table[0].nbytes), len(table))
        self.reads_redis = self._local_rows < len(table)
        # The braces put a table's keys in one cluster slot, which one MGET needs.
        self._prefix = f"ctrserve:{{{content_hash[:16]}}}:".encode()
        random = np.random.default_rng(int(content_hash[:16], 16))
        self._factors = random.integers(0, 2**63, table.shape[1] + 1, np.uint64) * 2 + 1
        self._value = np.dtype([("row", "<f4", table.shape[1:]), ("check", "<u8")])
        # Reading a number from each page brings the local tier into memory.
        table[: self._local_rows].reshape(-1)[:: _PAGE_BYTES // table.itemsize].sum()

    def _checks(self, ids: np.ndarray, rows: FloatMatrix) -> np.ndarray:
        """Ties a value to its table and row, so a damaged or misplaced one reads as a miss."""
        words = rows.view(np.uint32).astype(np.uint64) @ self._factors[1:]
        return np.asarray(words + (ids.astype(np.uint64) + 1) * self._factors[0])

    def count_local(self, lookups: int) -> None:
        self._counters["embedding_lookups", "local"] += lookups

    async def fetch(self, ids: IdMatrix) -> Fetched | None:
        cold = np.flatnonzero(ids >= self._local_rows)
        self.count_local(ids.size - len(cold))
        if not len(cold):
            return None
        wanted = ids.ravel()[cold]
        keys = [b"%b%d" % (self._prefix, row) for row in wanted.tolist()]
        values = await self._cache.read(keys)
        if values is None:
            self._counters["embedding_lookups", "file"] += len(cold)
            return None
        size = self._value.itemsize
        blank = bytes(size)
        found = np.frombuffer(
            b"".join([v if v and len(v) == size else blank for v in values]), self._value
        )
        hit = found["check"] == self._checks(wanted, found["row"])
        hits = np.flatnonzero(hit)
        self._counters["embedding_lookups", "redis"] += len(hits)
        if len(hits) < len(cold):
            self._counters["embedding_lookups", "file"] += len(cold) - len(hits)
            self._fill(np.unique(wanted[~hit]))
        ids = ids.copy()
        ids.ravel()[cold[hits]] = ~hits
        return Fetched(ids, np.ascontiguousarray(found["row"]))

    def _fill(self, ids: np.ndarray) -> None:
        values = np.empty(len(ids), self._value)
        values["row"] = self._table[ids]
        values["check"] = self._checks(ids, values["row"])
        keys = [b"%b%d" % (self._prefix, row) for row in ids.tolist()]
        self._cache.fill(keys, values.view(f"V{self._value.itemsize}").tolist())
