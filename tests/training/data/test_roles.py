import json

import numpy as np
import pytest

from harness.server import Server
from model_store.common.errors import UserError
from tests.helpers import ctrserve, score, train, write_json_lines

ROWS = 4000


def columns():
    """Names that give nothing away, except where the values cannot tell."""
    random = np.random.default_rng(0)
    pick = lambda *options: random.choice(options, ROWS).tolist()  # noqa: E731
    shuffled = random.permutation(900)[np.minimum(random.zipf(1.2, ROWS), 900) - 1]
    return {
        "row": ("ignored", list(range(ROWS))),
        "uuid": ("ignored", [f"{n:x}-q" for n in random.integers(2**60, size=ROWS)]),
        "fixed": ("ignored", ["x"] * ROWS),
        "a": ("category", shuffled.tolist()),
        "b": ("category", random.integers(5000, 5100, ROWS).tolist()),
        "c": ("category", pick("00501", "02134", "10001", "94105")),
        "d": ("category", pick("287130e0", "68fd1e64", "55792138", "NA")),
        "e": ("category", pick(2**63 - 1, 2**63 - 2, 2**62)),
        "f": ("category", pick("Paris, France", "Rome, Italy", "Oslo", "Lima, Peru")),
        "g": ("number", (np.exp(random.normal(2, 1.5, ROWS)).astype(int) - 1).tolist()),
        "h": ("number", random.poisson(1.0, ROWS).tolist()),
        "i": (
            "number",
            [None if n < -1 else round(n, 3) for n in random.normal(size=ROWS).tolist()],
        ),
        "age": ("number", random.integers(18, 70, ROWS).tolist()),
        "j": ("boolean", pick(True, False, None)),
        "k": ("time", pick("01-Jan-1997", "24-Feb-1994", "4-Mar-1971")),
        "timestamp": ("time", np.sort(random.integers(16 * 10**11, 17 * 10**11, ROWS)).tolist()),
        "l": ("list", pick("Drama", "Crime|Drama", "Action|Crime|War")),
        "history": (
            "list",
            [random.choice(shuffled, n).tolist() for n in random.integers(0, 70, ROWS)],
        ),
        "m": ("vector", random.normal(size=(ROWS, 3)).tolist()),
        "n": ("ignored", [[{"deep": n % 2}] for n in range(ROWS)]),
        "click": ("label", pick(0, 0, 1)),
    }


@pytest.fixture(scope="module")
def every_type(tmp_path_factory):
    found = columns()
    rows = [
        dict(zip(found, row, strict=True))
        for row in zip(*(values for _, values in found.values()), strict=True)
    ]
    del rows[-1]["b"]
    return write_json_lines(tmp_path_factory.mktemp("types") / "log.jsonl", rows), rows


def roles(path, *arguments):
    return {
        c["name"]: c["role"]
        for c in json.loads(ctrserve("inspect", path, "--json", *arguments).stdout)["columns"]
    }


def test_roles_are_inferred(every_type):
    assert roles(every_type[0]) == {name: role for name, (role, _) in columns().items()}


def test_inspect_writes_a_config_to_edit(every_type, tmp_path):
    config = tmp_path / "schema.toml"
    inferred = roles(every_type[0], "-o", config)
    assert 'shares = "a"' in config.read_text()
    config.write_text(config.read_text().replace('h = "number"', 'h = "hashed"'))
    assert roles(every_type[0], "--config", config) == inferred | {"h": "hashed"}


def test_every_type_serves_as_it_scores(every_type, tmp_path):
    path, rows = every_type
    train(
        path,
        tmp_path / "store",
        columns={"e": {"type": "hashed", "buckets": 64}},
        fit={"epochs": 1},
    )
    with Server(tmp_path / "store") as server:
        np.testing.assert_allclose(
            server.scores(rows[-300:]), score(path, tmp_path / "store")[-300:], atol=1e-5
        )
        schema = server.client.get("/schema").json()
        assert [field["name"] for field in schema["fields"] if field["optional"]] == ["b"]
        assert server.client.post("/predict", json=schema["example"]).is_success
        read = {
            f["name"]: f
            for f in server.client.post("/explain", json={"records": rows[:1]}).json()["records"][
                0
            ]["fields"]
        }
        assert read["history"]["items"] == min(len(rows[0]["history"]), 50)
        assert read["timestamp"]["hour"] == rows[0]["timestamp"] // 3_600_000 % 24


