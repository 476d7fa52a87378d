"""Searches for the legal or refused requests that cost a worker most, under a 1 GB cap."""

import gzip
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa

from benchmarks import common
from harness import traffic
from harness.server import TOKEN, Server
from harness.traffic import Request

RECORD = traffic.plain_records(1)[0]
EMPTY = dict.fromkeys(RECORD)
# Just under each size at which a request takes another path, or is refused.
SIZES = [30 << 10, 62 << 10, 124 << 10, 1000 << 10, 16_000 << 10]
ACCENTS = "a" + "\u0301\u0316" * 250


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def scoring(records, path="/predict", **context):
    return Request(path, compact({"records": records, "context": EMPTY | context}), {})


def filled(size, unit, most):
    """Records of at most `most` units each, which come to `size` bytes."""
    units = size // (len(compact(unit)) + 1)
    return [[unit] * min(units, most)] * max(units // most, 1)


def arrow(rows, **columns):
    return traffic.as_arrow(pa.table({name: pa.nulls(rows) for name in RECORD} | columns))


def repeated(value, rows):
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [value])


def tensors(*inputs):
    named = {each[0] for each in inputs}
    rest = [(name, "BYTES", [1], [""]) for name in RECORD if name not in named]
    return traffic.as_tensors([*inputs, *rest])


def packed(request):
    headers = request.headers | {"Content-Encoding": "gzip"}
    return request._replace(body=gzip.compress(request.body, 1), headers=headers)


