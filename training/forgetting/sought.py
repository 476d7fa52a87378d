"""The value to forget, and how to know it in a logged record."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import msgspec
import numpy as np

from model_store.common.names import loose_name
from model_store.entities.tables.edits import key_of
from model_store.features.cells.from_json import values_to_cells
from model_store.features.cells.values import AS_CATEGORY
from model_store.features.respelling import Nesting


@dataclass
class Sought:
    field: str
    value: str
    # The fields that hold a table's column of that name under another one
    other_names: Collection[str] = ()

    @cached_property
    def key(self) -> int:
        return key_of(self.value)

    @cached_property
    def names(self) -> set[str]:
        return {loose_name(name) for name in (self.field, *self.other_names)}

    @cached_property
    def needle(self) -> bytes:
        """What JSON without escapes must contain, if it holds the value. Perhaps nothing."""
        text = re.sub(r"\.0+$", "", self.value.strip())
        is_plain = re.fullmatch(r"[\w@.+-]+", text, re.ASCII) and text.lower() not in (
            "true",
            "false",
        )
        return text.encode() if is_plain else b""

    def may_be_in(self, text: bytes) -> bool:
        return self.needle in text or b"\\u" in text

    @cached_property
    def _nesting(self) -> Nesting:
        return Nesting([self.field])

    def _members(self, text: bytes | str | None) -> dict[str, Any]:
        members = (text and msgspec.json.decode(text)) or {}
        return self._nesting.flat(members) if self._nesting else members

    def find(self, objects: Iterable[bytes | str | None]) -> tuple[np.ndarray, np.ndarray]:
        """For each JSON object, whether it has the field, and whether with this value."""
        is_named = cache(lambda key: loose_name(key) in self.names)
        owners, values = [], []
        size = 0
        for size, text in enumerate(objects, 1):
            for key, value in self._members(text).items():
                if is_named(key):
                    owners.append(size - 1)
                    values.append(value)
        has_field, has_value = np.zeros((2, size), bool)
        if values:
            keys = values_to_cells(values).read(AS_CATEGORY).keys[:, 0]
            has_field[owners] = True
            has_value[np.array(owners)[keys == self.key]] = True
        return has_field, has_value

    def without_field(self, text: bytes | str) -> bytes:
        members = self._members(text).items()
        return msgspec.json.encode({k: v for k, v in members if loose_name(k) not in self.names})
