"""A logged request's records, with the values that the service filled in."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from model_store.common.names import fold_name
from model_store.entities.served import served_values
from model_store.features.requests.arrow import ArrowPayload
from model_store.features.requests.json import JsonPayload
from model_store.features.requests.payload import Payload
from model_store.features.requests.tensors import TensorPayload
from model_store.features.respelling import Nesting

# In place of a record that held a forgotten value
FORGOTTEN = b"null"
_PAYLOADS: dict[str, type[Payload]] = {
    kind.format: kind for kind in (JsonPayload, ArrowPayload, TensorPayload)
}

# A row of a stream
Logged = dict[str, Any]


def _with_values(record: bytes, values: dict[str, Any]) -> bytes:
    members = record.strip()[1:-1].strip(), msgspec.json.encode(values)[1:-1]
    return b"{%b}" % b",".join(filter(None, members))


def records_of(logged: Logged, positions: Sequence[int]) -> tuple[bytes | None, Iterator[bytes]]:
    """As `Payload.as_json`."""
    payload = _PAYLOADS[logged.get("format", JsonPayload.format)](logged["body"])
    context, records = payload.as_json(positions)
    if served := logged.get("served"):
        records = map(_with_values, records, served_values(served, positions))
    return context, records


def json_body(context: bytes | None, records: Iterable[bytes]) -> bytes:
    return b'{"context":%b,"records":[%b]}' % (context or b"null", b",".join(records))


def with_only(payload: Payload, size: int, names: Collection[str]) -> bytes:
    """A JSON body that has no keys but these, which are folded."""
    nesting = Nesting(names)

    def kept(text: bytes) -> bytes:
        members = msgspec.json.decode(text)
        members = nesting.flat(members) if nesting else members
        return msgspec.json.encode({k: v for k, v in members.items() if fold_name(k) in names})

    context, records = payload.as_json(range(size))
    return json_body(context and kept(context), map(kept, records))
