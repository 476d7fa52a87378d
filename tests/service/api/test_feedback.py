def test_nothing_is_logged_unless_asked(server, records):
    request_id = server.predict(records)["request_id"]
    assert server.client.post("/feedback", json={"request_id": request_id}).status_code == 401
    assert not (server.store / "log").exists()
