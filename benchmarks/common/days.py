"""Logs cut into days, and the faults that are planted among them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from training.synthetic import criteo_shaped, shop

DAY = 86400
FIRST_DAY = 1_700_006_400


class Series(NamedTuple):
    make_days: Callable
    label: str
    item: str  # The field that the planted faults damage
    settings: dict


def _whole(folder, suffix, read):
    return pa.concat_tables(read(folder / f"{name}.{suffix}") for name in ("train", "test"))


def _by_day(table, seconds, first_hour):
    """Days begin at `first_hour` UTC. The stub of a day at either end is left out."""
    table = table.append_column("timestamp", [seconds]).sort_by("timestamp")
    days = (table["timestamp"].to_numpy() - 3600 * first_hour) // DAY
    return [table.filter(days == day) for day in np.unique(days) if (days == day).sum() > 2000]


def ebnerd(data):
    table = _whole(data / "ebnerd", "parquet", pq.read_table)
    seconds = table["timestamp"].cast(pa.int64()).to_numpy() // 10**6
    return _by_day(table.drop_columns(["timestamp", "long_read", "impression_id"]), seconds, 7)


def kuairand(data):
    table = _whole(data / "kuairand", "parquet", pq.read_table)
    seconds = table["time_ms"].to_numpy() // 1000
    return _by_day(table.drop_columns(["time_ms", "long_view", "is_like"]), seconds, 16)


def movielens(data, days=10):
    """Its seven months have about 470 ratings a day, so a tenth of them stands for a day."""
    table = _whole(data / "movielens", "csv.gz", pyarrow.csv.read_csv).sort_by("timestamp")
    return [table.take(rows) for rows in np.array_split(np.arange(len(table)), days)]


def synthetic_day(world, rows, day):
    seconds = FIRST_DAY + day * DAY + np.arange(rows) * DAY // rows
    return world.sample(rows, seed=day)[0].append_column("timestamp", [seconds])


def synthetic(world, rows, days):
    return lambda _: (synthetic_day(world, rows, day) for day in range(days))


LIGHT = {"model": "fm"}
SERIES = {
    "ebnerd": Series(ebnerd, "click", "article_id", LIGHT),
    "kuairand": Series(kuairand, "is_click", "video_id", LIGHT),
    "movielens": Series(movielens, "label", "item_id", {}),
    "large": Series(synthetic(criteo_shaped(), 500_000, 8), "click", "C12", LIGHT | {"width": 4}),
    "small": Series(synthetic(shop(), 3000, 15), "click", "item_id", LIGHT),
    "small-plain": Series(
        synthetic(shop(), 3000, 15), "click", "item_id", {"model": "edcn", "fit": {"adapt": False}}
    ),
}


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, [values])


def _clicks_lost(day, series, random):
    labels = day[series.label].to_numpy()
    return replaced(day, series.label, np.where(random.random(len(day)) < 0.5, labels, 0))


def _clicks_doubled(day, series, random):
    """Each click is logged twice."""
    return pa.concat_tables([day, day.filter(pc.equal(day[series.label], 1))])


def _labels_shuffled(day, series, random):
    return replaced(day, series.label, random.permutation(day[series.label].to_numpy()))


def _ids_respelt(day, series, random):
    ids = day[series.item].cast(pa.string())
    return replaced(day, series.item, pc.binary_join_element_wise("sku-", ids, "").combine_chunks())


def _field_emptied(day, series, random):
    return replaced(day, series.item, pa.nulls(len(day), pa.string()))


def with_conversions(day, series, random):
    converted = day[series.label].to_numpy() * (random.random(len(day)) < 0.3)
    return day.append_column("converted", [converted])


def with_a_row_from_next_year(day):
    seconds = day["timestamp"].to_numpy().copy()
    seconds[len(day) // 2] += 365 * DAY
    return replaced(day, "timestamp", seconds)


# What each does to a good day, and the check that must name it.
DAMAGES = {
    "half the clicks lost": (_clicks_lost, "click_rate"),
    "clicks doubled": (_clicks_doubled, "click_rate"),
    "labels shuffled": (_labels_shuffled, "signal"),
    "ids respelt": (_ids_respelt, "unseen"),
    "a field gone empty": (_field_emptied, "missing"),
}
