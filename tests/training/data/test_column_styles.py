"""What is settled about a column at training holds for files and for requests."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from harness.processes import wait_for
from harness.server import Server
from model_store.common.errors import UserError
from model_store.features.requests.json import encode_records
from model_store.feedback.training_lines import training_lines
from model_store.registry.store import Store
from model_store.scoring.scorer import Scorer
from tests.helpers import LOGGING, ctrserve, exported, feedback, write_json_lines, write_parquet
from tests.training.readers.logs import as_csv, inspected, plain_rows, roles_of, trained, written
from training.feedback.upkeep import join_closed


def log_with(tmp_path, name, value, count=400, delimiter=","):
    rows = [row | {name: value(at)} for at, row in enumerate(plain_rows(count))]
    return written(tmp_path / "log.csv", as_csv(rows, delimiter))


def encoder_for(path, tmp_path):
    """A function from one value of the log's own column to what the model gets."""
    trained(path, tmp_path)
    encoder = Scorer(Store(tmp_path / "store").bundle()).encoder
    name = encoder.schema.request_fields[-1].name

    def encode(value):
        ids, weights, _ = encode_records(encoder, [{"ad": "a1", "site": "s1", name: value}])
        return ids.tolist(), weights.round(5).tolist()

    return encode


def colours(at):
    names = ["red", "sky blue", "tan", "jade", "plum", "rose"]
    return np.random.default_rng(at).permutation(names)[: 1 + at % 4].tolist()


PRINTED = {
    "Spark": lambda items: f"[{', '.join(items)}]",
    "NumPy": lambda items: str(np.array(items)).replace("' '", "'\n '", 1),
    "Postgres": lambda items: "{" + ",".join(f'"{i}"' if " " in i else i for i in items) + "}",
    "a tuple": lambda items: str(tuple(items)),
    "spaces": lambda items: " ".join(item.replace(" ", "") for item in items),
}


@pytest.mark.parametrize("style", PRINTED)
def test_lists_as_programs_print_them(tmp_path, style):
    encode = encoder_for(log_with(tmp_path, "z", lambda at: PRINTED[style](colours(at))), tmp_path)
    items = ["tan", "skyblue" if style == "spaces" else "sky blue", "red"]
    assert encode(PRINTED[style](items)) == encode(items) != encode(["tan", "new", "red"])


@pytest.mark.parametrize(
    "write", [str, lambda v: ",".join(map(str, v)), lambda v: "{" + ",".join(map(str, v)) + "}"]
)
def test_vectors_as_programs_print_them(tmp_path, write):
    vectors = np.random.default_rng(0).normal(size=(400, 20)).round(3)
    path = log_with(tmp_path, "z", lambda at: write(vectors[at]))
    assert roles_of(path)["z"] == "vector"
    encode = encoder_for(path, tmp_path)
    assert encode(write(vectors[0])) == encode(vectors[0].tolist())


def test_words_for_a_gap_are_gaps_but_namibia_is_a_country(tmp_path):
    encode = encoder_for(log_with(tmp_path, "z", lambda at: ["NA", "SE", "\\N"][at % 3]), tmp_path)
    assert encode("\\N") == encode("NULL") == encode("nan") == encode(None) != encode("NA")


def test_among_numbers_more_words_are_gaps(tmp_path):
    encode = encoder_for(log_with(tmp_path, "z", lambda at: at / 7 if at % 3 else "?"), tmp_path)
    assert encode("?") == encode(None)


def test_a_request_may_write_numbers_as_the_log_did(tmp_path):
    path = log_with(tmp_path, "z", lambda at: f"{at % 9 + 1}.{at:03},5", delimiter=";")
    encode = encoder_for(path, tmp_path)
    assert encode("4.312,5") == encode(4312.5)
    assert encode("4.312") == encode(4312) != encode(4.312)


def test_a_times_unit_is_settled_once(tmp_path):
    encode = encoder_for(
        log_with(tmp_path, "birth_date", lambda at: (at - 99) * 2_500_000_000), tmp_path
    )
    assert encode(2_500_000_000) == encode(datetime.fromtimestamp(2_500_000, UTC).isoformat())


