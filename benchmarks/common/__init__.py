"""What the benchmarks share: their models and requests, peers' environments, and load."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import median

import psutil
import tomli_w

from harness.processes import CTRSERVE
from model_store.registry.store import Store
from training.synthetic import criteo_shaped

HERE = Path(__file__).parents[1]
SERVER_CORE, LOAD_CORE = ["taskset", "-c", "0"], ["taskset", "-c", "1"]
WORLD = criteo_shaped()
ONE_EPOCH = {
    "min_count": 1,
    "reserve": False,
    "width": 10,
    "fit": {"adapt": False, "epochs": 1, "batch_size": 4096},
}
ON_OLDER_PYTHON = {"mlserver", "pytriton", "fuxictr"}  # They do not install on 3.14.
CONTEXT_FIELDS = [f"I{n}" for n in range(1, 8)] + [f"C{n}" for n in range(1, 27, 2)]


def arguments(description, parts=None, **more):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=Path, default=Path(".benchmarks"), help="kept between runs")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name, default in more.items():
        kind = (
            {"type": Path, "required": True}
            if default is Path
            else {"type": type(default), "default": default}
        )
        parser.add_argument(f"--{name.replace('_', '-')}", **kind)
    parsed = parser.parse_args()
    parsed.work = parsed.work.absolute()
    parsed.work.mkdir(exist_ok=True)
    return parsed


def print_table(title, headings, rows):
    print(f"\n{title}\n")
    for row in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def run(*command, env=None):
    """The finished process, with its seconds as `seconds`."""
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {})
    )
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    done.seconds = time.perf_counter() - started
    return done


def write_config(path, config):
    path.write_text(tomli_w.dumps(config))
    return path


def train(log, store, *options, env=None):
    """`ctrserve train`'s result, with its seconds and the version's details."""
    done = run(*CTRSERVE, "train", log, "--store", store, "--json", *options, env=env)
    result = json.loads(done.stdout)
    return result | {
        "seconds": done.seconds,
        "details": Store(store).bundle(result["version"]).details,
    }


def synthetic_log(work, rows, seed=0, world=WORLD, name="log"):
    path = work / f"{name}-{rows}-{seed}.csv"
    if not path.exists():
        world.write_csv(path.with_suffix(".partial"), rows, seed).rename(path)
    return path


def served_store(work, precision="float32", rows=500_000):
    """EDCN + FRNet with 39 fields of width 10, and a table of about as many rows as its log."""
    store = Store(work / f"store-{precision}-{rows}")
    if not store.versions():
        config = write_config(
            work / f"served-{precision}-{rows}.toml",
            ONE_EPOCH | {"model": "edcn", "refine": "frnet", "precision": precision},
        )
        train(synthetic_log(work, rows), store.root, "--config", config)
    return store


@cache
def request_records(count=40_000):
    return WORLD.sample(count, seed=12345)[0].drop_columns("click").to_pylist()


def requests_of(size, with_context=False):
    records = request_records()
    for first in range(0, min(len(records), 20_000 * size), size):
        group = records[first : first + size]
        if with_context:
            context = {name: group[0][name] for name in CONTEXT_FIELDS}
            yield {
                "context": context,
                "records": [{k: v for k, v in r.items() if k not in context} for r in group],
            }
        else:
            yield {"records": group}


def write_bodies(path, bodies):
    path.write_text("".join(json.dumps(body, separators=(",", ":")) + "\n" for body in bodies))
    return path


def peer_python(work, name):
    """Each peer gets an environment of its own, from peers/requirements/NAME.txt."""
    folder = work / "environments" / name
    if not (folder / "ready").exists():
        run("python3.11" if name in ON_OLDER_PYTHON else sys.executable, "-m", "venv", folder)
        run(folder / "bin/pip", "install", "-r", HERE / "peers/requirements" / f"{name}.txt")
        (folder / "ready").touch()
    return folder / "bin/python"


def load(url, bodies, connections, seconds, pause_ms=0):
    """wrk's figures for replies that are 200 and carry scores; other replies are counted apart."""
    options = [
        "-t1",
        f"-c{connections}",
        f"-d{seconds}s",
        "--timeout",
        "10s",
        "-s",
        HERE / "common/load.lua",
    ]
    output = run(*LOAD_CORE, "wrk", *options, url, "--", bodies, pause_ms).stdout
    return json.loads(re.search(r"^{.*}$", output, re.MULTILINE)[0])


def medians(runs):
    return {key: median(each[key] for each in runs) for key in runs[0]}


def memory_mb(process):
    """Proportional set size, so that shared pages count once."""
    return sum(each.memory_full_info().pss for each in process.family()) / 2**20


def peak_memory_mb(process):
    """Waits for the process, sampling its family's resident memory."""
    peak = 0
    while process.process.poll() is None:
        try:
            peak = max(peak, sum(each.memory_info().rss for each in process.family()))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    assert process.process.returncode == 0
    return peak / 2**20


def pause(process):
    """Some servers poll while idle, which would take time from the one being measured."""
    if getattr(process, "survives_a_pause", True):
        for member in process.family():
            member.suspend()


@contextmanager
def resumed(process):
    for member in process.family():
        member.resume()
    try:
        yield
    finally:
        pause(process)
