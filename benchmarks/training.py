"""Training EDCN beside FuxiCTR and torch-rechub, each with every core."""

import gzip
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks import common

ROWS = 500_000
FRAPPE_TARGET = 0.985


def run_peer(work, name, **job):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        job = json.dumps(job | {"folder": folder}, default=str)
        done = common.run(
            common.peer_python(work, name), common.HERE / "peers" / f"train_{name}.py", job
        )
    return json.loads(done.stdout.splitlines()[-1]) | {"whole": done.seconds}


def run_ctrserve(work, train, valid, config, target=1.0):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        result = common.train(train, Path(folder), "--valid", valid, "--config", config)
    curve = result["details"].fits[0].curve
    point = next((point for point in curve if point.auc >= target), curve[-1])
    return {
        "fitting": point.seconds,
        "auc": point.auc,
        "whole": result["seconds"] - curve[-1].seconds + point.seconds,
    }


def report(title, runners, rounds):
    runs = [{name: runner() for name, runner in runners.items()} for _ in range(rounds)]
    found = {name: common.medians([each[name] for each in runs]) for name in runners}
    rows = [
        [
            name,
            *(
                f"{f[key]:.1f} ({found['FuxiCTR'][key] / f[key]:.1f}x)"
                for key in ("fitting", "whole")
            ),
            f"{f['auc']:.4f}",
        ]
        for name, f in found.items()
    ]
    common.print_table(
        title, ["", "Seconds fitting", "Seconds from file to model", "Validation AUC"], rows
    )


def one_epoch(options):
    work = options.work
    train, valid = common.synthetic_log(work, ROWS), common.synthetic_log(work, 50_000, seed=1)
    job = {
        "train": train,
        "valid": valid,
        "label": "click",
        "epochs": 1,
        "target": 1,
        "dropout": 0.1,
        "temperature": 1,
        "penalty": 1e-5,
    }
    job |= {
        "numbers": list(common.WORLD.numbers),
        "categories": list(common.WORLD.categories),
        "loaders": 0,
    }

    def ours(**fit):
        config = common.ONE_EPOCH | {"model": "edcn", "fit": common.ONE_EPOCH["fit"] | fit}
        return lambda: run_ctrserve(
            work, train, valid, common.write_config(work / "epoch.toml", config)
        )

    runners = {
        "ctrserve": ours(),
        "ctrserve, float32 only": ours(bfloat16=False),
        "FuxiCTR": lambda: run_peer(work, "fuxictr", **job),
        "torch-rechub": lambda: run_peer(work, "rechub", **job),
    }
    report(f"One epoch of {ROWS:,} synthetic rows with 39 fields", runners, options.rounds)


def frappe(options):
    work, files = options.work, {}
    for name in ("train", "valid"):
        files[name] = work / f"frappe-{name}.csv"
        with (
            gzip.open(options.data / f"frappe/{name}.csv.gz") as packed,
            files[name].open("wb") as plain,
        ):
            shutil.copyfileobj(packed, plain)
    label, *fields = files["train"].read_text().partition("\n")[0].split(",")
    job = {
        **files,
        "label": label,
        "epochs": 100,
        "target": FRAPPE_TARGET,
        "dropout": 0.3,
        "temperature": 5,
        "penalty": 0.05,
    }
    job |= {"numbers": [], "categories": fields, "loaders": 0}
    recipe = common.HERE.parent / "examples/frappe/edcn.toml"
    runners = {
        "ctrserve": lambda: run_ctrserve(work, *files.values(), recipe, FRAPPE_TARGET),
        "FuxiCTR": lambda: run_peer(work, "fuxictr", **job),
    }
    report(
        f"Frappe, until validation AUC reaches {FRAPPE_TARGET} or training stops",
        runners,
        options.rounds,
    )


if __name__ == "__main__":
    parts = {"epoch": one_epoch, "frappe": frappe}
    options = common.arguments(__doc__, parts, data=Path, rounds=3)
    for part in options.only:
        parts[part](options)
