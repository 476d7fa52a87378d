import json

import numpy as np
import pyarrow as pa
import pytest

from harness.traffic import ARROW, arrow_body
from tests.helpers import http_bytes, request_bytes, send_at_once


def refusal(server, status, **request):
    reply = server.client.post("/predict", **request)
    assert reply.status_code == status, reply.text
    assert reply.json().keys() == {"error", "code"}
    return reply.json()["error"]


def test_scores_match_the_offline_ones_in_any_batch(server, records, expected):
    np.testing.assert_allclose(server.scores(records), expected["v1"], atol=1e-6)
    np.testing.assert_allclose(
        [server.scores([r])[0] for r in records[:30]], expected["v1"][:30], atol=1e-6
    )
    np.testing.assert_allclose(server.scores(records * 30), np.tile(expected["v1"], 30), atol=1e-6)
    assert server.scores([]) == []


@pytest.mark.parametrize("as_arrow", [False, True])
def test_concurrent_requests_share_batches_but_not_errors(server, records, expected, as_arrow):
    def request(at):
        sent = [records[at] | {"price": "free" if at % 7 == 0 else records[at]["price"]}]
        if not as_arrow:
            return request_bytes(sent)
        return http_bytes(
            arrow_body(pa.Table.from_pylist(sent)), ARROW | {"Accept": "application/json"}
        )

    batches = server.metric("batch_records_count")
    replies = send_at_once(server, map(request, range(100)))
    assert server.metric("batch_records_count") - batches <= 10
    bodies = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies]
    for at, body in enumerate(bodies):
        if at % 7 == 0:
            assert "records[0]: field 'price'" in body["error"]
        else:
            assert body["probabilities"] == pytest.approx([expected["v1"][at]], abs=1e-6)
    assert len({body["request_id"] for body in bodies if "error" not in body}) == 85


def test_requests_with_other_keys_score_rightly_side_by_side(server, records, expected):
    requests = (request_bytes([records[at] | {f"extra{at % 3}": 1}]) for at in range(60))
    bodies = [
        json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in send_at_once(server, requests)
    ]
    assert [body["probabilities"][0] for body in bodies] == pytest.approx(
        expected["v1"][:60], abs=1e-6
    )


@pytest.mark.parametrize("copies", [1, 30])
def test_context_is_shared_and_a_record_overrides_it(server, records, copies):
    context = {"user_id": "u3", "device": "d2"}
    partial = [{k: v for k, v in r.items() if k != "user_id"} for r in records] * copies
    assert server.scores(partial, context=context) == pytest.approx(
        server.scores([context | r for r in partial]), abs=1e-6
    )


def test_spellings_of_keys_and_values(server, records):
    record = records[0] | {"price": 9.5}
    variants = [
        {f" {key.upper()}": value for key, value in record.items()},
        dict(reversed(record.items())),
        record | {"price": "9.50"},
        record | {'odd "key"\n': {"nested": ["]", 1]}, "later": 1},
    ]
    before = server.metric("unused_keys_total", key="later")
    for variant in variants * 2:
        assert server.scores([variant]) == server.scores([record])
    assert server.metric("unused_keys_total", key="later") == before + 2
    with_mark = server.client.post(
        "/predict", content=b"\xef\xbb\xbf" + json.dumps({"records": [record]}).encode()
    )
    assert with_mark.json()["probabilities"] == server.scores([record])


def test_unknown_and_unseen_values_score_and_are_counted(server, records):
    states = ("missing", "unseen")
    before = [server.metric("field_values_total", field="item_id", state=state) for state in states]
    null, blank, new, other = server.scores(
        [records[0] | {"item_id": value} for value in (None, "", "new", 17)]
    )
    assert null == pytest.approx(blank)
    assert new == pytest.approx(other)
    assert [server.metric("field_values_total", field="item_id", state=s) for s in states] == [
        n + 2 for n in before
    ]


