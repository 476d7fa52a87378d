"""Every CUDA check: scores against the CPU's, swaps, and the speed of scoring and training.

Needs onnxruntime-gpu and a CUDA build of PyTorch. With `--device cpu` it rehearses the same steps.
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from timeit import repeat
from typing import get_args

import loky
import numpy as np
import torch

from benchmarks import common
from benchmarks.common.catalogue import CANDIDATES, catalogue_store, ranking_bodies
from benchmarks.common.swaps import through_swaps
from harness.server import Server
from model_store.features.requests.json import encode_records
from model_store.recipe import ModelName
from model_store.registry.store import Store
from model_store.scoring.runtime import choose_device
from model_store.scoring.scorer import Scorer
from training.synthetic import shop

# For an H100
MILLISECONDS = {1024: 0.35, 16_384: 2.1}
TRAINED_ROWS_A_SECOND = 1_500_000
CANDIDATES_A_SECOND = 1_000_000


def fresh_store(options, name):
    shutil.rmtree(options.work / name, ignore_errors=True)
    return Store(options.work / name)


def models(options):
    """Each trains on the device, and then a service on it answers as the CPU does."""
    log = common.synthetic_log(options.work, 40_000, world=shop(), name="shop")
    records = shop().sample(1500, 1)[0].to_pylist()
    config = common.write_config(
        options.work / "short.toml", {"fit": {"adapt": False, "epochs": 10}}
    )

    def check(name):
        store = fresh_store(options, f"cuda-{name}")
        model = [] if name == "default" else ["--model", name, "--config", config]
        result = common.train(log, store.root, "--device", options.device, *model)
        on_cpu = Scorer(store.bundle())
        wanted = on_cpu.score(encode_records(on_cpu.encoder, records))
        with Server(store.root, device=options.device) as server:
            assert server.client.get("/readyz").json()["device"] == options.device
            sizes = 1, 2, 17, 300, 1500
            gap = max(np.abs(server.scores(records[:n]) - wanted[:n]).max() for n in sizes)
        learned = result["metrics"]["valid"]["auc"]
        return (
            f"{name} learns, and is within 1e-5 of the CPU",
            f"AUC {learned:.3f}, {gap:.1e}",
            gap <= 1e-5 and learned > 0.6,
        )

    with ThreadPoolExecutor(max(loky.cpu_count() // 4, 1)) as pool:
        yield from pool.map(check, ["default", *get_args(ModelName)])


def speed(options):
    fit = {"adapt": False, "epochs": 4, "patience": 10, "batch_size": 8192}
    config = common.write_config(options.work / "gpu.toml", common.ONE_EPOCH | {"fit": fit})
    store, log = fresh_store(options, "cuda-speed"), common.synthetic_log(options.work, 500_000)
    result = common.train(log, store.root, "--config", config, "--device", options.device)
    first, *_, last = result["details"].fits[0].curve
    rows = 500_000 - result["metrics"]["valid"]["rows"]
    rate = rows * (last.epoch - first.epoch) / (last.seconds - first.seconds)
    yield "Rows trained a second", f"{rate:,.0f}", rate >= TRAINED_ROWS_A_SECOND
    scorer = Scorer(store.bundle(), options.device)
    for size, target in MILLISECONDS.items():
        encoded = encode_records(scorer.encoder, common.request_records()[:size])
        taken = 1000 * median(repeat(lambda: scorer.score(encoded), number=1, repeat=50))  # noqa: B023
        yield f"{size:,} rows, in ms", f"{taken:.2f}", taken <= target


def memory_used(server, device):
    if device == "cpu":
        return common.memory_mb(server)
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 2**20


def serving(options):
    store = fresh_store(options, "cuda-serving")
    shutil.copytree(catalogue_store(options.work, "--device", options.device).root, store.root)
    shutil.copytree(store.bundle().path, store.root / "versions/v2")
    bodies = ranking_bodies(options.work)
    with Server(store.root, device=options.device, workers=options.workers or None) as server:
        common.load(server.url + "/predict", bodies, 32, 2)
        found = common.load(server.url + "/predict", bodies, 32, options.seconds)
        rate = CANDIDATES * found["rate"]
        is_met = rate >= CANDIDATES_A_SECOND and not found["failed"]
        yield "Candidates a second over HTTP", f"{rate:,.0f}", is_met
        before = memory_used(server, options.device)
        found = through_swaps(server, bodies, 16, options)
        is_met = found.p99 <= 2 * found.steady_p99 and not found.failed
        yield f"p99 through {found.swaps} swaps, {found.failed} failed", found.describe(), is_met
        after = memory_used(server, options.device)
        yield "Swaps free memory", f"{before:.0f} MB, then {after:.0f}", after <= 1.05 * before


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, models, serving)}
    options = common.arguments(__doc__, parts, device="cuda", workers=0, seconds=5, swap_gap=1.0)
    choose_device(options.device)
    results = []
    for part in options.only:
        results += (rows := list(parts[part](options)))
        common.print_table(f"{part}, on {options.device}", ["Check", "Found", "Passed"], rows)
    sys.exit(not all(passed for *_, passed in results))
