"""`rank_by`."""

import json
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import traffic
from harness.server import TOKEN, Server
from model_store.common.errors import UserError
from model_store.features.requests.formula import parse_formula
from training.synthetic.market import features_of, market

ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
RECORDS = [row | {"bid": at % 7 / 2} for at, row in enumerate(features_of(market(300, seed=5)[0]))]


@pytest.fixture(scope="module")
def server(original_market_store):
    with Server(original_market_store) as running:
        yield running


FACTORS = st.sampled_from(["a", "b_2", "-a", "2", ".5", "1e-2", "+3."])
PRODUCTS = st.lists(FACTORS, min_size=1, max_size=4).map(" * ".join)


@given(PRODUCTS, st.lists(st.tuples(st.sampled_from(["+", " - "]), PRODUCTS), max_size=4))
def test_a_formula_means_what_it_would_in_python(first, others):
    text, values = first + "".join(sign + each for sign, each in others), {"a": 1.7, "b_2": -0.3}
    found = sum(
        math.prod(map(values.get, term.names), start=term.coefficient)
        for term in parse_formula(text)
    )
    assert found == pytest.approx(eval(text, {}, values))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a *",
        "a b",
        "a ** 2",
        "a / b",
        "(a)",
        "__import__('os')",
        "1e999",
        "2x",
        "a" * 1001,
        "+".join("a" * 33),
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(UserError, match="rank_by"):
        parse_formula(text)


@given(st.text("bidclk ck+-*.`e019_\n\u0661\u00b2", max_size=12) | st.text(max_size=8))
def test_no_formula_is_the_servers_fault(server, formula):
    body = {"records": RECORDS[:2], "rank_by": formula}
    assert server.client.post("/predict", json=body).status_code in (200, 422)


@pytest.mark.parametrize("size", [5, 300])
def test_values_and_positions_in_every_form(server, size):
    records, formula = RECORDS[:size], "Bid * click + `max boost` * sale - 0.01"
    context = {"max boost": "4", "country": "c1"}
    reply = server.predict(records, context=context, rank_by=formula, top_k=3)
    bids = np.array([record["bid"] for record in records])
    wanted = bids * reply["probabilities"] + 4 * np.array(reply["outcomes"]["sale"]) - 0.01
    assert reply["values"] == pytest.approx(wanted)
    assert reply["positions"] == np.argsort(-wanted, kind="stable")[:3].tolist()

    table = pa.Table.from_pylist(records)
    body = {"columns": table.to_pydict(), "context": context, "rank_by": formula}
    by_columns = server.client.post("/predict", json=body).json()
    assert by_columns["values"] == reply["values"]
    assert "positions" not in by_columns

    body = traffic.arrow_body(table.replace_schema_metadata({"context": json.dumps(context)}))
    query = {"rank_by": formula, "top_k": 3}
    by_arrow = server.client.post("/predict", content=body, headers=ARROW, params=query)
    found = pa.ipc.open_stream(by_arrow.content).read_all().to_pydict()
    assert found["position"] == reply["positions"]
    assert found["value"] == pytest.approx(wanted[reply["positions"]])


@pytest.mark.parametrize(
    ("last", "formula", "cause"),
    [
        ({"bid": None}, "bid * click", "records[299]: `rank_by` needs 'bid', which is missing"),
        ({"bid": "high"}, "bid * click", "records[299]: `rank_by` needs 'bid', but 'high' is not"),
        ({"bid": "inf"}, "bid", "'inf' is not a finite number"),
        ({"bid": 1e300}, "bid * bid", "records[299]: its value by `rank_by` is too large"),
        (
            {},
            "bid * sales",
            "'sales', which is neither sent, stored as a number, nor a label (click, sale",
        ),
    ],
)
def test_a_bad_factor_is_named(server, last, formula, cause):
    body = {"records": [*RECORDS[:-1], RECORDS[-1] | last], "rank_by": formula}
    reply = server.client.post("/predict", json=body)
    assert reply.status_code == 422
    assert cause in reply.json()["error"]


def test_stored_factors_follow_their_table_and_a_users_need_a_key(living_store):
    with Server(living_store.root) as server:
        rows = [{"item_id": "a", "price": 2}, {"item_id": "b", "price": 50}]
        server.admin.post("/tables/item_id", json={"records": rows}).raise_for_status()
        context = {"user_id": "u1", "device": "d0"}
        records = [{"item_id": "a"}, {"item_id": "b"}, {"item_id": "b", "price": 7}]
        assert server.predict(records, context=context, rank_by="price")["values"] == [2, 50, 7]

        def post(records, formula, **headers):
            body = {"records": records, "context": context, "rank_by": formula}
            return server.client.post("/predict", json=body, headers=headers)

        assert "needs 'price'" in post([{"item_id": "unknown"}], "price").json()["error"]
        server.admin.put(
            "/tables/user_id", content="user_id,country,age\nu1,c1,40\n"
        ).raise_for_status()
        assert post(records, "age").status_code == 401
        assert post(records, "age", authorization=f"Bearer {TOKEN}").json()["values"] == [40] * 3
