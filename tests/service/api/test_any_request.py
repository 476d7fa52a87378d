"""No request gets a 500, changes its neighbour's reply, or stops the join or a retrain."""

import gzip
import json
import shutil

import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from harness import traffic
from harness.processes import wait_for
from harness.server import Server
from tests.helpers import FEEDBACK_KEY, LOGGING, exported, feedback, http_bytes, send_at_once

RECORDS = traffic.plain_records(300)
NEIGHBOUR = traffic.as_json(RECORDS[:2])
KEYS = st.sampled_from([*RECORDS[0], "PRICE", "", "_clicked", "click"]) | st.text(max_size=5)
TEXTS = st.text(st.sampled_from("[]'\"\\,: u0d8e\u0301\x00\x1e\x1f\ud800"), max_size=12)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_subnormal=False)
    | TEXTS
    | TEXTS.map("[{}]".format)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=4
)
CHANGES = st.dictionaries(KEYS, VALUES, max_size=2)
SIZES = st.sampled_from([1, 3, 200])
ARROW_TYPES = [
    pa.null(), pa.bool_(), pa.int8(), pa.uint64(), pa.float16(), pa.float32(), pa.float64(),
    pa.decimal128(5, 2), pa.date32(), pa.date64(), pa.time32("s"), pa.timestamp("s"),
    pa.timestamp("ns", "+01:00"), pa.duration("ns"), pa.binary(3), pa.uuid(),
    pa.month_day_nano_interval(),
]  # fmt: skip
DATATYPES = ["BOOL", "INT8", "UINT64", "FP16", "BF16", "FP32", "FP64", "BYTES"]


@st.composite
def json_requests(draw):
    records = [record | draw(CHANGES) for record in RECORDS[:1]] * draw(SIZES)
    path = draw(st.sampled_from(["/predict", "/predict?top_k=2", "/explain"]))
    return traffic.as_json(records, path, context=draw(CHANGES))


@st.composite
def arrow_requests(draw):
    """A column of any type, with any bytes in it."""
    size, kind = draw(SIZES), draw(st.sampled_from(ARROW_TYPES))
    content = pa.py_buffer(draw(st.binary(min_size=16, max_size=16)) * 2 * size)
    buffers = [None] if kind == pa.null() else [None, content]
    column = pa.Array.from_buffers(kind, 2 * size, buffers)
    shapes = [
        column[:size],
        pa.DictionaryArray.from_arrays(pa.array([1] * size), column),
        pa.FixedSizeListArray.from_arrays(column, 2),
        pa.ListArray.from_arrays(range(size + 1), column),
    ]
    columns = pa.Table.from_pylist(RECORDS[:size]).to_pydict()
    name = draw(KEYS.filter(lambda key: key.isascii()))
    return traffic.as_arrow(pa.table(columns | {name: draw(st.sampled_from(shapes))}))


@st.composite
def tensor_requests(draw):
    size, name = draw(SIZES), draw(KEYS)
    rows, width = draw(st.sampled_from([1, size])), draw(st.integers(0, 2))
    datatype = draw(st.sampled_from(DATATYPES))
    element = st.sampled_from([1, 2, 4, 8]).flatmap(lambda n: st.binary(min_size=n, max_size=n))
    data = draw(element | VALUES.map(lambda value: [value])) * rows * width
    others = [tensor for tensor in traffic.tensors_of(RECORDS[:size]) if tensor[0] != name]
    return traffic.as_tensors([*others, (name, datatype, [rows, width], data)])


@st.composite
def damaged(draw, requests):
    request = draw(requests)
    at = draw(st.integers(0, min(len(request.body) - 1, 1500)))
    body = request.body[:at] + draw(st.binary(max_size=1)) + request.body[at + 1 :]
    return request._replace(body=body)


def packed(request):
    headers = request.headers | {"Content-Encoding": "gzip"}
    return request._replace(body=gzip.compress(request.body), headers=headers)


SCORING = json_requests() | arrow_requests() | tensor_requests()


@pytest.fixture(scope="module")
def server(tmp_path_factory, original_rich_store):
    store = shutil.copytree(original_rich_store, tmp_path_factory.mktemp("any") / "store")
    with Server(store, job_worker=True, attribution_seconds=3, **LOGGING) as running:
        yield running


def beside_neighbours(server, request):
    """Its status and its reply."""
    requests = [NEIGHBOUR, NEIGHBOUR, request, NEIGHBOUR]
    raw = send_at_once(server, [http_bytes(r.body, r.headers, r.path) for r in requests])
    bodies = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in raw]
    alone = server.scores(RECORDS[:2])
    for at in (0, 1, 3):
        assert bodies[at]["probabilities"] == pytest.approx(alone, abs=1e-6)
    assert int(raw[2][9:12]) < 500
    return int(raw[2][9:12]), bodies[2]


def test_any_scoring_request(server):
    acknowledged = set()

    @settings(max_examples=400, phases=[Phase.generate])
    @given(SCORING | damaged(SCORING) | SCORING.map(packed))
    def check(request):
        status, reply = beside_neighbours(server, request)
        if status == 200 and (request_id := reply.get("parameters", reply).get("request_id")):
            scores = reply.get("probabilities") or reply.get("outputs", [{}])[0].get("data")
            shown = list(range(len(scores or ())))
            if feedback(server, request_id=request_id, shown=shown, clicked=shown[::3])["accepted"]:
                acknowledged.update([request_id] if shown else [])

    check()
    assert len(acknowledged) > 50
    wait_for(lambda: {row["_request_id"] for row in exported(server)} >= acknowledged)
    assert server.client.get("/healthz").json() == {"status": "ok"}
    job = server.admin.post("/retrain", json={"feedback": True, "accept": True}).json()
    job = server.wait_for_job(job["job_id"])
    assert job["version"], job["reason"]


@given(st.dictionaries(st.sampled_from(["shown", "clicked", "fields", "events", "x"]), VALUES))
def test_any_feedback(server, event):
    body = json.dumps({"request_id": server.predict(RECORDS[:2])["request_id"]} | event).encode()
    beside_neighbours(server, traffic.Request("/feedback", body, FEEDBACK_KEY))
