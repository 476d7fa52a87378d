import shutil

import pytest

from benchmarks.common import days
from model_store.registry.store import Store
from tests.helpers import LARGE_STEPS, run_here, write_parquet
from training.synthetic import shop


class Days:
    """A store that has learned a first day, and the days that follow it."""

    series = days.Series(None, "click", "item_id", {"model": "fm"})

    def __init__(self, folder, store):
        self.folder, self.store = folder, store

    @staticmethod
    def table(day, rows=8000, world=None):
        return days.synthetic_day(world or shop(), rows, day)

    def send(self, table, name="log.parquet", **settings):
        table = self.table(table) if isinstance(table, int) else table
        return run_here(self.store, write_parquet(self.folder / name, table), **settings)

    def rows_learned(self, version=None):
        return self.store.bundle(version).manifest.lineage.rows


@pytest.fixture(scope="session")
def first_day(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    first = Days(folder, Store(folder / "store"))
    assert first.send(0, "monday.parquet", model="fm", fit=LARGE_STEPS).activated
    return first.store.root


@pytest.fixture
def daily(tmp_path, first_day):
    return Days(tmp_path, Store(shutil.copytree(first_day, tmp_path / "store")))
