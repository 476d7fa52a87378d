import json
import math

import numpy as np
import pytest
import tritonclient.http as triton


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


def test_a_long_json_body_is_read_as_a_short_one(server, records):
    many = records * 30

    def infer(ending=b""):
        inputs = [
            {
                "name": name,
                "datatype": "BYTES",
                "shape": [len(many)],
                "data": [r[name] for r in many],
            }
            for name in records[0]
        ]
        inputs[0] |= {"datatype": "FP64", "data": [r["price"] or math.nan for r in many]}
        body = json.dumps({"inputs": inputs}).encode()
        assert len(body) > 300_000
        return server.client.post(
            "/v2/models/ctr/infer", content=body.replace(b"]}]}", ending + b"]}]}")
        )

    assert infer().json()["outputs"][0]["data"] == pytest.approx(server.scores(many))
    assert [infer(ending).status_code for ending in (b",", b" x")] == [422, 422]
