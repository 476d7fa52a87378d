"""The fields that a model reads, and where their rows lie in the embedding table."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny

from model_store.common.compiled import Ints
from model_store.common.data_models import Stored
from model_store.common.names import fold_name, is_named_like_an_item
from model_store.features.cells.times import TimeFormat, TimeUnit
from model_store.features.counted import Live
from model_store.features.outcomes import Outcome
from model_store.features.respelling import Nesting
from model_store.features.types.base import Column, Field, FieldType, Place
from model_store.features.types.boolean import BooleanField
from model_store.features.types.category import CategoryField
from model_store.features.types.hashed import HashedField
from model_store.features.types.lists import ListField
from model_store.features.types.number import NumberField
from model_store.features.types.timestamp import TimeField
from model_store.features.types.vector import VectorField

MAX_FIELDS = 1000
FIELD_TYPES: dict[FieldType, type[Field]] = {
    "category": CategoryField,
    "number": NumberField,
    "boolean": BooleanField,
    "time": TimeField,
    "list": ListField,
    "vector": VectorField,
    "hashed": HashedField,
}


def make_field(described: Field | Mapping[str, Any]) -> Field:
    """A field of the class that its `type` names."""
    if isinstance(described, Field):
        return described
    field_type = FIELD_TYPES[Column.model_validate(described, extra="ignore").type]
    return field_type.model_validate(described)


def check_options(column: Column) -> Column:
    allowed = ("type", "missing", "decimal", *FIELD_TYPES[column.type].options)
    for option in Column.model_fields:
        if getattr(column, option) and option not in allowed:
            raise ValueError(f"{option} does not apply to a {column.type} column")
    return column


class Schema(Stored):
    """The table holds each field's own rows in turn, then the vocabulary."""

    label: str
    impressions: str | None = None
    outcomes: list[Outcome] = []
    time: str | None = None
    time_format: TimeFormat | None = None
    time_unit: TimeUnit | None = None
    fields: list[Annotated[SerializeAsAny[Field], BeforeValidator(make_field)]]
    # The time field at which tables and counters are read
    clock: str | None = None
    live: Live | None = None
    # The field that says who sees a record, in a version that has tables or counters
    user: str | None = None

    @property
    def request_fields(self) -> list[Field]:
        served = (field for field in self.fields if field.serving_value is None)
        return sorted(served, key=lambda field: field.column)

    @property
    def sent_fields(self) -> list[Field]:
        """Those that only a request can supply."""
        return [field for field in self.request_fields if not field.is_recalled]

    @property
    def recalls(self) -> bool:
        return any(field.is_recalled for field in self.fields)

    @property
    def clock_column(self) -> int:
        """-1 if it has none."""
        return self.column_of(self.clock) if self.clock else -1

    @property
    def counted_fields(self) -> list[Field]:
        """They are the last fields."""
        return [field for field in self.fields if field.counted]

    @property
    def stored_fields(self) -> dict[str, list[Field]]:
        """By their table's key."""
        by_table: dict[str, list[Field]] = {}
        for field in self.fields:
            if field.table:
                by_table.setdefault(field.table, []).append(field)
        return by_table

    def column_of(self, name: str) -> int:
        return [fold_name(field.name) for field in self.fields].index(fold_name(name))

    def field(self, name: str) -> Field:
        return self.fields[self.column_of(name)]

    def outcome(self, name: str) -> Outcome | None:
        return next((o for o in self.outcomes if fold_name(o.name) == fold_name(name)), None)

    def is_personal(self, key: str) -> bool:
        """Whether what is stored or counted by this field may be about a person."""
        return key == self.user or not is_named_like_an_item(key)

    def may_be_left_out(self, field: Field) -> bool:
        return field.optional or field.is_recalled or field.name == self.clock

    @property
    def first_rows(self) -> list[int]:
        """Each field's first row in the table, then the vocabulary's."""
        return [0, *accumulate(field.own_rows for field in self.fields)]

    @property
    def first_slots(self) -> list[int]:
        """Each field's first column in an encoded record, then the record's length."""
        return [0, *accumulate(field.slots for field in self.fields)]

    @property
    def places(self) -> list[Place]:
        names = [field.name for field in self.fields]
        starts = zip(self.fields, self.first_slots, self.first_rows, strict=False)
        return [
            Place(column, first_slot, first_row, names.index(field.shares or field.name))
            for column, (field, first_slot, first_row) in enumerate(starts)
        ]

    @property
    def main_slots(self) -> Ints:
        """For each field, the column of an encoded record that best stands for it."""
        return np.array(
            [first + f.main_slot for f, first in zip(self.fields, self.first_slots, strict=False)]
        )

    @cached_property
    def training_only_names(self) -> set[str]:
        """Folded."""
        return {fold_name(field.name) for field in self.fields if field.serving_value is not None}

    @cached_property
    def nesting(self) -> Nesting:
        return Nesting(field.name for field in self.fields)

    @property
    def time_column(self) -> Column:
        """How to read the event time."""
        return Column(type="time", format=self.time_format, unit=self.time_unit)

    def example_request(self) -> dict[str, list[dict[str, Any]]]:
        fields = (field for field in self.sent_fields if field.name != self.clock)
        return {"records": [{field.name: field.example for field in fields}]}

    def breaks_clients_of(self, serving: "Schema") -> list[str]:
        """Why requests written for `serving` could fail with this schema."""
        sent = {fold_name(field.name): field for field in serving.request_fields}
        lacking = (each.name for each in serving.outcomes if not self.outcome(each.name))
        reasons = [f"no longer predicts {name!r}" for name in lacking]
        for field in self.request_fields:
            before = sent.get(fold_name(field.name))
            if before and before.type != field.type:
                reasons.append(f"changes {field.name!r} from {before.type} to {field.type}")
            elif before and before.tensor_shape != field.tensor_shape:
                reasons.append(f"changes the length of {field.name!r}")
            elif not self.may_be_left_out(field) and (
                not before or serving.may_be_left_out(before)
            ):
                reasons.append(f"requires the new field {field.name!r}")
        return reasons
