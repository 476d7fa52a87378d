"""What it costs to run the service: Redis, logging, swaps, overload, workers and batch scoring."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from timeit import repeat

import numpy as np
import pyarrow as pa

from benchmarks import common
from benchmarks.common.swaps import through_swaps
from harness.processes import CTRSERVE, Process
from harness.redis_servers import Redis, RedisCluster
from harness.server import Server
from harness.traffic import arrow_body
from model_store.bundle import file_names
from model_store.features.requests.json import encode_records
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer

SIZES = {1: 32, 100: 8}  # Records in a request, and connections


def pinned(store, **options):
    return Server(store.root, prefix=common.SERVER_CORE, **options)


def bodies(options, size):
    return common.write_bodies(options.work / f"bodies-of-{size}", common.requests_of(size))


def scratch_copy(options, store):
    shutil.rmtree(options.work / "scratch", ignore_errors=True)
    return Store(shutil.copytree(store.root, options.work / "scratch"))


def bare_rate(store):
    """Records a second through the graph alone, on one core."""
    scorer = Scorer(store.bundle())
    embedded = scorer.embed(
        encode_records(scorer.encoder, common.request_records()[: scorer.batch_limit])
    )
    return (
        10
        * scorer.batch_limit
        / median(repeat(lambda: scorer.infer(embedded), number=10, repeat=50))
    )


def features(options):
    """Redis runs on the load's core."""
    store, paths = (
        common.served_store(options.work),
        {size: bodies(options, size) for size in SIZES},
    )
    tenth = (store.bundle().path / file_names.EMBEDDINGS).stat().st_size / 10 / 2**20
    with ExitStack() as stack:
        cache, cluster = (
            stack.enter_context(kind(prefix=common.LOAD_CORE)) for kind in (Redis, RedisCluster)
        )
        settings = {
            "Defaults": {},
            "Redis, table in the local tier": {"redis_url": cache.url},
            "Redis, a tenth in the local tier": {"redis_url": cache.url, "local_tier_mb": tenth},
            "Redis Cluster, a tenth": {
                "redis_url": cluster.url,
                "local_tier_mb": tenth,
                "redis_cluster": True,
            },
            "Impression logging": {"log_impressions": True},
        }
        logged, servers = scratch_copy(options, store), {}
        for name, each in settings.items():
            servers[name] = stack.enter_context(
                pinned(logged if "log_impressions" in each else store, **each)
            )
            common.load(servers[name].url + "/predict", paths[100], 8, 2)
            common.pause(servers[name])
        runs = {(name, size): [] for size in SIZES for name in servers}
        for _ in range(options.rounds):
            for (name, size), found in runs.items():
                with common.resumed(servers[name]):
                    found.append(
                        common.load(
                            servers[name].url + "/predict",
                            paths[size],
                            SIZES[size],
                            options.seconds,
                        )
                    )
                    time.sleep(0.2)
                assert not found[-1]["failed"]
        rates, rows = {key: common.medians(found)["rate"] for key, found in runs.items()}, []
        for name, server in servers.items():
            with common.resumed(server):
                tiers = [
                    server.metric("embedding_lookups_total", tier=tier)
                    for tier in ("local", "redis", "file")
                ]
                assert not server.metric("logged_requests_total") - server.metric(
                    "logged_requests_total", result="written"
                )
            shares = ", ".join(f"{count / sum(tiers):.1%}" for count in tiers) if sum(tiers) else ""
            rows.append(
                [
                    name,
                    *(f"{rates[name, size] / rates['Defaults', size]:.0%}" for size in SIZES),
                    shares,
                ]
            )
    common.print_table(
        "Throughput against the defaults",
        ["", "1 record", "100 records", "Lookups: local, Redis, file"],
        rows,
    )


def swaps(options):
    store = scratch_copy(options, common.served_store(options.work, rows=1_500_000))
    shutil.copytree(store.bundle().path, store.root / "versions/v2")
    rows = []
    with pinned(store) as server:
        for size, connections in SIZES.items():
            found = through_swaps(server, bodies(options, size), connections, options)
            rows.append([size, f"{found.load:.0%}", found.swaps, found.describe(), found.failed])
    table_rows = len(np.load(store.bundle().path / file_names.EMBEDDINGS, mmap_mode="r"))
    headings = ["Records", "Load", "Swaps", "p99", "Failed"]
    common.print_table(f"Swapping a model with {table_rows:,} embedding rows", headings, rows)


