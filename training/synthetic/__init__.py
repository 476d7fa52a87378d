"""Synthetic click logs of any size, with known probabilities and planted interactions."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from model_store.common.compiled import Doubles

LABEL = "click"
_CHUNK_ROWS = 100_000


@dataclass(frozen=True)
class World:
    """logit = base + an effect of each field + a product of traits for each planted interaction

    `shift`, from 0 to 1, turns tastes into unrelated ones and makes other values popular.
    """

    categories: dict[str, int]
    numbers: tuple[str, ...] = ()
    interactions: tuple[tuple[str, ...], ...] = ()
    skew: float = 1.0
    base: float = -1.8
    seed: int = 0
    shift: float = 0.0

    @cached_property
    def _popularity(self) -> dict[str, Doubles]:
        shares = {
            name: np.arange(1, size + 1) ** -float(self.skew)
            for name, size in self.categories.items()
        }
        return {name: share / share.sum() for name, share in shares.items()}

    def _traits(self, name: str, term: int) -> Doubles:
        """By rank, with mean 0 and variance 1, so that an interaction hides no lower-order one."""
        size, popularity = self.categories[name], self._popularity[name]
        random = np.random.default_rng([self.seed, term, list(self.categories).index(name)])
        before, after = random.uniform(-1, 1, (2, size))
        traits = before * np.cos(self.shift * np.pi / 2) + after * np.sin(self.shift * np.pi / 2)
        traits = np.roll(traits, -self._offset(name))
        traits -= traits @ popularity
        return np.asarray(traits / np.sqrt(traits**2 @ popularity + 1e-12))

    def _offset(self, name: str) -> int:
        return int(self.shift * self.categories[name] / 3)

    @cached_property
    def _terms(self) -> list[tuple[float, dict[str, Doubles]]]:
        alone = 0.9 / (len(self.categories) + len(self.numbers)) ** 0.5
        terms: list[tuple[float, tuple[str, ...]]] = [(alone, (name,)) for name in self.categories]
        terms += [(1.1 / len(self.interactions) ** 0.5, names) for names in self.interactions]
        return [
            (size, {name: self._traits(name, at) for name in names})
            for at, (size, names) in enumerate(terms)
        ]

    def sample(self, rows: int, seed: int = 0) -> tuple[pa.Table, Doubles]:
        """A log with the label first, and each row's true probability."""
        random = np.random.default_rng([self.seed, seed, 1 << 20])
        logits = np.full(rows, float(self.base))
        columns, ranks = {}, {}
        for name in self.numbers:
            level = random.normal(size=rows)
            logits += self._terms[0][0] * np.sin(1.5 * level + self.shift * np.pi)
            values = np.round(np.exp(2 + level + self.shift), 2)
            columns[name] = pa.array(values, mask=random.random(rows) < 0.02)
        for place, (name, size) in enumerate(self.categories.items()):
            ranks[name] = np.searchsorted(
                np.cumsum(self._popularity[name])[:-1], random.random(rows)
            )
            shown = (ranks[name] + self._offset(name)) % size
            # Many values look like hashed ids; few look like codes.
            codes = shown if size <= 1000 else (shown * 2654435761 + place) % 10**7 + 10**7
            columns[name] = pc.binary_join_element_wise(
                name[0].lower(), pa.array(codes).cast(pa.string()), ""
            )
        for size_of_effect, traits in self._terms:
            logits += size_of_effect * np.prod(
                [trait[ranks[name]] for name, trait in traits.items()], axis=0
            )
        probabilities = 1 / (1 + np.exp(-logits))
        return pa.table(
            {LABEL: (random.random(rows) < probabilities).astype(np.int8), **columns}
        ), probabilities

    def _chunks(self, rows: int, seed: int) -> Iterator[pa.Table]:
        for first in range(0, rows, _CHUNK_ROWS):
            yield self.sample(min(_CHUNK_ROWS, rows - first), seed * 1_000_003 + first)[0]

    def write_csv(self, path: Path, rows: int, seed: int = 0) -> Path:
        options = pyarrow.csv.WriteOptions(quoting_style="none", quoting_header="none")
        with pyarrow.csv.CSVWriter(path, self.sample(1)[0].schema, write_options=options) as writer:
            for table in self._chunks(rows, seed):
                writer.write(table)
        return path


def shop(shift: float = 0.0) -> World:
    """The demo's world."""
    return World(
        {"user_id": 500, "item_id": 200, "category": 12, "device": 3, "country": 8},
        ("price",),
        (("category", "country"), ("item_id", "device"), ("category", "device", "country")),
        shift=shift,
    )


def criteo_shaped(largest: int = 300_000, skew: float = 1.05) -> World:
    """13 numbers and 26 categories, from 3 values up to `largest`."""
    sizes = [*np.geomspace(3, 20_000, 18).astype(int).tolist(), *[largest] * 8]
    categories = {f"C{at}": size for at, size in enumerate(sizes, 1)}
    return World(
        categories,
        tuple(f"I{at}" for at in range(1, 14)),
        (("C2", "C5"), ("C3", "C7"), ("C1", "C4", "C6")),
        skew,
    )
