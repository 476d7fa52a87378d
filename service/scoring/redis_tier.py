"""Users' rows, and embeddings past the local tier, come from Redis or else from the store's files.

The embeddings are ordered most common first, so the local tier is simply their first rows, in pages
that every worker maps.
"""

from collections.abc import Collection
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from model_store.common.compiled import FloatMatrix, IdMatrix, Int, Ints, kernel
from model_store.entities.forgotten import Forgotten
from model_store.entities.memory import Memory
from model_store.entities.tables.segment import Segment
from model_store.entities.tables.table import Table
from model_store.features.requests.encoding import EncodedParts, Sent
from model_store.scoring.embeddings import Fetched
from model_store.scoring.scorer import Scorer
from service.scoring.loaded_version import Cached
from service.scoring.redis_cache import RedisCache, embeddings_prefix, rows_key
from service.settings import MEGABYTE, Settings
from service.telemetry.tally import Tally

_PAGE_BYTES = 4096
# One round trip asks for at most so many. The files supply the rest.
_MOST_EMBEDDINGS, _MOST_USERS = 4096, 256
_MOST_USER_BYTES = 64 << 10
_CHECK_BYTES = 8
_USER_ROWS = msgspec.msgpack.Decoder(list[tuple[int, bytes]])
_NO_IDS = np.zeros(0, np.int64)


@kernel
def _placed(ids: IdMatrix, local_rows: Int, fetched: Ints) -> tuple[IdMatrix, int, int]:
    """The ids as `Fetched` has them; how many lie past the local tier; how many were fetched."""
    placed = ids.copy()
    cold = hits = 0
    for record in range(ids.shape[0]):
        for slot in range(ids.shape[1]):
            if ids[record, slot] >= local_rows:
                cold += 1
                at = np.searchsorted(fetched, ids[record, slot])
                if at < len(fetched) and fetched[at] == ids[record, slot]:
                    placed[record, slot] = ~at
                    hits += 1
    return placed, cold, hits


class _UserRows:
    """Some users' rows in a table's sorted files. Later changes are in each worker's memory."""

    def __init__(self, table: Table, keys: Collection[int]) -> None:
        self._table = table
        self._keys = list(keys)
        self.redis_keys = [rows_key(table.manifest.key, key) for key in self._keys]
        self.fills: dict[bytes, bytes] = {}

    def _check(self, key: int, content: bytes) -> bytes:
        """Ties a value to its files and its user, so a stale or misplaced one reads as a miss."""
        return xxhash.xxh3_64_digest(self._table.manifest.parts[0].encode() + content, seed=key)

    def table_of(self, values: list[bytes | None], forgotten: Forgotten) -> tuple[Table, int]:
        """A table that has these users' rows, and how many came from Redis."""
        table = self._table
        rows = []
        hits = 0
        for key, redis_key, value in zip(self._keys, self.redis_keys, values, strict=True):
            if value and value[:_CHECK_BYTES] == self._check(key, value[_CHECK_BYTES:]):
                own = _USER_ROWS.decode(value[_CHECK_BYTES:])
                hits += 1
            else:
                own = table.rows_in_base(key)
                content = msgspec.msgpack.encode(own)
                is_gone = key in forgotten.keys(table.manifest.key)
                if table.base.entries.size and len(content) <= _MOST_USER_BYTES and not is_gone:
                    self.fills[redis_key] = self._check(key, content) + content
            rows += [(key, stamp, row) for stamp, row in own]
        return replace(table, base=Segment.of(rows)), hits


