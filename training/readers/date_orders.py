"""A file may write its days and months in another order than the version's log did."""

from collections.abc import Iterator

import pyarrow.compute as pc

from model_store.features.schema import Schema
from training.readers.batch import Batch, matching

_DATE = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_PAST_12 = r"(1[3-9]|[23]\d)"
# What shows each order, and how it becomes year, month and day
_ORDERS = {
    "day-first": (rf"^\s*{_PAST_12}[-/.]\d\d?[-/.]\d{{4}}", r"\3-\2-\1"),
    "month-first": (rf"^\s*\d\d?[-/.]{_PAST_12}[-/.]\d{{4}}", r"\3-\1-\2"),
}


def with_dates_in_order(batches: Iterator[Batch], schema: Schema | None) -> Iterator[Batch]:
    """For one file, whose first batch decides. Where it shows no order, the field's own holds."""
    if not schema:
        yield from batches
        return
    formats = {field.name: field.format for field in schema.fields if field.type == "time"}
    if schema.time:
        formats.setdefault(schema.time, schema.time_format)
    rewritten = None
    for batch in batches:
        if rewritten is None:
            rewritten = {}
            for name in filter(batch.has, formats):
                column = batch.column(name)
                shown = [key for key, (sign, _) in _ORDERS.items() if matching(column, sign).any()]
                if len(shown) == 1 and shown[0] != formats[name]:
                    rewritten[name] = _ORDERS[shown[0]][1]
        for name in filter(batch.has, rewritten):
            dates = pc.replace_substring_regex(batch.column(name), _DATE, rewritten[name])
            batch = batch.with_column(name, dates)
        yield batch
