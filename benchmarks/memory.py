"""Tables and counters at 10 million users and 1 million items, all synthetic."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import common
from harness.processes import CTRSERVE
from harness.redis_servers import Redis
from harness.server import Server
from harness.traffic import arrow_body
from model_store.registry.store import Store
from model_store.registry.tables import read_memory

START, EVENTS_A_SECOND, LOGGED = 1_700_000_000, 100, 500_000
KEY = {"Authorization": "Bearer key"}
ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}
COUNTERS = [
    *(
        f"{each}(item_id)"
        for each in ("shown_2h", "clicked_2h", "rate_2h", "rate_7d", "since_first")
    ),
    *(f"{each}(user_id)" for each in ("shown_1d", "rate_7d", "since_last")),
    *("shown_7d(user_id*item_id)", "rate_7d(user_id*category)", "rate_1d(brand)"),
    "recent_clicks(user_id*item_id)",
]


def write_table(path, key, rows, categories, numbers):
    random = np.random.default_rng(rows)
    columns = {key: np.arange(rows)}
    for name, size in categories.items():
        columns[name] = pa.array([f"{name[:3]}-{n}" for n in range(size)]).take(
            random.integers(size, size=rows)
        )
    columns |= {name: np.round(random.lognormal(2, 1, rows), 2) for name in numbers}
    pq.write_table(pa.table(columns), path)
    return path


def events(options, first, size):
    """Pages of five. Users take turns, so that every one comes; items are skewed."""
    numbers, random = np.arange(first, first + size), np.random.default_rng(first)
    is_filling = first >= LOGGED and first + size <= LOGGED + options.users
    items = (options.items * random.random(size) ** 4).astype(int)
    return pa.table(
        {
            "click": (random.random(size) < 0.05 + items % 7 / 40).astype(np.int8),
            "timestamp": START + numbers // EVENTS_A_SECOND,
            "user_id": (numbers if is_filling else numbers // 5) * 7919 % options.users,
            "item_id": items,
            "device": pa.array(["phone", "desk", "tablet"]).take(numbers // 5 % 3),
        }
    )


def trained(options):
    """v1 has tables and counters, and v2 only the tables."""
    store = Store(options.work / f"memory-{options.users}")
    if not store.versions():
        work = options.work
        attributes = {
            "country": 200,
            "city": 20_000,
            "language": 40,
            "plan": 4,
            "channel": 12,
            "segment": 300,
        }
        users = write_table(
            work / "users.parquet",
            "user_id",
            options.users,
            attributes,
            ["age", "spend", "visits", "tenure"],
        )
        attributes = {"category": 300, "brand": 5000, "colour": 20, "seller": 50_000}
        items = write_table(
            work / "items.parquet", "item_id", options.items, attributes, ["price", "weight"]
        )
        pq.write_table(events(options, 0, LOGGED), log := work / "events.parquet")
        settings = common.ONE_EPOCH | {"live": COUNTERS, "user": "user_id"}
        config = "--config", common.write_config(work / "memory.toml", settings)
        result = common.train(log, store.root, "--table", users, "--table", items, *config)
        print(f"Reading both tables and training on {LOGGED:,} rows: {result['seconds']:.0f} s")
        common.train(
            log, store.root, "--table", "user_id", "--table", "item_id", "--no-live", *config
        )
    return store


def send(server, bodies, headers=KEY):
    def post(body):
        return (
            server.client.post("/events", content=body, headers=headers)
            .raise_for_status()
            .json()["accepted"]
        )

    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(post, bodies))


def pinned(store, **more):
    return Server(store.root, prefix=common.SERVER_CORE, feedback_key="key", **more)


class Traffic:
    """The events that follow the log's, on a store whose counters know every user."""

    def __init__(self, options):
        self.options, self.store = options, trained(options)
        self._progress = self.store.root / "events-sent"
        if not self._progress.exists():
            self._progress.write_text(str(LOGGED))
            with pinned(self.store) as server:
                started = time.perf_counter()
                for _ in range(options.users // 1_000_000):
                    send(
                        server,
                        [arrow_body(table) for table in self.tables(50_000, 20)],
                        KEY | ARROW,
                    )
                rate = options.users / (time.perf_counter() - started)
                print(
                    f"An event for each user, as Arrow and with making them: {rate:,.0f} a second"
                )

    def tables(self, size, number):
        first = int(self._progress.read_text())
        self._progress.write_text(str(first + size * number))
        return [events(self.options, first + at * size, size) for at in range(number)]

    def bodies(self, size, number):
        return [
            msgspec.json.encode({"records": table.to_pylist()})
            for table in self.tables(size, number)
        ]

    def requests(self, size, users=None):
        random = np.random.default_rng(size)
        now = START + int(self._progress.read_text()) // EVENTS_A_SECOND
        users = random.integers(self.options.users, size=20_000) if users is None else users
        bodies = (
            {
                "context": {"user_id": user, "device": "phone", "timestamp": now},
                "columns": {
                    "item_id": (self.options.items * random.random(size) ** 4).astype(int).tolist()
                },
            }
            for user in users.tolist()
        )
        return common.write_bodies(self.options.work / f"ids-{size}", bodies)


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 2**20


def intake(traffic):
    rows = []
    with pinned(traffic.store) as server:
        for size, number in ((10_000, 150), (1000, 1000), (100, 3000), (1, 3000)):
            bodies = traffic.bodies(size, number)
            started = time.perf_counter()
            accepted = send(server, bodies)
            rows.append([f"{size:,}", f"{accepted / (time.perf_counter() - started):,.0f}"])
    common.print_table(
        "/events as JSON, with saving and merging on the same core",
        ["Batch", "Events a second"],
        rows,
    )


@contextmanager
def steady_feed(server, bodies, gap):
    def feed():
        started = time.perf_counter()
        for at, body in enumerate(bodies):
            time.sleep(max(started + at * gap - time.perf_counter(), 0))
            server.client.post("/events", content=body, headers=KEY).raise_for_status()

    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(feed)
        yield
        feeding.result()


def scoring(traffic):
    seconds, rows = traffic.options.seconds, []
    with pinned(traffic.store) as server:
        url = server.url + "/predict"
        for size, connections in ((1, 32), (100, 8), (500, 8)):
            common.load(url, traffic.requests(size), connections, 2)
            alone, fed = [], []
            for _ in range(traffic.options.rounds):
                bodies, requests = traffic.bodies(500, 10 * seconds), traffic.requests(size)
                alone.append(common.load(url, requests, connections, seconds))
                with steady_feed(server, bodies, 0.1):
                    fed.append(common.load(url, requests, connections, seconds))
            assert not any(each["failed"] + each["shed"] for each in alone + fed)
            before, after = (np.mean([each["rate"] for each in runs]) for runs in (alone, fed))
            lone = common.load(url, requests, 1, 2)
            rows.append([size, f"{before:,.0f}", f"{lone['p50']:.2f}", f"{after / before:.0%}"])
        assert server.metric("counted_records_total") == server.metric(
            "counted_records_total", state="counted"
        )
    headings = ["Item ids", "Requests a second", "Alone, ms", "Beside 5,000 events a second"]
    common.print_table("Scoring ids", headings, rows)


def workers(traffic):
    with Server(traffic.store.root, feedback_key="key", workers=2) as server:
        server.wait_for_workers(2)
        send(server, traffic.bodies(1000, 200))
        common.load(server.url + "/predict", traffic.requests(100), 32, 10)
        found = sorted((each.memory_info() for each in server.family()), key=lambda each: each.rss)
        own = ", ".join(f"{(each.rss - each.shared) / 2**20:.0f}" for each in found[-2:])
    memory = read_memory(traffic.store)
    memory.sweep(grace=0)
    sizes = [f"{each.manifest.key} {megabytes(each.folder):,.0f}" for each in memory.stored_tables]
    sizes.append(f"counters {megabytes(memory.counters.folder):,.0f}")
    print(f"\nMB on disk, which workers map: {', '.join(sizes)}. MB of each worker's own: {own}.")


def keep_in_memory(folder, share):
    """Of each file, only its start. Rows lie in the order of their hashes."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            for advice in (os.POSIX_FADV_DONTNEED, os.POSIX_FADV_RANDOM):
                os.posix_fadvise(file.fileno(), 0, 0, advice)
            while file.tell() < share * path.stat().st_size:
                file.read(1 << 20)


def redis(traffic):
    """Each run is short and has a new worker and new users, so little more comes into memory."""
    options, store = traffic.options, traffic.store
    table = read_memory(store).stored_table("user_id")
    users = np.random.default_rng(0).choice(options.users, 300_000, replace=False)
    shares = iter(np.array_split(users, 4 * options.rounds))
    common.run(*CTRSERVE, "activate", "v2", "--store", store.root)
    rows = []
    with Redis(prefix=common.LOAD_CORE) as cache:
        with pinned(store, redis_url=cache.url) as server:
            for some in np.array_split(users, len(users) // 100):
                columns = {"user_id": some.tolist(), "item_id": [1] * len(some)}
                server.client.post(
                    "/predict", json={"context": {"device": "phone"}, "columns": columns}
                ).raise_for_status()
        for share in (1, 0.25):
            for title, more in (("Files", {}), ("Redis", {"redis_url": cache.url})):
                runs = []
                for _ in range(options.rounds):
                    keep_in_memory(table.folder, share)
                    with pinned(store, **more) as server:
                        url = server.url + "/predict"
                        common.load(url, traffic.requests(10, users[:10]), 32, 1)
                        runs.append(common.load(url, traffic.requests(10, next(shares)), 32, 2))
                        hits = server.metric("user_rows_total", tier="redis")
                found = common.medians(runs)
                assert bool(hits) == bool(more)
                rows.append([f"{share:.0%}", title, f"{found['rate']:,.0f}", f"{found['p99']:.0f}"])
    common.run(*CTRSERVE, "activate", "v1", "--store", store.root)
    headings = ["Of the user table, in memory", "Users from", "Requests a second", "p99, ms"]
    common.print_table("10 ids for another user each time, 32 connections", headings, rows)


if __name__ == "__main__":
    parts = {"intake": intake, "scoring": scoring, "workers": workers, "redis": redis}
    options = common.arguments(
        __doc__, parts, users=10_000_000, items=1_000_000, seconds=6, rounds=3
    )
    traffic = Traffic(options)
    for part in options.only:
        keep_in_memory(traffic.store.paths.memory, 1)
        parts[part](traffic)
