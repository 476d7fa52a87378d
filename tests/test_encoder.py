import json
import math
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_store.common.errors import UserError
from model_store.features.cells import values
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.normalising import normal_text
from model_store.features.encoder import Encoder, ValueReader
from model_store.features.index import build_index
from model_store.features.schema import Field, Schema
from model_store.scoring.scorer import encode_records
from training.data.encoding import encode_batch
from training.data.split import content_hashes
from training.readers import read_batches
from training.readers.batch import Batch


def key(value):
    keys, _, status = values_to_cells([value]).read(values.AS_CATEGORY)
    assert status[0, 0] == values.KNOWN
    return int(keys[0, 0])


def read(value, kind, **how):
    _, numbers, status = ValueReader([Field(name="x", type=kind, **how)]).read(
        values_to_cells([value])
    )
    return numbers[0, 0], status[0, 0]


def encoder_of(*fields, known=("a", "b", "c", "1", "2")):
    schema = Schema(label="y", fields=list(fields))
    owners = [at for at, field in enumerate(fields) if field.has_vocabulary and not field.shares]
    keys = np.array([key(value) for _ in owners for value in known], np.uint64)
    return Encoder(
        schema, build_index(keys, np.repeat(owners, len(known)).astype(int), schema.first_rows[-1])
    )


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
    assert len(set(map(key, same))) == 1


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
    assert key(pair[0]) != key(pair[1])


@pytest.mark.parametrize("value", [2.0**53, 1e300, "9007199254740993.0", "1.23457E+18"])
def test_a_float_id_that_lost_digits_is_refused(value):
    assert read(value, "category")[1] == values.LOSSY_ID


def test_stored_hashes_never_change():
    assert key("ctrserve") == 0x6BACD69144E6475E
    batch = Batch(None, pa.table({"a": ["x"], "b": ["1.50"]}), str)
    assert content_hashes(batch, ["a", "b"], np.ones(1))[0] == 0x28A540ADAD7EFB7D


@given(st.floats(allow_nan=False, allow_infinity=False, min_value=-1e200, max_value=1e200))
def test_numbers_parse_as_python_does(number):
    for text in (number, repr(number), f"{number:.10E}", f"{number:+.3f}"):
        assert math.isclose(read(text, "number")[0], float(text), rel_tol=1e-14, abs_tol=1e-280)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\x1d\x1e"))))
def test_any_text_survives_the_cutting(texts):
    cells = values_to_cells(texts)
    assert [cells.text(row, 0) for row in range(len(texts))] == list(map(normal_text, texts))


@pytest.mark.parametrize("gap", [None, "", " ", "NULL", "NA", "\\N", "nan", "n/a"])
def test_gaps_in_numbers(gap):
    assert read(gap, "number")[1] == values.MISSING


@pytest.mark.parametrize("word", ["cheap", "1,5", "1e", "--1", ".", "1.2.3", True, "0x10"])
def test_words_are_not_numbers(word):
    assert read(word, "number")[1] == values.NOT_A_NUMBER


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
        (14102112, "yymmddhh"),
        (41933.5, None),
    ],
)
def test_times_are_the_same_in_any_zone(value, format, zone, monkeypatch):
    from model_store.features.cells.times import _parse

    monkeypatch.setitem(os.environ, "TZ", zone)
    time.tzset()
    _parse.cache_clear()
    assert read(value, "time", format=format) == (1413892800, values.KNOWN)
    monkeypatch.undo()
    time.tzset()


def test_unclear_times_are_refused():
    assert read("01/02/2024", "time")[1] == values.AMBIGUOUS_DATE
    assert read("01/02/2024", "time", format="day-first")[0] == read("2024-02-01", "time")[0]
    for text in ("February", "12:30", "2024-01-05 10:00 CST", "inf"):
        assert read(text, "time")[1] == values.NOT_A_TIME


