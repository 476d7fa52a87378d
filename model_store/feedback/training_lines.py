"""The joined log as JSON Lines to train on: no scores, and nothing that a reader would refuse."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from model_store.common.input_files import MAX_JSON_LINE_BYTES
from model_store.common.names import (
    JOINED_LABEL,
    JOINED_NAMES,
    JOINED_REQUEST,
    JOINED_TIME,
    fold_name,
)
from model_store.features.cells.dressed_numbers import plain_number
from model_store.features.outcomes import Outcome
from model_store.features.requests.limits import MAX_KEYS
from model_store.features.respelling import Nesting
from model_store.features.types.base import Field
from model_store.feedback.joined import RECORD_COLUMNS, has_values, merged_records, read_joined
from model_store.feedback.outcomes import LateLabels
from model_store.registry.paths import StorePaths

_CHUNK_BYTES = 1 << 20
_encode = msgspec.json.Encoder().encode


def _line(row: dict[str, Any]) -> bytes:
    line = _encode(row)
    if len(line) >= MAX_JSON_LINE_BYTES:
        sizes = {key: len(_encode(value)) for key, value in row.items()}
        excess = len(line) + 1 - MAX_JSON_LINE_BYTES
        for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
            if excess >= 0:
                excess -= sizes[key]
                del row[key]
        line = _encode(row)
    return line + b"\n"


def _make_plain(members: dict[str, tuple[str, Any]], field: Field) -> None:
    key, value = members.get(fold_name(field.name), ("", None))
    if field.decimal and isinstance(value, str):
        with suppress(ValueError):
            if math.isfinite(number := float(plain_number(value, field.decimal))):
                members[fold_name(key)] = key, number


def training_lines(
    paths: StorePaths,
    since: float = 0,
    keys: Collection[str] = (),
    *,
    other_keys: bool = True,
    required: Collection[str] = (),
    fields: Iterable[Field] = (),
    outcomes: Sequence[Outcome] = (),
) -> Iterator[bytes]:
    """In chunks. Names are folded; rows that lack a `required` one are left out.

    Beside `keys`, the others are kept in order of first use, for as long as there is room.
    Numbers that were sent as text in the style of one of `fields` become plain.
    """
    late = LateLabels(paths, outcomes, time.time())
    kept = set(keys)
    nesting = Nesting(keys)
    room = MAX_KEYS - len(JOINED_NAMES) - len(outcomes) if other_keys else 0
    styled = [field for field in fields if field.decimal and field.type == "number"]
    chunk = bytearray()
    for table in read_joined(paths, since, [*RECORD_COLUMNS, "position", "clicked", "time"]):
        added = (table[name].to_pylist() for name in ("clicked", "time", "request_id"))
        records = merged_records(table, nesting)
        labels = {each.name: late.of(table, each.name).tolist() for each in outcomes}
        for at, (members, clicked, seconds, request_id) in enumerate(
            zip(records, *added, strict=True)
        ):
            for name in labels:  # A request's own key of that name is no label.
                members.pop(fold_name(name), None)
            if required and not has_values(members, required):
                continue
            if len(kept) < room and not kept.issuperset(members):
                kept.update(
                    [name for name in members if name and name not in kept][: room - len(kept)]
                )
            for field in styled:
                _make_plain(members, field)
            row = dict([member for name, member in members.items() if name in kept])
            row |= {JOINED_LABEL: int(clicked), JOINED_TIME: seconds}
            row |= {
                name: None if math.isnan(own[at]) else int(own[at]) for name, own in labels.items()
            }
            if other_keys or JOINED_REQUEST in kept:
                row[JOINED_REQUEST] = request_id
            chunk += _line(row)
            if len(chunk) >= _CHUNK_BYTES:
                yield bytes(chunk)
                chunk.clear()
    yield bytes(chunk)
