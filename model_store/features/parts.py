"""A request's records in parts, whatever its format, and their way through the encoder."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from model_store.common.errors import UserError, nearest, quoted
from model_store.common.names import fold_name
from model_store.features.cells.from_json import MAX_NESTING, UNUSED
from model_store.features.cells.values import LEFT_OUT, Cells
from model_store.features.encoder import Encoded, Encoder, describe_problem, first_problem

# The records in a part, in a batch of parts and in one run of the graph. More would push the
# graph's tensors out of a core's cache, and keep other requests from their turn.
BATCH_RECORDS = 128
TOO_DEEP = f"A value is nested more than {MAX_NESTING} levels deep."


class KeyLayout:
    """The keys that clients send: the fields, then other spellings of them and unused keys."""

    def __init__(self, encoder: Encoder, other_keys: Sequence[str] = ()) -> None:
        self.encoder = encoder
        self.other_keys = list(other_keys)
        served = [field.name for field in encoder.schema.request_fields]
        self.keys = [*served, *other_keys]
        columns = {field.name: column for column, field in enumerate(encoder.schema.fields)}
        folded = {fold_name(name): columns[name] for name in served}
        self.field_of_key = np.array([folded.get(fold_name(key), UNUSED) for key in self.keys])
        self.fields = len(encoder.schema.fields)
        # Each unused key, and its place among the keys.
        self.unused = {key: at for at, key in enumerate(self.keys) if fold_name(key) not in folded}


class Cut(NamedTuple):
    """Some parts' records as cells, with a column for each field."""

    cells: Cells
    unused_keys: dict[str, int]  # How often each was sent
    too_deep: Collection[int] = ()  # The parts in which a value is nested too deeply


class Part(Protocol):
    """Consecutive records of one request. Parts of one type and layout can be encoded together."""

    @property
    def layout(self) -> KeyLayout: ...

    @property
    def size(self) -> int: ...

    @property
    def first(self) -> int:
        """Its first record's place in the request."""

    @staticmethod
    def cut(parts: Sequence[Any]) -> Cut: ...

    def keys_sent(self, record: int) -> list[str]: ...


class EncodedParts(NamedTuple):
    encoded: Encoded
    errors: dict[int, UserError]  # By the part's place; each concerns that part alone.
    unused_keys: dict[str, int]


def _refusal(part: Part, record: int, column: int, status: int, text: str) -> UserError:
    name = part.layout.encoder.schema.fields[column].name
    message = describe_problem(name, status, text)
    if status == LEFT_OUT:
        sent = part.keys_sent(record)
        if key := nearest(name, [key for key in sent if key in part.layout.unused] or sent):
            message += f"; the nearest key sent is {quoted(key)}"
    return UserError(f"records[{part.first + record}]: {message}.")


def encode_parts(parts: Sequence[Part]) -> EncodedParts:
    cells, unused_keys, too_deep = parts[0].cut(parts)
    encoded = parts[0].layout.encoder.encode(cells)
    errors = {}
    if too_deep or first_problem(encoded.status):
        offset = 0
        for place, part in enumerate(parts):
            status = encoded.status[offset : offset + part.size]
            if place in too_deep:
                errors[place] = UserError(TOO_DEEP)
            elif problem := first_problem(status):
                record, column = problem
                text = cells.text(offset + record, column)
                errors[place] = _refusal(part, record, column, status[problem], text)
            offset += part.size
    return EncodedParts(encoded, errors, unused_keys)


def encode_or_raise(parts: Sequence[Part]) -> EncodedParts:
    found = encode_parts(parts)
    for error in found.errors.values():
        raise error
    return found
