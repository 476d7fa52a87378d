"""What endpoints cost each other: one that retrains and swaps, and many that are idle."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

import pyarrow.parquet as pq

from benchmarks import common
from ctrserve import Client
from harness.processes import CTRSERVE, Process
from harness.server import TOKEN, Server
from model_store.registry.store import Store
from training.synthetic import World
from training.synthetic.market import features_of, market

LIGHT = {"model": "fm", "fit": {"adapt": False, "epochs": 3}}
ADS = World({"site": 300, "slot": 8, "advertiser": 2000}, ("bid",), (("site", "slot"),))


def copy_of(options, source, name):
    shutil.rmtree(options.work / name, ignore_errors=True)
    return Store(shutil.copytree(source.root, options.work / name))


def three_endpoints(options):
    """The default one has 39 fields, `shop` 6 and three outcomes, and `ads` 4."""
    store = copy_of(options, common.served_store(options.work), "three-endpoints")
    config = "--config", common.write_config(options.work / "light.toml", LIGHT)
    pq.write_table(market(50_000)[0], log := options.work / "market.parquet")
    outcomes = "--also", "sale", "--also", "save"
    common.run(
        *CTRSERVE, "train", log, *config, *outcomes, "--store", store.root, "--endpoint", "shop"
    )
    log = common.synthetic_log(options.work, 200_000, world=ADS, name="ads")
    gated = common.ONE_EPOCH | {"reserve": True}
    config = "--config", common.write_config(options.work / "one-epoch.toml", gated)
    common.run(*CTRSERVE, "train", log, *config, "--store", store.root, "--endpoint", "ads")
    return store


def _pages(records, size=10):
    return ({"records": records[at : at + size]} for at in range(0, len(records), size))


def retraining(options):
    """Each of the three takes paced requests of 10 records. The job has wrk's core."""
    store, work = three_endpoints(options), options.work
    ads = ADS.sample(5000, seed=9)[0].drop_columns("click").to_pylist()
    bodies = {
        "ctr": common.write_bodies(work / "pages-ctr", common.requests_of(10)),
        "shop": common.write_bodies(work / "pages-shop", _pages(features_of(market(5000, 9)[0]))),
        "ads": common.write_bodies(work / "pages-ads", _pages(ads)),
    }
    logs = [common.synthetic_log(work, 200_000, 1 + n, ADS, "ads") for n in range(options.rounds)]
    with ExitStack() as stack:
        server = stack.enter_context(Server(store.root, prefix=common.SERVER_CORE))
        stack.enter_context(
            Process([*common.LOAD_CORE, *CTRSERVE, "worker", "--store", store.root])
        )
        client = stack.enter_context(
            Client(server.url, endpoint="ads", admin_token=TOKEN, trust_env=False)
        )
        pool = stack.enter_context(ThreadPoolExecutor(4))

        def load():
            def one(name):
                url = f"{server.url}/endpoints/{name}/predict"
                return common.load(url, bodies[name], 4, options.seconds, pause_ms=10)

            return dict(zip(bodies, pool.map(one, bodies), strict=True))

        load()
        steady, busy = [], []
        for log in logs:
            steady.append(load())
            job = pool.submit(client.retrain, log)
            busy.append(load())
            assert job.done(), "Give more --seconds, so that the swap falls within the load."
            assert job.result().activated, job.result().reason
    assert not any(each["failed"] + each["shed"] for run in busy for each in run.values())
    rows = []
    for name in bodies:
        rate = median(run[name]["rate"] for run in steady)
        before, during = (median(run[name]["p99"] for run in runs) for runs in (steady, busy))
        rows.append(
            [name, f"{rate:,.0f}", f"{before:.2f}", f"{during:.2f}", f"{during / before:.2f}x"]
        )
    headings = ["Endpoint", "Requests a second", "Steady p99, ms", "While `ads` retrains", ""]
    common.print_table("Three endpoints on one core", headings, rows)


def idle(options):
    """The two servers take turns of a second, since the machine's speed drifts."""
    source = common.served_store(options.work)
    stores = {
        "alone": copy_of(options, source, "alone"),
        "beside": copy_of(options, source, "beside"),
    }
    for number in range(20):
        where = "--store", stores["beside"].root, "--endpoint", f"idle-{number}"
        common.run(
            *CTRSERVE, "promote", "v1", "--from", source.root, "--from-endpoint", "ctr", *where
        )
    rows = []
    for logs in (False, True):
        with ExitStack() as stack:
            servers = {
                name: stack.enter_context(
                    Server(store.root, prefix=common.SERVER_CORE, log_impressions=logs)
                )
                for name, store in stores.items()
            }
            time.sleep(8)  # Until the others count as idle
            memory = [common.memory_mb(server) for server in servers.values()]
            for size, connections in ((1, 32), (100, 8)):
                bodies = common.write_bodies(
                    options.work / f"bodies-of-{size}", common.requests_of(size)
                )
                ratios = []
                for turn in range(10 * options.rounds):
                    rates = {}
                    for name in list(servers)[:: 1 if turn % 2 else -1]:
                        common.pause(servers["beside" if name == "alone" else "alone"])
                        with common.resumed(servers[name]):
                            rates[name] = common.load(
                                servers[name].url + "/predict", bodies, connections, 1
                            )["rate"]
                    ratios.append(rates["beside"] / rates["alone"])
                rows.append(
                    [
                        size,
                        "on" if logs else "off",
                        f"{median(ratios):.1%}",
                        f"{(memory[1] - memory[0]) / 20:.0f}",
                    ]
                )
    headings = ["Records", "Logging", "Throughput beside 20 idle endpoints", "MB for each"]
    common.print_table("Idle endpoints, each with a loaded model", headings, rows)


if __name__ == "__main__":
    parts = {"retraining": retraining, "idle": idle}
    options = common.arguments(__doc__, parts, seconds=15, rounds=3)
    for part in options.only:
        parts[part](options)
