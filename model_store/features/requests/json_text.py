"""Passes over JSON text that make no Python objects, so that limits are checked cheaply."""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Bytes, Int, Ints, helper, kernel

_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _OPEN_OBJECT, _CLOSE_OBJECT, _SPACE = b'"\\,[]{} '
_STAND_IN = b'"%b"' % secrets.token_hex(8).encode()
_N, _I, _MINUS = b"NI-"
# What Python's json module writes for a float that JSON lacks, and what stands for it
_NAN, _NULL, _INFINITY, _INF, _MINUS_INFINITY, _MINUS_INF = (
    np.frombuffer(word, np.uint8)
    for word in (b"NaN", b"null", b"Infinity", b'"inf"', b"-Infinity", b'"-inf"')
)


@helper
def _string_end(text: Bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] != _QUOTE:
        position += 2 if text[position] == _BACKSLASH else 1
    return min(position + 1, len(text))


@kernel
def _scan_array(text: Bytes, stride: Int, most_rows: Int) -> tuple[Ints, int, int]:
    bounds = np.ones(min(most_rows, len(text)) + 1, np.int64)
    position = depth = elements = values = most_values = 0
    has_element = False
    while position < len(text):
        byte = text[position]
        has_element |= byte > _SPACE and 0 < position < len(text) - 1
        if byte == _QUOTE:
            position = _string_end(text, position)
            continue
        position += 1
        if byte in (_OPEN, _OPEN_OBJECT):
            depth += 1
            values += 1
        elif byte in (_CLOSE, _CLOSE_OBJECT):
            depth -= 1
        elif byte == _COMMA:
            values += 1
        if has_element and (depth == 0 or (depth == 1 and byte == _COMMA)):
            elements += 1
            if elements % stride == 0:
                bounds[min(elements // stride, most_rows)] = position
                most_values = max(most_values, values)
                values = 0
    return bounds[: min(elements // stride, most_rows) + 1], elements, most_values


class JsonArray(NamedTuple):
    """A JSON array, in rows of one or more elements that can be decoded apart."""

    text: memoryview
    bounds: Ints
    elements: int
    most_values: int  # In any one row, at any depth

    @classmethod
    def scan(
        cls,
        raw: msgspec.Raw | memoryview,
        most_rows: int,
        row_elements: int = 1,
        opening: bytes = b"[",
    ) -> "JsonArray":
        """Past `most_rows`, only `elements` is right. An object's members can pass for elements."""
        text = memoryview(raw)
        if text[:1] != opening:
            raise ValueError("expected an array")
        return cls(text, *_scan_array(np.frombuffer(text, np.uint8), row_elements, most_rows))

    def rows(self, span: range) -> bytes:
        """Their elements, with commas between."""
        return bytes(self.text[self.bounds[span.start] : self.bounds[span.stop] - 1])

    def decode(self, span: range) -> list[Any]:
        values: list[Any] = msgspec.json.decode(b"[%b]" % self.rows(span))
        return values


@helper
def _is_at(text: Bytes, position: int, word: Bytes) -> bool:
    size = 0
    while size < min(len(word), len(text) - position) and text[position + size] == word[size]:
        size += 1
    return size == len(word)


@helper
def _put(source: Bytes, start: int, end: int, target: Bytes, size: int) -> int:
    for position in range(start, end):
        target[size + position - start] = source[position]
    return size + end - start


@kernel
def _standardised(text: Bytes) -> Bytes:
    standard = np.empty(len(text) + len(text) // len(_NAN), np.uint8)
    position = size = 0
    while position < len(text):
        byte = text[position]
        if byte == _N and _is_at(text, position, _NAN):
            size = _put(_NULL, 0, len(_NULL), standard, size)
            position += len(_NAN)
        elif byte == _I and _is_at(text, position, _INFINITY):
            size = _put(_INF, 0, len(_INF), standard, size)
            position += len(_INFINITY)
        elif byte == _MINUS and _is_at(text, position, _MINUS_INFINITY):
            size = _put(_MINUS_INF, 0, len(_MINUS_INF), standard, size)
            position += len(_MINUS_INFINITY)
        else:
            end = _string_end(text, position) if byte == _QUOTE else position + 1
            size = _put(text, position, end, standard, size)
            position = end
    return standard[:size]


def standard_json(text: bytes | memoryview) -> bytes:
    """With a bare `NaN` as null, and `Infinity` as text that a number field reads."""
    return _standardised(np.frombuffer(text, np.uint8)).tobytes()


@kernel
def _count_braces(text: Bytes) -> int:
    count = 0
    for position in range(len(text)):
        count += text[position] == _OPEN_OBJECT
    return count


def count_objects(text: bytes) -> int:
    """At most how many it has. `bytes.count` would add 2% to a request of 100 records."""
    return _count_braces(np.frombuffer(text, np.uint8))


@kernel
def _longest_array(text: Bytes) -> tuple[int, int]:
    position = depth = start = 0
    longest = (0, 0)
    while position < len(text):
        byte = text[position]
        if byte == _QUOTE:
            position = _string_end(text, position)
            continue
        if byte in (_OPEN, _OPEN_OBJECT):
            depth += 1
            start = position if depth == 2 else start
        elif byte in (_CLOSE, _CLOSE_OBJECT):
            depth -= 1
            is_array = depth == 1 and byte == _CLOSE and text[start] == _OPEN
            if is_array and position + 1 - start > longest[1] - longest[0]:
                longest = (start, position + 1)
        position += 1
    return longest


def outline[Found](
    text: bytes | memoryview, decode: Callable[[bytes | memoryview], Found], member: str
) -> Found:
    """An object whose raw `member` is not even skipped over, during which msgspec keeps the GIL.

    That holds if it is the longest array, of which only the brackets have then been checked.
    """
    start, stop = _longest_array(np.frombuffer(text, np.uint8))
    if stop:
        found = decode(b"".join((text[:start], _STAND_IN, text[stop:])))
        if getattr(found, member) == msgspec.Raw(_STAND_IN):
            setattr(found, member, memoryview(text)[start:stop])
            return found
    return decode(text)