def csv_with(tmp_path, header, line, rows=400):
    path = tmp_path / "log.csv"
    path.write_text(header + "\n" + "".join(line(n) + "\n" for n in range(rows)))
    return path


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("outcome,x", lambda n: f"{n % 2},v{n % 7}", "Choose one with --label: 'outcome', 'x'"),
        ("label,click,x", lambda n: f"{n % 2},{n % 2},v{n % 7}", "Several columns"),
        ("click,x", lambda n: f"{2 if n == 9 else n % 2},v{n % 7}", "log.csv, line 11: .*'2'"),
        (
            "click,x",
            lambda n: f"{'' if n == 9 else n % 2},v{n % 7}",
            "log.csv, line 11: .*no value",
        ),
        ("click,x", lambda n: f"0,v{n % 7}", "no clicks in .*log.csv.* '0' from line 2"),
        (
            "click,x",
            lambda n: f"{n % 2},{'free' if n == 300 else n % 97 / 8}",
            "line 302: .*'free' is not a number",
        ),
        ("click,x", lambda n: f"{n % 2},{n % 900 + 100}.50-", "line 2: .*not a number"),
        ("click,x", lambda n: f"{n % 2},0{n % 9 + 1}/02/2024", "day or its month first"),
        ("click,x", lambda n: f"{n % 2},same", "0 usable columns"),
        ("clicks,impressions,x", lambda n: f"{n % 5},3,v{n % 7}", "line 6: .*between 0 and"),
        (
            "click,x,paid",
            lambda n: f"{n % 2},v{n % 7},{n * 1.5 if n % 2 else ''}",
            "determined by 'paid'",
        ),
        (
            "click,x,order",
            lambda n: f"{n % 2},v{n % 7},{f'o{n}' if n % 2 else ''}",
            "determined by 'order'",
        ),
    ],
)
def test_bad_logs_name_the_cause(tmp_path, header, line, message):
    with pytest.raises(UserError, match=message):
        train(csv_with(tmp_path, header, line), tmp_path / "store")
    assert not list(tmp_path.glob("store/versions/*"))


def test_a_tiny_log_with_three_clicks_trains_with_the_defaults(tmp_path):
    path = csv_with(tmp_path, "click,x", lambda n: f"{int(n % 20 == 3)},v{n % 7}", rows=60)
    ctrserve("train", path, "--store", tmp_path / "store")
    assert 0 < score(path, tmp_path / "store").mean() < 0.3


def test_a_leak_can_be_kept_or_ignored(tmp_path):
    path = csv_with(tmp_path, "click,x,copy", lambda n: f"{n % 2},v{n % 7},c{n % 2}")
    kept, ignored = (
        train(path, tmp_path / "store", flag, "copy", "--model", "lr")
        for flag in ("--keep", "--ignore")
    )
    assert kept["metrics"]["valid"]["auc"] == 1
    assert ignored["metrics"]["valid"]["auc"] < 0.8


@pytest.mark.parametrize("words", [("-1", "1"), ("False", "TRUE"), ("no", "Yes"), ("0.0", "1.0")])
def test_label_spellings_give_the_same_model(tmp_path, words):
    def metrics(no, yes):
        path = csv_with(tmp_path, "click,x", lambda n: f"{no if n % 3 else yes},v{n % 7}")
        return train(path, tmp_path / "store", "--model", "lr")["metrics"]

    assert metrics(*words) == metrics("0", "1")


def test_a_type_comes_from_the_whole_column(tmp_path):
    path = csv_with(
        tmp_path,
        "click,late,rare",
        lambda n: f"{n % 2},{n / 7 if n > 290_000 else ''},{int(n == 5)}",
        300_000,
    )
    assert roles(path) == {"click": "label", "late": "number", "rare": "category"}