@pytest.mark.parametrize(
    ("value", "wrong"),
    [
        (lambda at: 1_700_000_000_000 + at, 1_700_000_000),
        (lambda at: 1_700_000_000 + at, 1_700_000_000_000),
        (lambda at: 1_700_000_000 + at, 1997),
        (lambda at: f"2024-01-{at % 28 + 1:02}", 1997),
    ],
)
def test_a_time_in_another_unit_is_refused(tmp_path, value, wrong):
    encode = encoder_for(log_with(tmp_path, "timestamp", value), tmp_path)
    with pytest.raises(UserError, match="ISO 8601"):
        encode(wrong)


@pytest.mark.parametrize(
    ("name", "value", "is_chosen"),
    [
        ("click_time", lambda at: f"2024-05-01 {at % 24:02}:00:00", True),
        ("showTime", lambda at: 1_700_000_000_000 + 1000 * at, True),
        ("created_at", lambda at: f"2024-05-{at % 28 + 1:02}", True),
        ("date", lambda at: f"{at % 9 + 1:02}.03.25", True),
        ("user_created_at", lambda at: f"2024-05-{at % 28 + 1:02}", False),
    ],
)
def test_the_event_time_is_found_or_its_lack_is_said(tmp_path, name, value, is_chosen):
    path = log_with(tmp_path, name, value)
    assert inspected(path)["time"] == (name if is_chosen else None)
    assert ("No event time" in ctrserve("inspect", path).stdout) != is_chosen
    assert inspected(path, "--time", name)["time"] == name


@pytest.mark.parametrize(
    ("name", "value", "role", "is_guess"),
    [
        ("categorical_3", lambda at: int(1.01**at), "category", False),
        ("app_version", lambda at: ["2.1", "2.10", "3.4"][at % 3], "category", False),
        ("z", lambda at: int(1.01**at), "number", True),
        ("z", lambda at: f"{at % 50},{at % 31 + 60}" if at % 9 == 0 else at % 50, "list", True),
        ("z", lambda at: ["New York", "San Jose", "San Juan", "Rome"][at % 4], "category", False),
    ],
)
def test_roles_and_which_are_guesses(tmp_path, name, value, role, is_guess):
    column = inspected(log_with(tmp_path, name, value))["columns"][name]
    assert (column["role"], column["is_guess"]) == (role, is_guess)


def test_an_id_that_repeats_only_beyond_the_sample_is_no_row_id(tmp_path, monkeypatch):
    monkeypatch.setattr("training.data.inference.roles._SAMPLE_ROWS", 200)
    rows = [
        row | {"user": f"u{at // 2}", "row": f"r{at}"} for at, row in enumerate(plain_rows(60_000))
    ]
    roles = roles_of(written(tmp_path / "log.csv", rows))
    assert (roles["user"], roles["row"]) == ("category", "ignored")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda at: f"7.2000{at % 3}E+13", "a spreadsheet has rounded"),
        (lambda at: f"[{at} 1 ... 2 3]", "NumPy shortened"),
        (lambda at: f"2/{3 if at > 300 else 2}/2024 10:{at % 60:02}", "day or its month first"),
    ],
)
def test_inspect_stops_where_train_does(tmp_path, value, message):
    path = log_with(tmp_path, "z", value)
    for command in (inspected, lambda path: trained(path, tmp_path)):
        with pytest.raises(UserError, match=message):
            command(path)


def test_cut_lists_and_distinct_arrays_are_counted_exactly(tmp_path):
    rows = [row | {"z": list(range(1, at % 60 + 2))} for at, row in enumerate(plain_rows(600))]
    column = inspected(write_json_lines(tmp_path / "log", rows))["columns"]["z"]
    assert (column["distinct"], column["notes"][-1]) == (60, "cuts 100 lists, of up to 60 items")


