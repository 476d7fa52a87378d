"""The values that the store has been told to forget. Only their hashes are kept."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from model_store.common.compiled import Keys
from model_store.common.files import locked
from model_store.common.names import loose_name
from model_store.entities.storage.journal import Tail, append_entry

_NONE = np.zeros(0, np.uint64)


class ForgottenValue(NamedTuple):
    field: str
    key: int
    time: float


def as_identifier(field: str) -> str:
    """The name under which a value that only a forgotten row had is kept out of vocabularies."""
    return f"{field} of a forgotten row"


class Forgotten:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tail = Tail(path)
        self._following = threading.Lock()
        self.values: list[ForgottenValue] = []
        self._by_field: dict[str, Keys] = {}

    def refresh(self) -> None:
        with self._following:
            new = [msgspec.json.decode(entry, type=ForgottenValue) for entry in self._tail.read()]
            for field in {value.field for value in new}:
                keys = np.array([value.key for value in new if value.field == field], np.uint64)
                self._by_field[field] = np.union1d(self.keys(field), keys)
            self.values += new

    def add(self, field: str, key: int) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        entry = msgspec.json.encode(ForgottenValue(loose_name(field), key, time.time()))
        with locked(self._path):
            append_entry(self._path, entry)
        self.refresh()

    def keys(self, field: str) -> Keys:
        return self._by_field.get(loose_name(field), _NONE) if self._by_field else _NONE

    def holds(self, field: str, keys: Keys) -> np.ndarray:
        if not len(forgotten := self.keys(field)):
            return np.zeros(keys.shape, bool)
        return np.asarray(forgotten[np.searchsorted(forgotten, keys) % len(forgotten)] == keys)
