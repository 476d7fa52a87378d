import bz2
import json
import lzma
import pickle

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from model_store.common.errors import UserError
from tests.training.readers.logs import (
    as_csv,
    column_of,
    inspected,
    plain_rows,
    roles_of,
    trained,
    written,
)


def parquet_bytes(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def test_partition_folders_are_columns(tmp_path):
    for day in range(1, 5):
        for seed, shop in enumerate(("007", "a%2Fb", "__HIVE_DEFAULT_PARTITION__")):
            folder = tmp_path / "log" / f"dt=2024-06-0{day}" / f"shop={shop}"
            written(folder / "part-0.parquet", parquet_bytes(plain_rows(60, 3 * day + seed)))
    found = inspected(tmp_path / "log")
    assert (found["time"], found["columns"]["shop"]["role"]) == ("dt", "category")
    parts = sorted(tmp_path.glob("log/*01/*/*"))
    assert [column_of(part, "shop")[0] for part in parts] == ["007", "", "a/b"]


def test_side_files_are_skipped_and_named(tmp_path):
    written(tmp_path / "log/part-0.parquet", parquet_bytes(plain_rows()))
    written(tmp_path / "log/schema.json", '{\n"type": "struct"\n}')
    written(tmp_path / "log/part-0.parquet.md5", "0" * 32)
    found = inspected(tmp_path / "log")
    assert found["rows"] == 400
    assert "'schema.json'" in found["notes"][0]


def test_a_delta_table_is_read_only_if_nothing_was_ever_removed(tmp_path):
    def commit(number, *actions):
        lines = "\n".join(json.dumps({kind: {"path": path}}) for kind, path in actions)
        written(tmp_path / f"table/_delta_log/{number:020}.json", lines)

    for name in "ab":
        written(tmp_path / f"table/{name}.parquet", parquet_bytes(plain_rows()))
    commit(0, ("add", "a.parquet"))
    commit(1, ("add", "b.parquet"))
    assert inspected(tmp_path / "table")["rows"] == 800
    commit(1, ("remove", "a.parquet"), ("add", "b.parquet"))
    for name in ("table", "table/*.parquet"):
        with pytest.raises(UserError, match="is a Delta table"):
            inspected(tmp_path / name)


def test_parts_share_the_first_ones_header(tmp_path):
    rows = plain_rows()
    written(tmp_path / "log/part-0", as_csv(rows[:100]))
    written(tmp_path / "log/part-1", as_csv(rows[100:399], header=False))
    written(tmp_path / "log/part-2", as_csv(rows[399:], header=False))
    assert inspected(tmp_path / "log") == inspected(written(tmp_path / "whole.csv", rows))


@pytest.mark.parametrize("delimiter", [",", "\x01"])
def test_an_option_names_the_columns_and_the_version_remembers_them(tmp_path, delimiter):
    rows = plain_rows()
    bare = written(tmp_path / "000000_0", as_csv(rows, delimiter, header=False))
    with pytest.raises(UserError, match="--header"):
        inspected(bare)
    scores = trained(bare, tmp_path, "--header", "ad,site,click")
    assert scores(bare).tolist() == scores(written(tmp_path / "headed.csv", rows)).tolist()


def test_hives_text_has_no_quotes_and_its_own_lists(tmp_path):
    lines = [f'"{n % 3}\x01t{n % 5}\x02t{n % 7}\x01{n % 2}\n' for n in range(210)]
    path = written(tmp_path / "log", "size\x01tags\x01click\n" + "".join(lines))
    assert column_of(path, "size")[:2] == ['"0', '"1']
    assert roles_of(path)["tags"] == "list"


@pytest.mark.parametrize("gap", [1, 30])
def test_stray_quotes_never_swallow_rows(tmp_path, gap):
    lines = as_csv(plain_rows(), "\t").splitlines()
    lines[10] = 'a1\t"Big shop\t0'
    lines[10 + gap] = 'a2\tTV 40"\t1'
    path = written(tmp_path / "log.tsv", "\n".join(lines))
    with pytest.raises(UserError, match=r"line 11: a quote opens .*--no-quotes"):
        inspected(path)
    assert inspected(path, "--no-quotes")["rows"] == 400


def feather_bytes():
    sink = pa.BufferOutputStream()
    pyarrow.feather.write_feather(pa.table({"click": [1]}), sink)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (feather_bytes, "Feather"),
        (lambda: lzma.compress(b"a,b\n"), "xz"),
        (lambda: pickle.dumps([1]), "pickle"),
        (lambda: b"Obj\x01\x04", "Avro"),
        (lambda: "1 0.5 'first|user u1 |ad a2\n", "Vowpal Wabbit"),
        (lambda: "-1 |u x:1.5\n", "Vowpal Wabbit"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, content, name):
    with pytest.raises(UserError, match=f"{name}.*not supported"):
        inspected(written(tmp_path / "log", content()))


def test_other_forms_of_one_log_score_alike(tmp_path):
    rows = [
        row | {"is_member": at % 3 == 0, "price": at % 9 / 2} for at, row in enumerate(plain_rows())
    ]
    rows[3]["price"] = None
    clean = written(tmp_path / "clean.csv", rows)
    scores = trained(clean, tmp_path)
    with_nan = [row | {"price": float("nan")} if row["price"] is None else row for row in rows]
    forms = [
        bz2.compress(as_csv(rows).encode()),
        as_csv(rows).replace("is_member", "Is Member"),
        as_csv(rows) + "(400 rows)\n",
        json.dumps(with_nan),
        json.dumps(with_nan, indent=2),
        "\n".join(map(json.dumps, with_nan)).replace("is_member", "isMember"),
    ]
    for form in forms:
        assert scores(written(tmp_path / "form", form)).tolist() == scores(clean).tolist()


def test_a_json_array_is_read_across_its_pieces_and_a_bad_record_is_named(tmp_path):
    text = json.dumps([{"n": n, "pad": "]" * 1000} for n in range(9000)])
    assert column_of(written(tmp_path / "log", text), "n") == list(map(str, range(9000)))
    with pytest.raises(UserError, match="record 9000 is not valid JSON"):
        column_of(written(tmp_path / "log", text[:-9]), "n")
