"""A feedback event, as it waits for its request's attribution window to close."""

from typing import Any

import msgspec


class Event(msgspec.Struct, array_like=True, omit_defaults=True):
    """One line of a feedback file."""

    request_id: str
    shown: list[int]
    clicked: list[int]
    fields: dict[str, list[Any]] = {}  # In the order of `shown`


class OutcomeEvent(msgspec.Struct, array_like=True):
    """One line of a file of further outcomes."""

    request_id: str
    outcome: str  # Folded
    positions: list[int]
