"""Ordinary clients work with their defaults, and odd ones cost little."""

import gzip
import json
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pyarrow as pa
import pytest

from harness import traffic
from harness.server import Server
from tests.helpers import http_bytes

RECORDS = traffic.plain_records(300)


@pytest.fixture(scope="module")
def server(original_rich_store):
    with Server(original_rich_store) as running:
        yield running


def exchange(server, *pieces):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        for piece in pieces:
            connection.sendall(piece)
        return connection.makefile("rb").read()


@pytest.mark.parametrize("size", [1, 300])
def test_an_offer_to_upgrade_is_ignored(server, size):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    body = traffic.as_json(RECORDS[:size]).body
    replies = exchange(server, http_bytes(body, offer), http_bytes(body, {}))
    assert replies.count(b"HTTP/1.1 200") == 2
    assert replies.count(json.dumps(server.scores(RECORDS[:size])[0]).encode()) >= 2


def test_headers_are_limited_in_size_and_in_time(server):
    assert exchange(server, b"GET / HTTP/1.1\r\nX: " + b"x" * 66_000).startswith(b"HTTP/1.1 431")
    assert exchange(server, b"GET / HTTP/1.1\r\nX: ").startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("copies", [1, 3000])
def test_nan_is_missing_and_infinity_is_a_number(server, copies):
    def scores(prices):
        records = [RECORDS[0] | {"price": price, "page": "NaN"} for price in prices] * copies
        return traffic.as_json(records).send(server.client).json()["probabilities"]

    assert scores([np.nan, np.inf, -np.inf]) == scores([None, "inf", "-inf"])


def test_a_packed_body_scores_unless_it_grows_too_much(server):
    def send(body):
        headers = {"Content-Encoding": "gzip"}
        return server.client.post("/predict", content=gzip.compress(body), headers=headers)

    assert send(traffic.as_json(RECORDS).body).json()["probabilities"] == server.scores(RECORDS)
    assert send(b" " * 10**7).status_code == 413


def test_polars_types_score(server):
    table = pa.Table.from_pylist(RECORDS)
    views = table["item_id"].cast(pa.string_view()).dictionary_encode()
    lists = table["history"].cast(pa.large_list(pa.string_view()))
    table = table.drop_columns(["item_id", "history"]).append_column("item_id", views)
    reply = traffic.as_arrow(table.append_column("history", lists)).send(server.client)
    assert reply.json()["probabilities"] == pytest.approx(server.scores(RECORDS), abs=1e-6)


def test_a_column_name_that_is_not_text_is_malformed(server):
    request = traffic.as_arrow(pa.table({"@@@@": [1]}))
    request = request._replace(body=request.body.replace(b"@@@@", b"\xff" * 4))
    assert request.send(server.client).status_code == 400


def test_tensors_may_be_bfloat16_or_hold_nan(server):
    others = [tensor for tensor in traffic.tensors_of(RECORDS[:1]) if tensor[0] != "price"]

    def score(datatype, data):
        request = traffic.as_tensors([*others, ("price", datatype, [1], data)])
        return traffic.scores_in(request.send(server.client))[2]

    assert score("BF16", np.float32(9.5).tobytes()[2:]) == score("FP64", [9.5])
    assert score("FP64", [np.nan]) == score("BYTES", [""]) != score("FP64", [9.5])
    wide = traffic.as_tensors([("taste", "FP16", [1, 400_000], bytes(800_000))])
    assert wide.send(server.client).status_code == 413


def test_an_error_names_all_of_a_records_mistakes(server):
    record = {key: value for key, value in RECORDS[0].items() if key not in ("page", "timestamp")}
    record |= {"price": "free", "history": r"['\ud800']", "title": 1, "pages": 1}
    message = traffic.as_json([record]).send(server.client).json()["error"]
    for words in ("'free' is not a number", "surrogate", "'timestamp' was left out", "is 'pages'"):
        assert words in message
    assert "title" not in message


def test_a_large_context_is_read_as_each_records_own_value_would_be(server):
    history = str(["i1", "i2"] * 10_000)
    partial = [{key: v for key, v in record.items() if key != "history"} for record in RECORDS]
    wanted = server.scores([record | {"history": ["i1", "i2"] * 5} for record in RECORDS])
    for copies in (1, 30):
        found = server.scores(partial * copies, context={"history": history})
        assert found == pytest.approx(wanted * copies, abs=1e-6)


def test_the_limit_on_keys_is_for_the_whole_request(server):
    records = [RECORDS[0] | {f"key {at // 2}": "x" * 200} for at in range(4000)]
    assert traffic.as_json(records).send(server.client).status_code == 413


def test_clients_text_is_shown_only_with_a_key(server):
    server.predict([RECORDS[0] | {"someone@example.com": 1}])
    assert "example.com" not in server.client.get("/metrics").text
    assert server.metric("unused_keys_total") >= 1
    assert 'key="(hidden)"' in server.client.get("/metrics").text


def test_a_client_that_closes_its_connection_still_sees_a_refusal(server):
    with pytest.raises(HTTPError, match="413"):
        build_opener(ProxyHandler({})).open(f"{server.url}/predict", bytes(17 << 20))
