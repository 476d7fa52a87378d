"""Every CUDA check: scores against the CPU's, memory across swaps, and speed.

Needs onnxruntime-gpu and a CUDA build of PyTorch. With `--device cpu` it rehearses the same steps.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import get_args

import numpy as np
import torch

from benchmarks import common
from harness.server import Server
from model_store.bundle import file_names
from model_store.features.requests.json import encode_records
from model_store.recipe import ModelName
from model_store.registry.store import Store
from model_store.scoring.bound_graph import BoundGraph
from model_store.scoring.runtime import choose_device
from model_store.scoring.scorer import Scorer, to_probabilities
from training.synthetic import shop

# For an H100
MILLISECONDS = {1024: 0.35, 16_384: 2.1}
TRAINED_ROWS_A_SECOND = 1_500_000


def on_device(bundle, device):
    """From ids to probabilities, as the service does it on CUDA."""
    scorer = Scorer(bundle)
    graph = (bundle.path / file_names.LOOKUP_GRAPH).read_bytes()
    bound = BoundGraph(graph, scorer.table, bundle.schema.first_slots[-1], device)
    return scorer, lambda ids, weights: to_probabilities(
        bound(ids, weights), bundle.manifest.calibration
    )


def check_models(options, store):
    log, records = (
        common.synthetic_log(options.work, 40_000, world=shop(), name="shop"),
        shop().sample(1000, 1)[0].to_pylist(),
    )
    config = common.write_config(
        options.work / "short.toml", {"fit": {"adapt": False, "epochs": 10}}
    )
    for model in ([], *(["--model", name] for name in get_args(ModelName))):
        result = common.train(
            log, store.root, "--config", config, "--device", options.device, *model
        )
        scorer, score = on_device(store.bundle(result["version"]), options.device)
        encoded = encode_records(scorer.encoder, records)
        wanted = scorer.score(encoded)
        gap = max(
            np.abs(score(encoded.ids[:n], encoded.slot_weights[:n]) - wanted[:n]).max()
            for n in (1, 2, 9, 1000)
        )
        learned = result["metrics"]["valid"]["auc"]
        yield (
            f"{result['model']} learns, and is within 1e-5 of the CPU",
            f"AUC {learned:.2f}, {gap:.1e}",
            gap <= 1e-5 and learned > 0.6,
        )


def check_swaps(options, store):
    def used():
        free, total = (
            torch.cuda.mem_get_info()
            if options.device == "cuda"
            else (0, server.family()[0].memory_info().rss)
        )
        return (total - free) / 2**20

    with Server(store.root, device=options.device) as server:
        yield (
            "The service uses the device",
            (found := server.client.get("/readyz").json()["device"]),
            found == options.device,
        )
        memory = []
        for swap in range(1, 31):
            server.admin.post(f"/models/v{swap % 2 + 1}/activate").raise_for_status()
            server.scores(shop().sample(100)[0].to_pylist())
            memory.append(used())
        yield (
            "Swaps free device memory",
            f"{memory[9]:.0f} MB, then {memory[-1]:.0f} MB",
            memory[-1] <= 1.05 * memory[9],
        )


def check_speed(options, store):
    fit = {"adapt": False, "epochs": 3, "patience": 10, "batch_size": 8192}
    config = common.write_config(options.work / "gpu.toml", common.ONE_EPOCH | {"fit": fit})
    result = common.train(
        common.synthetic_log(options.work, 500_000),
        store.root,
        "--config",
        config,
        "--device",
        options.device,
    )
    first, *_, last = result["details"].fits[0].curve
    rows = 500_000 - result["metrics"]["valid"]["rows"]
    rate = rows * (last.epoch - first.epoch) / (last.seconds - first.seconds)
    yield (
        f"Training at {TRAINED_ROWS_A_SECOND:,} rows a second",
        f"{rate:,.0f}",
        rate >= TRAINED_ROWS_A_SECOND,
    )
    scorer, score = on_device(store.bundle(result["version"]), options.device)
    for size, target in MILLISECONDS.items():
        ids, weights, _ = encode_records(scorer.encoder, common.request_records()[:size])
        taken = 1000 * median(repeat(lambda: score(ids, weights), number=1, repeat=20))  # noqa: B023
        yield f"{size:,} rows in {target} ms", f"{taken:.2f}", taken <= target


if __name__ == "__main__":
    options = common.arguments(__doc__, device="cuda")
    choose_device(options.device)
    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        results = [
            row
            for check in (check_models, check_swaps, check_speed)
            for row in check(options, Store(Path(folder)))
        ]
    common.print_table(f"On {options.device}", ["Check", "Found", "Passed"], results)
    sys.exit(not all(passed for *_, passed in results))
