import numpy as np
import pyarrow as pa
import pytest

from harness.traffic import ARROW, arrow_body
from model_store.features.cells.values import MISSING
from model_store.features.encoder import Encoder
from model_store.features.index import build_index
from model_store.features.requests.arrow import ArrowPayload
from model_store.features.requests.encoding import encode_or_raise
from model_store.features.requests.layouts import Layouts
from model_store.features.schema import Schema
from tests.helpers import field_of


def test_arrow_in_and_out(server, records, expected):
    table, wanted = pa.Table.from_pylist(records * 30), np.tile(expected["v1"], 30)
    table = table.set_column(1, "USER_ID", table["user_id"].dictionary_encode())
    table = table.set_column(2, "item_id", table["item_id"].cast(pa.string_view())).append_column(
        "unused", table["price"]
    )
    reply = pa.ipc.open_stream(
        server.client.post("/predict", content=arrow_body(table), headers=ARROW).content
    ).read_all()
    np.testing.assert_allclose(reply["probability"], wanted, atol=1e-6)
    assert reply.schema.metadata[b"version"] == b"v1"
    best = server.client.post(
        "/predict?top_k=3",
        content=arrow_body(table[:300]),
        headers=ARROW | {"Accept": "application/json"},
    )
    assert best.json()["positions"] == np.argsort(-expected["v1"])[:3].tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda table: arrow_body(table)[:-100], "not an Arrow IPC stream"),
        (lambda table: arrow_body(table, "zstd"), "without compression"),
        (lambda table: arrow_body(table.drop_columns("device")), "'device' was left out"),
        (lambda table: arrow_body(table.append_column("Device", table["device"])), "sent twice"),
        (lambda table: arrow_body(pa.concat_tables([table] * 34)), "the limit is 10000"),
        (
            lambda table: arrow_body(
                pa.table({"device": pa.DictionaryArray.from_arrays([0] * 9000, ["x" * 10**6])})
            ),
            "Written out",
        ),
    ],
)
def test_bad_arrow_bodies(server, records, make, message):
    reply = server.client.post(
        "/predict", content=make(pa.Table.from_pylist(records)), headers=ARROW
    )
    assert reply.is_client_error
    assert message in reply.json()["error"]


def test_nan_is_a_gap_in_a_column_of_any_type():
    fields = [
        field_of("v", "vector", length=2, means=[0, 0], deviations=[1, 1]),
        field_of("n", "number", knots=[0]),
    ]
    index = build_index(np.zeros(0, np.uint64), np.zeros(0, np.int64), 1)
    layouts = Layouts(Encoder(Schema(label="y", fields=fields), index))
    body = arrow_body(pa.table({"v": [np.nan], "n": [np.nan]}))
    (part,) = ArrowPayload(body).decode(layouts, 1).parts
    assert encode_or_raise(part).encoded.status.tolist() == [[MISSING, MISSING]]
