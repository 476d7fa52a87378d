"""A sample of a column's values, from which its type is inferred."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Doubles, Ints
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.items import split_items
from model_store.features.cells.values import (
    ARRAY_MARK,
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    MISSING,
    Cells,
    Readings,
)


@dataclass
class Sample:
    """The distinct texts of a column's sample; `which` gives each row's."""

    name: str
    texts: pa.Array
    which: np.ndarray
    labels: Doubles
    # The file's format writes list items as `id:weight`.
    has_item_weights: bool = False

    @classmethod
    def of(
        cls, name: str, column: pa.Array, labels: Doubles, has_item_weights: bool = False
    ) -> "Sample":
        coded = column.fill_null("").dictionary_encode()
        texts = pc.utf8_trim(coded.dictionary, " \t\r\n")
        return cls(name, texts, coded.indices.to_numpy(), labels, has_item_weights)

    def read(self, rule: int) -> Readings:
        """With one entry for each distinct text."""
        return Readings._make(found[:, 0] for found in cells_of([self.texts]).read(rule))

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
    def holds_arrays(self) -> bool:
        """Real ones, or text in brackets."""
        is_array = self.matching(f"^{chr(ARRAY_MARK)}")
        return bool(is_array.any()) or self.share(self.matching(r"^\[.*\]$")) > 0.9

    @cached_property
    def delimiter(self) -> str | None:
        """A delimiter under which rows differ in length and share their items."""
        for delimiter in "|^;, ":
            parted = np.asarray(pc.match_substring(self.texts, delimiter))
            # Commas and spaces occur in ordinary text, so they need more evidence.
            ordinary = delimiter in ", "
            if self.share(parted) < (0.3 if ordinary else 0.05):
                continue
            if delimiter == " " and self.share(self.matching(r"^[\d ]+$")) < 0.99:
                continue
            lists = pc.split_pattern(self.texts.filter(self.filled), delimiter)
            items = pc.utf8_trim_whitespace(pc.list_flatten(lists))
            varied = len(pc.unique(pc.list_value_length(lists))) > 1
            reused = len(pc.unique(items)) < 0.5 * len(items)
            prose = pc.mean(pc.match_substring_regex(items, r"[ ()/]")).as_py() > 0.3
            if (varied and not ordinary and not prose) or (reused and not (ordinary and prose)):
                return delimiter
        return None

    def item_counts(self, delimiter: str | None) -> Ints:
        return split_items(cells_of([self.texts]), delimiter, 1).counts
