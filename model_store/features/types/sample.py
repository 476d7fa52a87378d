"""A sample of a column's values, from which its type is inferred."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Doubles, Ints
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.items import Items, Syntax, split_items
from model_store.features.cells.values import (
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    MISSING,
    Cells,
    Readings,
)
from model_store.features.types.list_styles import find_syntax

_SPLIT_ITEMS = 500_000
USUAL_MARKERS = ["\\N", "NULL", "null", "NaN", "nan", "<NA>", "#N/A"]
# Among numbers and times these are gaps too. Among words they may be values, as NA is Namibia.
_GAPS_AMONG_NUMBERS = pa.array(
    ["NA", "N/A", "n/a", "None", "NaT", "-", "--", "?", ".", "0000-00-00", "0000-00-00 00:00:00"]
)


def _find_markers(texts: pa.Array) -> list[str]:
    is_marker = pc.is_in(texts, _GAPS_AMONG_NUMBERS)
    found = texts.filter(is_marker).to_pylist()
    if not found:
        return []
    others = texts.filter(pc.invert(pc.or_(is_marker, pc.is_in(texts, pa.array(USUAL_MARKERS)))))
    are_numbers = pc.all(pc.match_substring_regex(others, r"^(\x1e.*|[+-]?\.?\d.*|)$")).as_py()
    return sorted(set(found)) if are_numbers else []


@dataclass(eq=False)
class Sample:
    """The distinct texts of a column's sample; `which` gives each row's."""

    name: str
    texts: pa.Array
    which: np.ndarray
    labels: Doubles
    # The file's format writes list items as `id:weight`.
    has_item_weights: bool = False
    # The markers of a gap that it has, beside the usual ones. Both are empty in `texts`.
    markers: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        name: str,
        column: pa.Array,
        labels: Doubles,
        has_item_weights: bool = False,
        markers: list[str] | None = None,
    ) -> "Sample":
        """With `markers`, only those stand for a gap."""
        coded = column.fill_null("").dictionary_encode()
        texts = pc.utf8_trim(coded.dictionary, " \t\r\n")
        own = _find_markers(texts) if markers is None else markers
        gaps = pa.array(USUAL_MARKERS + own if markers is None else own, pa.string())
        texts = pc.if_else(pc.is_in(texts, gaps), "", texts)
        return cls(name, texts, coded.indices.to_numpy(), labels, has_item_weights, own)

    def read(self, rule: int) -> Readings:
        """With one entry for each distinct text."""
        return cells_of([self.texts]).read(rule).flat()

    def first(self, count: int) -> Cells:
        return cells_of([self.texts[:count]])

    def some_filled(self, count: int) -> Cells:
        """Up to `count` of the filled texts, from all over the sample."""
        filled = self.texts.filter(self.filled)
        return cells_of([filled.take(np.arange(0, len(filled), len(filled) // count + 1))])

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.which, minlength=len(self.texts))

    @cached_property
    def filled(self) -> np.ndarray:
        """Which texts are neither empty nor a word for a gap."""
        return np.asarray(self.read(AS_NUMBER).status != MISSING)

    @cached_property
    def distinct(self) -> int:
        keys, _, status = self.read(AS_CATEGORY)
        return len(np.unique(keys[status == KNOWN])) + int((status > MISSING).sum())

    @property
    def missing_share(self) -> float:
        return float(
            self.counts[self.read(AS_CATEGORY).status == MISSING].sum() / self.counts.sum()
        )

    def matching(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.texts, pattern))

    def share(self, chosen: np.ndarray) -> float:
        """The share of the filled rows whose text is chosen."""
        return float(
            self.counts[chosen & self.filled].sum() / max(self.counts[self.filled].sum(), 1)
        )

    @cached_property
    def list_syntax(self) -> Syntax | None:
        return find_syntax(self)

    def items(self, syntax: Syntax, length: int) -> Items:
        return split_items(self.some_filled(_SPLIT_ITEMS // length), syntax, length)

    def item_counts(self, syntax: Syntax) -> Ints:
        return split_items(cells_of([self.texts]), syntax, 1).counts

    @property
    def likeliest_delimiter(self) -> str | None:
        """For a column that is known to hold lists."""
        found = (mark for mark in "|^;, " if pc.any(pc.match_substring(self.texts, mark)).as_py())
        return next(found, None)
