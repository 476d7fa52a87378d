import pytest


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