@pytest.mark.parametrize("count", [2, 5000])
def test_a_misspelt_key_names_the_record_field_and_nearest_key(server, records, count):
    misspelt = {key.replace("item_id", "itemid"): value for key, value in records[0].items()}
    message = refusal(server, 422, json={"records": [records[0]] * count + [misspelt]})
    assert f"records[{count}]: field 'item_id' was left out" in message
    assert "nearest key sent is 'itemid'" in message


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"price": "cheap"}, 422, "'cheap' is not a number"),
        ({"price": True}, 422, "not a number"),
        ({"device": {"a": 1}}, 422, "an object"),
        ({"device": ["d1"]}, 422, "a list"),
        ({"user_id": 1e17}, 422, "2^53"),
        ({"Price": 1}, 422, "twice"),
        ({"user_id": "x" * 5000}, 422, "limit of 4096 bytes"),
        ({"unused": json.loads("[" * 17 + "]" * 17)}, 422, "16 levels"),
        ({f"k{n}": 1 for n in range(2000)}, 413, "1024 different keys"),
    ],
)
def test_bad_values(server, records, change, status, message):
    assert message in refusal(server, status, json={"records": [records[0] | change]})


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b'{"records": [{"price": nan}]}', 400),
        (b'{"records": [{"device": "\xff"}]}', 400),
        (b"[]", 422),
        (b'{"records": [1]}', 422),
        (b'{"record": []}', 422),
        (b'{"records": [], "top_k": 0}', 422),
        (b'{"records": [{"a": ' + b"[" * 100_000, 422),
        (b'{"records": [{"a": [' + b"[]," * 200_000 + b"[]]}]}", 413),
        (b'{"records": [' + b"{}," * 10_000 + b"{}]}", 413),
        (b" " * (17 << 20), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_bodies(server, body, status):
    assert refusal(server, status, content=body)


def test_a_body_without_a_length_is_limited_too(server):
    assert "limit" in refusal(server, 413, content=(b" " * (1 << 20) for _ in range(17)))


def test_top_k(server, records, expected):
    assert server.predict(records, top_k=5)["positions"] == np.argsort(-expected["v1"])[:5].tolist()


def test_errors_have_one_shape_and_logs_hold_no_values(server, records):
    refusal(server, 422, json={"records": [records[0] | {"price": "private-value"}]})
    for reply in (
        server.client.get("/nowhere"),
        server.client.get("/predict"),
        server.admin.put("/canary", json={}),
    ):
        assert reply.is_client_error
        assert reply.json().keys() == {"error", "code"}
    assert all(json.loads(line)["event"] for line in server.output.splitlines())
    assert "private-value" not in server.output
    assert "test-admin-token" not in server.output


@pytest.mark.parametrize(
    ("end", "status"),
    [
        ("]}", 200),
        (",]}", 400),
        ("}}", 400),
        (" {}]}", 400),
        (", 1]}", 422),
        ("]", 400),
        ('], "records": []}', 200),
    ],
)
def test_a_heavy_body_is_held_to_json_throughout(server, records, end, status):
    body = json.dumps({"records": [records[0]] * 2048})[:-2] + end
    assert server.client.post("/predict", content=body).status_code == status


@pytest.mark.parametrize("size", [0, 3, 300, 3000])
def test_columns_score_as_records_do(server, records, size):
    some = (records * 10)[:size]
    columns = {name: [record[name] for record in some] for name in records[0] if name != "device"}
    expected = server.scores([record | {"device": "d1"} for record in some])
    for padding in ("", " " * 200_000):  # A large body is read in pieces.
        body = json.dumps(
            {"columns": columns | {'a "b"': [[1]] * size}, "context": {"device": "d1"}}, indent=1
        )
        reply = server.client.post("/predict", content=body + padding).raise_for_status()
        np.testing.assert_allclose(reply.json()["probabilities"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ({"columns": {"a": [1, 2], "b": [1]}}, 422, "'a' has 2 values and 'b' has 1"),
        ({"columns": {"a": 1}}, 422, "array"),
        ({"columns": {"a": [1]}, "records": []}, 422, "both `records` and `columns`"),
        ({"columns": {"a": [1] * 10_001}}, 413, "10001 records"),
        ({"columns": {"item_id": [1]}}, 422, "records[0]: field 'price' was left out"),
    ],
)
def test_bad_columns_are_refused_by_their_cause(server, body, status, message):
    for padding in ("", " " * 200_000):
        reply = server.client.post("/predict", content=json.dumps(body) + padding)
        assert (reply.status_code, message in reply.json()["error"]) == (status, True), reply.text
