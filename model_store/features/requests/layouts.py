"""The keys that clients send, and JSON decoders that are built for them."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Annotated, Any

import msgspec
import numpy as np

from model_store.common.names import fold_name
from model_store.features.cells.from_json import ABSENT, UNUSED
from model_store.features.encoder import Encoder
from model_store.features.requests.limits import BATCH_RECORDS, MAX_KEY_LENGTH, check_keys

_REMEMBERED_KEYS = 128

TopK = Annotated[int, msgspec.Meta(ge=1)] | None


def body_decoder(
    records: Any, context: Any, columns: Any = dict[str, list[Any]] | None, nothing: Any = None
) -> msgspec.json.Decoder[Any]:
    """`nothing` stands for a context or columns that were not sent."""
    fields: list[Any] = [
        ("records", records, None),
        ("columns", columns, nothing),
        ("context", context, nothing),
        ("top_k", TopK, None),
        ("rank_by", str | None, None),
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, forbid_unknown_fields=True))


class KeyLayout:
    """The keys that clients must send, then any others: recalled fields, respellings, unused."""

    def __init__(self, encoder: Encoder, other_keys: Sequence[str] = ()) -> None:
        self.encoder = encoder
        self.other_keys = list(other_keys)
        served = [field.name for field in encoder.schema.request_fields]
        self.keys = [*(field.name for field in encoder.schema.sent_fields), *other_keys]
        self.clock_column = encoder.schema.clock_column
        self.recalls = encoder.schema.recalls or self.clock_column >= 0
        columns = {field.name: column for column, field in enumerate(encoder.schema.fields)}
        folded = {fold_name(name): columns[name] for name in served}
        self.field_of_key = np.array([folded.get(fold_name(key), UNUSED) for key in self.keys])
        self.fields = len(encoder.schema.fields)
        decimals = (encoder.schema.fields[column].decimal for column in self.field_of_key)
        self.styles = {
            at: decimal
            for at, decimal in enumerate(decimals)
            if decimal and self.field_of_key[at] != UNUSED
        }
        # Each unused key, and its place among the keys.
        self.unused = {key: at for at, key in enumerate(self.keys) if fold_name(key) not in folded}

    @cached_property
    def typed_decoder(self) -> msgspec.json.Decoder[Any]:
        """Decodes each record to a struct with these keys in order, and refuses any other key."""
        # msgspec cannot name a key that JSON escapes. A long stand-in matches no allowed key.
        names = {
            f"key{position}": key
            if key.isprintable() and not {'"', "\\"} & set(key)
            else f"{position:0{MAX_KEY_LENGTH + 1}}"
            for position, key in enumerate(self.keys)
        }
        members = [(name, Any, ABSENT) for name in names]
        record: Any = msgspec.defstruct(
            "Record", members, rename=names, forbid_unknown_fields=True, gc=False
        )
        return body_decoder(list[record], record | None)


class Layouts:
    """Learns the keys that clients send, so that only their first use takes the generic decoder."""

    def __init__(self, encoder: Encoder, batch_records: int = BATCH_RECORDS) -> None:
        self.latest = KeyLayout(encoder)
        self.batch_records = batch_records  # A request with more is heavy.

    def covering(self, sent: Collection[str]) -> KeyLayout:
        layout = self.latest
        known = set(layout.keys)
        if new := [key for key in sent if key not in known]:
            check_keys(len(sent), max(map(len, new)))
            kept = layout.other_keys
            if len(kept) + len(new) > _REMEMBERED_KEYS:
                kept = [key for key in kept if key in sent]
            layout = self.latest = KeyLayout(layout.encoder, kept + new)
        return layout