def test_score_says_how_many_values_were_unseen_or_missing(tmp_path):
    rows = plain_rows()
    trained(written(tmp_path / "log.csv", rows), tmp_path)
    odd = [
        row | {"ad": row["ad"].upper(), "site": row["site"] * (at % 4 > 0)}
        for at, row in enumerate(rows)
    ]
    report = ctrserve(
        "score", written(tmp_path / "odd.csv", odd), "--store", tmp_path / "store"
    ).stderr
    assert [line.split() for line in report.splitlines()[1:]] == [
        ["ad", "100.0%", "0.0%"],
        ["site", "0.0%", "25.0%"],
    ]


def test_nested_records_are_fields_in_files_requests_and_feedback(tmp_path):
    rows = [
        {"page": {"site": row["site"], "slot": {"ad": row["ad"]}}, "click": row["click"]}
        for row in plain_rows()
    ]
    rows[0]["page"] = None
    table = pa.Table.from_pylist(rows)
    scores = trained(write_json_lines(tmp_path / "log", rows), tmp_path)
    expected = scores(tmp_path / "log")
    assert scores(write_parquet(tmp_path / "log.parquet", table)).tolist() == expected.tolist()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    with Server(tmp_path / "store", **LOGGING) as server:
        arrow = server.client.post(
            "/predict",
            content=sink.getvalue().to_pybytes(),
            headers={
                "content-type": "application/vnd.apache.arrow.stream",
                "accept": "application/json",
            },
        ).json()
        split = server.predict(
            [{"page": {"slot": rows[1]["page"]["slot"]}}],
            context={"Page": {"site": rows[1]["page"]["site"]}},
        )
        assert arrow["probabilities"] == server.scores(rows) == pytest.approx(expected, abs=1e-6)
        assert split["probabilities"] == pytest.approx(expected[1:2], abs=1e-6)
        feedback(server, request_id=arrow["request_id"], shown=[1])
        feedback(server, request_id=split["request_id"], shown=[0])
        server.process.terminate()
        server.process.wait()
    store = Store(tmp_path / "store")
    join_closed(store, 2**33)
    lines = b"".join(training_lines(store.paths, keys={"page.site", "page.slot.ad"}))
    assert scores(written(tmp_path / "joined", lines)) == pytest.approx([expected[1]] * 2)


@pytest.mark.parametrize("rest", ["", "0000", "0000000"])
def test_a_time_may_be_its_digits(tmp_path, rest):
    path = log_with(tmp_path, "hour", lambda at: f"202503{at % 9 + 1:02}{at % 24:02}{rest}")
    encode = encoder_for(path, tmp_path)
    assert encode(int(f"2025030512{rest}")) == encode("2025-03-05T12:00:00")


def test_the_order_of_day_and_month_is_held_to(tmp_path):
    encode = encoder_for(log_with(tmp_path, "day", lambda at: f"2/{at % 28 + 1}/2024"), tmp_path)
    with pytest.raises(UserError, match="other order"):
        encode("13/2/2024")


def test_exported_feedback_has_plain_numbers(tmp_path):
    trained(log_with(tmp_path, "z", lambda at: f"{at},5", delimiter=";"), tmp_path)
    with Server(tmp_path / "store", attribution_seconds=1, **LOGGING) as server:
        records = [{"ad": "a1", "site": "s1", "z": value} for value in ("1.259,20", "1,234", 1.234)]
        feedback(server, request_id=server.predict(records)["request_id"], shown=[0, 1, 2])
        assert [row["z"] for row in wait_for(lambda: exported(server))] == [1259.2, 1.234, 1.234]


def test_a_file_that_shows_its_own_order_of_day_and_month_is_read_in_it(tmp_path):
    def log(spelling):
        return log_with(tmp_path, "day", lambda at: spelling.format(at % 28 + 1))

    scores = trained(log("2/{}/2024"), tmp_path)
    found = [scores(log(each)).tolist() for each in ("2/{}/2024", "{}/2/2024", "2024-02-{:02}")]
    assert found[0] == found[1] == found[2]
