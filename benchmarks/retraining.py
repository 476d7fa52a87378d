"""Daily retraining through /admin, with faults planted, against training from scratch each day."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow.parquet as pq

from benchmarks import common
from benchmarks.common import days
from harness.processes import CTRSERVE, Process
from harness.server import Server
from training.synthetic import shop

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def write_days(options, name):
    folder = options.work / "retraining" / name
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "settings.toml").exists():
        for day, table in enumerate(days.SERIES[name].make_days(options.data)):
            pq.write_table(table, folder / f"day-{day:02}.parquet")
        common.write_config(folder / "settings.toml", days.SERIES[name].settings)
    return folder, sorted(folder.glob("day-*"))


def from_scratch(folder, paths, day):
    """The next day's figures of a model trained on every day so far. They are kept between runs."""
    kept = folder / f"scratch-{day:02}.json"
    if not kept.exists():
        shutil.rmtree(folder / "scratch", ignore_errors=True)
        settings = "--config", folder / "settings.toml", "--test", paths[day + 1]
        result = common.train(
            paths[0], folder / "scratch", *paths[1 : day + 1], *settings, env=ONE_THREAD
        )
        kept.write_text(json.dumps(result["metrics"]["test"]))
    return json.loads(kept.read_text())


def scratch_seconds(folder, paths):
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    arguments = *paths[1:], "--config", folder / "settings.toml"
    return common.train(paths[0], folder / "scratch", *arguments, env=ONE_THREAD)["seconds"]


def retrain(server, path, **settings):
    with path.open("rb") as file:
        upload = server.admin.post("/datasets", content=file).raise_for_status().json()
    job = server.admin.post("/retrain", json={"dataset": upload["dataset"], **settings})
    started = time.perf_counter()
    job = server.wait_for_job(job.raise_for_status().json()["job_id"], seconds=3600)
    assert job["state"] == "succeeded", job["reason"]
    return job | {"seconds": time.perf_counter() - started}


def checks_of(job):
    return {finding["check"] for finding in job["check"]["findings"]}


class Saboteur:
    """Before each good day, sends some faulty logs, until every kind has been sent twice."""

    def __init__(self, server, series, folder, days_left):
        self.server, self.series, self.folder = server, series, folder
        faults = [*days.DAMAGES, "another label", "a file sent twice"] * 2
        self.by_day = [faults[day::days_left] for day in range(days_left)]
        self.random = np.random.default_rng(0)
        self.results = []

    def _send(self, table, **settings):
        pq.write_table(table, self.folder / "planted.parquet")
        return retrain(self.server, self.folder / "planted.parquet", **settings)

    def _plant(self, fault, today, yesterday):
        """The job, and whether it named the fault rightly."""
        if fault == "a file sent twice":
            job = retrain(self.server, yesterday)
            return job, checks_of(job) == {"overlap"}
        if fault == "another label":
            table = days.with_conversions(today.slice(0, 20_000), self.series, self.random)
            job = self._send(table, label="converted", fit={"adapt": False})
            return job, "it predicts 'converted'" in job["reason"]
        damage, check = days.DAMAGES[fault]
        job = self._send(damage(today, self.series, self.random))
        return job, check in checks_of(job)

    def plant(self, today, yesterday):
        for fault in self.by_day.pop(0):
            job, named = self._plant(fault, today, yesterday)
            self.results.append((fault, not job["activated"], named, job["reason"]))


