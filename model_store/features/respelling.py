"""What a model's log wrote otherwise than as flat keys and plain numbers, a request may too."""

from collections.abc import Iterable
from typing import Any

from model_store.common.names import fold_name
from model_store.features.cells.dressed_numbers import DecimalMark, plain_number
from model_store.features.cells.from_json import MAX_NESTING

Record = dict[str, Any]


class Nesting:
    """Finds fields such as `device.os` in a record's objects."""

    def __init__(self, names: Iterable[str]) -> None:
        folded = {fold_name(name): name for name in names}
        # By the folded path of each object, the fields inside it
        self._inside: dict[str, list[str]] = {}
        for path, name in folded.items():
            steps = path.split(".")
            for depth in range(1, min(len(steps), MAX_NESTING)):
                if (outer := ".".join(steps[:depth])) not in folded:
                    self._inside.setdefault(outer, []).append(name)
        self._fields = folded

    def __bool__(self) -> bool:
        return bool(self._inside)

    def _take(self, path: str, value: Any, found: Record) -> None:
        if value is None:
            found.update(dict.fromkeys(self._inside[path]))
        elif isinstance(value, dict):
            for key, member in value.items():
                inner = f"{path}.{fold_name(key)}"
                if inner in self._fields:
                    found[self._fields[inner]] = member
                elif inner in self._inside:
                    self._take(inner, member, found)

    def flat(self, record: Record) -> Record:
        """A null object stands for a null in each of its fields."""
        found: Record = {}
        own = {}
        for key, value in record.items():
            if (path := fold_name(key)) in self._inside:
                self._take(path, value, found)
            else:
                own[key] = value
        return found | own


def with_plain_numbers(row: tuple[Any, ...], styles: dict[int, DecimalMark]) -> tuple[Any, ...]:
    """`styles` is by place in the row. Only text has a style: the JSON number 1.234 is itself."""
    values = list(row)
    for place, decimal in styles.items() if row else ():
        if isinstance(values[place], str):
            values[place] = plain_number(values[place], decimal)
    return tuple(values)
