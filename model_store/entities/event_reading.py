"""From rows that are shaped like the training log to events for the counters."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from model_store.common.compiled import DoubleMatrix, Doubles, KeyMatrix, Keys
from model_store.common.errors import UserError, quoted
from model_store.common.names import fold_name
from model_store.entities.counters.events import Events
from model_store.entities.counters.feed import Feed
from model_store.entities.memory import Memory
from model_store.entities.recall import Recall
from model_store.features.cells.from_json import ABSENT
from model_store.features.cells.labels import LABEL_FORMS, read_labels
from model_store.features.cells.values import AS_NUMBER, KNOWN, Cells
from model_store.features.encoder import Encoder
from model_store.features.index import NO_VOCABULARY
from model_store.features.requests.encoding import encode_or_raise, encode_parts
from model_store.features.requests.layouts import Layouts
from model_store.features.requests.parts import Part, RowsPart
from model_store.features.requests.payload import Payload
from model_store.features.schema import Schema
from model_store.features.types.category import CategoryField

MAX_EVENTS = 100_000


def _require(part: Part, is_good: np.ndarray, problem: str) -> None:
    if not is_good.all():
        raise UserError(f"records[{part.first + int(np.argmin(is_good))}]: {problem}.")


class EventReader:
    def __init__(self, feed: Feed, memory: Memory) -> None:
        self.feed = feed
        self._forgotten = memory.forgotten
        rows = feed.rows
        outcomes = [
            CategoryField(type="category", name=n, optional=True)
            for n in (rows.label, rows.impressions)
            if n
        ]
        schema = Schema(label=rows.label, fields=[*rows.fields, *outcomes], clock=rows.clock)
        encoder = Encoder(schema, NO_VOCABULARY)
        self._layouts = Layouts(encoder)
        self._recall = Recall(encoder, memory, [fold_name(field.name) for field in rows.fields])

    def _amounts(self, part: Part, cells: Cells) -> DoubleMatrix:
        rows = self.feed.rows
        label = cells.column(len(rows.fields))
        if not rows.impressions:
            clicks = read_labels(label)
            _require(
                part, ~np.isnan(clicks), f"{quoted(rows.label)} is its label, and {LABEL_FORMS}"
            )
            return np.stack([np.ones(len(clicks)), clicks], axis=1)
        shown, clicks = (
            each.read(AS_NUMBER).numbers[:, 0]
            for each in (cells.column(len(rows.fields) + 1), label)
        )
        problem = f"{quoted(rows.label)} must lie between 0 and its {quoted(rows.impressions)}"
        _require(part, (clicks >= 0) & (clicks <= shown) & (shown < 1e12), problem)
        return np.stack([shown, clicks], axis=1)

    def _read(self, part: Part) -> tuple[KeyMatrix, Doubles, DoubleMatrix]:
        cut = part.cut([part])
        encoded, _, _, sent = encode_or_raise(part, cut)
        assert sent
        clock = quoted(self.feed.rows.clock or "")
        _require(part, ~np.isnan(sent.seconds), f"an event needs its time, as {clock}")
        self._recall.fill(encoded, sent)
        return sent.keys, sent.seconds, self._amounts(part, cut.record_cells)

    def read(self, payload: Payload) -> Events | None:
        """One bad row refuses them all."""
        if not (pieces := list(map(self._read, payload.decode(self._layouts, MAX_EVENTS).parts))):
            return None
        keys, seconds, amounts = map(np.concatenate, zip(*pieces, strict=True))
        return self.feed.events(
            self.feed.ids(keys, seconds), keys, seconds, amounts, self._forgotten
        )

    def read_shown(
        self,
        records: Sequence[Mapping[str, Any]],
        ids: Keys,
        request_times: Doubles,
        amounts: DoubleMatrix,
    ) -> Events:
        """Records that have been scored, by folded name. What cannot be read is missing."""
        layout = self._layouts.covering([field.name for field in self.feed.rows.fields])
        names = list(map(fold_name, layout.keys))
        rows = [tuple([record.get(name, ABSENT) for name in names]) for record in records]
        encoded, _, _, sent = encode_parts([RowsPart(layout, len(rows), 0, 0, (), rows)])
        assert sent
        is_timed = encoded.status[:, self.feed.rows.clock_column] == KNOWN
        np.copyto(sent.seconds, request_times, where=~is_timed)
        self._recall.fill(encoded, sent)
        return self.feed.events(ids, sent.keys, sent.seconds, amounts, self._forgotten)


def reader_for(feed: Feed, memory: Memory, last: EventReader | None) -> EventReader:
    """A reader is slow to make, so the last one stays until training changes the feed."""
    return last if last and last.feed is feed else EventReader(feed, memory)
