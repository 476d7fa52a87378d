"""Small synthetic logs, and what `inspect` makes of them."""

import csv
import io
import json

import numpy as np

from model_store.recipe import Recipe
from tests.helpers import ctrserve, score, train
from training.readers import read_batches
from training.readers.reading import Reading

BRISK = {"model": "lr", "fit": {"learning_rate": 0.1, "epochs": 10}}


def plain_rows(count=400, seed=0):
    random = np.random.default_rng(seed)
    ads = random.integers(8, size=count)
    return [
        {"ad": f"a{ad}", "site": f"s{random.integers(5)}", "click": int(random.random() < ad / 10)}
        for ad in ads
    ]


def as_csv(rows, delimiter=",", header=True):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else as_csv(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def column_of(path, name, **settings):
    batches = read_batches([path], Reading(Recipe(**settings)))
    return [text for batch in batches for text in batch.column(name).to_pylist()]


def inspected(path, *arguments):
    found = json.loads(ctrserve("inspect", path, "--json", *arguments).stdout)
    return found | {"columns": {column["name"]: column for column in found["columns"]}}


def roles_of(path, *arguments):
    return {name: each["role"] for name, each in inspected(path, *arguments)["columns"].items()}


def trained(path, folder, *arguments, **settings):
    """A function that scores a file."""
    store = folder / "store"
    train(path, store, *arguments, **BRISK | settings)
    return lambda probe, *more: score(probe, store, *more)
