import json

import numpy as np
import onnx
import onnxruntime as ort

from tests.helpers import ctrserve


def test_the_exported_model_stands_alone(original_store, records, expected, tmp_path):
    """Encodes as docs/bundle.md tells other runtimes to."""
    ctrserve("export", "--store", original_store, "-o", tmp_path / "model.onnx")
    onnx.checker.check_model(tmp_path / "model.onnx")
    session = ort.InferenceSession(tmp_path / "model.onnx")
    fields = json.loads(session.get_modelmeta().custom_metadata_map["fields"])
    slots = sum(field["slots"] for field in fields)
    ids, weights = (
        np.zeros((len(records), slots), np.int32),
        np.zeros((len(records), slots), np.float32),
    )
    for row, record in enumerate(records):
        for field in fields:
            value, slot, first = record[field["name"]], field["first_slot"], field["first_row"]
            ids[row, slot], weights[row, slot] = first, 1
            if value is not None and field["type"] == "category":
                ids[row, slot] = field["vocabulary"].get(value, first + 1)
            elif value is not None:
                place = np.interp(
                    np.arcsinh(value), np.arcsinh(field["knots"]), range(len(field["knots"]))
                )
                ids[row, slot : slot + 2] = first + 1 + np.floor(place), first + 1 + np.ceil(place)
                weights[row, slot : slot + 2] = 1 - place % 1, place % 1
    np.testing.assert_allclose(
        session.run(None, {"ids": ids, "weights": weights})[0], expected["v1"], atol=1e-5
    )
