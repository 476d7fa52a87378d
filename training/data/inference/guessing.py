"""A column's type, judged from a sample of its values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from model_store.common.compiled import Doubles
from model_store.features.cells.from_arrow import cells_of
from model_store.features.cells.items import split_items
from model_store.features.cells.values import (
    AMBIGUOUS_DATE,
    ARRAY_MARK,
    AS_BOOLEAN,
    AS_CATEGORY,
    AS_NUMBER,
    KNOWN,
    MISSING,
    NOT_A_NUMBER,
    OBJECT_MARK,
)
from model_store.features.encoder import ValueReader
from model_store.features.schema import Column, Field, TimeFormat
from model_store.features.types.integers import is_quantity, name_words

MAX_LIST_LENGTH = 50
_MAX_VECTOR_LENGTH = 4096
_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "at", "epoch", "stamp", "hour"}
_DATE = r"\d{1,4}[-/. ]+(\d{1,2}|[A-Za-z]{3,9})[-/., ]+\d{1,4}|^[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
# Thousands separators, decimal commas, currencies, percentages and accountants' negatives.
_DRESSED_NUMBER = (
    r"^[(+\x{2212}-]?\p{Sc}?\s?[+-]?(\d{1,3}([,.'\x{2019} \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d+)?"
    r"[\s\x{a0}]?[%\p{Sc})-]?$"
)

# A column's type, or None to ignore it, and the reason.
Verdict = tuple[Column | None, str]


@dataclass
class Sample:
    """The distinct texts of a column's sample; `which` gives each row's."""

    name: str
    texts: pa.Array
    which: np.ndarray
    labels: Doubles

    @classmethod
    def of(cls, name: str, column: pa.Array, labels: Doubles) -> "Sample":
        coded = column.fill_null("").dictionary_encode()
        texts = pc.utf8_trim(coded.dictionary, " \t\r\n")
        return cls(name, texts, coded.indices.to_numpy(), labels)

    def read(self, rule: int) -> tuple[np.ndarray, ...]:
        return tuple(found[:, 0] for found in cells_of([self.texts]).read(rule))

    @cached_property
    def counts(self) -> np.ndarray:
        return np.bincount(self.which, minlength=len(self.texts))

    @cached_property
    def filled(self) -> np.ndarray:
        """Which texts are neither empty nor a word for a gap."""
        return np.asarray(self.read(AS_NUMBER)[2] != MISSING)

    @cached_property
    def distinct(self) -> int:
        keys, _, status = self.read(AS_CATEGORY)
        return len(np.unique(keys[status == KNOWN])) + int((status > MISSING).sum())

    @property
    def missing_share(self) -> float:
        return float(self.counts[self.read(AS_CATEGORY)[2] == MISSING].sum() / self.counts.sum())

    def matching(self, pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(self.texts, pattern))

    def share(self, chosen: np.ndarray) -> float:
        """The share of the filled rows whose text is chosen."""
        return float(
            self.counts[chosen & self.filled].sum() / max(self.counts[self.filled].sum(), 1)
        )


def judge(sample: Sample) -> Verdict:
    if sample.distinct + (sample.missing_share > 0) <= 1:
        return None, "constant" if sample.distinct else "empty"
    if sample.matching(f"^{chr(OBJECT_MARK)}").any():
        return None, "holds objects or nested lists"
    if (
        sample.matching(f"^{chr(ARRAY_MARK)}").any()
        or sample.share(sample.matching(r"^\[.*\]$")) > 0.9
    ):
        return _sequence(sample, None), "arrays"
    if _is_boolean(sample):
        return Column(type="boolean"), "true or false"
    if time := _time(sample):
        return time, "times"
    if verdict := _numeric(sample):
        return verdict
    if delimiter := find_delimiter(sample):
        return _sequence(sample, delimiter), f"items parted by {delimiter!r}"
    return _category(sample, "text")


def _category(sample: Sample, reason: str) -> Verdict:
    if sample.distinct >= 0.99 * len(sample.which):
        return None, "a different value in nearly every row"
    return Column(type="category"), reason


def _is_boolean(sample: Sample) -> bool:
    """Lone letters and digits may be codes, so only the full words decide."""
    readable = (sample.read(AS_BOOLEAN)[2] <= MISSING).all()
    words = sample.matching("(?i)^(true|false|yes|no)$")
    return bool(readable and words.any() and not sample.matching("(?i)^none$").any())


def _numeric(sample: Sample) -> Verdict | None:
    """A number column that holds stray words stays one, so that encoding reports them."""
    _, numbers, status = sample.read(AS_NUMBER)
    known, strays = status == KNOWN, status == NOT_A_NUMBER
    if strays.any() and sample.share(known | sample.matching(_DRESSED_NUMBER)) > 0.99:
        if sample.matching(r"^\d+,\d+$")[strays].all() and not sample.matching(r",\d\d$").any():
            return None if find_delimiter(sample) else (Column(type="number"), "numbers")
        return Column(type="number"), "numbers"
    few_words = strays.sum() <= 3 and sample.share(strays) < 0.5 and known.sum() > 3 * strays.sum()
    if not known.any() or not (few_words or max(sample.share(strays), strays.mean()) < 0.02):
        return None
    if sample.matching(r"^0\d")[known].any():
        return _category(sample, "codes with leading zeros")
    values = numbers[known & np.isfinite(numbers)]
    if (values != np.round(values)).any():
        return Column(type="number"), "fractions"
    rows = np.isfinite(numbers[sample.which])
    values = numbers[sample.which][rows]
    if len(values) > 20 and sample.distinct == len(values) and np.ptp(values) < 2 * len(values):
        return _category(sample, "serial numbers")
    quantity, reason = is_quantity(sample.name, values, sample.labels[rows])
    return (Column(type="number"), reason) if quantity else _category(sample, reason)


def _time_status(sample: Sample, format: TimeFormat | None) -> tuple[Doubles, np.ndarray]:
    some = sample.texts.filter(sample.filled)
    some = some.take(np.arange(0, len(some), len(some) // 2000 + 1))
    reader = ValueReader([Field(name="", type="time", format=format)])
    _, seconds, status = reader.read(cells_of([some]))
    return seconds[:, 0], status[:, 0]


def time_format(sample: Sample) -> TimeFormat | None:
    """The one reading that the values allow, where their spelling alone does not tell."""
    candidates: list[TimeFormat] = []
    if sample.share(sample.matching(r"^\d{8}(\.0+)?$")) > 0.9:
        compact: list[TimeFormat] = ["yyyymmdd", "yymmddhh"]
        for format in compact:
            seconds, status = _time_status(sample, format)
            if (status == KNOWN).all() and seconds.min() > -2.3e9 and seconds.max() < 4e9:
                candidates.append(format)
        if len(candidates) == 2:
            return "yymmddhh" if "hour" in name_words(sample.name) else "yyyymmdd"
    else:
        over_12 = r"(1[3-9]|[23]\d)"
        if sample.matching(rf"^{over_12}[-/ ]\d\d?[-/ ]").any():
            candidates.append("day-first")
        if sample.matching(rf"^\d\d?[-/. ]{over_12}[-/. ]").any():
            candidates.append("month-first")
    return candidates[0] if len(candidates) == 1 else None


def _time(sample: Sample) -> Column | None:
    """Numbers are times only under a name that says so, since ids can look the same."""
    words = name_words(sample.name)
    numeric = sample.share(sample.read(AS_NUMBER)[2] == KNOWN) > 0.9
    if numeric and not (_TIME_WORDS.intersection(words) and words[-1] != "id"):
        return None
    if not numeric and sample.share(sample.matching(rf"^(\w{{3}},? )?({_DATE})")) < 0.9:
        return None
    if sample.share(sample.matching(r"^\d{1,3}([.-]\d{1,3}){2,3}(\.\*)?$")) > 0.5:
        return None  # Versions and addresses
    format = time_format(sample)
    seconds, status = _time_status(sample, format)
    readable = (status == KNOWN) | (status == AMBIGUOUS_DATE)
    if numeric and not format:
        # Small numbers are durations or counts, unless the name says that they are dates.
        dated = {"date", "datetime", "timestamp"}.intersection(words)
        readable &= bool(dated) or np.nanmedian(sample.read(AS_NUMBER)[1]) > 1e8
        readable &= (seconds > 3e8) & (seconds < 4.2e9)
    return Column(type="time", format=format) if readable.mean() > 0.9 else None


def find_delimiter(sample: Sample) -> str | None:
    """A delimiter under which rows differ in length and share their items."""
    for delimiter in "|^;, ":
        parted = np.asarray(pc.match_substring(sample.texts, delimiter))
        # Commas and spaces occur in ordinary text, so they need more evidence.
        ordinary = delimiter in ", "
        if sample.share(parted) < (0.3 if ordinary else 0.05):
            continue
        if delimiter == " " and sample.share(sample.matching(r"^[\d ]+$")) < 0.99:
            continue
        lists = pc.split_pattern(sample.texts.filter(sample.filled), delimiter)
        items = pc.utf8_trim_whitespace(pc.list_flatten(lists))
        varied = len(pc.unique(pc.list_value_length(lists))) > 1
        reused = len(pc.unique(items)) < 0.5 * len(items)
        prose = pc.mean(pc.match_substring_regex(items, r"[ ()/]")).as_py() > 0.3
        if (varied and not ordinary and not prose) or (reused and not (ordinary and prose)):
            return delimiter
    return None


def item_counts(sample: Sample, delimiter: str | None) -> np.ndarray:
    return split_items(cells_of([sample.texts]), Column(type="list", delimiter=delimiter))[2]


def _sequence(sample: Sample, delimiter: str | None) -> Column:
    counts = item_counts(sample, delimiter)
    longest = max(int(counts.max()), 1)
    if 1 < longest <= _MAX_VECTOR_LENGTH and np.mean(counts[counts > 0] == longest) > 0.99:
        vector = Column(type="vector", delimiter=delimiter, length=longest)
        numbers = split_items(cells_of([sample.texts[:2000]]), vector)[0].read(AS_NUMBER)[1]
        numbers = numbers[counts[:2000] == longest]
        if np.isfinite(numbers).mean() > 0.99 and (numbers % 1 > 0).any():
            return vector
    return Column(type="list", delimiter=delimiter, length=min(longest, MAX_LIST_LENGTH))


def item_keys(sample: Sample, column: Column) -> np.ndarray:
    """The distinct keys of a category's values or of a list's items."""
    cells = cells_of([sample.texts[:20000]])
    keys = (split_items(cells, column)[0] if column.type == "list" else cells).read(AS_CATEGORY)[0]
    return np.unique(keys[keys > 0])
