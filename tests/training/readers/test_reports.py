import numpy as np
import pytest

from model_store.common.errors import UserError
from tests.training.readers.logs import as_csv, column_of, inspected, plain_rows, trained, written


def report(seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for at in range(150):
        shown = int(random.integers(200, 30_000))
        clicks = int(random.binomial(shown, 0.01 + at % 5 / 100))
        name = ["Total Gym", "Oak", "Elm", "Fir", "Yew"][at % 5]
        rows.append(
            {"Campaign": name, "Device": f"d{at % 2}", "Impressions": shown, "Clicks": clicks}
        )
    return rows


def grouped(rows, mark):
    return [
        row | {name: f"{row[name]:,}".replace(",", mark) for name in ("Impressions", "Clicks")}
        for row in rows
    ]


def total(rows, name):
    counts = {key: sum(row[key] for row in rows) for key in ("Impressions", "Clicks")}
    return {"Campaign": name, "Device": ""} | counts


UNSHOWN = {"Campaign": "Oak", "Device": "d0", "Impressions": 0, "Clicks": ""}
FORMS = {
    "commas": (lambda rows: as_csv(grouped(rows, ",")), None),
    "dots": (lambda rows: as_csv(grouped(rows, "."), ";"), None),
    "dots in a TSV": (lambda rows: as_csv(grouped(rows, "."), "\t"), None),
    "spaces": (lambda rows: as_csv(grouped(rows, "\N{NARROW NO-BREAK SPACE}"), ";"), None),
    "short name": (lambda rows: as_csv(rows).replace("Impressions", "Impr."), None),
    "title": (lambda rows: 'Report\n"May 1, 2024"\n' + as_csv(rows), "a title: 2"),
    "totals": (
        lambda rows: as_csv([*rows, total(rows, "Total: All"), total(rows, "Total")]),
        "totals: 2",
    ),
    "a sum": (lambda rows: as_csv([*rows, total(rows, "Total of 150 results")]), "totals: 1"),
    "nameless": (lambda rows: as_csv([total(rows, ""), *rows]), "totals: 1"),
    "unshown": (lambda rows: as_csv([*rows, UNSHOWN, UNSHOWN]), "no impressions: 2"),
    "footer": (lambda rows: as_csv(rows) + '\n"©2024 A platform."\n', "a footer: 1"),
}


@pytest.fixture(scope="module")
def clean_scores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    path = written(folder / "clean.csv", report())
    return path, trained(path, folder)(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_report_as_a_platform_saves_it_gives_the_clean_model(tmp_path, clean_scores, form):
    clean, expected = clean_scores
    write, note = FORMS[form]
    path = written(tmp_path / "report.csv", write(report()))
    assert trained(path, tmp_path)(clean).tolist() == expected.tolist()
    notes = inspected(path)["notes"]
    assert note in notes[0] if note else not notes


def test_a_row_that_is_no_sum_is_data_and_blank_clicks_are_none(tmp_path):
    rows = [{"Campaign": "", "Device": "d0", "Impressions": 900, "Clicks": ""}, *report()]
    rows.append({"Campaign": "All shoes", "Device": "d0", "Impressions": 10**7, "Clicks": 10**5})
    found = inspected(written(tmp_path / "report.csv", rows))
    assert (found["rows"], found["notes"]) == (152, ["Blank counts of clicks, read as 0: 1."])


@pytest.mark.parametrize(
    ("delimiter", "texts", "plain"),
    [
        (",", ["1,234.5", "$12", "2.5%", "--"], ["1234.5", "12", "2.5e-2", "--"]),
        (",", ["($1,234.00)", "$2.50"], ["-1234.00", "2.50"]),
        (",", ["9,05", "12"], ["9.05", "12"]),
        (",", ["39,43", "39"], ["39,43", "39"]),
        (",", ["101,205", "101"], ["101,205", "101"]),
        (",", ["4.312", "12"], ["4.312", "12"]),
        (";", ["1.234,5 €", "4.312"], ["1234.5", "4312"]),
        (";", ["0.125", "4.312"], ["0.125", "4.312"]),
        (";", ["4.312"] * 5 + ["12"], ["4312"] * 5 + ["12"]),
        (";", ["9,5,1", "2,3"], ["9,5,1", "2,3"]),
    ],
)
def test_a_columns_own_values_tell_its_style(tmp_path, delimiter, texts, plain):
    path = written(tmp_path / "log", as_csv([{"a": "x", "n": text} for text in texts], delimiter))
    assert column_of(path, "n") == plain


def test_a_dot_that_could_be_either_is_a_question(tmp_path):
    path = written(tmp_path / "log", "a;n\nx;4.312\nx;1.500\n")
    with pytest.raises(UserError, match=r"line 2: .*'4\.312'.*--decimal"):
        column_of(path, "n")
    assert column_of(path, "n", decimal=",") == ["4312", "1500"]
    assert column_of(path, "n", decimal=".") == ["4.312", "1.500"]


def test_one_style_holds_for_all_of_a_files_blocks(tmp_path):
    start = "pad;price;n\nx;9,5;4.312\n" + f"{'x' * 1000};9;4.312\n" * 9000
    assert set(column_of(written(tmp_path / "log", start), "n")) == {"4312"}
    with pytest.raises(UserError, match=r"line 9003: column 'price' has '9\.5'"):
        column_of(written(tmp_path / "log", start + "x;9.5;1\n"), "n")


def test_a_fields_own_style_outweighs_another_columns_dot(tmp_path):
    rows = [
        row | {"views": f"{1 + at % 9}.{at:03}", "lat": 52.5} for at, row in enumerate(plain_rows())
    ]
    path = written(tmp_path / "log.csv", as_csv(rows, ";"))
    scores = trained(path, tmp_path, "--decimal", ",")
    plain = [row | {"views": row["views"].replace(".", "")} for row in rows]
    assert scores(path).tolist() == scores(written(tmp_path / "plain.csv", plain)).tolist()
