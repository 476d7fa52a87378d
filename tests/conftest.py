import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.


import shutil

import pytest
from hypothesis import settings

from harness import traffic
from harness.server import Server
from model_store.registry.store import Store
from tests.helpers import (
    COUNTERS,
    LARGE_STEPS,
    records_of,
    score,
    train,
    train_living,
    write_json_lines,
    write_parquet,
)
from training.synthetic import shop
from training.synthetic.market import market

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    return shop().write_csv(tmp_path_factory.mktemp("logs") / "log.csv", 12_000)


@pytest.fixture(scope="session")
def records():
    return records_of(shop().sample(300, seed=99)[0])


@pytest.fixture(scope="session")
def original_store(tmp_path_factory, log):
    """v1, which is active, and v2. Tests must not change it."""
    store = tmp_path_factory.mktemp("original") / "store"
    train(log, store)
    train(log, store, "--model", "deepfm", network={"hidden": [32]})
    return store


@pytest.fixture(scope="session")
def expected(tmp_path_factory, original_store, records):
    """Each version's offline scores of `records`."""
    path = write_json_lines(tmp_path_factory.mktemp("records") / "records.jsonl", records)
    return {version: score(path, original_store, "--version", version) for version in ("v1", "v2")}


@pytest.fixture
def store(tmp_path, original_store):
    return Store(shutil.copytree(original_store, tmp_path / "store"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, original_store):
    """Shared by a module's tests, which leave v1 active."""
    with Server(
        shutil.copytree(original_store, tmp_path_factory.mktemp("served") / "store")
    ) as running:
        yield running


@pytest.fixture(scope="session")
def next_day(tmp_path_factory):
    return shop(shift=0.5).write_csv(tmp_path_factory.mktemp("data") / "next.csv", 30_000, seed=1)


@pytest.fixture
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session")
def original_rich_store(tmp_path_factory):
    """v1 and v2, with a field of every type."""
    folder = tmp_path_factory.mktemp("rich")
    log = write_json_lines(folder / "log.jsonl", traffic.labelled_records(4000))
    for seed in range(2):
        train(log, folder / "store", **traffic.SETTINGS, seed=seed)
    return folder / "store"


@pytest.fixture
def rich_store(tmp_path, original_rich_store):
    return Store(shutil.copytree(original_rich_store, tmp_path / "store"))


@pytest.fixture(scope="session")
def original_living_store(tmp_path_factory):
    """v1, with tables and counters."""
    folder = tmp_path_factory.mktemp("living")
    train_living(folder, live=COUNTERS)
    return folder / "store"


@pytest.fixture
def living_store(tmp_path, original_living_store):
    return Store(shutil.copytree(original_living_store, tmp_path / "store"))


@pytest.fixture(scope="session")
def original_market_store(tmp_path_factory):
    """v1, which also predicts sales and saves."""
    folder = tmp_path_factory.mktemp("market")
    log = write_parquet(folder / "log.parquet", market(30_000)[0])
    train(
        log,
        folder / "store",
        "--model",
        "fm",
        "--also",
        "sale",
        "--also",
        "save",
        fit=LARGE_STEPS,
    )
    return folder / "store"


@pytest.fixture
def market_store(tmp_path, original_market_store):
    return Store(shutil.copytree(original_market_store, tmp_path / "store"))
