import asyncio
import json
import subprocess
import sys

import httpx
import numpy as np
import pytest

from harness.processes import CTRSERVE, Server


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


def test_concurrent_requests_share_batches_but_not_errors(server, records, expected):
    async def send_all():
        async with httpx.AsyncClient(base_url=server.url, timeout=60, trust_env=False) as client:
            bodies = [
                [r | ({"price": "free"} if at % 7 == 0 else {f"extra{at % 3}": 1})]
                for at, r in enumerate(records)
            ]
            return await asyncio.gather(
                *(client.post("/predict", json={"records": b}) for b in bodies)
            )

    replies = asyncio.run(send_all())
    for at, reply in enumerate(replies):
        if at % 7 == 0:
            assert "records[0]: field 'price'" in reply.json()["error"]
        else:
            assert reply.json()["probabilities"] == pytest.approx([expected["v1"][at]], abs=1e-6)
    assert len({reply.json().get("request_id") for reply in replies if reply.is_success}) == 257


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
        (b'{"records": [{"price": NaN}]}', 400),
        (b'{"records": [{"device": "\xff"}]}', 400),
        (b"[]", 422),
        (b'{"records": [1]}', 422),
        (b'{"record": []}', 422),
        (b'{"records": [], "top_k": 0}', 422),
        (b'{"records": [{"a": ' + b"[" * 100_000, 422),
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


def test_the_documented_example_works_and_names_no_user(server):
    example = server.client.get("/schema").json()["example"]
    body = server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"]
    assert body["content"]["application/json"]["example"] == example
    assert example["records"][0]["user_id"] == "example"
    assert 0 < server.scores(**example)[0] < 1
    assert server.client.get("/docs").is_success


def test_explain(server, records):
    record = records[0] | {"item_id": "new", "country": None, "price": 9.5, "colour": "red"}
    (found,) = server.client.post("/explain", json={"records": [record]}).json()["records"]
    fields = {field["name"]: field for field in found["fields"]}
    assert found["probability"] == pytest.approx(server.scores([record])[0], abs=1e-6)
    assert found["unused_keys"] == ["colour"]
    assert [fields[name]["read_as"] for name in ("device", "item_id", "country")] == [
        "known",
        "unseen",
        "missing",
    ]
    assert fields["price"]["bin"][0] <= 9.5 < fields["price"]["bin"][1]
    assert fields["country"]["logit_effect"] == pytest.approx(0, abs=1e-5)
    for name, field in fields.items():
        assert field["probability_if_unknown"] == pytest.approx(
            server.scores([record | {name: None}])[0], abs=1e-6
        )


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


def test_an_api_key_guards_everything_that_knows_the_model(store, records):
    with Server(store.root, api_key="secret") as server:
        for method, path in [
            ("POST", "/predict"),
            ("POST", "/explain"),
            ("GET", "/schema"),
            ("POST", "/v2/models/ctr/infer"),
        ]:
            assert (
                server.client.request(
                    method, path, headers={"Authorization": "Bearer wrong"}
                ).status_code
                == 401
            )
        assert server.client.get("/readyz").is_success
        server.client.headers["Authorization"] = "Bearer secret"
        assert server.scores(records[:1])
        assert server.client.get("/admin/models").status_code == 401


def test_an_empty_store_is_not_ready_until_a_version_arrives(tmp_path, store, records):
    with Server(tmp_path / "empty", admin_token=None) as server:
        for reply in (
            server.client.get("/readyz"),
            server.client.post("/predict", json={"records": []}),
        ):
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        token = server.store / "admin-token"
        assert token.stat().st_mode & 0o777 == 0o600
        assert str(token) in server.output
        assert token.read_text() not in server.output
        assert server.client.get(
            "/admin/models", headers={"Authorization": f"Bearer {token.read_text()}"}
        ).is_success
        (store.root / "versions").rename(server.store / "versions")
        server.wait_until(lambda: server.client.get("/readyz").is_success)
        assert server.predict(records)["version"] == "v1"


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["serve", "--device", "cuda"], {"CUDA_VISIBLE_DEVICES": ""}, "Cannot use --device cuda"),
        (["serve"], {"CTRSERVE_REDIS_ULR": "x"}, "nearest is CTRSERVE_REDIS_URL"),
        (["serve"], {"CTRSERVE_MAX_RECORDS": "many"}, "max_records"),
        (["score", "nothing.csv"], {}, "No file found"),
        (["activate", "../v1"], {}, "no version"),
        (["rollback"], {}, "no earlier active version"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, env, message, store, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    done = subprocess.run(
        [*CTRSERVE, *arguments, "--store", store.root], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_serving_and_scoring_need_no_torch(store, log, tmp_path, records):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(torch=None, onnx=None)"
    )
    hide = ["env", f"PYTHONPATH={tmp_path}"]
    with Server(store.root, prefix=hide, job_worker=True) as server:
        assert server.scores(records)
    run = [*hide, sys.executable, "-m", "ctrserve"]
    scored, trained = (
        subprocess.run([*run, name, log, "--store", store.root], capture_output=True, text=True)
        for name in ("score", "train")
    )
    assert scored.stdout.startswith("probability\n0.")
    assert trained.returncode == 2
    assert "`train` extra" in trained.stderr
