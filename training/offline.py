"""`ctrserve score`: a bundle over files, a batch at a time on every core."""

import csv
import io
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from model_store.common.compiled import ByteMatrix, IntMatrix
from model_store.common.errors import UserError
from model_store.common.files import replacing
from model_store.common.names import fold_name
from model_store.common.text import format_table
from model_store.features.cells.values import ARRAY_MARK, ITEM_BREAK, MISSING, OBJECT_MARK, UNSEEN
from model_store.features.schema import Schema
from model_store.features.types.lists import ListField
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from training.data.as_served import recalling
from training.data.encoding import encode_batch
from training.data.log import map_in_threads
from training.readers import read_batches
from training.readers.batch import Batch
from training.readers.reading import Reading

_PROBABILITY = "probability"


def _kept_column(batch: Batch, name: str) -> pa.Array:
    if not batch.ragged:
        batch.require(name)
    column = pc.replace_substring_regex(batch.column(name), f"^{chr(ARRAY_MARK)}", "")
    column = pc.replace_substring(column, chr(OBJECT_MARK), "{...}")
    return pc.replace_substring(column, chr(ITEM_BREAK), "|")


def _as_inert_text(texts: pa.Array) -> pa.Array:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    formula = pc.match_substring_regex(texts, r"^(\s*[=+\-@]|[\t\r])")
    number = pc.match_substring_regex(texts, r"^[+-]?\d+(\.\d+)?([eE][+-]?\d+)?$")
    return pc.if_else(
        pc.and_not(formula, number), pc.binary_join_element_wise("'", texts, ""), texts
    )


def _write_csv(tables: Iterator[pa.Table], file: IO[bytes]) -> None:
    for position, table in enumerate(tables):
        names = _as_inert_text(pa.array(table.column_names)).to_pylist()
        if not position:
            header = io.StringIO()
            csv.writer(header, lineterminator="\n").writerow(names)
            file.write(header.getvalue().encode())
        columns = [
            each if each.type == pa.float64() else _as_inert_text(each) for each in table.columns
        ]
        pyarrow.csv.write_csv(
            pa.table(columns, names), file, pyarrow.csv.WriteOptions(include_header=False)
        )


def _write(tables: Iterator[pa.Table], output: Path | None) -> None:
    target: AbstractContextManager[IO[bytes]] = nullcontext(sys.stdout.buffer)
    if output and str(output) != "-":
        is_stream = output.exists() and (output.is_symlink() or not output.is_file())
        target = output.open("wb") if is_stream else replacing(output)
    with target as file:
        if output and output.suffix.lower() == ".parquet":
            first = next(tables)
            with pq.ParquetWriter(file, first.schema) as writer:
                for table in chain([first], tables):
                    writer.write(table)
        else:
            _write_csv(tables, file)


def _tally(schema: Schema, batch: Batch, status: ByteMatrix) -> IntMatrix:
    """For each field, its rows: in all, unseen, missing and cut."""
    cut = [
        int((field.item_counts(batch.cells([field.name])) > field.length).sum())
        if isinstance(field, ListField)
        else 0
        for field in schema.fields
    ]
    rows = np.full(len(cut), len(batch))
    return np.stack([rows, (status == UNSEEN).sum(axis=0), (status == MISSING).sum(axis=0), cut], 1)


def _format_tally(schema: Schema, tally: IntMatrix) -> str:
    table = [["field", "unseen", "missing", ""]]
    counts = dict(zip((field.name for field in schema.fields), tally, strict=True))
    for field in schema.request_fields:
        rows, unseen, missing, cut = counts[field.name]
        note = f"{cut:,} lists cut to their last {field.length} items" if cut else ""
        table.append([field.name, f"{unseen / rows:.1%}", f"{missing / rows:.1%}", note])
    return format_table(table)


def score_files(
    store: Store,
    scorer: Scorer,
    paths: list[Path],
    output: Path | None,
    keep: list[str],
    described: Recipe,
) -> str:
    """Returns a report on how the rows were read."""
    scores = [_PROBABILITY, *(outcome.column for outcome in scorer.bundle.schema.outcomes)]
    names = [*keep, *scores]
    if len(set(map(fold_name, names))) < len(names):
        raise UserError(f"Keep each column once, and none that is named {' or '.join(scores)}.")
    if output and output.exists() and any(output.samefile(path) for path in paths):
        raise UserError(f"Writing to {output} would overwrite the input; choose another file.")
    if output and not output.parent.is_dir():
        raise UserError(f"The folder {output.parent} does not exist.")

    schema, reading = scorer.bundle.schema, Reading.for_version(scorer.bundle, described)
    tallies: list[IntMatrix] = []

    def score(batch: Batch) -> pa.Table:
        batch = recall(batch) if recall else batch
        encoded = encode_batch(scorer.encoder, batch, as_served=True)
        tallies.append(_tally(schema, batch, encoded.status))
        kept = (_kept_column(batch, name) for name in keep)
        return pa.table([*kept, *scorer.score_all(encoded)], names)

    with recalling(store, scorer.bundle, paths, described) as recall:
        _write(map_in_threads(score, read_batches(paths, reading)), output)
    notes = reading.notes + (recall.notes if recall else [])
    return "\n".join([_format_tally(schema, np.sum(tallies, axis=0)), *notes])
