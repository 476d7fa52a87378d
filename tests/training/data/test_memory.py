"""Training with tables and counters, and scoring files with them."""

import json

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.common.days import synthetic_day
from model_store.common.errors import Conflict, UserError
from model_store.recipe import Recipe
from model_store.registry.store import Store
from model_store.registry.tables import read_memory, remove_table, update_rows
from tests.helpers import (
    COUNTERS,
    SHOP,
    ctrserve,
    evaluate,
    run_here,
    score,
    train,
    train_living,
    write_json_lines,
    write_parquet,
)
from training.common.metrics import auc
from training.common.outcomes import Outcomes
from training.data.intake import Inputs, read_intake
from training.data.memory.table_files import TableFile
from training.data.vocabulary import read_vocabulary
from training.synthetic import shop

LAST_DAY = SHOP.log(1500, 5, 6)


def intake_of(folder, log, *tables, **settings):
    files = [TableFile.parse(str(table)) for table in tables]
    return read_intake(Inputs([log], Recipe().updated(settings), tables=files), folder, print)


def column(intake, name):
    return intake.log.take(np.ones(intake.log.rows, bool), [name])[name].to_pylist()


def test_changing_later_labels_changes_no_earlier_score(living_store, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in living_store.root.rglob("*")}

    stored = files()
    shuffled = np.random.default_rng(0).permutation(len(LAST_DAY))
    plain = score(write_parquet(tmp_path / "plain", LAST_DAY), living_store.root)
    in_disorder = write_parquet(tmp_path / "shuffled", LAST_DAY.take(shuffled))
    np.testing.assert_allclose(score(in_disorder, living_store.root), plain[shuffled], atol=1e-6)
    seconds = LAST_DAY["timestamp"].cast(pa.timestamp("s", "UTC")).cast(pa.int64()).to_numpy()
    for cut in (0, 700):
        labels = LAST_DAY["click"].to_numpy().copy()
        labels[cut:] ^= 1
        changed = score(
            write_parquet(tmp_path / "changed", LAST_DAY.set_column(0, "click", [labels])),
            living_store.root,
        )
        is_before = seconds < seconds[cut] + 300
        assert (changed[is_before] == plain[is_before]).all()
        assert (changed[~is_before] != plain[~is_before]).mean() > 0.9
    assert files() == stored


def test_no_training_row_sees_its_own_label_or_a_later_one(tmp_path):
    def values(table):
        intake = intake_of(
            tmp_path,
            write_parquet(tmp_path / "log.parquet", table),
            live=COUNTERS[:4] + COUNTERS[5:],
        )
        return np.array([column(intake, field.name) for field in intake.schema.counted_fields]).T

    labels = LAST_DAY["click"].to_numpy().copy()
    labels[700:] ^= 1
    plain, changed = values(LAST_DAY), values(LAST_DAY.set_column(0, "click", [labels]))
    assert (plain[:705] == changed[:705]).all()
    assert (plain[800:] != changed[800:]).any(axis=1).all()


def test_counters_are_chosen_and_help_and_the_model_does_without_them(tmp_path):
    rows, store = SHOP.log(12_000, 5, 6), tmp_path / "store"
    test = write_parquet(tmp_path / "test", rows)
    taught = {"fit": {"adapt": True, "epochs": 6}, "network": {"hidden": [32]}}
    live = train_living(
        tmp_path, "--live", "--test", test, "--model", "dcn", rows=15_000, **taught
    )["metrics"]["test"]
    assert ("item_id",) in {
        field.counted.counter.by for field in Store(store).bundle().schema.counted_fields
    }
    assert evaluate(test, store)["auc"] == pytest.approx(live["auc"], abs=1e-6)

    (tmp_path / "plain.toml").write_text("model = 'fm'\ntables = ['user_id', 'item_id']\n")
    options = "--config", tmp_path / "plain.toml", "--store", store, "--json", "--test", test
    frozen = ctrserve("train", tmp_path / "clicks.csv", *options)
    assert "--live" in frozen.stderr
    frozen = json.loads(frozen.stdout)["metrics"]["test"]
    assert live["auc"] > frozen["auc"] + 0.02

    stopped = score(write_parquet(tmp_path / "unlabelled", rows.drop_columns("click")), store)
    labels = rows["click"].to_numpy().astype(float)
    assert auc(stopped, Outcomes(labels, np.ones(len(labels)))) > frozen["auc"] - 0.01
    # That day's click rate is a tenth lower than the log's, which only counters can know.
    assert stopped.mean() / labels.mean() == pytest.approx(
        frozen["predicted_over_observed"], rel=0.1
    )


