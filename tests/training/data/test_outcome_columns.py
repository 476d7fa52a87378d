import numpy as np
import pytest

from model_store.common.errors import UserError
from tests.helpers import write_json_lines
from tests.training.readers.logs import inspected, plain_rows, roles_of, written
from tests.training.readers.test_reports import report


def with_column(rows, name, value):
    random = np.random.default_rng(1)
    return [row | {name: value(row, random)} for row in rows]


def rare_clicks():
    return [row | {"click": int(at % 250 == 7)} for at, row in enumerate(plain_rows(2000))]


OUTCOMES = {
    "some of the clicks": (plain_rows, lambda row, r: int(row["click"] and r.random() < 0.15)),
    "further pages": (plain_rows, lambda row, r: f"/p{r.integers(2 + 9 * row['click'])}"),
    "eight clicks": (rare_clicks, lambda row, r: r.integers(9, 99) if row["click"] else ""),
    "a rate": (report, lambda row, _: f"{row['Clicks'] / row['Impressions']:.2%}"),
    "a cost": (report, lambda row, r: round(row["Clicks"] * r.uniform(0.8, 1.2), 2)),
}


@pytest.mark.parametrize("kind", OUTCOMES)
def test_an_outcome_stops_training_whatever_its_name(tmp_path, kind):
    rows, value = OUTCOMES[kind]
    path = written(tmp_path / "log.csv", with_column(rows(), "z", value))
    with pytest.raises(UserError, match=r"determined by 'z' \([^)]*\)\. .*--ignore 'z'.*--keep"):
        inspected(path)
    assert roles_of(path, "--keep", "z")["z"] != "ignored"
    assert roles_of(path, "--ignore", "z")["z"] == "ignored"


FEATURES = {
    "a strong rare flag": (plain_rows, lambda row, r: int(r.random() < 0.02 + 0.1 * row["click"])),
    "a flag that is clicked twice by chance": (rare_clicks, lambda _, r: int(r.random() < 0.001)),
    "a value that always wins": (plain_rows, lambda row, r: f"v{r.integers(3 + row['click'])}"),
    "a strong score": (
        report,
        lambda row, r: len(row["Campaign"]) + ord(row["Campaign"][0]) + r.random(),
    ),
    "a budget": (report, lambda row, r: round(row["Impressions"] * r.uniform(0.9, 1.1), 2)),
}


@pytest.mark.parametrize("kind", FEATURES)
def test_a_good_feature_is_no_outcome(tmp_path, kind):
    rows, value = FEATURES[kind]
    assert (
        inspected(written(tmp_path / "log.csv", with_column(rows(), "z", value)))["error"] is None
    )


def test_a_position_is_pointed_to_training_only(tmp_path):
    rows = with_column(plain_rows(), "position", lambda _, r: r.integers(1, 6))
    notes = inspected(written(tmp_path / "log.csv", rows))["columns"]["position"]["notes"]
    assert "training_only" in notes[0]


def test_a_requests_own_outcome_is_found(tmp_path):
    rows = [
        {"shown": [1, 2, 3], "clicked": [at % 3 + 1] * row["click"], "z": at * row["click"]}
        for at, row in enumerate(plain_rows())
    ]
    with pytest.raises(UserError, match="determined by 'z'"):
        inspected(write_json_lines(tmp_path / "log", rows))