def test_a_time_has_its_hour_and_weekday():
    ids = encode_records(
        encoder_of(Field(name="t", type="time", knots=[0])), [{"t": "2024-01-03T05:59:00"}]
    ).ids
    assert ids[0, 2:].tolist() == [2 + 5, 2 + 24 + 2]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_blends_the_knots_around_it(number):
    knots = [-3, 0, 1, 1000]
    ids, weights, _ = encode_records(
        encoder_of(Field(name="n", type="number", knots=knots)), [{"n": number}]
    )
    blended = np.arcsinh(knots)[ids[0] - 1] @ weights[0]
    assert blended == pytest.approx(np.arcsinh(np.clip(number, -3, 1000)), abs=1e-5)


def test_a_list_keeps_its_latest_items_and_can_share_rows():
    history = Field(name="h", type="list", delimiter="^", length=2, shares="item")
    spellings = [["c", "a", "b"], "c^a^b", '["c","a","b"]', "['a', 'b']", " a ^^ b^"]
    records = [{"item": "b", "h": value} for value in [*spellings, [], ["new"]]]
    ids, weights, status = encode_records(
        encoder_of(Field(name="item", type="category"), history), records
    )
    assert (ids[:5] == ids[0]).all()
    assert ids[0, 0] == ids[0, 2] != ids[0, 1]
    assert (weights[:5, 1:] == 0.5).all()
    assert status[5:, 1].tolist() == [values.MISSING, values.UNSEEN]


@pytest.mark.parametrize("value", [[1], [1, 2, 3], [1, "x"], [1, None], [[1, 2]], {"a": 1}])
def test_a_vector_needs_its_length(value):
    vector = Field(name="v", type="vector", length=2, means=[0, 0], deviations=[1, 1])
    with pytest.raises(UserError, match=r"records\[0\]: field 'v'"):
        encode_records(encoder_of(vector), [{"v": value}])


FIELDS = [
    Field(name="text", type="category"),
    Field(name="id", type="hashed", buckets=1 << 20),
    Field(name="free", type="hashed", buckets=1 << 20),
    Field(name="size", type="hashed", buckets=1 << 20),
    Field(name="price", type="number", knots=[-10, 0, 0.5, 1e6]),
    Field(name="flag", type="boolean", knots=[0, 1]),
    Field(name="when", type="time", knots=[0, 2e9]),
    Field(name="tags", type="list", length=3),
    Field(name="vector", type="vector", length=2, means=[0, 1], deviations=[1, 2]),
]
COLUMNS = {
    "text": (st.sampled_from(["a", "b", "zzz", "NA", "007", "1.0"]), pa.string()),
    "id": (st.integers(0, 2**64 - 1), pa.uint64()),
    "free": (
        st.text(st.characters(codec="utf-8", min_codepoint=32) | st.just("\n"), max_size=8),
        pa.string(),
    ),
    "size": (st.integers(-1000, 1000).map(lambda n: n / 4), pa.float32()),
    "price": (st.floats(-1e9, 1e9), pa.float64()),
    "flag": (st.booleans(), pa.bool_()),
    "when": (st.integers(10**9, 2 * 10**9), pa.timestamp("s", "Asia/Tokyo")),
    "tags": (st.lists(st.sampled_from(["a", "b", 'é,"', "1"]), max_size=5), pa.list_(pa.string())),
    "vector": (st.lists(st.floats(-5, 5), min_size=2, max_size=2), pa.list_(pa.float64())),
}
RECORD = st.fixed_dictionaries(
    {"row": st.just("r")} | {name: st.none() | kind for name, (kind, _) in COLUMNS.items()}
)


@given(records=st.lists(RECORD, min_size=1, max_size=4))
def test_a_record_encodes_the_same_from_every_format(records, tmp_path_factory):
    import csv

    folder, encoder = tmp_path_factory.mktemp("formats"), encoder_of(*FIELDS)
    pq.write_table(
        pa.Table.from_pylist(
            records, pa.schema({name: kind for name, (_, kind) in COLUMNS.items()})
        ),
        folder / "parquet",
    )
    (folder / "jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for name, delimiter in (("csv", ","), ("tsv", "\t")):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(records[0]), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(records)
    wanted = encode_records(encoder, records)
    for path in folder.iterdir():
        (batch,) = read_batches([path])
        found = encode_batch(encoder, batch)
        np.testing.assert_array_equal(found.ids, wanted.ids, path.name)
        np.testing.assert_allclose(found.weights, wanted.weights, atol=1e-6, err_msg=path.name)