def printed(size):
    return str(["a\n"] * (min(size, 900_000) // 8))


def many_batches(size):
    batch = pa.record_batch({"item_id": repeated("x" * (size // 2), 1)})
    return traffic.as_arrow(pa.Table.from_batches([batch] * min(size // 400, 10_000)))


def keys(count):
    return {f"{n:04}": 0 for n in range(count)}


# From a size in bytes, and the id of a request of 10,000 records
FAMILIES = {
    "Plain records": lambda n, _: scoring([RECORD] * min(n // 170, 10_000)),
    "Empty records": lambda n, _: scoring([{}] * (n // 3)),
    "Empty records and 1,000 keys": lambda n, _: scoring([keys(1000), *[{}] * min(n // 30, 9999)]),
    "Empty lists": lambda n, _: scoring([{"x": each} for each in filled(n, [], 60_000)]),
    "Long lists": lambda n, _: scoring([{"history": each} for each in filled(n, 1, 130_000)]),
    "Printed lists": lambda n, _: scoring(
        [{"history": printed(n - 8 * at)} for at in range(max(n // 1_050_000, 1))]
    ),
    "A printed list as context": lambda n, _: scoring(
        [{}] * (128 if n < 200_000 else 10_000), history=printed(n)
    ),
    "Runs of accents": lambda n, _: scoring(
        [{"history": [f"{at}{ACCENTS}"] * 20} for at in range(n // 20_300)]
    ),
    "Dates in words": lambda n, _: scoring(
        [{"timestamp": f"1 March {1000 + at % 9000} 10:00"} for at in range(min(n // 40, 10_000))]
    ),
    "One long text": lambda n, _: scoring([{"x": "\u00e9" * (n // 2)}]),
    "Many keys": lambda n, _: scoring([{str(key): 0 for key in range(n // 12)}]),
    "NaN": lambda n, _: scoring([{"x": each} for each in filled(n, np.nan, 1600)]),
    "Packed lists": lambda n, _: packed(scoring([{"x": each} for each in filled(n, [], 60_000)])),
    "/explain": lambda n, _: scoring(
        [{}] * 100, "/explain", history=printed(n), **keys(1000 * (n > 10**5))
    ),
    "Arrow, a dictionary of accents": lambda n, _: arrow(
        10_000, page=repeated(ACCENTS * 4, 10_000)
    ),
    "Arrow, a dictionary of lists": lambda n, _: arrow(15, history=repeated(printed(n), 15)),
    "Arrow, lists of floats": lambda n, _: arrow(
        n // 30_000,
        history=pa.FixedSizeListArray.from_arrays(np.ones(n // 30_000 * 7400, "f4"), 7400),
    ),
    "Arrow, many columns": lambda n, _: arrow(
        1, **{str(at): [1] for at in range(min(n // 100, 50_000))}
    ),
    "Arrow, many batches": lambda n, _: many_batches(n),
    "/v2, wide floats": lambda n, _: tensors(
        ("history", "FP16", [n // 30_000, 15_000], bytes(n // 30_000 * 30_000))
    ),
    "/v2, one row of floats": lambda n, _: tensors(("history", "FP16", [1, n // 2], bytes(n))),
    "/v2, inputs of no width": lambda n, _: tensors(
        *((str(at), "INT8", [10_000, 0], []) for at in range(min(n // 70, 1000)))
    ),
    "/v2, JSON data": lambda n, _: tensors(
        ("history", "INT8", [n // 2000, 1000], [1] * (n // 2000 * 1000))
    ),
    "/v2, empty texts": lambda n, _: tensors(
        ("history", "BYTES", [n // 4000, 1000], bytes(n // 4000 * 4000))
    ),
    "/feedback, empty events": lambda n, _: Request(
        "/feedback", compact({"events": [{}] * (n // 3)}), {}
    ),
    "/feedback, many events": lambda n, request_id: Request(
        "/feedback", compact({"events": [{"request_id": request_id}] * (n // 56)}), {}
    ),
    "/feedback, many indexes": lambda n, request_id: Request(
        "/feedback", compact({"request_id": request_id, "shown": [1] * (n // 2)}), {}
    ),
    "/admin, bad settings": lambda n, _: Request(
        "/admin/retrain",
        compact({"feedback": True, "keep": [1] * (n // 2)}),
        {"Content-Type": "application/json"},
    ),
}


def trained_store(work):
    folder = work / "costliest"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    log = common.write_bodies(folder / "log.jsonl", traffic.labelled_records(4000))
    config = common.write_config(folder / "settings.toml", traffic.SETTINGS)
    common.train(log, folder / "store", "--config", config)
    return folder / "store"


def measure(server, client, request):
    """The reply's status and seconds, and the slowest health check meanwhile, in ms."""
    slowest = 0
    started = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(request.send, client)
        while not reply.done():
            asked = time.perf_counter()
            server.client.get("/healthz").raise_for_status()
            slowest = max(slowest, 1000 * (time.perf_counter() - asked))
            time.sleep(0.002)
    status = reply.result().status_code
    assert status < 500, reply.result().text
    return slowest, time.perf_counter() - started, status


def search(options):
    capped = ["prlimit", f"--data={10**9}", *common.SERVER_CORE]
    rows = []
    with (
        Server(
            trained_store(options.work), capped, log_impressions=True, feedback_key=TOKEN
        ) as server,
        httpx.Client(
            base_url=server.url, headers=server.admin.headers, timeout=120, trust_env=False
        ) as client,
    ):
        request_id = server.predict([RECORD] * 10_000)["request_id"]
        for name in options.only:
            tried = []
            for size in SIZES:
                request = FAMILIES[name](size, request_id)
                tried.append((*measure(server, client, request), len(request.body)))
            delay, _, status, size = max(tried)
            longest = max(seconds for _, seconds, _, _ in tried)
            rows.append([name, f"{delay:.0f}", f"{size // 1000:,}", status, f"{longest:.1f}"])
        status_lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    peak = next(int(line.split()[1]) for line in status_lines if line.startswith("VmHWM"))
    headings = ["Request", "Slowest /healthz, ms", "At KB", "Status", "Longest reply, s"]
    common.print_table(f"The worker's peak memory was {peak // 1024} MB", headings, rows)


if __name__ == "__main__":
    search(common.arguments(__doc__, FAMILIES))
