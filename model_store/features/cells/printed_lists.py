"""Lists that are written in a cell's text: as JSON, or as programs and databases print them.

`ast.literal_eval` would hold the GIL for a second, and take 300 MB, on a cell of 1 MB.
"""

import re
from functools import cache
from typing import Any, Literal

import msgspec

Brackets = Literal["[]", "{}", "()"]
_QUOTED = r"""u?(?:'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+")"""
_STRING = re.compile(_QUOTED)
_ITEM = re.compile(
    rf"""\s*+(?:
        '(?P<plain>[^'\\\n]*+)'
        | (?P<strings>(?:{_QUOTED}\s*+)++)
        | (?P<whole>[+-]?(?:0|[1-9][0-9]*+))
        | (?P<fraction>[+-]?(?=[0-9]*+[.eE])(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?)
        | (?P<word>True|False|None)
    )\s*+(?:,\s*+|\Z)""",
    re.VERBOSE,
)
_STARTS_WITH_COMMA = re.compile(rf".(?:{_QUOTED}|[^\s,]*+),")
_UNKNOWN_ESCAPE = re.compile(rb"""(\\[\\'"abfnrtvxuUN0-3])|\\""")


def _unquoted(string: str) -> str:
    inner = string.removeprefix("u")[1:-1]
    if "\\" not in inner:
        return inner
    escaped = inner.encode("latin-1", "backslashreplace")
    escaped = _UNKNOWN_ESCAPE.sub(lambda found: found[1] or b"\\\\", escaped)
    text = escaped.decode("unicode_escape")
    text.encode()  # Raises for half of a surrogate pair.
    return text


_READERS: dict[str | None, Any] = {
    "plain": str,
    "strings": lambda text: "".join(map(_unquoted, _STRING.findall(text))),
    "whole": int,
    "fraction": float,
    "word": {"True": True, "False": False, "None": None}.get,
}


def _python_items(inner: str) -> list[Any]:
    items = []
    position = 0
    while position < len(inner):
        if not (found := _ITEM.match(inner, position)):
            raise ValueError("not a list")
        items.append(_READERS[found.lastgroup](found[found.lastindex or 0]))
        position = found.end()
    return items


@cache
def _loose_item(delimiter: str) -> re.Pattern[str]:
    part = r"\s" if delimiter == " " else re.escape(delimiter)
    return re.compile(rf"\s*+(?:({_QUOTED})\s*?(?={part}|\Z)|([^{part}]*+))")


def _parse_loosely(text: str, delimiter: str) -> Any:
    """Items with or without quotes, as Spark, NumPy and Postgres print them.

    None if an item is not text.
    """
    inner = text[1:-1]
    if not any(mark in inner for mark in ('"', "'", "None")):
        return inner.split(None if delimiter == " " else delimiter)
    try:
        found = _loose_item(delimiter).findall(inner.rstrip())
        return [_unquoted(text) if text else bare for text, bare in found if bare != "None"]
    except ValueError:
        return None


def parse_list(text: str, delimiter: str | None = None) -> Any:
    """Text in brackets that is no list only loses them. None if an item is not text.

    With a `delimiter`, whatever is not JSON is read loosely.
    """
    try:
        return msgspec.json.decode(text, type=list)
    except (msgspec.DecodeError, RecursionError):
        if delimiter:
            is_comma_list = delimiter == " " and _STARTS_WITH_COMMA.match(text)
            return _parse_loosely(text, "," if is_comma_list else delimiter)
        try:
            return _python_items(text[1:-1])
        except UnicodeEncodeError:
            return None
        except ValueError:
            return text.strip("[]")
