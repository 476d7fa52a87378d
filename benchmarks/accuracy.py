"""Test accuracy of the Frappe recipes and of the defaults, and what AutoFIS keeps."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from math import comb
from pathlib import Path
from statistics import mean

from benchmarks import common
from training.synthetic import World

RECIPES = common.HERE.parent / "examples/frappe"
# From the BARS leaderboard, the FRNet paper and RefineCTR.
PUBLISHED = {
    "edcn": 0.9850,
    "fm-frnet": 0.9830,
    "deepfm": 0.9842,
    "dcap": 0.9841,
    "ipnn": 0.9841,
    "fm": 0.9671,
    "lr": 0.9356,
}
# Test AUC of logistic regression and LightGBM, whichever is better; docs/models.md has the method.
BASELINES = {"frappe": 0.9839, "criteo": 0.7576, "movielens": 0.7771, "shoppers": 0.9420}
PLANTED = (("a", "b"), ("c", "f"), ("e", "h"), ("b", "d", "g"), ("a", "e", "f"))


def train(options, log, *more, env=None):
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        return common.train(log, Path(folder), *more, env=env)


def kept_interactions(result):
    return result["details"].architecture.interactions


def recipes(options):
    files = [options.data / f"frappe/{name}.csv.gz" for name in ("train", "valid", "test")]

    def fit(recipe, seed):
        more = ["--valid", files[1], "--test", files[2], "--config", recipe, "--seed", seed]
        return train(options, files[0], *more, env={"OMP_NUM_THREADS": "1"})

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            path.stem: [pool.submit(fit, path, seed) for seed in range(3)]
            for path in sorted(RECIPES.glob(f"{options.recipes}.toml"))
        }
    rows = []
    for name, futures in jobs.items():
        results = [future.result() for future in futures]
        tests = [result["metrics"]["test"] for result in results]
        aucs, kept = (
            [test["auc"] for test in tests],
            [kept_interactions(result) for result in results],
        )
        pairs = ", ".join(str(len(each)) for each in kept) if kept[0] else ""
        figures = (
            f"{mean(aucs):.4f}",
            f"{min(aucs):.4f} to {max(aucs):.4f}",
            f"{mean(test['logloss'] for test in tests):.4f}",
        )
        rows.append([name, *figures, f"{PUBLISHED[name]:.4f}" if name in PUBLISHED else "", pairs])
    common.print_table(
        "Frappe, 3 seeds",
        ["Recipe", "Test AUC", "Range", "Log loss", "Published AUC", "Pairs kept of 45"],
        rows,
    )


def defaults(options):
    rows = []
    for name, baseline in BASELINES.items():
        result = train(
            options,
            options.data / name / "train.csv.gz",
            "--test",
            options.data / name / "test.csv.gz",
        )
        test = result["metrics"]["test"]
        level = f"{test['predicted_over_observed']:.3f}"
        rows.append(
            [
                name,
                f"{test['auc']:.4f}",
                f"{test['auc'] - baseline:+.4f}",
                f"{test['logloss']:.4f}",
                level,
                f"{result['seconds']:.0f}",
            ]
        )
    common.print_table(
        "No config",
        [
            "Log",
            "Test AUC",
            "Over the better baseline",
            "Log loss",
            "Predicted/observed",
            "Seconds",
        ],
        rows,
    )


def planted(options):
    config = common.write_config(
        options.work / "autofis.toml",
        {"network": {"order": 3}, "fit": {"adapt": False, "epochs": 1}},
    )
    rows = []
    for seed, (model, size) in enumerate(
        [("autofm", 30_000), ("autofm", 200_000), ("autodeepfm", 100_000)], 10
    ):
        world = World(
            dict(zip("abcdefgh", (12, 16, 8, 6, 10, 20, 5, 25), strict=True)),
            (),
            PLANTED,
            skew=0.5,
            base=-1,
            seed=seed,
        )
        log = common.synthetic_log(options.work, size, world=world, name="planted")
        kept = set(
            map(tuple, kept_interactions(train(options, log, "--model", model, "--config", config)))
        )
        others = comb(8, 2) + comb(8, 3) - len(PLANTED)
        rows.append(
            [
                model,
                f"{size:,}",
                f"{len(kept & set(PLANTED))} of {len(PLANTED)}",
                f"{1 - len(kept - set(PLANTED)) / others:.0%} of {others}",
            ]
        )
    common.print_table(
        "AutoFIS on synthetic logs", ["Model", "Rows", "Planted kept", "Others dropped"], rows
    )


if __name__ == "__main__":
    parts = {"defaults": defaults, "planted": planted, "recipes": recipes}
    options = common.arguments(__doc__, parts, data=Path, recipes="*")
    for part in options.only:
        parts[part](options)
