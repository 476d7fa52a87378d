"""Quantities: a blend of the rows of the two quantile knots around the value."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    IdMatrix,
    IntMatrix,
    Ints,
    KeyMatrix,
    WritableIds,
    WritableWeights,
    helper,
    kernel,
)
from model_store.common.names import name_words
from model_store.features.cells.values import AS_NUMBER, KNOWN, MISSING, NOT_A_NUMBER, Cells
from model_store.features.types.base import Column, EncodingStep, Field, Guess, Place
from model_store.features.types.category import guess_category
from model_store.features.types.integers import judge_by_name, judge_by_values

if TYPE_CHECKING:
    from model_store.features.types.sample import Sample

# Thousands separators, decimal commas, currencies, percentages and accountants' negatives.
_DRESSED_NUMBER = (
    r"^[(+\x{2212}-]?\p{Sc}?\s?[+-]?(\d{1,3}([,.'\x{2019} \x{a0}\x{202f}]\d{3})+|\d+)([.,]\d+)?"
    r"[\s\x{a0}]?[%\p{Sc})-]?$"
)


_VERSION_WORDS = {"version", "ver", "osv", "sdk", "build"}


def quantile_knots(values: np.ndarray, count: int) -> list[float]:
    """Quantiles. A very common value counts as one bin, leaving knots for the rest."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if len(distinct) <= 1:
        return [float(value) for value in distinct] or [0.0]
    cap = int(counts.max())
    while (lower := max(int(np.minimum(counts, cap).sum()) // count, 1)) < cap:
        cap = lower
    mass = np.cumsum(np.minimum(counts, cap))
    places = np.searchsorted(mass, np.linspace(0, mass[-1], count))
    return [float(value) for value in distinct[np.unique(places)]]


@helper
def _blend(knots: DoubleMatrix, first: int, last: int, value: float) -> tuple[int, float]:
    """The knot at or below a value, and the next one's share.

    `knots` holds the values, then their asinh: on that scale a long tail swamps no outer bin.
    """
    below = first
    for above in range(first + 1, last + 1):
        below += knots[0, above] <= value
    if below == last or value <= knots[0, below]:
        return below, 0.0
    span = knots[1, below + 1] - knots[1, below]
    return below, (np.arcsinh(value) - knots[1, below]) / span if span > 0 else 0.0


@kernel
def _encode(
    numbers: DoubleMatrix,
    status: ByteMatrix,
    places: IntMatrix,
    knots: DoubleMatrix,
    first_knots: Ints,
    ids: WritableIds,
    slot_weights: WritableWeights,
) -> None:
    for field, (column, slot, missing_row, _) in enumerate(places):
        first, last = first_knots[field], first_knots[field + 1] - 1
        knot_to_row = missing_row + 1 - first
        for record in range(len(numbers)):
            if status[record, column] == KNOWN:
                below, share = _blend(knots, first, last, numbers[record, column])
                ids[record, slot] = knot_to_row + below
                ids[record, slot + 1] = knot_to_row + min(below + 1, last)
                slot_weights[record, slot] = 1 - share
                slot_weights[record, slot + 1] = share


class KnottedField(Field):
    """The types that blend knots. Their own rows are the missing row, then one for each knot."""

    knots: list[float] = []

    rule = AS_NUMBER

    @property
    def needs_fitting(self) -> bool:
        return not self.knots

    def fit(self, cells: Cells, knots: int, is_event_time: bool) -> None:
        self.knots = quantile_knots(self.read(cells).numbers, knots)

    def inherit(self, parent: Self) -> None:
        self.knots = parent.knots

    def rows_from(self, parent: Self) -> tuple[Ints, Doubles]:
        """A new knot starts as what the parent made of that value."""
        places = np.interp(
            np.arcsinh(self.knots), np.arcsinh(parent.knots), range(len(parent.knots))
        )
        after_knots = range(1 + len(parent.knots), parent.own_rows)
        shares, rows = np.modf(np.array([0, *(1 + places), *after_knots]))
        return rows.astype(np.int64), shares

    @property
    def slots(self) -> int:
        return 2

    @property
    def own_rows(self) -> int:
        return 1 + len(self.knots)

    @property
    def ordered_rows(self) -> int:
        return len(self.knots)

    @classmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        plan = np.array(places)
        values = np.concatenate([field.knots for field in fields])
        knots = np.stack([values, np.arcsinh(values)])
        first_knots = np.cumsum([0, *(len(field.knots) for field in fields)])
        return lambda batch: _encode(
            batch.numbers, batch.status, plan, knots, first_knots, batch.ids, batch.slot_weights
        )

    def magnitudes(self, ids: IdMatrix, slot_weights: FloatMatrix) -> list[np.ndarray]:
        """The lower knot's row, plus the upper one's share."""
        return [ids[:, 0] + 1.0 - slot_weights[:, 0]]

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        return float(np.interp(random.random(), np.linspace(0, 1, len(self.knots)), self.knots))


class NumberField(KnottedField):
    is_exact = False
    takes_any_spelling = True
    tensor_datatype = "FP64"

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        """A number column that holds stray words stays one, so that encoding reports them."""
        _, numbers, status = sample.read(AS_NUMBER)
        known, strays = status == KNOWN, status == NOT_A_NUMBER
        if strays.any() and sample.share(known | sample.matching(_DRESSED_NUMBER)) > 0.99:
            are_prices = sample.matching(r",\d\d$").any() and sample.share(known) < 0.5
            is_list = sample.list_syntax and not are_prices
            return None if is_list else Guess(Column(type="number"), "numbers")
        if (status > MISSING).any() and sample.list_syntax:
            return None
        words = strays.sum()
        few_words = words <= 3 and sample.share(strays) < 0.5 and known.sum() > 3 * words
        rare_words = max(sample.share(strays), strays.mean()) < 0.02
        if not known.any() or not (few_words or rare_words):
            return None
        if sample.matching(r"^0\d")[known].any():
            return guess_category(sample, "codes with leading zeros")
        if _VERSION_WORDS.intersection(name_words(sample.name)[-1:]):
            return guess_category(sample, "named like a version")
        if name_words(sample.name)[-1:] == ["id"]:
            return guess_category(sample, "named like an id")
        values = numbers[known & np.isfinite(numbers)]
        if (values != np.round(values)).any():
            return Guess(Column(type="number"), "fractions")
        return _guess_integers(sample, numbers[sample.which])

    def explain(self, number: float, rows: np.ndarray, slot_weights: np.ndarray) -> dict[str, Any]:
        edges = [None, *self.knots, None]
        place = int(np.searchsorted(self.knots, number, side="right"))
        return {"bin": edges[place : place + 2]}

    def make_example(self, category: str) -> Any:
        return float(f"{np.median(self.knots):.3g}")


def _guess_integers(sample: "Sample", by_row: Doubles) -> Guess:
    present = np.isfinite(by_row)
    values = by_row[present]
    if len(values) > 20 and sample.distinct == len(values) and np.ptp(values) < 2 * len(values):
        return guess_category(sample, "serial numbers")
    verdict = judge_by_name(sample.name, values)
    quantity, reason = verdict or judge_by_values(values, sample.labels[present])
    guess = Guess(Column(type="number"), reason) if quantity else guess_category(sample, reason)
    return guess._replace(is_sure=verdict is not None)
