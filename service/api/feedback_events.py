"""Reading the body of /feedback, and refusing what cannot be true."""

import codecs
from collections import defaultdict
from typing import Annotated, Any

import msgspec
import numpy as np

from model_store.common.errors import Malformed, NotReady, UserError, quoted
from model_store.common.names import JOINED_NAMES, fold_name
from model_store.features.cells.from_json import to_cells
from model_store.features.cells.values import LEFT_OUT
from model_store.features.encoder import Encoder, describe_problem
from model_store.features.outcomes import Outcome
from model_store.features.requests.json_text import standard_json
from model_store.features.requests.limits import BATCH_RECORDS
from model_store.feedback.events import Event, OutcomeEvent
from model_store.feedback.request_ids import RequestId, read_request_id
from service.scoring.served_versions import ServedVersions
from service.telemetry.feedback_writer import CheckedEvent, CheckedOutcome

_FORM = (
    'An event has the form {"request_id": "...", "shown": [0, 1], "clicked": [1], '
    '"fields": {"position": [1, 2]}, "outcomes": {"sale": [1]}}, '
    'and several go in {"events": [...]}.'
)
_Positions = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
_Text = Annotated[str, msgspec.Meta(max_length=256)]
_Fields = Annotated[
    dict[_Text, list[_Text | int | float | bool | None]], msgspec.Meta(max_length=16)
]


class _Event(msgspec.Struct, forbid_unknown_fields=True):
    request_id: str
    shown: _Positions = []
    clicked: _Positions = []
    fields: _Fields = {}
    outcomes: Annotated[dict[_Text, _Positions], msgspec.Meta(max_length=16)] = {}


class _Events(msgspec.Struct, forbid_unknown_fields=True):
    events: list[_Event]


class _Either(msgspec.Struct):
    events: msgspec.Raw = msgspec.Raw()


def _decode(body: bytes) -> list[_Event]:
    text = standard_json(body.removeprefix(codecs.BOM_UTF8))
    try:
        if msgspec.json.decode(text, type=_Either).events:
            return msgspec.json.decode(text, type=_Events).events
        return [msgspec.json.decode(text, type=_Event)]
    except (msgspec.ValidationError, RecursionError) as error:
        raise UserError(f"{str(error)[:200]}. {_FORM}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Malformed(f"The body is not valid UTF-8 JSON: {error}.") from None


def _check_positions(event: _Event, records: int) -> None:
    for name, positions in (
        ("shown", event.shown),
        ("clicked", event.clicked),
        *event.outcomes.items(),
    ):
        if (largest := max(positions, default=-1)) >= records:
            raise UserError(
                f"`{name}` has the index {largest}, but the request {event.request_id!r} had "
                f"{records} records. Indexes are places in `records`, counted from 0."
            )


def _check_field(name: str, values: list[Any], encoder: Encoder) -> None:
    fields = encoder.schema.fields
    column = next((at for at, f in enumerate(fields) if fold_name(f.name) == fold_name(name)), None)
    is_scored = column is not None and fields[column].serving_value is None
    if is_scored or fold_name(name) in JOINED_NAMES:
        raise UserError(f"`fields` cannot have {quoted(name)}, which comes from the request.")
    if column is None:
        return
    distinct = list({(type(value), value): value for value in values}.values())
    for first in range(0, len(distinct), BATCH_RECORDS):
        rows = [(value,) for value in distinct[first : first + BATCH_RECORDS]]
        cells = to_cells(rows, np.array([column]), len(fields))[0]
        status = encoder.encode(cells).status[:, column]
        if (worst := int(status.max())) >= LEFT_OUT:
            problem = describe_problem(name, worst, cells.text(int(status.argmax()), column))
            raise UserError(f"In `fields`, {problem}.")


def _outcome_named(name: str, served: ServedVersions | None) -> Outcome:
    if not served:
        raise NotReady("No version is serving, so `outcomes` cannot be checked; send them again.")
    schemas = [each.schema for each in served.versions]
    if outcome := next(filter(None, (schema.outcome(name) for schema in schemas)), None):
        return outcome
    known = ", ".join(quoted(each.name) for each in schemas[0].outcomes) or "none"
    raise UserError(
        f"No serving version predicts {quoted(name)}; train one with --also. Outcomes: {known}."
    )


def _checked(event: _Event, request: RequestId, served: ServedVersions | None) -> CheckedEvent:
    """A record that had an outcome was shown, and clicked too if the outcome needs a click."""
    lines = [Event(event.request_id, event.shown, event.clicked, event.fields)]
    later = []
    for name, positions in event.outcomes.items():
        outcome = _outcome_named(name, served)
        if positions:
            stored = OutcomeEvent(event.request_id, fold_name(outcome.name), positions)
            later.append(CheckedOutcome(outcome.window, msgspec.json.encode(stored)))
            lines.append(
                Event(event.request_id, positions, positions if outcome.after_click else [])
            )
    return CheckedEvent(request, b"\n".join(map(msgspec.json.encode, lines)), later)


def read_events(
    body: bytes, served: ServedVersions | None, endpoint: str | None
) -> list[CheckedEvent]:
    """One bad event refuses them all, before any is stored."""
    checked = []
    values_of: defaultdict[str, list[Any]] = defaultdict(list)
    for event in _decode(body):
        request = read_request_id(event.request_id, endpoint)
        if request.records is not None:
            _check_positions(event, request.records)
        for name, values in event.fields.items():
            if len(values) != len(event.shown):
                raise UserError(
                    f"`fields` has {len(values)} values of {quoted(name)}, for "
                    f"{len(event.shown)} shown records. They go in the order of `shown`."
                )
            values_of[name] += values
        checked.append(_checked(event, request, served))
    if served:
        for name, values in values_of.items():
            _check_field(name, values, served.active.scorer.encoder)
    return checked
