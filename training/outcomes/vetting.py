"""Which of a log's labels of a further outcome are news, and which of those can be trusted.

A broken feed of conversions costs only their rows, and the clicks go on. Labels come late and logs
repeat earlier days, so each earlier log's rows are judged apart.
"""

from typing import NamedTuple

import numpy as np

from model_store.bundle.lineage import Lineage
from model_store.common.compiled import Ints
from model_store.common.errors import quoted
from model_store.common.text import format_time
from model_store.features.outcomes import Outcome
from model_store.scoring.scorer import Scorer
from training.common.keys import are_among
from training.data.division import VettedLabels
from training.data.intake import Intake
from training.history.history import History
from training.outcomes.judging import scored

# A rate is doubted if it is off by this factor, and by this many standard errors beyond it.
_USUAL_FACTOR = 1.3
_ERRORS = 3


class _Count(NamedTuple):
    expected: float
    observed: float
    squares: float

    @property
    def is_doubted(self) -> bool:
        error = self.squares**0.5 + 1
        low = self.expected / _USUAL_FACTOR - _ERRORS * max(error, self.expected**0.5)
        return not low <= self.observed <= self.expected * _USUAL_FACTOR + _ERRORS * error

    @property
    def lean(self) -> int:
        """Whether it is nearer to a rise (1), to a fall (-1) or to what was expected."""
        halfway = _USUAL_FACTOR**0.5
        has_risen = self.observed > self.expected * halfway
        return int(has_risen) - int(self.observed < self.expected / halfway)


class Vetting:
    def __init__(
        self,
        intake: Intake,
        new: np.ndarray,
        known: np.ndarray,
        lineage: Lineage,
        history: History | None,
    ) -> None:
        self._intake, self._new, self._known = intake, new, known
        self._lineage, self._history = lineage, history
        self._logs = self._log_numbers()
        self.notes: list[str] = []

    def _log_numbers(self) -> Ints:
        """Which of the lineage's logs first brought each row; 0 where that is not known."""
        intake, lineage, history = self._intake, self._lineage, self._history
        numbers = np.zeros(len(self._known), np.int64)
        if intake.times is not None:
            ends = np.maximum.accumulate([each.last_time or -np.inf for each in lineage.sources])
            later = (len(ends) - np.searchsorted(ends, intake.times)).clip(1)
            numbers = lineage.logs + 1 - later
        elif history:
            ids = history.facts.ids, intake.hashed.ids
            _, sampled, logged = np.intersect1d(*ids, return_indices=True)
            numbers[logged] = history.facts.log_numbers[sampled]
        return np.where(self._known, numbers, lineage.logs + 1)

    def _sampled(self, name: str, *, with_label: bool) -> np.ndarray:
        if not (history := self._history) or name not in history.also:
            return np.zeros_like(self._known)
        ids = history.facts.ids[np.isnan(history.also[name]) != with_label]
        return np.asarray(self._known & are_among(self._intake.hashed.ids, ids))

    def _counts(
        self, scorer: Scorer, outcome: Outcome, rows: np.ndarray, negative_rate: float
    ) -> np.ndarray:
        """A `_Count` for each log's number."""
        (scores,), found, chosen = scored([scorer], outcome, self._intake, rows, negative_rate)
        labels, weights = found.labels, found.weights
        parts = scores * weights, labels * weights, (weights * (labels - scores)) ** 2
        size = self._lineage.logs + 2
        return np.column_stack([np.bincount(self._logs[chosen], part, size) for part in parts])

    def _describe(self, name: str, rows: np.ndarray, count: _Count, version: str) -> str:
        span = self._intake.time_range(rows)
        when = "From {} to {}".format(*map(format_time, span)) if span else "In the new rows"
        return (
            f"{when}, {quoted(name)} came {count.observed:,.0f} times, where {version} expects "
            f"{count.expected:,.0f}."
        )

    def vet(
        self, outcome: Outcome, scorer: Scorer | None, negative_rate: float, accept: bool
    ) -> VettedLabels:
        """Blanks the labels that must not be learned. `scorer` is None if it cannot judge them."""
        name, intake, logs = outcome.name, self._intake, self._logs
        labels = intake.outcomes.also[name]
        labels[logs < self._lineage.outcomes_changed_in.get(name, 0)] = np.nan
        awaited = self._sampled(name, with_label=False)
        rows = self._new | awaited
        if intake.times is not None:
            since = self._lineage.outcomes_seen_until.get(name, -np.inf)
            rows |= self._known & (intake.times > since)
        rows &= ~np.isnan(labels)
        if scorer and rows.any():
            counts = self._counts(scorer, outcome, rows, negative_rate)
            doubted = np.array([_Count(*count).is_doubted for count in counts])
            if _Count(*counts[~doubted].sum(0)).is_doubted:
                doubted = counts.any(1)
            if accept and (first := _first_changed(counts, doubted)) is not None:
                rows &= logs >= first
                labels[~rows] = np.nan
                found = self._describe(name, rows, _Count(*counts[first:].sum(0)), scorer.version)
                self.notes.append(f"{found} That is accepted, and its earlier labels are dropped.")
                return VettedLabels(rows, are_news=True, changed_in=first)
            if doubted.any():
                count = _Count(*counts[doubted].sum(0))
                self.notes.append(
                    f"{self._describe(name, rows & doubted[logs], count, scorer.version)} Those "
                    "labels are left out. Send them mended or, if that is real, with `accept`."
                )
                labels[doubted[logs] & ~self._sampled(name, with_label=True)] = np.nan
                rows &= ~doubted[logs]
        return VettedLabels(rows, are_news=bool((rows & awaited).any()))


def _first_changed(counts: np.ndarray, doubted: np.ndarray) -> int | None:
    """The first log of a change that lasts to the end. Broken days that have passed are none."""
    for first in np.flatnonzero(doubted):
        lean = _Count(*counts[first]).lean
        later = (_Count(*count) for count in counts[first:][doubted[first:]])
        rest = _Count(*counts[first:][~doubted[first:]].sum(0))
        goes_on = rest.lean == lean or rest.expected < _ERRORS**2
        if goes_on and all(each.lean == lean or not each.is_doubted for each in later):
            return int(first)
    return None
