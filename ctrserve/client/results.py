"""What the service answers."""

from typing import Any, Literal

import msgspec


class ServiceError(Exception):
    """A refusal, or no answer at all, in which case `status` is None."""

    def __init__(self, message: str, status: int | None = None, code: str = "unreachable") -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Prediction(msgspec.Struct, frozen=True):
    """Each list but `positions` is in the records' order."""

    probabilities: list[float]
    version: str
    request_id: str
    outcomes: dict[str, list[float]] = {}
    values: list[float] | None = None
    positions: list[int] | None = None
    counters: str | None = None


class FeedbackReceipt(msgspec.Struct, frozen=True):
    accepted: int = 0
    late: int = 0
    not_logged: int = 0
    lost: int = 0


class EventsReceipt(msgspec.Struct, frozen=True):
    accepted: int
    repeated: int


class Progress(msgspec.Struct, frozen=True):
    stage: str = ""
    step: int = 0
    steps: int = 0
    status: str = ""


class Job(msgspec.Struct, frozen=True):
    job_id: str
    state: Literal["queued", "running", "succeeded", "failed", "cancelled"]
    progress: Progress
    version: str | None = None
    activated: bool = False
    suspect: bool = False
    gate: dict[str, Any] | None = None
    reason: str | None = None

    @property
    def is_open(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def verdict(self) -> str | None:
        """`better`, `undecided`, `worse` or `suspect`, once it has succeeded."""
        if self.state != "succeeded" or not self.gate:
            return None
        if self.suspect:
            return "suspect"
        return "better" if self.gate["passed"] else self.gate["verdict"]
