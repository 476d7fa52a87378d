"""The Python client, and `ctrserve retrain`."""

import asyncio
import json
import subprocess
import sys

import httpx
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from click.testing import CliRunner

from ctrserve import AsyncClient, Client, ServiceError
from ctrserve.cli import commands
from harness.processes import wait_for
from harness.server import TOKEN, Server
from model_store.common.errors import UserError
from tests.helpers import LOGGING, exported, write_parquet
from training.synthetic.market import features_of, market

KEYS = {"admin_token": TOKEN, "feedback_key": "key", "trust_env": False}


def test_importing_it_loads_nothing_of_the_service():
    code = "import sys; from ctrserve import Client; print(*{n.split('.')[0] for n in sys.modules})"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"service", "model_store", "training", "numpy", "pyarrow", "fastapi", "pydantic"}
    assert set(loaded.stdout.split()) & (heavy | {"httpx"}) == {"httpx"}


def test_every_kind_of_rows_scores_alike_and_its_context_is_logged(market_store):
    context = {"user_id": "u1", "device": "d0", "bid": np.float32(2)}
    records = [
        {k: v for k, v in row.items() if k not in context} for row in features_of(market(200)[0])
    ]
    table = pa.Table.from_pylist(records)
    frame = table.to_pandas().astype({"category": "category"})
    forms = [
        frame.to_dict("records"),
        {name: frame[name] for name in frame},
        {name: frame[name].to_numpy() for name in frame},
        table,
        frame.set_index("item_id"),
        frame.convert_dtypes(),
        frame.assign(note=[1, "mixed"] * 100),
        pl.from_arrow(table).with_columns(pl.col("country").cast(pl.Categorical)),
    ]
    with (
        Server(market_store.root, **LOGGING, attribution_seconds=2) as server,
        Client(server.url, **KEYS) as client,
    ):
        wanted = server.predict(
            records, context=context | {"bid": 2}, rank_by="bid * sale + 1", top_k=2
        )
        for rows in forms:
            found = client.predict(rows, context, rank_by="bid * sale + 1", top_k=2)
            assert (found.values, found.positions) == (wanted["values"], wanted["positions"])
        assert client.feedback(found, shown=np.arange(2), outcomes={"save": [1]}).accepted == 1
        assert [row["user_id"] for row in wait_for(lambda: exported(server))] == ["u1"] * 2
        with pytest.raises(ServiceError, match="'user_id' was left out") as refusal:
            client.predict(table)
        assert (refusal.value.status, refusal.value.code) == (422, "invalid_input")


def test_the_async_client_changes_tables_and_sends_events(living_store):
    async def use(url):
        async with AsyncClient(url, **KEYS) as client:
            await client.update_rows(
                "item_id", pd.DataFrame({"item_id": ["a/b ?", ".."], "price": [3, 4]})
            )
            rows = [await client.get_row("item_id", each) for each in ("a/b ?", "..")]
            await client.delete_row("item_id", "..")
            with pytest.raises(ServiceError, match="no row"):
                await client.get_row("item_id", "..")
            created = await client.put_table(
                "seller", pl.DataFrame({"seller": [1, 2], "size": [5, 6]})
            )
            event = {"click": 1, "timestamp": pd.Timestamp.now("UTC"), "item_id": "i1"}
            receipts = [
                await client.events([event], {"user_id": "u1", "device": "d0"}, wait=True)
                for _ in range(2)
            ]
            return (
                [row["price"] for row in rows],
                created["rows"],
                [each.accepted for each in receipts],
            )

    with Server(living_store.root, feedback_key="key") as server:
        assert asyncio.run(use(server.url)) == (["3", "4"], 2, [1, 0])


@pytest.mark.parametrize(
    ("call", "failure", "attempts"),
    [
        (lambda client: client.predict([]), 503, 3),
        (lambda client: client.predict([]), httpx.ReadTimeout(""), 3),
        (lambda client: client.predict([]), 422, 1),
        (lambda client: client.predict([]), 500, 1),
        (lambda client: client.rollback(), httpx.ConnectError(""), 3),
        (lambda client: client.rollback(), httpx.ReadTimeout(""), 1),
        (lambda client: client.rollback(), 504, 1),
        (lambda client: client.retrain(feedback=True), httpx.RemoteProtocolError(""), 1),
    ],
)
def test_it_retries_only_what_is_safe_to_retry(monkeypatch, call, failure, attempts):
    monkeypatch.setattr("time.sleep", lambda _: None)
    sent = []

    def answer(request):
        sent.append(request)
        if isinstance(failure, Exception):
            raise failure
        return httpx.Response(failure, text="<html>")

    with (
        Client(retries=2, transport=httpx.MockTransport(answer)) as client,
        pytest.raises(ServiceError),
    ):
        call(client)
    assert len(sent) == attempts


def test_retrain_exits_with_the_verdict(market_store, tmp_path):
    good, few = market(20_000, seed=1)[0], market(300, seed=2)[0]
    (tmp_path / "fm.toml").write_text(
        'model = "fm"\nalso = ["sale", "save"]\nfit = {adapt = false, epochs = 1}'
    )
    with Server(market_store.root, job_worker=True) as server, Client(server.url, **KEYS) as client:

        def retrain(table, *more):
            log = write_parquet(tmp_path / "log.parquet", table)
            arguments = [
                "retrain",
                log,
                "--url",
                server.url,
                "--admin-token",
                TOKEN,
                "--wait",
                *more,
            ]
            return CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)

        assert retrain(good).exit_code == 0
        assert client.models()["active"] == "v2"
        assert retrain(good).exit_code == 5
        undecided = retrain(few, "--json")
        assert (undecided.exit_code, json.loads(undecided.stdout)["verdict"]) == (3, "undecided")
        with pytest.raises(UserError, match=r"ended as failed.*'price'"):
            retrain(good.drop_columns("price"))
        with pytest.raises(UserError, match="no endpoint or model 'search'"):
            retrain(good, "--endpoint", "search")

        client.create_endpoint("search")
        assert (
            retrain(good, "--endpoint", "search", "--config", tmp_path / "fm.toml").exit_code == 0
        )
        with Client(server.url, endpoint="search", **KEYS) as search:
            assert search.predict(features_of(few)).outcomes.keys() == {"sale", "save"}
        assert client.activate("v3", expect_active="v2")["active"] == "v3"
        assert client.rollback()["active"] == "v2"
