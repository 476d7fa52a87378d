"""A request's records in parts, whatever its format."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from model_store.common.compiled import Ints
from model_store.features.cells.context import source_rows
from model_store.features.cells.from_json import ABSENT, to_cells
from model_store.features.cells.values import Cells, join_cells
from model_store.features.requests.layouts import KeyLayout
from model_store.features.requests.limits import BATCH_RECORDS, PART_SLOTS
from model_store.features.respelling import with_plain_numbers

# A heavy request is encoded in parts of this size, each cut into cells a piece at a time.
_PART_BYTES = 2 << 20
_PIECE_RECORDS = 2048

# A value for each of a layout's keys
Row = tuple[Any, ...]


class Cut(NamedTuple):
    """Some parts' records as cells, with a column for each field."""

    cells: Cells
    unused_keys: dict[str, int]  # How often each was sent
    deep_rows: Collection[int] = ()  # Those in which a value is nested too deeply
    # If given, each part has a row for its context, then this many records.
    sizes: Ints | None = None

    @property
    def record_cells(self) -> Cells:
        """A row for each record, with its context merged in."""
        if self.sizes is None:
            return self.cells
        data, starts, ends = self.cells
        sources = source_rows(starts, self.sizes)
        return Cells(data, *(np.take_along_axis(each, sources, 0) for each in (starts, ends)))


def cut_rows(layout: KeyLayout, rows: Sequence[Row], sizes: Ints | None = None) -> Cut:
    if layout.styles:
        rows = [with_plain_numbers(row, layout.styles) for row in rows]
    cells, times_sent, deep_rows = to_cells(rows, layout.field_of_key, layout.fields)
    unused = {key: int(times_sent[at]) for key, at in layout.unused.items() if times_sent[at]}
    return Cut(cells, unused, deep_rows, sizes)


def _join_cuts(cuts: Sequence[Cut], sizes: list[int]) -> Cut:
    unused: Counter[str] = Counter()
    deep_rows = []
    rows = 0
    for cut in cuts:
        unused.update(cut.unused_keys)
        deep_rows += [rows + row for row in cut.deep_rows]
        rows += len(cut.cells.starts)
    return Cut(join_cells([cut.cells for cut in cuts]), unused, deep_rows, np.array(sizes))


class Part(Protocol):
    """Consecutive records of one request. Parts of one type and layout can be encoded together."""

    @property
    def layout(self) -> KeyLayout: ...

    @property
    def size(self) -> int: ...

    @property
    def first(self) -> int:
        """Its first record's place in the request."""

    @property
    def bytes(self) -> int: ...

    @staticmethod
    def cut(parts: Sequence[Any]) -> Cut: ...

    def keys_sent(self, record: int) -> list[str]: ...


class RowsPart(NamedTuple):
    """A `Part` of Python values, which become cells together with the rest of their batch."""

    layout: KeyLayout
    size: int
    first: int
    bytes: int
    context: Row  # Empty if there is none
    rows: list[Row]

    @staticmethod
    def cut(parts: Sequence["RowsPart"]) -> Cut:
        if len(parts) == 1 and not parts[0].context:
            return cut_rows(parts[0].layout, parts[0].rows)
        if not any(map(attrgetter("context"), parts)):
            return cut_rows(parts[0].layout, [row for part in parts for row in part.rows])
        rows: list[Row] = []
        for part in parts:
            rows.append(part.context)
            rows += part.rows
        return cut_rows(parts[0].layout, rows, np.array([part.size for part in parts]))

    def keys_sent(self, record: int) -> list[str]:
        rows = (self.context, self.rows[record])
        return [
            self.layout.keys[key]
            for row in rows
            for key, value in enumerate(row)
            if value is not ABSENT
        ]


class CellsPart(NamedTuple):
    """A `Part` that has been cut already."""

    layout: KeyLayout
    size: int
    first: int
    bytes: int
    cuts: list[Cut]  # The context's, then the records'
    keys_of: Callable[[int], list[str]]  # By a record's place in the request

    @staticmethod
    def cut(parts: Sequence["CellsPart"]) -> Cut:
        return _join_cuts([cut for part in parts for cut in part.cuts], [p.size for p in parts])

    def keys_sent(self, record: int) -> list[str]:
        return self.keys_of(self.first + record)


def spans(bounds: Ints, within: range, most_records: int, most_bytes: int) -> Iterator[range]:
    """Runs of at least one record. Record `n` has the bytes from `bounds[n]` to `bounds[n + 1]`."""
    first = within.start
    while first < within.stop:
        fitting = int(np.searchsorted(bounds, bounds[first] + most_bytes, "right")) - 1
        stop = min(max(fitting, first + 1), first + most_records, within.stop)
        yield range(first, stop)
        first = stop


def cut_in_parts(
    layout: KeyLayout,
    context: Row,
    bounds: Ints,
    cut_piece: Callable[[range], Cut],
    piece_bytes: int,
    keys_of: Callable[[int], list[str]],
) -> Iterator[CellsPart]:
    """One part at a time, so that memory is bounded. `bounds` are as for `spans`."""
    shared = cut_rows(layout, [context])
    most_records = max(PART_SLOTS // int(layout.encoder.first_slots[-1]), BATCH_RECORDS)
    for part in spans(bounds, range(len(bounds) - 1), most_records, _PART_BYTES):
        cuts = [shared, *map(cut_piece, spans(bounds, part, _PIECE_RECORDS, piece_bytes))]
        size = int(bounds[part.stop] - bounds[part.start])
        yield CellsPart(layout, len(part), part.start, size, cuts, keys_of)
        shared = shared._replace(unused_keys={})  # They were sent once.
