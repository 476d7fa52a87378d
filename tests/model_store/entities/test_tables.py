import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model_store.common.errors import NotFound, UserError
from model_store.entities.tables.edits import key_of, read_row
from model_store.entities.tables.rows import json_values
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.registry.tables import delete_row, read_memory, update_rows
from training.data.memory.table_files import TableFile
from training.table_upload import put_table

START = 1_700_000_000


def store_with(folder, text, time=None, encoding="utf-8"):
    (folder / "table.csv").write_bytes(text.encode(encoding))
    store = Store(folder / "store")
    described = put_table(
        store, TableFile(str(folder / "table.csv"), "id"), time, Recipe(encoding=encoding), "a test"
    )
    return store, read_memory(store), described


def price_at(table, name, moment):
    places, _ = table.find(np.array([key_of(name)], np.uint64), np.array([START + moment], float))
    return json_values(table.rows(places)[0])[-1]


STEP = st.tuples(
    st.sampled_from(["put", "put", "delete", "fold"]), st.sampled_from("abc"), st.integers(0, 4)
)


@settings(max_examples=25)
@given(st.lists(STEP, max_size=12))
def test_a_table_follows_its_changes_as_of_any_time(tmp_path_factory, steps):
    store, memory, _ = store_with(
        tmp_path_factory.mktemp("table"),
        f"id,updated_at,price\na,{START + 1},x\na,{START + 3},y\nb,{START + 2},z\n",
    )
    expected = {"a": {1: "x", 3: "y"}, "b": {2: "z"}, "c": {}}
    for number, (action, name, moment) in enumerate(steps):
        if action == "put":
            update_rows(
                store, memory, "id", [{"id": name, "updated_at": START + moment, "price": number}]
            )
            expected[name][moment] = str(number)
        elif action == "fold":
            memory.stored_table("id").rewrite(None)
        elif expected[name]:
            delete_row(memory, "id", name)
            expected[name] = {}
    memory.refresh()
    for table in (memory.table("id"), read_memory(store).table("id")):
        assert table.size == sum(map(len, expected.values()))
        for name, rows in expected.items():
            for moment in range(5):
                earlier = [at for at in rows if at <= moment]
                assert price_at(table, name, moment) == (rows[max(earlier)] if earlier else None)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("id,name,price\n7,café,1.5\n8,b,\n", "utf-8"),
        (
            "Items, today\n\nID;name;price\r\n7.0;cafe\u0301;1,5\r\n;;\r\n8;b;\r\n8;b;\r\n",
            "utf-8-sig",
        ),
        ("id\tname\tprice\n7\tcafé\t1.5\n8\tb\t\nNULL\tc\t2\n", "windows-1252"),
        ('{"id": 7, "name": "café", "price": 1.5}\n{"id": 8, "name": "b"}\n', "utf-8"),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, encoding):
    _, memory, described = store_with(tmp_path, text, encoding=encoding)
    assert described["rows"] == 2
    assert list(read_row(memory.table("id"), "7").values())[1:] == ["café", "1.5"]
    assert read_row(memory.table("id"), "8")["price"] is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,price\n1,2\n1,3\n", "different rows for the 'id' '1'"),
        ("code,price\n1,2\n", "no column 'id'"),
        ("id,price\n4.10001E+12,2\n", "a spreadsheet has rounded"),
        ("id,price\n,2\n", "No row of .* has a 'id'"),
    ],
)
def test_a_bad_table_is_refused_by_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        store_with(tmp_path, text)
    assert not read_memory(Store(tmp_path / "store")).tables


def test_a_date_of_publication_is_an_attribute_and_not_the_rows_time(tmp_path):
    text = "id,published,clicks,impressions\n1,2024-01-05,3,0\nTotal,2024-01-06,0,0\n"
    _, _, described = store_with(tmp_path, text)
    assert (described["time"], described["rows"]) == (None, 2)


def test_an_update_keeps_the_columns_that_it_leaves_out(tmp_path):
    store, memory, _ = store_with(tmp_path, "id,name,price\n1,a,2\n")
    records = [{"ID": 1, "price": 3}, {"id": 2, "name": ["x", "y"]}, {"id": "2", "price": None}]
    update_rows(store, memory, "id", records)
    for record, message in (
        ({"id": 1, "prize": 4}, "nearest is 'price'"),
        ({"price": 4}, "has no 'id'"),
    ):
        with pytest.raises(UserError, match=message):
            update_rows(store, memory, "id", [{"id": 3}, record])
    memory.refresh()
    table = memory.table("id")
    assert read_row(table, "1") == {"id": "1", "name": "a", "price": "3"}
    assert read_row(table, "2") == {"id": "2", "name": ["x", "y"], "price": None}
    with pytest.raises(NotFound):
        read_row(table, "3")


def test_a_change_without_a_time_leaves_the_past_as_it_was(tmp_path):
    store, memory, _ = store_with(tmp_path, f"id,updated_at,price\na,{START},1\n")
    update_rows(store, memory, "id", [{"id": "a", "price": 2}, {"id": "b", "price": 3}])
    memory.refresh()
    prices = [price_at(memory.table("id"), name, moment) for name in "ab" for moment in (5, 10**9)]
    assert prices == ["1", "2", "3", "3"]
