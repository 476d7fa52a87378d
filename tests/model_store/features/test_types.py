import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from model_store.common.errors import UserError
from model_store.features.cells import values
from model_store.features.encoder import Encoder
from model_store.features.index import build_index
from model_store.features.requests.json import encode_records
from model_store.features.schema import Schema
from tests.helpers import category_key, field_of
from training.data.encoding import encode_batch
from training.readers import read_batches


def encoder_of(*fields, known=("a", "b", "c", "1", "2")):
    schema = Schema(label="y", fields=list(fields))
    owners = [at for at, field in enumerate(fields) if field.has_vocabulary and not field.shares]
    keys = np.array([category_key(value) for _ in owners for value in known], np.uint64)
    return Encoder(
        schema, build_index(keys, np.repeat(owners, len(known)).astype(int), schema.first_rows[-1])
    )


def test_a_time_has_its_hour_and_weekday():
    ids = encode_records(
        encoder_of(field_of("t", "time", knots=[0])), [{"t": "2024-01-03T05:59:00"}]
    ).ids
    assert ids[0, 2:].tolist() == [2 + 5, 2 + 24 + 2]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_blends_the_knots_around_it(number):
    knots = [-3, 0, 1, 1000]
    ids, weights, _ = encode_records(
        encoder_of(field_of("n", "number", knots=knots)), [{"n": number}]
    )
    blended = np.arcsinh(knots)[ids[0] - 1] @ weights[0]
    assert blended == pytest.approx(np.arcsinh(np.clip(number, -3, 1000)), abs=1e-5)


def test_a_list_keeps_its_latest_items_and_can_share_rows():
    history = field_of("h", "list", delimiter="^", length=2, shares="item")
    spellings = [["c", "a", "b"], "c^a^b", '["c","a","b"]', "['a', 'b']", " a ^^ b^"]
    records = [{"item": "b", "h": value} for value in [*spellings, [], ["new"]]]
    ids, weights, status = encode_records(
        encoder_of(field_of("item", "category"), history), records
    )
    assert (ids[:5] == ids[0]).all()
    assert ids[0, 0] == ids[0, 2] != ids[0, 1]
    assert (weights[:5, 1:] == 0.5).all()
    assert status[5:, 1].tolist() == [values.MISSING, values.UNSEEN]


@pytest.mark.parametrize("value", [[1], [1, 2, 3], [1, "x"], [1, None], [[1, 2]], {"a": 1}])
def test_a_vector_needs_its_length(value):
    vector = field_of("v", "vector", length=2, means=[0, 0], deviations=[1, 1])
    with pytest.raises(UserError, match=r"records\[0\]: field 'v'"):
        encode_records(encoder_of(vector), [{"v": value}])


FIELDS = [
    field_of("text", "category"),
    field_of("id", "hashed", buckets=1 << 20),
    field_of("free", "hashed", buckets=1 << 20),
    field_of("size", "hashed", buckets=1 << 20),
    field_of("price", "number", knots=[-10, 0, 0.5, 1e6]),
    field_of("flag", "boolean", knots=[0, 1]),
    field_of("when", "time", knots=[0, 2e9]),
    field_of("tags", "list", length=3),
    field_of("vector", "vector", length=2, means=[0, 1], deviations=[1, 2]),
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
        np.testing.assert_allclose(
            found.slot_weights, wanted.slot_weights, atol=1e-6, err_msg=path.name
        )


def test_the_record_that_the_architecture_page_traces():
    fields = [
        field_of("price", "number", knots=[1, 5, 20, 80]),
        field_of("user_id", "category"),
        field_of("tags", "list", length=3),
    ]
    keys = np.array([category_key(7), category_key("red")], np.uint64)
    encoder = Encoder(Schema(label="y", fields=fields), build_index(keys, np.array([1, 2]), 9))
    encoded = encode_records(encoder, [{"user_id": 7, "price": 9.5, "tags": ["new", "red"]}])
    assert encoded.ids.tolist() == [[2, 3, 9, 8, 8, 10]]
    assert encoded.slot_weights[0] == pytest.approx([0.54, 0.46, 1, 0, 0.5, 0.5], abs=0.005)
