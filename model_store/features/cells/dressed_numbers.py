"""Numbers as they are shown to people: `1,234.5`, `1.234,5`, `$12` and `2.5%`.

The patterns mean the same to Python, which reads requests, and to Arrow, which reads files.
"""

import re
from typing import Literal

DecimalMark = Literal[".", ","]

_CURRENCIES = "$€£¥₹₩₽"
_SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_OTHER_GROUP_MARKS = _SPACES + "'\N{RIGHT SINGLE QUOTATION MARK}"
_MINUS = "\N{MINUS SIGN}"
SYMBOLS = f"%{_CURRENCIES}{_MINUS}"
# A number that has none of these, bar the decimal point, is plain.
DRESSINGS = f",({SYMBOLS}{_OTHER_GROUP_MARKS}"


def _pattern(decimal: str, group: str) -> str:
    sign = f"[{_MINUS}+-]?"
    grouped = f"[1-9][0-9]{{0,2}}(?:(?:[{group}][0-9]{{3}})+|(?:[{_OTHER_GROUP_MARKS}][0-9]{{3}})+)"
    digits = f"(?:[0-9]+|{grouped})(?:[{decimal}][0-9]+)?"
    before = f"{sign}(?:[{_CURRENCIES}][{_SPACES}]?{sign})?"
    after = f"(?:[eE][+-]?[0-9]+|[{_SPACES}]?[%{_CURRENCIES}])?"
    number = f"{before}{digits}{after}"
    return rf"^ *(?:{number}|\({number}\)) *$"  # Accountants put a loss in brackets.


PATTERNS: dict[DecimalMark, str] = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_SIGNS = [(f"({_MINUS}", "-"), (")", ""), ("%", "e-2")]
# Which characters to replace with what, in turn, in a text that matches its pattern
UNDRESSING: dict[DecimalMark, list[tuple[str, str]]] = {
    ".": [(f",{_CURRENCIES}{_OTHER_GROUP_MARKS}", ""), *_SIGNS],
    ",": [(f".{_CURRENCIES}{_OTHER_GROUP_MARKS}", ""), (",", "."), *_SIGNS],
}
_TABLES = {
    decimal: str.maketrans({mark: new for marks, new in steps for mark in marks})
    for decimal, steps in UNDRESSING.items()
}
_LONGEST = 64


def plain_number(text: str, decimal: DecimalMark) -> str:
    """Text that is no number in this style stays as it is."""
    if len(text) <= _LONGEST and re.fullmatch(PATTERNS[decimal], text):
        return text.translate(_TABLES[decimal])
    return text