def overload(options):
    """wrk mixes accepted and shed requests' latency, so one more client times accepted ones."""
    store, path, rows = common.served_store(options.work), bodies(options, 100), []
    with pinned(store) as server, ThreadPoolExecutor(1) as pool:
        url, body = server.url + "/predict", path.read_text().partition("\n")[0]
        capacity, before = common.load(url, path, 8, 2)["rate"], common.memory_mb(server)
        for connections in (200, 800):
            pause_ms = int(1000 * connections / (5 * capacity) / 1.25)
            loading = pool.submit(
                common.load, url, path, connections, 2 * options.seconds, pause_ms
            )
            accepted, checks, memory = [], [], 0
            while not loading.done():
                reply = server.client.post("/predict", content=body)
                if reply.is_success:
                    accepted.append(reply.elapsed.total_seconds())
                checks.append(server.client.get("/healthz").elapsed.total_seconds())
                memory = max(memory, server.family()[0].memory_info().rss / 2**20)
            found = loading.result()
            offered = (
                f"{(found['rate'] + found['shed']) / capacity:.1f}x",
                f"{found['rate'] / capacity:.0%}",
            )
            rows.append(
                [
                    connections,
                    *offered,
                    f"{1000 * max(accepted):.0f}",
                    f"{1000 * max(checks):.0f}",
                    f"{memory:.0f}",
                    found["failed"],
                ]
            )
    headings = [
        "Connections",
        "Offered",
        "Served, of capacity",
        "Slowest accepted, ms",
        "Slowest /healthz, ms",
        "Resident MB",
        "Failed",
    ]
    common.print_table(
        f"Overload with 100-record requests ({before:.0f} MB before)", headings, rows
    )


def large_requests(options):
    store, records = common.served_store(options.work), common.request_records()[:10_000]
    formats = {
        "Arrow": ("application/vnd.apache.arrow.stream", arrow_body(pa.Table.from_pylist(records))),
        "JSON": ("application/json", json.dumps({"records": records}).encode()),
    }
    rows = []
    with pinned(store) as server, ThreadPoolExecutor(1) as pool:
        for name, (kind, body) in formats.items():

            def send(kind=kind, body=body):
                server.client.post(
                    "/predict", content=body, headers={"content-type": kind}
                ).raise_for_status()

            rate = len(records) / median(repeat(send, number=1, repeat=15))
            sending, small = pool.submit(repeat, send, number=1, repeat=10), []
            while not sending.done():
                small.append(
                    server.client.post(
                        "/predict", json={"records": records[:1]}
                    ).elapsed.total_seconds()
                )
            rows.append(
                [
                    name,
                    f"{rate:,.0f}",
                    f"{rate / bare_rate(store):.0%}",
                    f"{1000 * median(small):.1f}, {1000 * max(small):.1f}",
                ]
            )
    common.print_table(
        "Requests of 10,000 records",
        [
            "",
            "Records a second",
            "Of the bare model's",
            "A small request meanwhile: median, slowest ms",
        ],
        rows,
    )


def workers(options):
    store, path = common.served_store(options.work, rows=1_500_000), bodies(options, 100)
    table_mb = (store.bundle().path / file_names.EMBEDDINGS).stat().st_size / 2**20

    def last_worker_mb(root):
        """The private memory of one of two workers."""
        with Server(root, workers=2) as server:
            server.wait_until(lambda: len(server.admin.get("/models").json()["workers"]) == 2)
            latency = common.load(server.url + "/predict", path, 16, 2) and common.load(
                server.url + "/predict", bodies(options, 1), 1, 1
            )
            return max(
                process.memory_full_info().uss for process in server.family()
            ) / 2**20, latency

    (empty, _), (loaded, latency) = (
        last_worker_mb(options.work / "no-models"),
        last_worker_mb(store.root),
    )

    def first_reply():
        started = time.perf_counter()
        with Server(
            common.served_store(options.work).root, workers=None, job_worker=None
        ) as server:
            server.wait_until(
                lambda: (
                    server.client.post(
                        "/predict", json={"records": common.request_records()[:1]}
                    ).is_success
                )
            )
            return time.perf_counter() - started

    rows = [
        [
            "A second worker, beyond an empty one",
            f"{loaded - empty:.1f} MB, {(loaded - empty) / table_mb:.0%} of {table_mb:.0f} MB",
        ],
        ["p99 of one connection to two workers", f"{latency['p99']:.2f} ms"],
        [
            "Start to first reply, with defaults",
            f"{median(first_reply() for _ in range(options.rounds)):.2f} s",
        ],
    ]
    common.print_table("Workers", ["", ""], rows)


def batch_scoring(options):
    store, rows = common.served_store(options.work), []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        bare = sum(pool.map(bare_rate, [store] * os.cpu_count()))
    for size in (500_000, 1_000_000):
        log = common.synthetic_log(options.work, size, seed=2)
        started = time.perf_counter()
        with Process(
            [*CTRSERVE, "score", log, "--store", store.root, "-o", options.work / "scores.csv"]
        ) as process:
            peak = common.peak_memory_mb(process)
        rate = size / (time.perf_counter() - started)
        rows.append([f"{size:,}", f"{rate:,.0f}", f"{rate / bare:.0%}", f"{peak:.0f}"])
    common.print_table(
        "ctrserve score, start-up included",
        ["Rows", "Rows a second", "Of the bare model's on all cores", "Peak MB"],
        rows,
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (features, swaps, overload, large_requests, workers, batch_scoring)
    }
    options = common.arguments(__doc__, parts, seconds=3, rounds=3, swap_gap=1.0)
    for part in options.only:
        parts[part](options)
