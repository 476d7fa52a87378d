"""This checkout beside another one, such as the last release, at serving, reading and training."""

import gzip
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import msgspec
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import common
from benchmarks.serving import WORKLOADS
from harness.processes import CTRSERVE
from harness.server import Server
from model_store.registry.paths import created
from model_store.registry.store import Store
from training.synthetic import criteo_shaped, shop

FORMATS = ("CSV", "CSV with decimal commas", "Gzipped CSV", "Parquet", "JSON Lines", "libffm")


def checkouts(options):
    """What goes before a command to run each one's code."""
    folders = {"other": options.other.absolute(), "this": common.HERE.parent}
    return {name: ["env", "-C", path, f"PYTHONPATH={path}"] for name, path in folders.items()}


def print_ratios(title, runs, form):
    rows = []
    for workload, found in runs.items():
        other, this = (median(found[name]) for name in ("other", "this"))
        rows.append([workload, format(other, form), format(this, form), f"{this / other:.3f}"])
    common.print_table(title, ["", "Other", "This", "This over other"], rows)


def serving(options):
    # The other trains it, since a later release opens an earlier one's store.
    store = Store(options.work / "store-of-the-other-release")
    if not store.versions():
        settings = common.ONE_EPOCH | {"model": "edcn", "refine": "frnet"}
        config = common.write_config(options.work / "served.toml", settings)
        arguments = common.synthetic_log(options.work, 500_000), "--config", config
        common.run(
            *checkouts(options)["other"], *CTRSERVE, "train", *arguments, "--store", store.root
        )
    bodies = {
        workload: common.write_bodies(
            options.work / f"bodies-{place}-False", common.requests_of(size, with_context)
        )
        for place, (workload, (size, with_context, _)) in enumerate(WORKLOADS.items())
    }
    runs = {workload: {"other": [], "this": []} for workload in WORKLOADS}
    for _ in range(options.rounds):
        with ExitStack() as stack:  # New processes each round, since one's memory layout matters.
            servers = {
                name: stack.enter_context(Server(store.root, prefix=[*common.SERVER_CORE, *prefix]))
                for name, prefix in checkouts(options).items()
            }
            for server in servers.values():
                common.load(server.url + "/predict", bodies[next(iter(WORKLOADS))], 8, 1)
                common.pause(server)
            for workload, (*_, connections) in WORKLOADS.items():
                for name, server in servers.items():
                    with common.resumed(server):
                        url = server.url + "/predict"
                        found = common.load(url, bodies[workload], connections, options.seconds)
                    assert not found["failed"] + found["shed"]
                    runs[workload][name].append(found["rate"])
    print_ratios("Requests a second", runs, ",.0f")


def write_formats(folder):
    """The same 200,000 rows in each."""
    table = criteo_shaped().sample(200_000)[0]
    records = table.to_pylist()
    paths = {name: created(folder) / name for name in FORMATS}
    pyarrow.csv.write_csv(table, paths["CSV"])
    continental = str.maketrans(",.", ";,")
    paths["CSV with decimal commas"].write_text(paths["CSV"].read_text().translate(continental))
    paths["Gzipped CSV"].write_bytes(gzip.compress(paths["CSV"].read_bytes(), 1))
    pq.write_table(table, paths["Parquet"])
    paths["JSON Lines"].write_bytes(msgspec.json.Encoder().encode_lines(records))
    with paths["libffm"].open("w") as file:
        for record in records:
            label = record.pop("click")
            values = (zlib.crc32(str(value).encode()) for value in record.values())
            print(label, *(f"{field}:{index}:1" for field, index in enumerate(values)), file=file)
    return paths


def reading(options):
    """`score` with a logistic regression, so that reading is most of the work."""
    paths = write_formats(options.work / "formats")
    config = common.write_config(
        options.work / "lr.toml", {"model": "lr", "fit": {"adapt": False, "epochs": 0.1}}
    )
    runs = {name: {"other": [], "this": []} for name in paths}
    for workload, path in paths.items():
        with tempfile.TemporaryDirectory(dir=options.work) as store:
            prefixes = checkouts(options)
            common.run(
                *prefixes["other"], *CTRSERVE, "train", path, "--config", config, "--store", store
            )
            for _ in range(options.rounds):
                for name, prefix in prefixes.items():
                    arguments = "score", path, "--store", store, "-o", f"{store}/scores.parquet"
                    runs[workload][name].append(common.run(*prefix, *CTRSERVE, *arguments).seconds)
    print_ratios("Seconds to score 200,000 rows", runs, ".2f")


def training(options):
    config = common.write_config(options.work / "one-epoch.toml", common.ONE_EPOCH)
    large = common.synthetic_log(options.work, 500_000)
    small = common.synthetic_log(options.work, 10_000, world=shop(), name="shop")
    workloads = {
        "An epoch of 500,000 rows": [large, "--config", config],
        "The default recipe on 10,000 rows": [small],
    }
    runs = {workload: {"other": [], "this": []} for workload in workloads}
    for _ in range(options.rounds):
        for workload, arguments in workloads.items():
            for name, prefix in checkouts(options).items():
                with tempfile.TemporaryDirectory(dir=options.work) as store:
                    done = common.run(*prefix, *CTRSERVE, "train", *arguments, "--store", store)
                runs[workload][name].append(done.seconds)
    print_ratios("Seconds from file to model", runs, ".1f")


if __name__ == "__main__":
    parts = {"serving": serving, "reading": reading, "training": training}
    options = common.arguments(__doc__, parts, other=Path, seconds=2, rounds=5)
    for part in options.only:
        parts[part](options)
