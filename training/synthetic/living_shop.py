"""The demo's world: a synthetic shop with tables of users and items, and items that come and go."""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from model_store.common.compiled import Doubles

DAY = 86_400
_CATEGORIES, _COUNTRIES, _DEVICES = 12, 8, 3
_PAGE = 5
_DAYS_ON_SALE = 2


def _names(letter: str, numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(letter, pa.array(numbers).cast(pa.string()), "")


@dataclass(frozen=True)
class LivingShop:
    """Each item has an appeal that only its clicks reveal, and that fades while it is on sale."""

    start: float  # In epoch seconds
    days: float = 14
    users: int = 500
    items_a_day: int = 20
    seed: int = 0

    def _random(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose])

    @property
    def items(self) -> int:
        return int((self.days + _DAYS_ON_SALE) * self.items_a_day) + 1

    @cached_property
    def _countries(self) -> np.ndarray:
        return self._random(0).integers(_COUNTRIES, size=self.users)

    @cached_property
    def _categories(self) -> np.ndarray:
        return self._random(1).integers(_CATEGORIES, size=self.items)

    @cached_property
    def _prices(self) -> np.ndarray:
        return np.round(np.exp(self._random(2).normal(2, 1, self.items)), 2)

    def user_table(self) -> pa.Table:
        return pa.table(
            {"user_id": _names("u", np.arange(self.users)), "country": _names("c", self._countries)}
        )

    def item_table(self) -> pa.Table:
        ids = _names("i", np.arange(self.items))
        return pa.table(
            {"item_id": ids, "category": _names("c", self._categories), "price": self._prices}
        )

    def _logits(
        self, users: np.ndarray, items: np.ndarray, devices: np.ndarray, ages: Doubles
    ) -> Doubles:
        categories = self._categories[items]
        logits: Doubles = (
            -1.9
            + self._random(3).normal(0, 0.4, self.users)[users]
            + self._random(4).normal(0, 0.9, self.items)[items]
            + self._random(5).normal(0, 0.5, (_COUNTRIES, _CATEGORIES))[
                self._countries[users], categories
            ]
            + self._random(6).normal(0, 0.4, _CATEGORIES)[categories]
            - 0.3 * (np.log(self._prices[items]) - 2)
            + 0.2 * (devices - 1)
            - 0.6 * (ages - 0.5)
        )
        return logits

    def log(self, rows: int, first_day: float = 0, last_day: float | None = None) -> pa.Table:
        """Pages of five items, in order of time."""
        random = np.random.default_rng([self.seed, 7, int(first_day * DAY)])
        pages = -(-rows // _PAGE)
        days = np.sort(random.uniform(first_day, last_day or self.days, pages)).repeat(_PAGE)
        users = (self.users * random.random(pages) ** 2).astype(int).repeat(_PAGE)
        devices = random.integers(_DEVICES, size=pages).repeat(_PAGE)
        on_sale = _DAYS_ON_SALE * self.items_a_day
        # From the newest item back, and different ones on a page
        places = (
            random.integers(on_sale // _PAGE, size=(pages, _PAGE))
            + np.arange(_PAGE) * (on_sale // _PAGE)
        ).ravel()
        items = (days * self.items_a_day).astype(int) + on_sale - places
        chances = 1 / (1 + np.exp(-self._logits(users, items, devices, places / on_sale)))
        seconds = (self.start + days * DAY).astype("datetime64[s]")
        columns = {
            "click": (random.random(len(days)) < chances).astype(np.int8),
            "timestamp": np.datetime_as_string(seconds, timezone="UTC"),
            "user_id": _names("u", users),
            "item_id": _names("i", items),
            "device": _names("d", devices),
        }
        return pa.table(columns)[:rows]

    def write(
        self, folder: Path, rows: int, last_day: float | None = None
    ) -> tuple[Path, Path, Path]:
        """Its log, its users and its items."""
        paths = folder / "clicks.csv", folder / "users.csv", folder / "items.csv"
        tables = self.log(rows, 0, last_day), self.user_table(), self.item_table()
        options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        for path, table in zip(paths, tables, strict=True):
            pyarrow.csv.write_csv(table, path, options)
        return paths

    def request(self) -> dict[str, object]:
        """For two items that are on sale as its log ends."""
        records = [{"item_id": f"i{self.items - back}"} for back in (10, 20)]
        return {"context": {"user_id": "u1", "device": "d0"}, "records": records}


def shop_until_now(seed: int = 0) -> LivingShop:
    return LivingShop(int(time.time()) - LivingShop.days * DAY, seed=seed)
