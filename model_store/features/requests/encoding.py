"""Parts through the encoder, and the refusal of those that cannot be scored."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from model_store.common.compiled import ByteMatrix, Bytes, Doubles, IntMatrix, KeyMatrix
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.features.cells.context import source_rows, take_encoded, take_read
from model_store.features.cells.from_json import MAX_NESTING
from model_store.features.cells.values import LEFT_OUT, Cells
from model_store.features.encoder import Encoded, describe_problem, first_problem
from model_store.features.requests.layouts import KeyLayout
from model_store.features.requests.parts import Cut, Part
from model_store.features.types.base import Encoding

TOO_DEEP = f"A value is nested more than {MAX_NESTING} levels deep."
# Comparing names is slow, and with more left out the cause is no slip of the pen.
_MOST_SUGGESTIONS = 5
_MOST_CANDIDATES = 50


class Sent(NamedTuple):
    """What tables and counters need to know of each record."""

    left_out: ByteMatrix  # (records, fields)
    keys: KeyMatrix  # (records, fields)
    seconds: Doubles  # NaN for a record without a time


class EncodedParts(NamedTuple):
    encoded: Encoded
    errors: dict[int, UserError]  # By the part's place; each concerns that part alone.
    unused_keys: dict[str, int]
    sent: Sent | None = None  # Only for a schema that has a clock or recalled fields


def _mistakes(part: Part, record: int, status: Bytes, cells: Cells, row: int) -> Iterator[str]:
    names = [field.name for field in part.layout.encoder.schema.fields]
    for column in np.flatnonzero(status > LEFT_OUT).tolist():
        yield describe_problem(names[column], status[column], cells.text(row, column))
    left_out = [names[column] for column in np.flatnonzero(status == LEFT_OUT)]
    if len(left_out) > _MOST_SUGGESTIONS:
        listed = ", ".join(map(quoted, left_out))
        yield f"the fields {listed} were left out (send null for each that is unknown)"
        return
    used = set(map(fold_name, names))
    sent = part.keys_sent(record) if left_out else []
    unused = [key for key in sent if fold_name(key) not in used][:_MOST_CANDIDATES]
    for name in left_out:
        close = get_close_matches(name, unused, n=1, cutoff=0.7)
        hint = f", and the nearest key sent is {quoted(close[0])}" if close else ""
        yield describe_problem(name, LEFT_OUT, "") + hint


def _errors(parts: Sequence[Part], cut: Cut, encoded: Encoded) -> dict[int, UserError]:
    """Each bad part's first bad record, with all of its mistakes."""
    errors = {}
    cells = cut.record_cells
    for place, (part, end) in enumerate(zip(parts, accumulate(p.size for p in parts), strict=True)):
        if problem := first_problem(encoded.status[end - part.size : end]):
            record = problem[0]
            row = end - part.size + record
            mistakes = "; ".join(_mistakes(part, record, encoded.status[row], cells, row))
            errors[place] = UserError(f"records[{part.first + record}]: {mistakes}.")
    row_ends = np.cumsum([part.size + (cut.sizes is not None) for part in parts])
    for place in np.unique(np.searchsorted(row_ends, list(cut.deep_rows), "right")).tolist():
        errors[place] = UserError(TOO_DEEP)
    return errors


def _sent(layout: KeyLayout, cut: Cut, batch: Encoding, sources: IntMatrix | None) -> Sent:
    starts = cut.cells.starts
    if sources is None:
        sources = np.arange(len(starts)).repeat(starts.shape[1]).reshape(starts.shape)
    return Sent(*take_read(starts, batch.keys, batch.numbers, layout.clock_column, sources))


def encode_parts(parts: Sequence[Part], cut: Cut | None = None) -> EncodedParts:
    cut = cut or parts[0].cut(parts)
    layout = parts[0].layout
    encoder = layout.encoder
    batch = encoder.run(cut.cells)
    encoded = Encoded(batch.ids, batch.slot_weights, batch.status)
    sources = None
    if cut.sizes is not None:
        sources = source_rows(cut.cells.starts, cut.sizes)
        encoded = Encoded(*take_encoded(*encoded, sources, encoder.first_slots))
    is_bad = len(cut.deep_rows) or first_problem(encoded.status)
    errors = _errors(parts, cut, encoded) if is_bad else {}
    sent = _sent(layout, cut, batch, sources) if layout.recalls else None
    return EncodedParts(encoded, errors, cut.unused_keys, sent)


def encode_or_raise(part: Part, cut: Cut | None = None) -> EncodedParts:
    found = encode_parts([part], cut)
    for error in found.errors.values():
        raise error
    return found
