"""The fields that a model reads, and where their rows lie in the embedding table."""

from itertools import accumulate
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict

FieldType = Literal["category", "number", "boolean", "time", "list", "vector", "hashed"]
TimeFormat = Literal["day-first", "month-first", "yymmddhh", "yyyymmdd"]
HOURS, WEEKDAYS = 24, 7
_OPTION_TYPES = {
    "delimiter": ("list", "vector"),
    "length": ("list", "vector"),
    "shares": ("list",),
    "weighted": ("list",),
    "format": ("time",),
    "buckets": ("hashed",),
}


def fold_name(name: str) -> str:
    """Names that differ only by letter case or outer spaces are one name."""
    return name.strip().casefold()


class Strict(BaseModel):
    """Typed data that refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Column(Strict):
    """How to read a column: the part of a field that a config can set."""

    type: FieldType
    # Lists and vectors: what parts the items in text, and how many a record keeps or has.
    delimiter: Annotated[str, pydantic.Field(pattern=r"^[\t -~]$")] | None = None
    length: Annotated[int, pydantic.Field(ge=1, le=4096)] | None = None
    # Lists: the field whose vocabulary the items use, and whether they are `item:weight`.
    shares: str | None = None
    weighted: bool = False
    format: TimeFormat | None = None
    buckets: Annotated[int, pydantic.Field(ge=2, le=1 << 28)] | None = None

    @pydantic.model_validator(mode="after")
    def _options_fit_type(self) -> Self:
        for option, types in _OPTION_TYPES.items():
            if getattr(self, option) and self.type not in types:
                raise ValueError(f"{option} does not apply to a {self.type} column")
        return self


class Field(Column):
    name: str
    # Its place among the log's columns, which is the order that clients tend to send.
    column: int = 0
    optional: bool = False
    # A number, boolean or time is a blend of the rows of the two knots around it.
    knots: list[float] = []
    # A vector's entries are standardised with these.
    means: list[float] = []
    deviations: list[float] = []
    # Set for a training-only field such as position, which requests do not carry.
    serving_value: str | None = None
    example: Any = None

    @property
    def has_vocabulary(self) -> bool:
        return self.type in ("category", "list")

    @property
    def slots(self) -> int:
        """How many (row, weight) pairs encode a value."""
        return self.length or {"number": 2, "boolean": 2, "time": 4}.get(self.type, 1)

    @property
    def own_rows(self) -> int:
        """The missing row, then the unseen row, knots, hours and weekdays, entries or buckets."""
        calendar = HOURS + WEEKDAYS if self.type == "time" else 0
        rows = self.has_vocabulary + len(self.knots) + calendar + len(self.means)
        return 1 + rows + (self.buckets or 0)


class Schema(Strict):
    """The table holds each field's own rows in turn, then the vocabulary."""

    label: str
    impressions: str | None = None
    time: str | None = None
    time_format: TimeFormat | None = None
    fields: list[Field]

    @property
    def request_fields(self) -> list[Field]:
        served = (field for field in self.fields if field.serving_value is None)
        return sorted(served, key=lambda field: field.column)

    @property
    def first_rows(self) -> list[int]:
        """Each field's first row in the table, then the vocabulary's."""
        return [0, *accumulate(field.own_rows for field in self.fields)]

    @property
    def first_slots(self) -> list[int]:
        """Each field's first column in an encoded record, then the record's length."""
        return [0, *accumulate(field.slots for field in self.fields)]

    @property
    def vocabulary_owners(self) -> list[int]:
        """For each field, the position of the field whose vocabulary it uses."""
        names = [field.name for field in self.fields]
        return [names.index(field.shares or field.name) for field in self.fields]

    def example_request(self) -> dict[str, list[dict[str, Any]]]:
        return {"records": [{field.name: field.example for field in self.request_fields}]}

    def breaks_clients_of(self, serving: "Schema") -> list[str]:
        """Why requests written for `serving` could fail with this schema."""
        sent = {fold_name(field.name): field for field in serving.request_fields}
        reasons = []
        for field in self.request_fields:
            before = sent.get(fold_name(field.name))
            if before and before.type != field.type:
                reasons.append(f"changes {field.name!r} from {before.type} to {field.type}")
            elif before and len(before.means) != len(field.means):
                reasons.append(f"changes the length of {field.name!r}")
            elif not field.optional and (not before or before.optional):
                reasons.append(f"requires the new field {field.name!r}")
        return reasons
