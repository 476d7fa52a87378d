"""/predict, `ctrserve score` and PyTorch on every row of a test file, with and without Redis."""

import csv
import gzip
from pathlib import Path

import numpy as np

from benchmarks import common
from harness.processes import CTRSERVE
from harness.redis_servers import Redis
from harness.server import Server
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer, to_logits, to_probabilities
from training.data.encoding import encode_batch
from training.data.rows import Rows
from training.models.click_model import load_model
from training.readers import read_batches


def through_http(server, records, size, halfway=lambda: None):
    scores, firsts = [], range(0, len(records), size)
    for first in firsts:
        if first == firsts[len(firsts) // 2]:
            halfway()
        scores += server.scores(records[first : first + size])
    return np.array(scores)


def main():
    options = common.arguments(__doc__, store=Path, test=Path)
    bundle = Store(options.store).bundle()
    with gzip.open(options.test, "rt") as file:
        records = list(csv.DictReader(file))
    model, encoder = load_model(bundle), Scorer(bundle).encoder
    batches = (
        encode_batch(encoder, batch, as_served=True) for batch in read_batches([options.test])
    )
    logits = [
        model.logits(Rows(ids, weights, ids[:, 0], ids[:, 0]), as_trained=True)
        for ids, weights, _ in batches
    ]
    wanted = to_probabilities(np.concatenate(logits), bundle.manifest.calibration)
    found = {
        "score": np.array(
            common.run(*CTRSERVE, "score", options.test, "--store", options.store).stdout.split()[
                1:
            ],
            float,
        )
    }
    with Server(options.store) as server:
        found |= {
            f"/predict, {size} at a time": through_http(server, records, size)
            for size in (1, 37, 5000)
        }
    with Redis() as cache, Server(options.store, redis_url=cache.url, local_tier_mb=0) as server:
        found["Redis, filling"] = through_http(server, records, 37)
        found["Redis, killed halfway"] = through_http(server, records, 37, cache.kill)
        assert server.metric("embedding_lookups_total", tier="redis")
    gaps = {
        name: (np.abs(p - wanted).max(), np.abs(to_logits(p) - to_logits(wanted)).max())
        for name, p in found.items()
    }
    rows = [[name, *(f"{gap:.1e}" for gap in each)] for name, each in gaps.items()]
    common.print_table(
        f"Largest difference from PyTorch on {len(records):,} rows",
        ["", "Probability", "Logit"],
        rows,
    )


if __name__ == "__main__":
    main()