class TieredRows:
    """Where each embedding and each user's row of one version is read."""

    def __init__(
        self, scorer: Scorer, memory: Memory, cache: RedisCache, settings: Settings, tally: Tally
    ) -> None:
        self._table = table = scorer.table
        self._memory = memory
        self._cache = cache
        self._counters = tally.counters
        self._local_rows = min(int(settings.local_tier_mb * MEGABYTE / table[0].nbytes), len(table))
        self._is_all_local = self._local_rows == len(table)
        schema = scorer.bundle.schema
        self._user = schema.user if schema.user in schema.stored_fields else None
        self._user_column = schema.column_of(self._user) if self._user else -1
        self.reads_redis = bool(self._user) or not self._is_all_local
        self._prefix = embeddings_prefix(scorer.bundle)
        random = np.random.default_rng(xxhash.xxh3_64_intdigest(self._prefix))
        self._factors = random.integers(0, 2**63, table.shape[1] + 1, np.uint64) * 2 + 1
        self._value = np.dtype([("row", "<f4", table.shape[1:]), ("check", "<u8")])
        # Reading a number from each page brings the local tier into memory.
        table[: self._local_rows].reshape(-1)[:: _PAGE_BYTES // table.itemsize].sum()

    def _checks(self, ids: np.ndarray, rows: FloatMatrix) -> np.ndarray:
        """Ties a value to its table and row, so a damaged or misplaced one reads as a miss."""
        words = rows.view(np.uint32).astype(np.uint64) @ self._factors[1:]
        return np.asarray(words + (ids.astype(np.uint64) + 1) * self._factors[0])

    def _keys(self, ids: np.ndarray) -> list[bytes]:
        return [b"%b%d" % (self._prefix, row) for row in ids.tolist()]

    def _users_of(self, sent: Sent | None) -> _UserRows | None:
        if not (sent and self._user and (table := self._memory.table(self._user))):
            return None
        keys = set(sent.keys[:, self._user_column].tolist()) - {0}
        return _UserRows(table, keys) if 0 < len(keys) <= _MOST_USERS else None

    async def fetch(self, found: EncodedParts) -> Cached | None:
        """Stored fields' embeddings are not asked for, since that would take a second trip."""
        ids = found.encoded.ids
        wanted = _NO_IDS
        if not self._is_all_local:
            wanted = np.unique(ids[ids >= self._local_rows])[:_MOST_EMBEDDINGS].astype(np.int64)
        users = self._users_of(found.sent)
        if not (keys := self._keys(wanted) + (users.redis_keys if users else [])):
            return None
        if (values := await self._cache.read(keys, in_one_slot=not users)) is None:
            self._counters["user_rows", "file"] += len(keys) - len(wanted)
            return None
        tables = {}
        if users and self._user:
            tables[self._user], hits = users.table_of(values[len(wanted) :], self._memory.forgotten)
            self._counters["user_rows", "redis"] += hits
            self._counters["user_rows", "file"] += len(users.redis_keys) - hits
            if users.fills:
                self._cache.fill(list(users.fills), list(users.fills.values()))
        return Cached(*self._embeddings(wanted, values[: len(wanted)]), tables)

    def _embeddings(
        self, wanted: np.ndarray, values: list[bytes | None]
    ) -> tuple[np.ndarray, FloatMatrix]:
        """Those that Redis had."""
        if not values:
            return wanted, self._table[:0]
        size = self._value.itemsize
        blank = bytes(size)
        found = np.frombuffer(
            b"".join([v if v and len(v) == size else blank for v in values]), self._value
        )
        hit = found["check"] == self._checks(wanted, found["row"])
        if not hit.all():
            self._fill(wanted[~hit])
        return wanted[hit], found["row"][hit]

    def place(self, ids: IdMatrix, cached: Cached | None) -> Fetched | None:
        if self._is_all_local:
            self._counters["embedding_lookups", "local"] += ids.size
            return None
        placed, cold, hits = _placed(ids, self._local_rows, cached.ids if cached else _NO_IDS)
        self._counters["embedding_lookups", "local"] += ids.size - cold
        self._counters["embedding_lookups", "redis"] += hits
        self._counters["embedding_lookups", "file"] += cold - hits
        return Fetched(placed, cached.rows) if cached and hits else None

    def _fill(self, ids: np.ndarray) -> None:
        values = np.empty(len(ids), self._value)
        values["row"] = self._table[ids]
        values["check"] = self._checks(ids, values["row"])
        self._cache.fill(self._keys(ids), values.view(f"V{self._value.itemsize}").tolist())
