import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side.

import csv
import io
import json
import shutil

import numpy as np
import pytest
import tomli_w
from click.testing import CliRunner
from hypothesis import settings

from ctrserve.cli import commands
from harness.processes import Server
from model_store.registry.store import Store
from training.synthetic import shop

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

QUICK = {"adapt": False, "epochs": 3, "batch_size": 256}


def ctrserve(*arguments):
    """Run a command in this process. A `UserError` comes through as it is."""
    result = CliRunner().invoke(commands, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def train(log, store, *arguments, fit=None, **config):
    """A quick `ctrserve train`; keywords go into its config."""
    path = store.parent / "config.toml"
    path.write_text(tomli_w.dumps({"fit": QUICK | (fit or {}), **config}))
    return json.loads(
        ctrserve("train", log, "--store", store, "--config", path, "--json", *arguments).stdout
    )


def score(log, store, *arguments):
    rows = csv.DictReader(io.StringIO(ctrserve("score", log, "--store", store, *arguments).stdout))
    return np.array([float(row["probability"]) for row in rows])


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def records_of(table):
    return table.drop_columns("click").to_pylist()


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
