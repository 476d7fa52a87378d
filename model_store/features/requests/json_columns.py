"""The `columns` of a JSON request: an array for each key, in place of an object for each record."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Ints
from model_store.common.errors import UserError, quoted
from model_store.features.requests.json_text import JsonArray
from model_store.features.requests.limits import (
    MAX_KEYS,
    check_count,
    check_keys,
    check_values,
)

_KEY = re.compile(rb'\s*("(?:[^"\\]++|\\.)*+")\s*:\s*')
_LONGEST_ESCAPE = 12
# However few bytes a value takes in the body, it counts as this many.
_VALUE_BYTES = 8


def common_length(lengths: Mapping[str, int]) -> int:
    first, size = next(iter(lengths.items()), ("", 0))
    for name, length in lengths.items():
        if length != size:
            raise UserError(
                f"In `columns`, {quoted(first)} has {size} values and {quoted(name)} has {length}. "
                "A value that all records share goes in `context`."
            )
    return size


def as_records(
    columns: Mapping[str, Sequence[Any]], positions: Sequence[int]
) -> Iterator[dict[str, Any]]:
    return ({name: values[at] for name, values in columns.items()} for at in positions)


class UnparsedColumns(NamedTuple):
    """Those of a large body, to be read some records at a time."""

    arrays: dict[str, JsonArray]
    size: int

    @classmethod
    def scan(cls, raw: msgspec.Raw, max_records: int) -> "UnparsedColumns":
        """`raw` is valid JSON."""
        try:
            members = JsonArray.scan(raw, MAX_KEYS, opening=b"{")
        except ValueError:
            raise UserError("`columns` is not an object of arrays.") from None
        check_keys(members.elements)
        arrays = {}
        for start, end in zip(members.bounds, members.bounds[1:], strict=False):
            found = _KEY.match(members.text, start)
            assert found
            check_keys(0, len(found[1]) // _LONGEST_ESCAPE)
            name = msgspec.json.decode(found[1])
            check_keys(0, len(name))
            text = bytes(members.text[found.end() : end - 1]).rstrip()
            try:
                arrays[name] = array = JsonArray.scan(memoryview(text), max_records)
            except ValueError:
                raise UserError(f"In `columns`, {quoted(name)} is not an array.") from None
            check_count(array.elements, max_records)
        check_values(sum(array.most_values for array in arrays.values()))
        return cls(arrays, common_length({name: each.elements for name, each in arrays.items()}))

    @property
    def bounds(self) -> Ints:
        least = np.arange(self.size + 1) * _VALUE_BYTES
        return sum((array.bounds + least for array in self.arrays.values()), least)

    def keys(self, record: int) -> list[str]:
        return list(self.arrays)

    def body(self, span: range) -> bytes:
        """A request with only these records."""
        members = (
            b"%b:[%b]" % (msgspec.json.encode(name), array.rows(span))
            for name, array in self.arrays.items()
        )
        return b'{"columns":{%b}}' % b",".join(members)
