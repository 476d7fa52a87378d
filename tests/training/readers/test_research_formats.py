import numpy as np
import pytest

from model_store.common.errors import UserError
from model_store.registry.store import Store
from tests.helpers import write_json_lines
from tests.training.readers.logs import (
    as_csv,
    column_of,
    inspected,
    plain_rows,
    roles_of,
    trained,
    written,
)


@pytest.mark.parametrize(
    "line",
    ["{y} 0:{ad}:1 1:90:{x}", "{y} {ad}:1 90:{x}", "{y} qid:{ad} {ad}:1 {extra}90:{x}"],
    ids=["libffm", "libsvm", "libsvm of any length"],
)
def test_a_feature_with_one_index_and_real_values_is_a_number(tmp_path, line):
    random = np.random.default_rng(0)

    def text(values):
        return "".join(
            line.format(y=int(random.random() < x / 60), ad=at % 7, x=x, extra="50:1 " * (at % 2))
            + "\n"
            for at, x in enumerate(values)
        )

    scores = trained(written(tmp_path / "log", text(random.integers(1, 60, 3000))), tmp_path)
    for value in (1, 30, 55):  # One line alone cannot show what its features are.
        assert scores(written(tmp_path / "probe", text([value]))) == pytest.approx(
            value / 60, abs=0.13
        )


def test_no_libsvm_feature_is_dropped(tmp_path):
    random = np.random.default_rng(0)
    lines = []
    for at in range(400):
        indexes = [1] * (at % 2) + sorted(random.choice(np.arange(2, 500), 70 + at % 9, False))
        lines.append(f"{at % 3 == 0:d} " + " ".join(f"{index}:1" for index in indexes))
    trained(written(tmp_path / "log", "\n".join(lines)), tmp_path)
    assert Store(tmp_path / "store").bundle().schema.fields[0].length == 79


@pytest.mark.parametrize("padding", [0, -1])
def test_padding_is_no_part_of_a_history(tmp_path, padding):
    def record(items):
        return {"seen": [*items, *[padding] * (70 - len(items))]}

    random = np.random.default_rng(0)
    histories = [random.integers(1, 9, random.integers(1, 4)).tolist() for _ in range(1500)]
    rows = [
        record(each) | {"click": int(random.random() < np.mean(each) / 9)} for each in histories
    ]
    scores = trained(write_json_lines(tmp_path / "log", rows), tmp_path)
    low, high, unpadded = scores(
        write_json_lines(tmp_path / "probe", [record([1, 2]), record([7, 8]), {"seen": [7, 8]}])
    )
    assert low < 0.35 < 0.65 < high == unpadded


def test_typed_headers_give_the_types(tmp_path):
    rows = [
        {
            "item_id:token": at % 50,
            "shelf:token": int(1.1 ** (at % 50)),
            "stars:float": at % 5,
            "words:token_seq": f"w{at % 4} x",
            "timestamp:float": 1.6e9 + at,
            "label:float": float(row["click"]),
        }
        for at, row in enumerate(plain_rows())
    ]
    path = written(tmp_path / "log.inter", as_csv(rows, "\t"))
    assert list(roles_of(path).values()) == [
        "category",
        "category",
        "number",
        "list",
        "time",
        "label",
    ]
    assert inspected(path)["time"] == "timestamp:float"


REQUESTS = [([11, 12, 13], [12]), ([12, 14], []), ([13, 11], [13, 11])] * 40


@pytest.mark.parametrize(
    "columns",
    [
        lambda shown, clicked: {"article_ids_inview": shown, "article_ids_clicked": clicked},
        lambda shown, clicked: {"shown": shown, "clicks": [int(each in clicked) for each in shown]},
        lambda shown, clicked: {"impressions": " ".join(f"{n}-{n in clicked:d}" for n in shown)},
    ],
    ids=["lists", "flags", "suffixes"],
)
@pytest.mark.parametrize("write", [write_json_lines, written])
def test_a_row_for_each_request_becomes_one_for_each_item(tmp_path, columns, write):
    rows = [{"user": f"u{at % 7}"} | columns(*each) for at, each in enumerate(REQUESTS)]
    path = write(tmp_path / "log", rows)
    assert column_of(path, "item_id")[:7] == ["11", "12", "13", "12", "14", "13", "11"]
    assert "".join(column_of(path, "click")[:7]) == "0100011"
    assert column_of(path, "user")[2:4] == ["u0", "u1"]
    assert len(trained(path, tmp_path)(path)) == 280


def test_a_log_with_its_own_label_keeps_its_lists(tmp_path):
    lists = [{"shown_items": shown, "clicked_items": clicked} for shown, clicked in REQUESTS]
    rows = [row | each for row, each in zip(plain_rows(120), lists, strict=True)]
    assert inspected(write_json_lines(tmp_path / "log", rows))["rows"] == 120


def test_minds_behaviours_need_no_header(tmp_path):
    lines = [
        f"{n}\tU{n % 9}\t11/{13 + n // 99}/2019 9:{n % 60:02}:58 AM\t"
        f"N{n % 7} N{n % 11}\tN{n % 5}-{n % 2} N8-0\n"
        for n in range(297)
    ]
    found = inspected(written(tmp_path / "behaviors.tsv", "".join(lines)))
    assert (found["rows"], found["time"], found["columns"]["history"]["role"]) == (
        594,
        "time",
        "list",
    )


@pytest.mark.parametrize(
    ("moment", "never"),
    [("2024-05-01 10:00:00", ""), (1714557600123, 0), ("2024-05-01", "0000-00-00 00:00:00")],
)
def test_a_click_may_be_a_filled_in_time(tmp_path, moment, never):
    rows = plain_rows()
    timed = [
        {"ad": r["ad"], "site": r["site"], "click_time": moment if r["click"] else never}
        for r in rows
    ]
    clean = written(tmp_path / "clean.csv", rows)
    scores = trained(written(tmp_path / "timed" / "log.csv", timed), tmp_path / "timed")
    assert scores(clean).tolist() == trained(clean, tmp_path)(clean).tolist()


def test_a_label_with_three_values_is_refused(tmp_path):
    rows = plain_rows()
    rows[-1]["click"] = -1
    with pytest.raises(UserError, match=r"both -1 \(line 401\) and 0"):
        inspected(written(tmp_path / "log.csv", rows))
