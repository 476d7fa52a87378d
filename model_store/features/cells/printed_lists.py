"""Lists that are written in a cell's text: as JSON, or as Python and pandas print them.

`ast.literal_eval` would hold the GIL for a second, and take 300 MB, on a cell of 1 MB.
"""

import re
from typing import Any

import msgspec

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


def parse_list(text: str) -> Any:
    """Text in brackets that is no list only loses them. None if an item is not text."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        try:
            return _python_items(text[1:-1])
        except UnicodeEncodeError:
            return None
        except ValueError:
            return text.strip("[]")
