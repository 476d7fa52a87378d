"""Feedback on further outcomes. It may come days after the click, so it is joined when read."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from model_store.common.compiled import Doubles
from model_store.common.names import fold_name
from model_store.features.outcomes import Outcome
from model_store.feedback.events import OutcomeEvent
from model_store.feedback.request_ids import request_time
from model_store.feedback.settings import read_window
from model_store.registry.paths import StorePaths

# An event that was accepted in the window's last moment is still on its way to the disk.
_GRACE_SECONDS = 1.0
_EVENT = msgspec.json.Decoder(OutcomeEvent)


def _events_in(folder: Path) -> Iterator[OutcomeEvent]:
    for path in folder.glob("*.jsonl"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(ValueError):  # Cut short by a crash, so never acknowledged
                    yield _EVENT.decode(line)


def _happened_in(folder: Path) -> dict[str, set[tuple[str, int]]]:
    """By folded name, each request id and position."""
    found: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for event in _events_in(folder):
        found[event.outcome].update((event.request_id, at) for at in event.positions)
    return found


class LateLabels:
    COLUMNS = ("request_id", "position", "time")

    def __init__(self, paths: StorePaths, outcomes: Sequence[Outcome], now: float) -> None:
        self._paths = paths
        self._happened = lru_cache(maxsize=2)(_happened_in)
        attribution = read_window(paths)
        # The requests whose labels are known lie between these times.
        self.spans = {
            each.name: (
                self._first_reported(each),
                now - (each.window or attribution) - _GRACE_SECONDS,
            )
            for each in outcomes
        }

    def _first_reported(self, outcome: Outcome) -> float:
        """Earlier requests are no negatives: nobody was reporting it yet."""
        name = fold_name(outcome.name)
        for folder in self._paths.outcomes_folders():
            events = (event for event in _events_in(folder) if event.outcome == name)
            if times := [request_time(event.request_id) for event in events]:
                return min(times)
        return math.inf

    def of(self, table: pa.Table, name: str) -> Doubles:
        """For joined rows. NaN while a row's window is open, even if the outcome has come."""
        first, last = self.spans[name]
        ids, positions, times = (table[column].to_pylist() for column in self.COLUMNS)
        folder_of = lru_cache(maxsize=2)(self._paths.outcomes_folder)
        folded = fold_name(name)
        labels = np.full(len(table), np.nan)
        for row, time in enumerate(times):
            if first <= time < last:
                labels[row] = (ids[row], positions[row]) in self._happened(folder_of(time // 1))[
                    folded
                ]
        return labels
