from harness.server import TOKEN, Server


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


def test_every_admin_route_refuses_a_missing_or_wrong_token(server):
    paths = server.client.get("/openapi.json").json()["paths"]
    routes = [
        (method, path)
        for path, methods in paths.items()
        if path.startswith("/admin")
        for method in methods
    ]
    assert len(routes) > 15
    for method, path in routes:
        for header in ("", "Bearer", "Bearer wrong", f"Basic {TOKEN}", TOKEN):
            reply = server.client.request(
                method,
                path.format(version="v2", job_id="x", key="k", id="1", name="n"),
                content=b"{",
                headers={"Authorization": header},
            )
            assert reply.status_code == 401, (method, path)
