import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tritonclient.http as triton

from harness.processes import TOKEN, Server

ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}


def arrow_body(table, compression=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(
        sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)
    ) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_scores_of_predict(server, records, binary):
    client = triton.InferenceServerClient(f"127.0.0.1:{server.port}")
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.is_model_ready("ctr", "v1")
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    records, inputs = records if binary else [r for r in records if r["price"]], []
    for declared in client.get_model_metadata("ctr")["inputs"]:
        values = np.array(
            [r[declared["name"]] for r in records],
            object if declared["datatype"] == "BYTES" else float,
        )
        inputs.append(triton.InferInput(declared["name"], [len(records)], declared["datatype"]))
        inputs[-1].set_data_from_numpy(values, binary)
    options = (
        {}
        if binary
        else {
            "outputs": [triton.InferRequestedOutput("probability", False)],
            "request_compression_algorithm": "gzip",
        }
    )
    assert client.infer("ctr", inputs, **options).as_numpy("probability").tolist() == server.scores(
        records
    )
    with pytest.raises(triton.InferenceServerException, match="'price' was left out"):
        client.infer("ctr", inputs[1:])
    narrow = triton.InferInput("user_id", [1], "FP32").set_data_from_numpy(
        np.array([2**25 + 1], np.float32)
    )
    with pytest.raises(triton.InferenceServerException, match="cannot hold these ids"):
        client.infer("ctr", [narrow])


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
                path.format(version="v2", job_id="x"),
                content=b"{",
                headers={"Authorization": header},
            )
            assert reply.status_code == 401, (method, path)


def test_schemathesis_finds_no_server_error(store, tmp_path):
    with Server(store.root, log_impressions=True, feedback_key=TOKEN) as server:
        options = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "15",
            "--seed",
            "1",
            "--generation-database",
            "none",
        ]
        command = [
            Path(sys.executable).with_name("st"),
            "run",
            f"{server.url}/openapi.json",
            "-H",
            f"Authorization: Bearer {TOKEN}",
            *options,
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=300)
        assert done.returncode == 0, done.stdout[-5000:]
        assert server.metric("requests_total") > 500
        assert not [
            line for line in server.output.splitlines() if json.loads(line)["level"] == "error"
        ]
