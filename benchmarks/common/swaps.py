"""Latency at half load, first steady and then while v1 and v2 take turns."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks import common
from model_store.registry.store import Store


class Swapping(NamedTuple):
    load: float  # As a share of capacity
    swaps: int
    steady_p99: float
    p99: float
    failed: int

    def describe(self):
        ratio = self.p99 / self.steady_p99
        return f"{self.steady_p99:.2f} ms steady, {self.p99:.2f} swapping ({ratio:.1f}x)"


def through_swaps(server, bodies, connections, options):
    def load(seconds, pause_ms=0):
        return common.load(server.url + "/predict", bodies, connections, seconds, pause_ms)

    capacity = load(2)["rate"]
    steady, pause_ms = {"rate": capacity}, int(1500 * connections / capacity)
    while steady["rate"] > 0.52 * capacity:
        pause_ms += max(pause_ms // 10, 1)
        steady = load(1, pause_ms)
    steady, swaps = load(3 * options.seconds, pause_ms), 0
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load, 3 * options.seconds, pause_ms)
        time.sleep(0.3)
        while not loading.done():
            swaps += 1
            other = "v2" if Store(server.store).state().serving.active == "v1" else "v1"
            server.admin.post(f"/models/{other}/activate").raise_for_status()
            time.sleep(options.swap_gap)
    found = loading.result()
    failed = found["failed"] + round(found["shed"])
    return Swapping(steady["rate"] / capacity, swaps, steady["p99"], found["p99"], failed)
