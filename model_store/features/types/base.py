"""What a field type must know: how it is inferred, fitted, encoded, explained and exported."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic
from pydantic import ConfigDict

from model_store.common.compiled import (
    ByteMatrix,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    IdMatrix,
    Ints,
    KeyMatrix,
    Keys,
)
from model_store.common.data_models import Strict
from model_store.common.names import loose_name
from model_store.features.cells.dressed_numbers import DecimalMark
from model_store.features.cells.from_json import keys_of_markers
from model_store.features.cells.printed_lists import Brackets
from model_store.features.cells.times import TimeFormat, TimeUnit
from model_store.features.cells.values import AS_CATEGORY, LONGEST_MARKER, Cells, Readings
from model_store.features.counted import Counted

if TYPE_CHECKING:  # It needs Arrow, which a server loads only on demand.
    from model_store.features.types.sample import Sample

FieldType = Literal["category", "number", "boolean", "time", "list", "vector", "hashed"]
# A vector's standardised entries and an item's weight stop here, so no outlier can overflow.
LARGEST_SLOT_WEIGHT = 10.0
MAX_ITEMS = 4096


_Marker = Annotated[str, pydantic.Field(pattern=r"\S", max_length=LONGEST_MARKER)]


class Column(Strict):
    """How to read a column: the part of a field that a config can set."""

    type: FieldType
    # Texts that stand for a missing value, beside the empty one
    missing: Annotated[list[_Marker], pydantic.Field(max_length=32)] | None = None
    # Set if its numbers are written as for people, such as `1,234.5` or `1.234,5`
    decimal: DecimalMark | None = None
    # Lists and vectors: what parts and encloses the items in text, and how many a record keeps.
    delimiter: Annotated[str, pydantic.Field(pattern=r"^[\x02\t -~]$")] | None = None
    brackets: Brackets | None = None
    length: Annotated[int, pydantic.Field(ge=1, le=MAX_ITEMS)] | None = None
    # Lists: the field whose vocabulary the items use, and whether they are `item:weight`.
    shares: str | None = None
    weighted: bool = False
    # Lists: the item that fills a short one up to a fixed length
    padding: _Marker | None = None
    # Times: how dates are written, what numbers count, and whether any lies in early 1970.
    format: TimeFormat | None = None
    unit: TimeUnit | None = None
    early: bool = False
    buckets: Annotated[int, pydantic.Field(ge=2, le=1 << 28)] | None = None

    @property
    def gap_keys(self) -> Keys:
        return keys_of_markers(tuple(self.missing or ()))


class Guess(NamedTuple):
    column: Column | None  # None to ignore the column
    reason: str
    # False if other columns with such values are of another type
    is_sure: bool = True


class Place(NamedTuple):
    """Where a field lies in the cells, in an encoded record and in the table."""

    column: int
    first_slot: int
    missing_row: int  # Its first row. The others that it owns follow.
    vocabulary: int  # The column of the field whose vocabulary it uses


class Encoding(NamedTuple):
    """A batch on its way through the encoder. Every value starts out as missing."""

    cells: Cells
    keys: KeyMatrix  # (records, fields)
    numbers: DoubleMatrix  # (records, fields)
    status: ByteMatrix  # (records, fields)
    ids: IdMatrix  # (records, slots)
    slot_weights: FloatMatrix  # (records, slots)


# Fills in the ids, slot weights and status of some fields' values.
EncodingStep = Callable[[Encoding], None]


class Field(Column):
    model_config = ConfigDict(extra="ignore")  # A later release may store more.

    name: str
    # Its place among the log's columns, which is the order that clients tend to send.
    column: int = 0
    optional: bool = False
    # Set for a training-only field such as position, which requests do not carry.
    serving_value: str | None = None
    example: Any = None
    # In libsvm and libffm, whether it is a feature's value and not its index
    from_value: bool = False
    # For a stored field: its table's key field, and its column there
    table: str | None = None
    table_column: str | None = None
    counted: Counted | None = None
    # An ignored column that a table is joined by. Requests send it, but no value gets a row.
    is_only_a_key: bool = False

    # The settings of `Column` that apply to this type.
    options: ClassVar[tuple[str, ...]] = ()
    # How `read_cells` reads its cells.
    rule: ClassVar[int] = AS_CATEGORY
    has_vocabulary: ClassVar[bool] = False
    # Whether rounding a value would make it another value, as it would an id.
    is_exact: ClassVar[bool] = True
    # Whether any spelling of a float will do, NaN's included.
    takes_any_spelling: ClassVar[bool] = False
    # Whether its values move on by themselves, so that a new distribution each day is no fault.
    moves_with_time: ClassVar[bool] = False
    # Its datatype in the Open Inference Protocol.
    tensor_datatype: ClassVar[str] = "BYTES"

    @property
    def is_recalled(self) -> bool:
        """Whether the service supplies it to a request that leaves it out."""
        return bool(self.table or self.counted)

    def is_from(self, table_key: str) -> bool:
        return bool(self.table) and loose_name(self.table or "") == loose_name(table_key)

    def is_named(self, name: str) -> bool:
        """In any spelling, or as its table's column is."""
        return loose_name(name) in map(loose_name, (self.name, self.table_column or self.name))

    # Inference and fitting

    @classmethod
    def infer(cls, sample: "Sample") -> Guess | None:
        """What the column is, if its values look like this type's."""
        return None

    @classmethod
    def complete(cls, column: Column, sample: "Sample") -> Column:
        """A configured column, with what it leaves open filled in."""
        return column

    @property
    def notes(self) -> list[str]:
        """For the table of roles."""
        return []

    @property
    def needs_fitting(self) -> bool:
        return False

    def fit(self, cells: Cells, knots: int, is_event_time: bool) -> None:
        """Learn the field's scale from a column of training rows."""

    def inherit(self, parent: Self) -> None:
        """Take an earlier version's scale, for which its rows of the table were trained."""

    def rows_from(self, parent: Self) -> tuple[Ints, Doubles]:
        """Where each of its own rows lies among the parent's: a row, and the next one's share."""
        return np.arange(self.own_rows), np.zeros(self.own_rows)

    # Encoding

    @property
    def slots(self) -> int:
        """How many (row, weight) pairs encode a value."""
        return 1

    @property
    def main_slot(self) -> int:
        """The one of its slots that best stands for the whole value."""
        return 0

    @property
    @abstractmethod
    def own_rows(self) -> int:
        """How many rows of the table it has apart from a vocabulary, the missing row included."""

    @property
    def ordered_rows(self) -> int:
        """How many of the rows after the missing one stand for values in rising order."""
        return 0

    @property
    def cycles(self) -> list[range]:
        """Sets of its own rows of which a value takes one, and a short log reaches only some."""
        return []

    @property
    def largest_total_weight(self) -> float:
        """The most that the sizes of a value's slot weights can add up to."""
        return 1

    def read(self, cells: Cells) -> Readings:
        """Read a column of this field's values. It needs no vocabulary."""
        return cells.read(self.rule, self.gap_keys)

    def vocabulary_keys(self, cells: Cells) -> KeyMatrix:
        """Those of `vocabulary_items`, or 0."""
        return self.vocabulary_items(cells).read(AS_CATEGORY, self.gap_keys).keys

    def vocabulary_items(self, cells: Cells) -> Cells:
        """The categories that each cell of a column holds."""
        return cells

    @classmethod
    @abstractmethod
    def encoder(cls, fields: list[Self], places: list[Place], index: KeyMatrix) -> EncodingStep:
        """One step for all the fields of this type, since each call costs a lone request time."""

    # Explaining and exporting

    def explain(self, number: float, rows: np.ndarray, slot_weights: np.ndarray) -> dict[str, Any]:
        """What a present value became. `rows` are its ids, counted from the missing row."""
        return {}

    def magnitudes(self, ids: IdMatrix, slot_weights: FloatMatrix) -> list[np.ndarray]:
        """From its own slots, the numbers that order the records. A category has none."""
        return []

    def draw(self, random: np.random.Generator, draw_category: Callable[[], str]) -> Any:
        """A value for a probe record."""
        return draw_category()

    def make_example(self, category: str) -> Any:
        """A value for the example request."""
        return category

    @property
    def tensor_shape(self) -> list[int]:
        """Its shape in the Open Inference Protocol, where -1 is any size."""
        return [-1]
