"""Ranking ids: the 39 synthetic fields lie in a table of users and one of items."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import common
from model_store.registry.store import Store

SIZE, LOGGED, CANDIDATES = 100_000, 200_000, 500


def catalogue_store(work, *options):
    store = Store(work / "store-catalogue")
    if not store.versions():
        records = common.WORLD.sample(SIZE, seed=7)[0]
        users = records.select(common.CONTEXT_FIELDS)
        items = records.drop_columns(["click", *common.CONTEXT_FIELDS])
        for key, table in (("user_id", users), ("item_id", items)):
            path = work / f"{key}.parquet"
            pq.write_table(table.append_column(key, pa.array(range(SIZE))), path)
            options += "--table", path
        user, item = np.random.default_rng(0).integers(SIZE, size=(2, LOGGED))
        log = pa.table({"user_id": user, "item_id": item, "click": records["click"].take(item)})
        pq.write_table(log, work / "pairs.parquet")
        settings = common.ONE_EPOCH | {"model": "edcn", "refine": "frnet"}
        config = common.write_config(work / "catalogue.toml", settings)
        common.train(work / "pairs.parquet", store.root, "--config", config, *options)
    return store


def ranking_bodies(work):
    drawn = np.random.default_rng(1).integers(SIZE, size=(2000, 1 + CANDIDATES)).tolist()
    bodies = ({"context": {"user_id": user}, "columns": {"item_id": ids}} for user, *ids in drawn)
    return common.write_bodies(work / "ranking-bodies", bodies)