def play(options, name):
    series = days.SERIES[name]
    folder, paths = write_days(options, name)
    last = len(paths) - 2
    scratch = [from_scratch(folder, paths, day) for day in range(1, last + 1)]
    shutil.rmtree(folder / "store", ignore_errors=True)
    served, jobs = [], []
    with Server(folder / "store", env=ONE_THREAD, job_worker=True) as server:
        retrain(server, paths[0], **series.settings)
        yesterday = paths[0]
        saboteur = Saboteur(server, series, folder, last)
        for day in range(1, last + 1):
            today, path = pq.read_table(paths[day]), paths[day]
            saboteur.plant(today, yesterday)
            if day == 2:
                path = folder / "stray.parquet"
                pq.write_table(days.with_a_row_from_next_year(today), path)
            jobs.append(job := retrain(server, path))
            yesterday = path
            if day == 2:
                named = "1 row is dated far ahead" in job["reason"]
                saboteur.results.append(("a row from next year", True, named, job["reason"]))
            done = common.run(
                *CTRSERVE, "evaluate", paths[day + 1], "--store", server.store, "--json"
            )
            served.append(json.loads(done.stdout))
            print(f"{name}, day {day}: {job['reason']}", flush=True)
    for fault, held, named, reason in saboteur.results:
        if not (held and named):
            print(f"{name} missed {fault}: {reason}")
    seconds = scratch_seconds(folder, paths[: last + 1])  # Now, while the machine is as it was.
    return summary(name, served, scratch, seconds, jobs, saboteur.results)


def level(figures):
    """Predicted over observed clicks in all, and how many days are within 5% or chance."""
    overall = np.average(
        [f["predicted_over_observed"] for f in figures], weights=[f["clicks"] for f in figures]
    )
    errors = [1.96 * ((1 - f["clicks"] / f["rows"]) / f["clicks"]) ** 0.5 for f in figures]
    near = sum(
        abs(f["predicted_over_observed"] - 1) <= max(0.05, e)
        for f, e in zip(figures, errors, strict=True)
    )
    return f"{overall:.3f}; {near} of {len(figures)}"


def summary(name, served, scratch, theirs, jobs, planted):
    gap = mean(day["logloss"] for day in served) / mean(day["logloss"] for day in scratch) - 1
    live = sum(job["activated"] for job in jobs)
    ours = jobs[-1]["seconds"]
    return [
        name,
        f"{gap:+.2%}",
        f"{ours:.0f} s of {theirs:.0f} s ({ours / theirs:.0%})",
        level(served),
        level(scratch),
        f"{live}, {sum(job['suspect'] for job in jobs)} of {len(jobs)}",
        f"{sum(held and named for _, held, named, _ in planted)} of {len(planted)}",
    ]


def sharing(options):
    """Training beside one busy loop for each core, which leaves it half of the machine."""
    log = common.synthetic_log(options.work, 3000, world=shop(), name="shop")

    def seconds():
        shutil.rmtree(options.work / "shared", ignore_errors=True)
        return common.train(log, options.work / "shared")["seconds"]

    alone = seconds()
    with ExitStack() as stack:
        for _ in range(os.cpu_count()):
            stack.enter_context(Process(["timeout", "900", "sh", "-c", "while :; do :; done"]))
        crowded = seconds()
    rows = [["`train` beside a busy loop on each core", f"{alone:.0f}", f"{crowded:.0f}"]]

    store = options.work / "shared"
    record = shop().sample(100)[0].drop_columns("click").to_pylist()
    bodies = common.write_bodies(options.work / "shop-bodies", [{"records": record}])
    with Server(store, workers=None, job_worker=True) as server, ThreadPoolExecutor(1) as pool:
        cold = {"warm_start": False, "activate": False}
        alone = retrain(server, log, **cold)["seconds"]
        job, rates = pool.submit(retrain, server, log, **cold), []
        while not job.done():
            rates.append(common.load(server.url + "/predict", bodies, 64, 3)["rate"])
        kept = mean(rates) / common.load(server.url + "/predict", bodies, 64, 3)["rate"]
    title = f"A job beside a saturated service, which keeps {kept:.0%} of its rate"
    rows.append([title, f"{alone:.0f}", f"{job.result()['seconds']:.0f}"])
    common.print_table("The default recipe on 3,000 rows", ["", "Seconds alone", "Beside it"], rows)


HEADINGS = [
    "Log",
    "Next-day log loss against scratch",
    "The last day's cost",
    "Predicted / observed; days within 5% or chance",
    "The same for scratch",
    "Good days live, suspect",
    "Faults held and named",
]

if __name__ == "__main__":
    options = common.arguments(__doc__, [*days.SERIES, "sharing"], data=Path)
    if rows := [play(options, name) for name in options.only if name in days.SERIES]:
        common.print_table("Retraining each day, on one thread", HEADINGS, rows)
    if "sharing" in options.only:
        sharing(options)