def test_a_log_in_which_nothing_changes_gets_no_hint(tmp_path):
    log = write_parquet(tmp_path / "log", synthetic_day(shop(), 12_000, 0))
    (tmp_path / "quick.toml").write_text("model = 'fm'\n[fit]\nadapt = false\n")
    assert (
        "--live"
        not in ctrserve(
            "train", log, "--store", tmp_path / "s", "--config", tmp_path / "quick.toml"
        ).stderr
    )


def test_a_table_with_times_is_joined_as_of_each_row(tmp_path):
    days = [f"2024-03-{day:02}T12:00:00Z" for day in range(1, 7)]
    log = write_json_lines(
        tmp_path / "log.jsonl",
        [{"click": n % 2, "time": day, "item": 1 + n // 5} for n, day in enumerate(days)],
    )
    (tmp_path / "items.csv").write_text(
        "item,valid from,price\n1,2024-03-04,2.5\n1,2024-03-02,1.5\n2,2024-03-09,9.5\n"
    )
    intake = intake_of(tmp_path, log, tmp_path / "items.csv")
    assert column(intake, "price") == ["", "1.5", "1.5", "2.5", "2.5", ""]
    assert [field.name for field in intake.schema.fields if field.table] == ["price"]


def test_columns_of_one_name_stay_apart_unless_they_agree(tmp_path):
    records = [
        {"click": n % 2, "user": n % 7, "item": n % 5, "country": f"c{n % 3}", "brand": f"b{n % 5}"}
        for n in range(200)
    ]
    log = write_json_lines(tmp_path / "log.jsonl", records)
    (tmp_path / "users.csv").write_text(
        "user,country,age,click\n" + "".join(f"{n},home{n % 2},{n}.5,{n % 3}\n" for n in range(7))
    )
    (tmp_path / "items.csv").write_text(
        "item,brand,age\n" + "".join(f"{n},b{n},{n}.25\n" for n in range(5))
    )
    with pytest.raises(UserError, match="Name its key"):
        intake_of(tmp_path, log, tmp_path / "items.csv")
    intake = intake_of(
        tmp_path,
        log,
        f"{tmp_path}/users.csv:user",
        f"{tmp_path}/items.csv:item",
        columns={"user": "ignore"},
    )
    assert {field.name: field.table for field in intake.schema.fields} == {
        **dict.fromkeys(["user", "item", "country"]),
        **dict.fromkeys(["user.country", "user.age", "user.click"], "user"),
        **dict.fromkeys(["brand", "item.age"], "item"),
    }
    assert intake.schema.field("user").is_only_a_key


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"live": True, "time": False}, "needs an event time"),
        ({"live": ["rate_3h(item_id)"]}, "not of the form"),
        ({"live": ["rate_2h(item)"]}, "'item', which is no category"),
        ({"live": True, "live_delay": 80_000}, "lower `live_delay`"),
    ],
)
def test_counters_that_cannot_be_are_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        intake_of(tmp_path, write_parquet(tmp_path / "log.parquet", LAST_DAY), **settings)


def test_a_retrain_goes_on_from_the_lineages_counters_on_the_current_tables(living_store, tmp_path):
    day = write_parquet(tmp_path / "day", LAST_DAY)
    kept = ctrserve("score", day, "--store", living_store.root, "--keep", COUNTERS[0]).stdout
    job = run_here(living_store, day)
    assert job.version == "v2", job.reason
    bundle = living_store.bundle("v2")
    assert bundle.manifest.lineage.parent == "v1"
    sample = pa.ipc.open_file(living_store.paths.history(bundle.id) / "sample.arrow").read_all()
    scored = [line.split(",")[0].strip('"') for line in kept.splitlines()[1:]]
    assert sample[COUNTERS[0]].to_pylist()[: len(scored)] == scored
    next_hour = write_parquet(tmp_path / "next", SHOP.log(10, 6, 6.01).drop_columns("click"))
    assert "no counters" not in ctrserve("score", next_hour, "--store", living_store.root).stderr


