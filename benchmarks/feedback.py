"""The feedback loop under kill -9, at a worker's full rate, and how fast it joins."""

import shutil
import time

import msgspec

from benchmarks import common
from harness import traffic
from harness.processes import wait_for
from harness.server import TOKEN, Server
from harness.soak import Soak
from model_store.feedback.events import Event
from model_store.feedback.joined import read_joined
from model_store.feedback.request_ids import request_time
from model_store.feedback.requests_log import read_streams
from model_store.registry.paths import created
from model_store.registry.store import Store
from training.feedback.upkeep import join_closed

LOGGING = {"log_impressions": True, "feedback_key": TOKEN, "prefix": common.SERVER_CORE}
SIZES = {1: 32, 100: 8}  # Records in a request, and connections


def fresh_folder(options, name):
    shutil.rmtree(options.work / name, ignore_errors=True)
    return created(options.work / name)


def served_copy(options):
    source = common.served_store(options.work).root
    return Store(shutil.copytree(source, fresh_folder(options, "logged") / "store"))


def bodies(options, size):
    return common.write_bodies(options.work / f"bodies-of-{size}", common.requests_of(size))


def joined_rows(store):
    return sum(map(len, read_joined(store.paths, columns=["time"])))


def soak(options):
    folder = fresh_folder(options, "soak")
    log = common.write_bodies(folder / "log.jsonl", traffic.labelled_records(4000))
    for seed in range(2):
        config = common.write_config(folder / "settings.toml", traffic.SETTINGS | {"seed": seed})
        common.train(log, folder / "store", "--config", config)
    with Soak(Store(folder / "store"), options.seed) as run:
        run.run(options.rounds)
        counts = {"rows joined and rescored": run.audit(folder), **run.counts}
    common.print_table("A soak in which every promise held", ["", "Count"], sorted(counts.items()))


def full_rate(options):
    store, records = served_copy(options), common.request_records()[:100]

    def send_feedback():
        event = {"request_id": server.predict(records)["request_id"], "shown": list(range(100))}
        return server.admin.post(f"{server.url}/feedback", json=event).json()["accepted"]

    with Server(store.root, attribution_seconds=2, **LOGGING) as server:
        accepted = sum(send_feedback() for _ in range(10))
        wait_for(lambda: joined_rows(store) == 100 * accepted)
    with Server(store.root, attribution_seconds=1800, **LOGGING) as server:
        path, rows = bodies(options, 100), []
        for minute in range(1, options.minutes + 1):
            rate = common.load(server.url + "/predict", path, SIZES[100], 60)["rate"]
            accepted += sum(send_feedback() for _ in range(10))
            share = server.admin.get("/live").json()["logged_share"]
            used = sum(each.stat().st_size for each in store.paths.open_files()) / 2**20
            rows.append(
                [minute, f"{rate:,.0f}", f"{share:.0%}", f"{used:,.0f}", joined_rows(store)]
            )
    headings = ["Minute", "Requests a second", "Logged", "MB waiting", "Joined rows kept"]
    common.print_table("Requests of 100 records, under the default budgets", headings, rows)
    join_closed(store, time.time() + 10**4)
    print(f"{joined_rows(store):,} rows are joined, of {100 * accepted:,} that were acknowledged.")
    shutil.rmtree(store.root)


def show_everything(store):
    """An event for every record of every logged request, which no client could send as fast."""
    for requests in store.paths.requests_files():
        for table in read_streams(requests, bodies=False):
            ids, scores = table["request_id"].to_pylist(), table["probabilities"].to_pylist()
            events = [
                Event(each, list(range(len(s))), [0]) for each, s in zip(ids, scores, strict=True)
            ]
            path = store.paths.feedback_file(request_time(ids[0]), "benchmark")
            with (created(path.parent) / path.name).open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(events))


def joining(options):
    rows = []
    for size, connections in SIZES.items():
        store = served_copy(options)
        with Server(store.root, **LOGGING) as server:
            rate = common.load(server.url + "/predict", bodies(options, size), connections, 5)[
                "rate"
            ]
        show_everything(store)
        started = time.process_time()
        join_closed(store, time.time() + 10**4)
        joined = joined_rows(store) / (time.process_time() - started)
        rows.append([size, f"{rate * size:,.0f}", f"{joined:,.0f}"])
    headings = ["Records in a request", "Served a second", "Joined a second of CPU"]
    common.print_table("Records, with every one shown", headings, rows)


if __name__ == "__main__":
    parts = {"soak": soak, "full-rate": full_rate, "joining": joining}
    options = common.arguments(__doc__, parts, seed=1, rounds=8, minutes=10)
    for part in options.only:
        parts[part](options)
