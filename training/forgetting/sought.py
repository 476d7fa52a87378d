"""The value to forget, and how to know it in a logged record."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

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

    def are_in(self, objects: Iterable[bytes | str | None]) -> np.ndarray:
        """For each JSON object, whether it has the value under the field's name."""
        nesting = Nesting([self.field])
        is_named = cache(lambda key: loose_name(key) in self.names)
        owners, values = [], []
        size = 0
        for size, text in enumerate(objects, 1):
            members = (text and msgspec.json.decode(text)) or {}
            for key, value in (nesting.flat(members) if nesting else members).items():
                if is_named(key):
                    owners.append(size - 1)
                    values.append(value)
        found = np.zeros(size, bool)
        if values:
            keys = values_to_cells(values).read(AS_CATEGORY).keys[:, 0]
            found[np.array(owners)[keys == self.key]] = True
        return found
