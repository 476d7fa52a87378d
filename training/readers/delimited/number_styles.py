"""Settling, once for each column of a delimited file, how it writes its numbers."""

from collections.abc import Collection
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.errors import quoted
from model_store.common.names import fold_name
from model_store.features.cells.dressed_numbers import DRESSINGS, PATTERNS, SYMBOLS, DecimalMark
from model_store.features.cells.from_arrow import holds_any, plain_numbers
from model_store.features.types.base import Column
from training.readers.batch import Batch, matching
from training.readers.reading import Reading

_FIRST_VALUES = 200
_ENOUGH_VALUES = 5
_INTEGER = r"^ *[+-]?\d+ *$"
_PLAIN = r"^ *[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)? *$"
# A list of ids, such as `39,43`, has none of these.
_SURELY_NO_LIST = rf"[{SYMBOLS}.]|[, ]0\d"


class _Values:
    """A column's values that have a digit."""

    def __init__(self, column: pa.Array) -> None:
        column = column.filter(matching(column, r"\d"))
        is_integer = matching(column, _INTEGER)
        self.integers = column.filter(is_integer)
        self.others = column.filter(~is_integer)

    def has(self, pattern: str) -> bool:
        return bool(matching(self.others, pattern).any())

    @cached_property
    def decimals(self) -> list[DecimalMark]:
        """The decimal marks under which every value is a number."""
        patterns: dict[DecimalMark, str] = {".": f"{PATTERNS['.']}|{_PLAIN}", ",": PATTERNS[","]}
        return [mark for mark, each in patterns.items() if matching(self.others, each).all()]

    @property
    def could_be_lists(self) -> bool:
        if self.has(_SURELY_NO_LIST):
            return False
        if "." not in self.decimals:
            return True
        # Each has groups of three digits, as lists have whose ids all have three.
        is_short = self.has(r"^ *[+-]?\d\d?\D")
        return not is_short or bool(matching(self.integers, r"\d{4}").any())

    @property
    def thousands_reading(self) -> DecimalMark:
        """The decimal mark under which `4.312` or `4,312` is whole."""
        return "," if self.has(r"\.") else "."

    @property
    def has_small_integers(self) -> bool:
        """Fractions to three places would not come with many of those."""
        small = matching(self.integers, r"^ *[+-]?[1-9]\d?\d? *$").sum()
        return bool(len(self.others) >= _ENOUGH_VALUES and small >= 0.05 * len(self.others))


class NumberStyles:
    """For one file. `counts` are the columns that hold whole numbers."""

    def __init__(self, reading: Reading, delimiter: str, counts: Collection[str]) -> None:
        self._reading = reading
        self._counts = counts
        # Semicolons part the columns where a comma is the decimal mark.
        self._is_continental = delimiter == ";"
        # None for a column that holds something else
        self._settled: dict[str, DecimalMark | None] = {}
        self._seen: set[DecimalMark] = set()

    def _given(self, name: str) -> DecimalMark | None:
        how = self._reading.recipe.column(name)
        return (how.decimal if isinstance(how, Column) else None) or self._reading.recipe.decimal

    def _is_number(self, name: str) -> bool:
        reading = self._reading
        is_known = reading.has_type(name, "number") or fold_name(name) in reading.decimals
        return is_known or name in self._counts

    def _is_left_alone(self, name: str, values: _Values) -> bool:
        how = self._reading.column(name)
        if not values.decimals or how == "ignore":
            return True
        if self._is_number(name):
            return False
        if how is None and not self._reading.schema:
            has_commas = self._is_continental or self._given(name) == "," or "," in self._seen
            return values.could_be_lists and not (has_commas and "," in values.decimals)
        # A spreadsheet writes the id 6203 as 6.203, and the label 1 as 1,0.
        is_sequence = isinstance(how, Column) and how.type in ("list", "vector", "time")
        return is_sequence or not self._is_continental or values.has(f"[{SYMBOLS} ]")

    def _choose(self, name: str, values: _Values) -> DecimalMark | None:
        """The surest evidence first. None if it is in doubt."""
        if len(values.decimals) == 1:
            return values.decimals[0]
        if (given := self._given(name)) or not values.has("[.,]"):
            return given or "."
        if name in self._counts and not matching(values.others, r"\.000 *$").all():
            return values.thousands_reading
        # A decimal comma is a sure sign. A dot may be a version's, or a latitude's.
        if stored := self._reading.decimals.get(fold_name(name)):
            return None if stored == "." and "," in self._seen else stored
        if "," in self._seen:
            return ","
        if not self._is_continental or (self._reading.schema and not values.has(",")):
            return "."
        if values.has_small_integers:
            return values.thousands_reading
        return "." if self._seen else "," if values.has(",") else None

    def _decide(self, batch: Batch, name: str, values: _Values) -> DecimalMark | None:
        if self._is_left_alone(name, values):
            return None
        if decimal := self._choose(name, values):
            return decimal
        text = values.others[0].as_py()
        raise batch.error(
            batch.column(name).index(text).as_py(),
            f"in column {quoted(name)}, the mark in {quoted(text)} could part thousands or "
            'decimals. Name the decimal mark with --decimal "," or --decimal "."',
        )

    def _settle(self, batch: Batch, names: list[str]) -> None:
        found = {}
        for name in names:
            column = batch.column(name)
            if not _Values(column[:_FIRST_VALUES]).decimals:
                self._settled[name] = None
            elif len((values := _Values(column)).others):
                found[name] = values
        for values in found.values():
            if len(values.decimals) == 1 and (self._is_continental or not values.could_be_lists):
                self._seen.update(values.decimals)
        for name, values in found.items():
            self._settled[name] = self._decide(batch, name, values)

    def _undressed(self, batch: Batch, name: str, decimal: DecimalMark) -> Batch:
        column = batch.column(name)
        if not holds_any(column, DRESSINGS + "." * (decimal == ",")):
            return batch
        other: DecimalMark = "," if decimal == "." else "."
        plain = plain_numbers(column, decimal)
        unchanged = np.flatnonzero(pc.equal(plain, column))
        misfits = unchanged[~matching(column.take(unchanged), PATTERNS[decimal])]
        strays = misfits[matching(column.take(misfits), PATTERNS[other])]
        if len(strays):
            text = quoted(column[strays[0]].as_py())
            message = f"column {quoted(name)} has {text}, but {decimal!r} was its decimal mark"
            raise batch.error(strays[0], message)
        if len(unchanged) < len(column):
            self._reading.decimals.setdefault(fold_name(name), decimal)
        return batch.with_column(name, plain)

    def made_plain(self, batch: Batch) -> Batch:
        unsettled = [name for name in batch.table.column_names if name not in self._settled]
        reading = self._reading
        is_plain = not (
            self._is_continental or self._counts or reading.decimals or reading.recipe.decimal
        )
        if not is_plain or any(holds_any(batch.column(name), DRESSINGS) for name in unsettled):
            marks = DRESSINGS + "."
            self._settle(batch, [n for n in unsettled if holds_any(batch.column(n), marks)])
        for name, decimal in self._settled.items():
            if decimal:
                batch = self._undressed(batch, name, decimal)
        return batch
