"""Synthetic traffic with a field of every type, and its bodies in each format."""

import json
import struct
from typing import NamedTuple

import numpy as np
import pyarrow as pa

ARROW = {"Content-Type": "application/vnd.apache.arrow.stream"}
INFER = "/v2/models/ctr/infer"
SETTINGS = {
    "model": "fm",
    "columns": {"page": {"type": "hashed", "buckets": 16}},
    "fit": {"adapt": False, "epochs": 3, "batch_size": 256},
}
_SPELLINGS = {
    "item_id": [None, "", " i3 ", "e\u0301", "\x00\x1f", "x" * 4096, 7, 7.0, True, 2**64],
    "price": [None, "NaN", float("nan"), float("inf"), "1e3", -0.0, 1e300, 3],
    "member": [None, "YES", 0, "f"],
    "timestamp": [None, "2024-03-01 10:00", "1 March 2024", 1709287200.123456],
    "history": [None, [], "['i1', \"i'2\"]", ["i1", None, 2], ["\x01" * 400] * 20, "i4"],
    "taste": [None, "[0.1, 2]", [1e-30, 1e30]],
    "page": [None, "\N{SLIGHTLY SMILING FACE}", -1],
    "unused": [{"a": [1, {"b": None}]}, "\n", 2**70],
}


class Request(NamedTuple):
    path: str
    body: bytes
    headers: dict

    def send(self, client):
        return client.post(self.path, content=self.body, headers=self.headers)


def labelled_records(rows, day=0):
    random = np.random.default_rng(day)
    records = []
    for second in np.sort(random.integers(86400, size=rows)).tolist():
        item, price = int(random.integers(12)), round(float(random.lognormal(2, 1)), 2)
        member, taste = bool(random.integers(2)), random.normal(size=2).round(3).tolist()
        logit = item % 3 - 0.5 * np.log(price) + member + 0.5 * taste[0] - 1.5
        record = {
            "click": int(random.random() < 1 / (1 + np.exp(-logit))),
            "item_id": f"i{item}",
            "price": price if second % 20 else None,
            "member": member,
            "timestamp": 1_700_000_000 + day * 86400 + second,
            "history": [f"i{past}" for past in random.integers(12, size=random.integers(4))],
            "taste": taste,
            "page": f"/p/{random.integers(100)}",
        }
        records.append(record)
    return records


def plain_records(rows, day=0):
    return [
        {key: value for key, value in record.items() if key != "click"}
        for record in labelled_records(rows, day)
    ]


def arrow_body(table, compression=None):
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write(table)
    return sink.getvalue().to_pybytes()


def as_json(records, path="/predict", **more):
    return Request(path, json.dumps({"records": records, **more}).encode(), {})


def as_arrow(table):
    return Request("/predict", arrow_body(table), ARROW | {"Accept": "application/json"})


def packed_texts(texts):
    return b"".join(struct.pack("<I", len(raw)) + raw for raw in map(str.encode, texts))


def as_tensors(tensors):
    """Each is a name, a datatype, a shape, and a list or the binary data."""
    inputs, binary = [], b""
    for name, datatype, shape, data in tensors:
        inputs.append({"name": name, "datatype": datatype, "shape": shape})
        if isinstance(data, bytes):
            inputs[-1]["parameters"] = {"binary_data_size": len(data)}
            binary += data
        else:
            inputs[-1]["data"] = data
    header = json.dumps({"inputs": inputs}, separators=(",", ":")).encode()
    return Request(INFER, header + binary, {"Inference-Header-Content-Length": str(len(header))})


def tensors_of(records):
    """The first record's `history` is the context."""
    size = len(records)
    column = {key: [record[key] for record in records] for key in records[0]}
    history = records[0]["history"]
    return [
        ("item_id", "BYTES", [size], packed_texts(column.pop("item_id"))),
        ("price", "FP32", [size], np.array(column.pop("price"), "<f4").tobytes()),
        ("taste", "FP16", [size, 2], np.array(column.pop("taste"), "<f2").tobytes()),
        ("history", "BYTES", [1, len(history)], history),
        *((key, "BYTES", [size], values) for key, values in column.items() if key != "history"),
    ]


def _odd_json(records, random):
    for record in records:
        for key in random.sample(list(_SPELLINGS), 2):
            record.pop(key, None)
            record[random.choice([key, key.upper()])] = random.choice(_SPELLINGS[key])
    shared = {"page": "/shared", "Member": True, "history": "['i1', 'i2']"}
    for record in records[::2]:
        for key in shared:
            record.pop(key.lower(), None)
    return as_json(records, context=shared)


def _odd_arrow(records, random):
    table, size = pa.Table.from_pylist(records), len(records)
    choices = {
        "item_id": [
            table["item_id"].cast(pa.binary()),
            table["item_id"].cast(pa.string_view()).dictionary_encode(),
            pa.array([random.choice([b"i1", b"\xff\x00", None]) for _ in records]),
        ],
        "price": [
            table["price"].cast(pa.float32()),
            pa.array([random.choice([np.inf, np.nan, None, 1e-7]) for _ in records], pa.float64()),
        ],
        "timestamp": [pa.array([1709287200123456789] * size, pa.timestamp("ns", "Asia/Tokyo"))],
        "taste": [table["taste"].cast(pa.list_(pa.float32(), 2))],
        "page": [pa.array(range(size), pa.duration("ms")), pa.array(range(size), pa.date32())],
    }
    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns |= {key: random.choice(options) for key, options in choices.items()}
    columns["unused"] = pa.array([(1, 2, 3)] * size, pa.month_day_nano_interval())
    return as_arrow(pa.table(columns))


def odd_request(records, random):
    """Legal, in any of the three formats. `random` is a `random.Random`."""
    makers = [_odd_json, _odd_arrow, lambda records, _: as_tensors(tensors_of(records))]
    return random.choice(makers)([dict(record) for record in records], random)


def scores_in(reply):
    """A reply's request id, version and probabilities."""
    found = reply.json()
    if "outputs" in found:
        return (
            found["parameters"]["request_id"],
            found["model_version"],
            found["outputs"][0]["data"],
        )
    return found["request_id"], found["version"], found["probabilities"]
