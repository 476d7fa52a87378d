"""Logs with a row for each request, which lists the items that were shown and clicked."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Ints, Keys
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name, name_words
from model_store.features.cells.from_arrow import cells_of, holds_any
from model_store.features.cells.values import ARRAY_MARK, AS_BOOLEAN, AS_CATEGORY, ITEM_BREAK, KNOWN
from model_store.features.types.sample import USUAL_MARKERS
from training.common.keys import are_among
from training.readers.batch import Batch, column_named, matching
from training.readers.label_names import find_label
from training.readers.reading import Reading

_SHOWN_WORDS = {"shown", "inview", "impressions", "candidates", "displayed", "slate", "exposed"}
_CLICKED_WORDS = {"clicked", "click", "clicks", "labels", "label"}
_LABEL = "click"
ITEM_NAMES = ("item_id", "shown_item_id")
# MIND writes each item's label after it.
_LABELLED_ITEM = r"^(.+)-([01])$"
_BATCH_BYTES = 16 << 20
_ROW_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class _Items(NamedTuple):
    texts: pa.Array
    rows: Ints

    @classmethod
    def of(cls, column: pa.Array) -> "_Items":
        """From arrays, or from text that lists ids in any usual way."""
        column = column.fill_null("")
        if holds_any(column, chr(ARRAY_MARK)):
            lists = pc.split_pattern(pc.utf8_ltrim(column, chr(ARRAY_MARK)), chr(ITEM_BREAK))
        else:
            delimiter = next((mark for mark in "\x02|^;," if holds_any(column, mark)), None)
            inner = pc.utf8_trim(column, "[]{}() ")
            lists = (
                pc.split_pattern(inner, delimiter)
                if delimiter
                else pc.ascii_split_whitespace(inner)
            )
        texts = pc.utf8_trim(pc.list_flatten(lists), " '\"\n")
        filled = ~np.asarray(pc.is_in(texts, pa.array(["", *USUAL_MARKERS])))
        return cls(texts.filter(filled), pc.list_parent_indices(lists).to_numpy()[filled])

    @property
    def are_lists(self) -> bool:
        return bool((np.diff(self.rows) == 0).any())

    @property
    def keys(self) -> Keys:
        """The same for one item in one row."""
        keys = cells_of([self.texts]).read(AS_CATEGORY).keys[:, 0]
        return np.asarray(keys + self.rows.astype(np.uint64) * _ROW_FACTOR)


class _Columns(NamedTuple):
    shown: str
    clicked: str | None
    item: str


def _has_own_label(batch: Batch, reading: Reading) -> bool:
    try:
        label, impressions = find_label(batch.table.column_names, reading.recipe, reading.schema)
    except UserError:
        return False
    is_count = impressions and not _Items.of(batch.column(impressions)).are_lists
    return bool(is_count) or (batch.cells([label]).read(AS_BOOLEAN).status == KNOWN).mean() > 0.99


def _find_columns(batch: Batch, reading: Reading) -> _Columns | None:
    recipe, names = reading.recipe, batch.table.column_names
    item = next((name for name in ITEM_NAMES if not batch.has(name)), ITEM_NAMES[-1])

    if reading.is_table or (reading.schema and not reading.column(item)):  # Not of this kind
        return None

    def named(words: set[str]) -> list[str]:
        found = [name for name in names if words.intersection(name_words(name))]
        return [name for name in found if not reading.column(name) and "history" not in name]

    clicked = [name for name in names if fold_name(name) == fold_name(recipe.clicked or "")]
    if recipe.shown and batch.has(recipe.shown):
        shown = [column_named(recipe.shown, names, "the shown items")]
    else:
        shown = [name for name in named(_SHOWN_WORDS) if _Items.of(batch.column(name)).are_lists]
        if len(shown) != 1 or _has_own_label(batch, reading):
            return None
    clicked = clicked or [name for name in named(_CLICKED_WORDS) if name != shown[0]]
    if len(clicked) > 1:
        raise UserError(
            f"{batch.path} lists shown items in {quoted(shown[0])}. Name the column of clicked "
            f"ones with --clicked: {', '.join(map(quoted, clicked))}."
        )
    return _Columns(shown[0], next(iter(clicked), None), item)


def _labels(shown: _Items, clicked: _Items, reading: Reading) -> pa.Array:
    are_flags = matching(clicked.texts, r"(?i)^([01]|true|false)$").all()
    if are_flags and np.array_equal(shown.rows, clicked.rows):
        return clicked.texts
    strays = ~are_among(clicked.keys, shown.keys)
    reading.count("Clicks skipped, since their item was not shown", strays.sum())
    return pa.array(are_among(shown.keys, clicked.keys).astype(np.int8)).cast(pa.string())


def _expanded(batch: Batch, columns: _Columns, reading: Reading) -> Iterator[Batch]:
    shown = _Items.of(batch.column(columns.shown))
    added = {columns.item: shown.texts}
    if columns.clicked:
        added[_LABEL] = _labels(shown, _Items.of(batch.column(columns.clicked)), reading)
    elif matching(shown.texts, _LABELLED_ITEM).all():
        added[columns.item] = pc.replace_substring_regex(shown.texts, _LABELLED_ITEM, r"\1")
        added[_LABEL] = pc.utf8_slice_codeunits(shown.texts, -1)
    reading.count("Rows of requests, each made into a row for each shown item", len(batch))
    sizes = np.unique(shown.rows, return_counts=True)[1]
    reading.request_sizes.extend(sizes.tolist())
    reading.count("Requests skipped as showing nothing", len(batch) - len(sizes))
    others = batch.table.drop_columns([n for n in columns[:2] if n and batch.has(n)])
    shared = replace(batch, table=others)
    step = max(_BATCH_BYTES * len(batch) // max(others.nbytes, 1), 1)
    for first in range(0, len(shown.rows), step):
        piece = shared.take(shown.rows[first : first + step])
        table = pa.table(
            [*piece.table.columns, *(column[first : first + step] for column in added.values())],
            [*piece.table.column_names, *added],
        )
        yield replace(piece, table=table)


def with_a_row_for_each_item(batches: Iterator[Batch], reading: Reading) -> Iterator[Batch]:
    """For one file. Any other kind of log passes unchanged."""
    batches = filter(len, batches)
    if (first := next(batches, None)) is None:
        return
    columns = _find_columns(first, reading)
    for batch in chain([first], batches):
        yield from _expanded(batch, columns, reading) if columns else [batch]
