"""Whether a column holds lists, and how it writes them."""

from typing import Protocol, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.features.cells.items import Syntax
from model_store.features.cells.printed_lists import Brackets
from model_store.features.cells.values import ARRAY_MARK

_QUOTED = "'[^']*'|" + '"[^"]*"'
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


class Texts(Protocol):
    """What is needed of a `Sample`."""

    texts: pa.Array

    @property
    def filled(self) -> np.ndarray: ...

    def matching(self, pattern: str) -> np.ndarray: ...

    def share(self, chosen: np.ndarray) -> float: ...


def _is_most(flags: pa.Array, share: float) -> bool:
    return bool((pc.mean(flags).as_py() or 0) > share)


def _bracketed_syntax(sample: Texts) -> Syntax | None:
    for brackets in get_args(Brackets):
        if sample.share(sample.matching(rf"(?s)^\{brackets[0]}.*\{brackets[1]}$")) <= 0.9:
            continue
        bare = pc.replace_substring_regex(sample.texts, _QUOTED, "q")
        if brackets == "{}" and pc.any(pc.match_substring_regex(bare, r"^\{\s*q\s*:")).as_py():
            return None  # Objects
        if pc.any(pc.match_substring(bare, ",")).as_py():
            return Syntax(",", brackets)
        if brackets == "[]":  # Other brackets also enclose plain text, such as `(not set)`.
            marks = (mark for mark in "|^; " if pc.any(pc.match_substring(bare, mark)).as_py())
            return Syntax(next(marks, ","), brackets)
    return None


def _words_are_items(lists: pa.Array, items: pa.Array) -> bool:
    """Names and titles have spaces too, but their words keep to their places."""
    if _is_most(pc.match_substring_regex(items, r"^[A-Za-z_]{0,8}\d+$"), 0.99):
        return True
    longer = lists.filter(pc.greater(pc.list_value_length(lists), 1))
    firsts, seconds = (pc.list_element(longer, place) for place in (0, 1))
    combine_freely = len(longer) > 1.5 * len(pc.unique(items))
    return combine_freely and _is_most(pc.is_in(firsts, seconds), 0.8)


def _are_codes_among_singles(sample: Texts) -> bool:
    """Such as `39,43` in a column that mostly has one code, unless they end as prices do."""
    singles, several = sample.matching(r"^\d+$"), sample.matching(r"^\d+(,[1-9]\d*|,0)+$")
    if sample.share(singles | several) < 0.999 or sample.share(singles) < 0.5:
        return False
    return sample.share(sample.matching(r"^\d+,(5|[2479]5|[59]0|[49]9)$")) < 0.8 * sample.share(
        several
    )


def _parts_items(sample: Texts, delimiter: str) -> bool:
    """Whether, cut there, rows differ in length and share their items, or are vectors."""
    share = sample.share(np.asarray(pc.match_substring(sample.texts, delimiter)))
    if not share:
        return False
    lists = pc.split_pattern(sample.texts.filter(sample.filled), delimiter)
    items = pc.utf8_trim_whitespace(pc.list_flatten(lists))
    # Commas and spaces occur in ordinary text, so they need more evidence.
    ordinary = delimiter in ", "
    if delimiter == "," and _are_codes_among_singles(sample):
        return True
    if share < (0.3 if ordinary else 0.05):
        return delimiter == "\x02"
    varied = len(pc.unique(pc.list_value_length(lists))) > 1
    are_numbers = not varied and _is_most(pc.match_substring_regex(items, _NUMBER), 0.99)
    if are_numbers and _is_most(pc.match_substring(items, "."), 0.5):
        return True
    if delimiter == " " and not _words_are_items(lists, items):
        return False
    reused = len(pc.unique(items)) < 0.5 * len(items)
    prose = _is_most(pc.match_substring_regex(items, r"[ ()/]"), 0.3)
    return (varied and not ordinary and not prose) or (reused and not (ordinary and prose))


def find_syntax(sample: Texts) -> Syntax | None:
    """None unless it holds lists."""
    if sample.matching(f"^{chr(ARRAY_MARK)}").any():
        return Syntax()
    marks = (mark for mark in "\x02|^;, " if _parts_items(sample, mark))
    return _bracketed_syntax(sample) or next(map(Syntax, marks), None)
