import json

from model_store.recipe import recipe_of
from model_store.registry.store import Store
from tests.helpers import ctrserve, train


def test_compare_marks_trade_offs_and_auto_publishes_a_pick(log, tmp_path):
    arguments = "--store", tmp_path / "store", "--json"
    trials = json.loads(
        ctrserve("compare", log, "--models", "lr,fm,deepfm+frnet", "--budget", 6, *arguments).stdout
    )["models"]
    assert {trial["model"] for trial in trials} == {"lr", "fm", "deepfm+frnet"}
    assert sum(trial["pick"] for trial in trials) == 1
    assert trials[0]["best_trade_off"]
    assert all(
        trial["auc_interval"][0] < trial["auc"] < trial["auc_interval"][1] for trial in trials
    )
    picked = train(log, tmp_path / "store", "--model", "auto", "--budget", 2)["model"]
    assert recipe_of(Store(tmp_path / "store").bundle()).model == picked.split("+")[0] != "auto"