def test_promotion_brings_the_tables_and_the_counters(living_store, tmp_path):
    day = write_parquet(tmp_path / "day", LAST_DAY)
    ctrserve("promote", "v1", "--from", living_store.root, "--store", tmp_path / "other")
    np.testing.assert_allclose(
        score(day, tmp_path / "other"), score(day, living_store.root), atol=1e-6
    )


def test_neither_a_table_nor_a_swap_breaks_a_serving_version(living_store, tmp_path):
    root = living_store.root
    fewer = write_parquet(tmp_path / "fewer", SHOP.item_table().drop_columns("price"))
    with pytest.raises(Conflict, match=r"would break v1.* no column 'price'"):
        ctrserve("tables", "put", fewer, "--store", root)
    train(write_parquet(tmp_path / "day", LAST_DAY), root, "--model", "lr")
    ctrserve("activate", "v2", "--force", "--store", root)
    ctrserve("tables", "put", fewer, "--store", root)
    with pytest.raises(Conflict, match=r"v1 cannot serve.* no column 'price'"):
        ctrserve("rollback", "--store", root)
    listed = json.loads(ctrserve("tables", "--store", root, "--json").stdout)["tables"]
    assert [(each["key"], each["rows"]) for each in listed] == [
        ("item_id", SHOP.items),
        ("user_id", 120),
    ]


def test_forgetting_reaches_a_renamed_column_and_what_only_that_row_had(tmp_path):
    rows = [{"click": n % 7 // 5, "user_id": n % 20, "country": f"c{n % 3}"} for n in range(900)]
    users = [
        {"user_id": n, "country": f"home{n % 4}", "email": f"{n}@example.org"} for n in range(20)
    ]
    log, table = (
        write_json_lines(tmp_path / name, each) for name, each in (("log", rows), ("users", users))
    )
    store = Store(tmp_path / "store")
    train(log, store.root, "--table", f"{table}:user_id", "--ignore", "user_id", "--model", "lr")

    def forget(value):
        return json.loads(ctrserve("forget", value, "--store", store.root, "--json").stdout)

    assert forget("user_id.country=home1")["tables"] == ["user_id"]
    assert forget("user_id=7")["versions"] == ["v1"]
    with pytest.raises(UserError, match="nearest field is 'user_id'"):
        forget("userid=8")
    with pytest.raises(UserError, match="is what v1 predicts"):
        forget("Click=1")
    recorded = {each.field for each in read_memory(store).forgotten.values}
    assert not recorded & {"userid", "click"}
    later = write_json_lines(
        tmp_path / "later", [row | {"click": n % 5 // 4} for n, row in enumerate(rows[:500])]
    )
    bundle = store.bundle(run_here(store, later, accept=True).version)
    values = set(read_vocabulary(bundle.path / "vocabulary.arrow")["value"].to_pylist())
    assert bundle.manifest.lineage.parent == "v1"
    assert values & {"home1", "home3", "7@example.org", "8@example.org"} == {
        "home3",
        "8@example.org",
    }


def test_a_rollback_is_refused_onto_a_value_that_it_cannot_read(living_store, tmp_path):
    root = living_store.root
    with pytest.raises(Conflict, match="v1 is serving"):
        remove_table(living_store, "item_id", "a test")
    train(write_parquet(tmp_path / "day", LAST_DAY), root, "--model", "lr")
    ctrserve("activate", "v2", "--force", "--store", root)
    memory = read_memory(living_store)
    update_rows(living_store, memory, "item_id", [{"item_id": "i1", "price": "dear"}])
    with pytest.raises(Conflict, match=r"row 'i1' of the table 'item_id'.* 'dear' is not a number"):
        ctrserve("rollback", "--store", root)
    remove_table(living_store, "item_id", "a test")
    memory.refresh()
    assert [table.manifest.key for table in memory.tables] == ["user_id"]
