"""Microseconds a record on one core, for every model and field type, by batch and field count."""

import json
from functools import partial
from timeit import repeat
from typing import get_args

import numpy as np

from benchmarks import common
from model_store.features.encoder import Encoder
from model_store.features.index import build_index
from model_store.features.requests.encoding import encode_or_raise
from model_store.features.requests.json import JsonPayload
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.limits import BATCH_RECORDS
from model_store.features.schema import Schema
from model_store.recipe import ModelName, Recipe
from model_store.scoring.embeddings import gather
from model_store.scoring.runtime import load_graph
from training.evaluate.comparison import with_model
from training.export.graph import export_graph
from training.models.architecture import architecture_for
from training.models.click_model import Network

FIELDS, BATCHES = (10, 39, 200), (1, 100, 10_000)
HEADINGS = [f"{fields} fields: 1, 100, 10,000 records" for fields in FIELDS]
random = np.random.default_rng(0)
TYPES = {
    "category": ({"type": "category"}, lambda: f"v{random.integers(10**6)}"),
    "hashed": ({"type": "hashed", "buckets": 1000}, lambda: int(random.integers(10**12))),
    "number": (
        {"type": "number", "knots": list(range(16))},
        lambda: round(16 * random.random(), 2),
    ),
    "boolean": ({"type": "boolean", "knots": [0, 1]}, lambda: bool(random.integers(2))),
    "time, epoch": ({"type": "time", "knots": [0]}, lambda: int(random.integers(10**9, 2 * 10**9))),
    "time, ISO 8601": (
        {"type": "time", "knots": [0]},
        lambda: f"{np.datetime64(int(random.integers(10**9)), 's')}Z",
    ),
    "list of 10": (
        {"type": "list", "length": 10},
        lambda: random.integers(10**6, size=10).tolist(),
    ),
    "vector of 10": (
        {"type": "vector", "length": 10, "means": [0] * 10, "deviations": [1] * 10},
        lambda: random.random(10).round(3).tolist(),
    ),
}


def cell(make_work):
    """`make_work` takes a batch size and returns what to time."""
    times = [
        min(repeat(make_work(size), number=1, repeat={1: 30, 100: 5}.get(size, 1))) * 1e6 / size
        for size in BATCHES
    ]
    return ", ".join(f"{time:,.0f}" if time >= 10 else f"{time:.1f}" for time in times)


def model_cell(name, fields):
    network = Network(
        architecture_for(with_model(Recipe(), name), fields), list(map(str, range(fields)))
    )
    run = load_graph(export_graph(network, largest_norm=1).SerializeToString(), threads=1)
    vectors = random.normal(0, 0.1, (BATCH_RECORDS, fields, sum(network.widths))).astype(np.float32)
    return cell(
        lambda size: (
            lambda: [run(vectors[: size - first]) for first in range(0, size, BATCH_RECORDS)]
        )
    )


def type_cell(how, draw, fields):
    schema = Schema(label="y", fields=[{"name": f"f{n}", **how} for n in range(fields)])
    layouts = Layouts(
        Encoder(schema, build_index(np.zeros(0, np.uint64), np.zeros(0, np.int64), 1))
    )
    table, slots = np.ones((schema.first_rows[-1], 10), np.float32), np.array(schema.first_slots)
    records = [json.dumps({field.name: draw() for field in schema.fields}) for _ in range(500)]

    def work(body):
        for part in JsonPayload(body).decode(layouts, 10_000).parts:
            ids, weights, _ = encode_or_raise(part).encoded
            gather(table, ids, table, weights, slots)

    return cell(
        lambda size: partial(work, f'{{"records": [{",".join((records * 20)[:size])}]}}'.encode())
    )


def models():
    rows = [
        [name, *(model_cell(name, fields) for fields in FIELDS)]
        for name in ("edcn+frnet", *get_args(ModelName))
    ]
    common.print_table(
        "The graph, at default settings and before any pruning", ["Model", *HEADINGS], rows
    )


def types():
    rows = [
        [name, *(type_cell(*each, fields) for fields in FIELDS)] for name, each in TYPES.items()
    ]
    common.print_table("From JSON to embeddings", ["Every field is a", *HEADINGS], rows)


if __name__ == "__main__":
    parts = {"models": models, "types": types}
    for part in common.arguments(__doc__, parts).only:
        parts[part]()
