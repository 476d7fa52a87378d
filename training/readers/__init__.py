"""Log files of any supported format, as batches of text columns."""

import codecs
import csv
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from model_store.common.errors import UserError
from training.readers.batch import Batch
from training.readers.date_orders import with_dates_in_order
from training.readers.folders import data_files, with_partitions
from training.readers.formats import read_file
from training.readers.reading import Reading
from training.readers.shown_lists import with_a_row_for_each_item
from training.readers.source import Source


def _read_rows(source: Source) -> Iterator[Batch]:
    def as_named_before(batch: Batch) -> Batch:
        names = source.known_names(batch.table.column_names)
        return replace(batch, table=batch.table.rename_columns(names))

    batches = map(as_named_before, map(with_partitions, read_file(source)))
    reading = source.reading
    return with_a_row_for_each_item(with_dates_in_order(batches, reading.schema), reading)


def read_batches(paths: Iterable[Path], reading: Reading | None = None) -> Iterator[Batch]:
    reading = reading or Reading()
    try:
        encoding = codecs.lookup(reading.recipe.encoding).name
        "".encode(encoding)
    except LookupError:
        raise UserError(f"There is no text encoding named {reading.recipe.encoding!r}.") from None
    paths = data_files(list(paths), reading)
    empty = True
    for path in paths:
        try:
            for batch in _read_rows(Source(path, encoding, reading)):
                empty = False
                yield batch
        except UnicodeError as error:
            raise UserError(
                f"{path} is not {encoding} text ({error}). Name its encoding, as in "
                "--encoding utf-16 or --encoding windows-1252."
            ) from None
        except (OSError, pa.ArrowException, csv.Error) as error:
            raise UserError(f"{path} cannot be read: {error}") from None
    if empty:
        raise UserError(f"There are no rows in {', '.join(map(str, paths[:10]))}.")
