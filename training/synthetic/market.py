"""The synthetic shop with further outcomes: a sale needs a click, and a save does not."""

import time
from typing import Any

import numpy as np
import pyarrow as pa

from model_store.common.compiled import Doubles
from training.synthetic import World, shop


def _chances(table: pa.Table, world: World, base: float, term: int) -> Doubles:
    """From the rows' own categories, with effects that the clicks do not share."""
    logits = np.full(len(table), base)
    for name in ("item_id", "category", "device"):
        codes = np.array([int(value[1:]) for value in table[name].to_pylist()])
        effects = np.random.default_rng([term, len(name)]).normal(0, 0.7, world.categories[name])
        logits += effects[codes]
    return np.asarray(1 / (1 + np.exp(-logits)))


def market(
    rows: int, seed: int = 0, shift: float = 0.0, sale_base: float = -1.5
) -> tuple[pa.Table, dict[str, Doubles]]:
    """A log with `click`, `sale` and `save`, and each one's true probabilities."""
    world = shop(shift)
    table, clicks = world.sample(rows, seed)
    random = np.random.default_rng([seed, 99])
    given_click, saves = _chances(table, world, sale_base, 1), _chances(table, world, -3.0, 2)
    sold = table["click"].to_numpy() * (random.random(rows) < given_click)
    table = table.append_column("sale", [sold.astype(np.int8)])
    table = table.append_column("save", [(random.random(rows) < saves).astype(np.int8)])
    return table, {"click": clicks, "sale": clicks * given_click, "save": saves}


def until_now(table: pa.Table, days: int) -> pa.Table:
    """With a `timestamp`, spread evenly over the last days."""
    seconds = time.time() + np.linspace(-days * 86_400, 0, len(table))
    return table.append_column("timestamp", [seconds.astype(np.int64)])


def features_of(table: pa.Table) -> list[dict[str, Any]]:
    return list(table.drop_columns(["click", "sale", "save"]).to_pylist())
