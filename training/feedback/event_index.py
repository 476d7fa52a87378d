"""The feedback on one file's requests, found without holding it in memory."""

import mmap
import re
from array import array
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import xxhash

from model_store.feedback.events import Event
from model_store.registry.paths import Span, StorePaths

_WHOLE_LINE = re.compile(rb'\["[0-9a-f]{11}-[0-9a-f]{8}-[0-9a-f]+",\[.*\]\n')
_EVENT = msgspec.json.Decoder(Event)


class Shown(NamedTuple):
    clicked: dict[int, bool]  # By position
    fields: dict[int, dict[str, Any]]


def id_keys(request_ids: list[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(each.encode()) for each in request_ids], np.uint64)


def unreadable_lines(path: Path) -> bytes:
    """Those that no join could find or finish. The file must take no more events."""
    with path.open("rb") as file:
        return b"".join(line for line in file if not _WHOLE_LINE.fullmatch(line))


class EventIndex:
    """It keeps 24 bytes for each event."""

    def __init__(self, paths: StorePaths, span: Span) -> None:
        self._stack = ExitStack()
        self.damaged: list[bytes] = []  # The lines that `shown` could not read
        self._files: list[mmap.mmap] = []
        event = re.compile(rb'\["(([0-9a-f]{11})-%b-[0-9a-f]+)",\[' % span.writer.encode())
        found = array("Q")
        for path in sorted(paths.feedback_files(span)):
            if not path.stat().st_size:
                continue
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            for match in event.finditer(content):
                if span.first <= int(match[2], 16) / 1000 < span.last:
                    key = xxhash.xxh3_64_intdigest(match[1])
                    found.extend((key, len(self._files), match.start()))
            self._files.append(self._stack.enter_context(content))
        entries = np.array(found, np.uint64).reshape(-1, 3)
        entries = entries[np.argsort(entries[:, 0], kind="stable")]
        self._keys, self._places = entries[:, 0].copy(), entries[:, 1:]
        self._is_used = np.zeros(len(entries), bool)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __len__(self) -> int:
        return len(self._keys)

    def find(self, request_ids: list[str]) -> dict[int, slice]:
        """The places of those requests that have events, and where `shown` finds them."""
        keys = id_keys(request_ids)
        firsts, stops = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        return {at: slice(firsts[at], stops[at]) for at in np.flatnonzero(firsts < stops).tolist()}

    def _lines(self, events: slice | np.ndarray) -> Iterator[bytes]:
        for file, start in self._places[events].tolist():
            content = self._files[file]
            # An event without its line's end was cut short by a crash, so never acknowledged.
            if (end := content.find(b"\n", start)) >= 0:
                yield content[start : end + 1]

    def unused(self) -> Iterator[bytes]:
        """The events that `shown` has not been asked for."""
        return self._lines(~self._is_used)

    def shown(self, events: slice) -> Shown:
        """A click wins, whatever the order of arrival."""
        shown = Shown({}, {})
        self._is_used[events] = True
        for line in self._lines(events):
            try:
                event = _EVENT.decode(line)
            except ValueError:
                self.damaged.append(line)
            else:
                for position in event.shown:
                    shown.clicked.setdefault(position, False)
                shown.clicked.update(dict.fromkeys(event.clicked, True))
                for name, values in event.fields.items():
                    for position, value in zip(event.shown, values, strict=True):
                        if value is not None:
                            shown.fields.setdefault(position, {})[name] = value
        return shown
