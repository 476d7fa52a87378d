import math
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_store.features.cells import values
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.normalising import normal_text
from model_store.features.cells.printed_lists import parse_list
from model_store.features.cells.values import Cells, spell_categories
from tests.helpers import category_key, field_of
from training.history.row_hashes import content_hashes
from training.readers.batch import Batch


def read_value(value, kind, **how):
    _, numbers, status = field_of("x", kind, **how).read(values_to_cells([value]))
    return numbers[0, 0], status[0, 0]


@pytest.mark.parametrize(
    "same",
    [
        (123, 123.0, "123", "123.0", " 123.00 "),
        (True, "true", "TRUE"),
        (-5, "-5.0"),
        (1.5, "1.5"),
        ("S\u00e3o Paulo", "Sa\u0303o\u00a0Paulo"),
        (2**64 - 1, str(2**64 - 1)),
    ],
)
def test_spellings_of_one_category(same):
    assert len(set(map(category_key, same))) == 1


@pytest.mark.parametrize(
    "pair",
    [
        ("007", "7"),
        ("1.10", "1.1"),
        ("287130e0", 287130),
        ("NA", "na"),
        (2**63 - 1, 2**63 - 2),
        ("007.0", "007"),
        ("a\nb", "anb"),
    ],
)
def test_distinct_categories(pair):
    assert category_key(pair[0]) != category_key(pair[1])


@pytest.mark.parametrize("value", [2.0**53, 1e300, "9007199254740993.0", "1.23457E+18"])
def test_a_float_id_that_lost_digits_is_refused(value):
    assert read_value(value, "category")[1] == values.LOSSY_ID


def test_stored_hashes_never_change():
    assert category_key("ctrserve") == 0x6BACD69144E6475E
    batch = Batch(None, pa.table({"a": ["x"], "b": ["1.50"]}), str)
    assert content_hashes(batch, ["a", "b"], np.ones(1))[0] == 0x28A540ADAD7EFB7D


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e200, max_value=1e200))
def test_numbers_parse_as_python_does(number):
    for text in (number, repr(number), f"{number:.10E}", f"{number:+.3f}"):
        assert math.isclose(
            read_value(text, "number")[0], float(text), rel_tol=1e-14, abs_tol=1e-280
        )


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\x1d\x1e"))))
def test_any_text_survives_the_cutting(texts):
    cells = values_to_cells(texts)
    assert [cells.text(row, 0) for row in range(len(texts))] == list(map(normal_text, texts))


@pytest.mark.parametrize("gap", [None, "", " ", "NULL", "NA", "\\N", "nan", "n/a"])
def test_gaps_in_numbers(gap):
    assert read_value(gap, "number")[1] == values.MISSING


@pytest.mark.parametrize("word", ["cheap", "1,5", "1e", "--1", ".", "1.2.3", True, "0x10"])
def test_words_are_not_numbers(word):
    assert read_value(word, "number")[1] == values.NOT_A_NUMBER


@pytest.mark.parametrize("zone", ["UTC", "America/Chicago", "Asia/Kolkata"])
@pytest.mark.parametrize(
    ("value", "format"),
    [
        (1413892800, None),
        ("1413892800000", None),
        (1413892800 * 10**9, None),
        ("2014-10-21T12:00:00Z", None),
        ("2014-10-21 14:00:00+02:00", None),
        ("2014-10-21 12:00:00 UTC", None),
        ("2014/10/21 12:00", None),
        ("21-Oct-2014 12:00", None),
        ("Oct 21, 2014 12:00 PM", None),
        ("21.10.2014 12:00", None),
        ("10/21/2014 12:00", None),
        ("2014-10-21 12:00:00 +0000 UTC", None),
        ("2014-10-21 08:00:00.000 America/New_York", None),
        ("2014-10-21T14:00:00+02:00[Europe/Paris]", None),
        ("21/Oct/2014:12:00:00 +0000", None),
        ("21-OCT-14 12.00.00.000000 PM", None),
        ("Tue Oct 21 12:00:00 UTC 2014", None),
        (14102112, "yymmddhh"),
        (41933.5, None),
    ],
)
def test_times_are_the_same_in_any_zone(value, format, zone, monkeypatch):
    from model_store.features.cells.times import _parse

    monkeypatch.setitem(os.environ, "TZ", zone)
    time.tzset()
    _parse.cache_clear()
    assert read_value(value, "time", format=format) == (1413892800, values.KNOWN)
    monkeypatch.undo()
    time.tzset()


def test_unclear_times_are_refused():
    assert read_value("01/02/2024", "time")[1] == values.AMBIGUOUS_DATE
    assert (
        read_value("01/02/2024", "time", format="day-first")[0]
        == read_value("2024-02-01", "time")[0]
    )
    for text in ("February", "12:30", "2024-01-05 10:00 CST", "inf"):
        assert read_value(text, "time")[1] == values.NOT_A_TIME


@given(
    st.from_regex(r"[ \t]?(-?[01]{1,3}(\.[01]{1,2})?|TRUE|False|NA|e\u0301)[ \t]?", fullmatch=True)
)
def test_a_spelt_category_is_what_its_key_hashes(text):
    """docs/bundle.md gives other runtimes this hash."""
    key = 0xCBF29CE484222325
    for byte in Cells(*spell_categories(*values_to_cells([text]))).text(0, 0).encode():
        key = (key ^ byte) * 0x100000001B3 % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        key = (key ^ key >> shift) * factor % 2**64
    assert key ^ key >> 31 == category_key(text)


@given(
    st.lists(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text()
    )
)
def test_a_list_reads_back_as_python_prints_it(items):
    assert parse_list(repr(items)) == items


def test_other_text_in_brackets_only_loses_them():
    assert [parse_list(text) for text in ("[a, b]", "[007]", "['a]")] == ["a, b", "007", "'a"]


def test_javascripts_zone_is_east_of_greenwich():
    text = "Tue Oct 21 2014 14:00:00 GMT+0200 (Central European Summer Time)"
    assert read_value(text, "time", unit="any") == (1413892800, values.KNOWN)
