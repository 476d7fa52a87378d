"""Further outcomes: their accuracy beside a model for each, their cost, and late conversions."""

import heapq
import json
import shutil
import time
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow.parquet as pq

from benchmarks import common
from harness.server import Server
from model_store.registry.store import Store
from training.synthetic.market import features_of, market

# The label first
OUTCOMES = {
    "census": ["income_50k", "never_married"],
    "kuairand": ["is_click", "long_view", "is_like"],
}
KEY = {"Authorization": "Bearer key"}
DAYS, WINDOW_DAYS, PAGE = 14, 3, 100


def trained(options, log, label, also=()):
    """The store and the test figures. They are kept between runs."""
    store = options.work / "outcomes" / "-".join([log, label, *also])
    if not (kept := store / "result.json").exists():
        shutil.rmtree(store, ignore_errors=True)
        arguments = ["--test", options.data / log / "test.parquet", "--label", label]
        for name in OUTCOMES[log]:
            arguments += [] if name == label else ["--also" if name in also else "--ignore", name]
        result = common.train(options.data / log / "train.parquet", store, *arguments)
        kept.write_text(json.dumps(result["metrics"]["test"] | {"seconds": result["seconds"]}))
    return store, json.loads(kept.read_text())


def _auc(figures):
    return "{:.4f} ({:.3f} to {:.3f})".format(figures["auc"], *figures["auc_interval"])


def accuracy(options, log, with_singles):
    label, *also = OUTCOMES[log]
    _, joint = trained(options, log, label, also)
    rows = []
    for name, figures in ({label: joint} | joint["outcomes"]).items():
        alone = _auc(trained(options, log, name)[1]) if with_singles else ""
        rows.append([name, _auc(figures), alone, f"{figures['predicted_over_observed']:.3f}"])
    headings = ["Outcome", "Test AUC, one model", "A model of its own", "Predicted / observed"]
    common.print_table(f"{log}, trained in {joint['seconds']:.0f} s", headings, rows)


def cost(options):
    label, *also = OUTCOMES["kuairand"]
    table = pq.read_table(options.data / "kuairand/test.parquet")
    records = table.drop_columns(OUTCOMES["kuairand"]).to_pylist()
    stores = [trained(options, "kuairand", label, each)[0] for each in ((), also)]
    rows = []
    with (
        Server(stores[0], prefix=common.SERVER_CORE) as one,
        Server(stores[1], prefix=common.SERVER_CORE) as three,
    ):
        for size, connections in ((1, 1), (1, 32), (100, 8), (1000, 4)):
            pages = ({"records": records[at : at + size]} for at in range(0, 50_000, size))
            bodies = common.write_bodies(options.work / "kuairand-bodies", pages)
            runs = [
                [
                    common.load(each.url + "/predict", bodies, connections, 1)["rate"]
                    for each in (one, three)
                ]
                for _ in range(7)
            ]
            rates = (f"{median(each):,.0f}" for each in zip(*runs, strict=True))
            rows.append([size, connections, *rates, f"{median(a / b for a, b in runs):.2f}x"])
    headings = ["Records", "Connections", "One outcome, a second", "Three", "Cost"]
    common.print_table("Scoring KuaiRand over HTTP, on one core", headings, rows)


class Shoppers:
    """Each day their tastes move by `shift`, and the logit of a sale by `growth`. It comes late."""

    def __init__(self, server, options):
        self.server, self.options = server, options
        self.random = np.random.default_rng(0)
        self.late_sales = []

    def _send(self, events):
        reply = self.server.client.post("/feedback", json={"events": events}, headers=KEY)
        assert reply.raise_for_status().json()["accepted"] == len(events), reply.text

    def _send_due_sales(self):
        due = []
        while self.late_sales and self.late_sales[0][0] <= time.time():
            _, request_id, position = heapq.heappop(self.late_sales)
            due.append({"request_id": request_id, "outcomes": {"sale": [position]}})
        if due:
            self._send(due)

    def live_a_day(self, day):
        """The sales that were predicted, observed and truly expected; and the last version."""
        seconds, rows = self.options.day_seconds, self.options.day_rows
        started = time.time()
        shift, growth = self.options.shift * day, self.options.growth * day
        table, truth = market(rows, seed=100 + day, shift=shift, sale_base=-1.5 + growth)
        records, clicked, sold = (
            features_of(table),
            table["click"].to_numpy(),
            table["sale"].to_numpy(),
        )
        predicted, events = 0.0, []
        for first in range(0, rows, PAGE):
            time.sleep(max(started + seconds * first / rows - time.time(), 0))
            reply, page = (
                self.server.predict(records[first : first + PAGE]),
                slice(first, first + PAGE),
            )
            predicted += sum(reply["outcomes"]["sale"])
            clicks = np.flatnonzero(clicked[page]).tolist()
            events.append(
                {"request_id": reply["request_id"], "shown": list(range(PAGE)), "clicked": clicks}
            )
            for position in np.flatnonzero(sold[page]).tolist():
                days = 0.9 * WINDOW_DAYS * self.random.beta(1.5, 2)
                heapq.heappush(
                    self.late_sales, (time.time() + days * seconds, reply["request_id"], position)
                )
            if len(events) == 20 or first + PAGE >= rows:
                self._send(events)
                self._send_due_sales()
                events = []
        return predicted, sold.sum(), truth["sale"].sum(), reply["version"]


def delayed(options):
    """A real service, with a day played in `--day-seconds`, which must outlast a retrain."""
    store = Store(options.work / "delayed")
    shutil.rmtree(store.root, ignore_errors=True)
    pq.write_table(market(options.day_rows * 2)[0], log := options.work / "market.parquet")
    window = WINDOW_DAYS * options.day_seconds
    settings = {
        "model": "fm",
        "also": ["sale"],
        "windows": {"sale": window},
        "time": False,
        "columns": {"save": "ignore"},
    }
    common.train(
        log, store.root, "--config", common.write_config(options.work / "delayed.toml", settings)
    )
    logging = {"log_impressions": True, "feedback_key": "key", "attribution_seconds": 3}
    with Server(store.root, job_worker=True, env={"OMP_NUM_THREADS": "1"}, **logging) as server:
        schedule = {"every_seconds": options.day_seconds, "last_seconds": 2 * window}
        server.admin.put("/schedule", json=schedule).raise_for_status()
        shoppers = Shoppers(server, options)
        days = [shoppers.live_a_day(day) for day in range(DAYS)]
        jobs = server.admin.get("/jobs").json()["jobs"]
    for job in reversed(jobs):
        print(job["state"], job["reason"])
    rows = [
        [day + 1, version, came, f"{predicted / came:.3f}", f"{predicted / expected:.3f}"]
        for day, (predicted, came, expected, version) in enumerate(days)
    ]
    headings = [
        "Day",
        "Version at its end",
        "Sales",
        "Predicted / observed",
        "Predicted / expected",
    ]
    common.print_table(f"Synthetic sales that come up to {WINDOW_DAYS} days late", headings, rows)


if __name__ == "__main__":
    parts = {
        "census": lambda options: accuracy(options, "census", with_singles=False),
        "kuairand": lambda options: accuracy(options, "kuairand", with_singles=True),
        "cost": cost,
        "delayed": delayed,
    }
    options = common.arguments(
        __doc__, parts, data=Path, day_seconds=30, day_rows=40_000, shift=0.01, growth=0.02
    )
    for part in options.only:
        parts[part](options)
