"""Training at scale: ten million rows in bounded memory, lazy updates, and two nodes."""

import tempfile
import time
from pathlib import Path

from benchmarks import common
from harness.processes import CTRSERVE, Process, torchrun
from harness.server import Server
from model_store.registry.store import Store
from training.synthetic import criteo_shaped


def rows_and_memory(options):
    world, rows = criteo_shaped(largest=1_200_000, skew=1.0), []
    whole_epoch = common.ONE_EPOCH["fit"] | {"patience": 100}
    config = common.write_config(
        options.work / "cheap.toml",
        common.ONE_EPOCH | {"model": "fm", "width": 4, "fit": whole_epoch},
    )
    # Past this much private memory, an allocation fails.
    capped = ["prlimit", f"--data={4 * 10**9}"]
    for size in (1_000_000, 10_000_000):
        log = common.synthetic_log(options.work, size, world=world, name="wide")
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            started = time.perf_counter()
            with Process(
                [*capped, *CTRSERVE, "train", log, "--config", config, "--store", folder]
            ) as process:
                peak = common.peak_memory_mb(process)
            seconds, values = (
                time.perf_counter() - started,
                process.output.partition(" values.")[0].split()[-1],
            )
            with Server(folder) as server:
                assert len(set(server.scores(world.sample(10)[0].to_pylist()))) == 10
            auc = Store(Path(folder)).bundle().manifest.metrics["valid"]["auc"]
        rows.append([f"{size:,}", values, f"{seconds:.0f}", f"{peak:,.0f}", f"{auc:.4f}"])
    common.print_table(
        "One epoch of FM under a 4 GB cap",
        ["Rows", "Values", "Seconds", "Peak resident MB", "Validation AUC"],
        rows,
    )


def _files(options):
    return common.synthetic_log(options.work, 500_000), common.synthetic_log(
        options.work, 50_000, seed=1
    )


def lazy_updates(options):
    (log, test), rows = _files(options), []
    for lazy in (False, True):
        config = common.ONE_EPOCH | {"model": "deepfm", "fit": {"adapt": False, "lazy": lazy}}
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            result = common.train(
                log,
                Path(folder),
                "--test",
                test,
                "--config",
                common.write_config(options.work / "lazy.toml", config),
            )
        last = result["details"].fits[0].curve[-1]
        figures = (f"{result['metrics']['test'][name]:.4f}" for name in ("auc", "logloss"))
        rows.append(
            [
                "The batch's rows" if lazy else "The whole table",
                *figures,
                f"{last.seconds / last.epoch:.1f}",
            ]
        )
    common.print_table(
        "DeepFM on 500,000 rows",
        ["Each step updates", "Test AUC", "Log loss", "Seconds an epoch"],
        rows,
    )


def two_nodes(options):
    (log, test), aucs = _files(options), []
    config = common.write_config(
        options.work / "nodes.toml", {"model": "deepfm", "fit": {"adapt": False}}
    )
    for launch in (lambda *a: common.run(*CTRSERVE, *a), torchrun):
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            launch("train", log, "--test", test, "--config", config, "--store", folder)
            (bundle,) = Store(Path(folder)).bundles()
            aucs.append(f"{bundle.manifest.metrics['test']['auc']:.4f}")
    common.print_table(
        "Test AUC of DeepFM on 500,000 rows", ["One process", "Two nodes on loopback"], [aucs]
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rows_and_memory, lazy_updates, two_nodes)}
    options = common.arguments(__doc__, parts)
    for part in options.only:
        parts[part](options)
