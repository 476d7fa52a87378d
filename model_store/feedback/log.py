"""Where logged requests, feedback and joined rows lie in the store, and what a request id holds."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from model_store.common.errors import UserError, quoted
from model_store.common.files import read_model
from model_store.features.schema import Strict
from model_store.registry.store import Store

# Milliseconds since 1970, then the worker and a count, in hexadecimal.
_REQUEST_ID = re.compile(r"([0-9a-f]{11})-[0-9a-f]{8}-[0-9a-f]{1,16}")
# Feedback is filed by its request's time, so that a join reads only what can match.
FEEDBACK_FOLDER_SECONDS = 60
SERVED_ROLES = ("active", "canary")
# The label and the time of joined rows, named to clash with no feature.
JOINED_LABEL, JOINED_TIME = "_clicked", "_time"


LastSeconds = Annotated[
    float | None, Field(gt=0, le=1e9, description="Use only feedback this recent")
]


class LoopSettings(Strict):
    log_impressions: bool = Field(False, description="Store each request's features and scores")
    attribution_seconds: PositiveFloat = Field(1800, description="How long a click may take")
    log_max_days: PositiveFloat = Field(30, description="Age at which logged rows are removed")
    log_max_mb: PositiveFloat = Field(10_000, description="Size of all logged rows")
    monitor_seconds: PositiveFloat = Field(3600, description="Span of live accuracy and drift")


class Schedule(Strict):
    """Retraining on joined feedback."""

    every_seconds: float = Field(ge=1, le=1e9)
    min_new_rows: int = Field(1000, ge=1)
    last_seconds: LastSeconds = None
    settings: dict[str, Any] = {}


class Estimate(Strict):
    value: float
    low: float
    high: float


class Accuracy(Strict):
    version: str
    role: str
    impressions: int
    clicks: int
    logloss: Estimate
    auc: Estimate | None
    predicted_over_observed: Estimate | None
    # (mean prediction, click rate) in groups of equal size
    reliability: list[tuple[float, float]]


class LiveAccuracy(Strict):
    updated: datetime | None = None
    versions: list[Accuracy] = []


def request_time(request_id: str) -> float:
    if not (found := _REQUEST_ID.fullmatch(request_id)):
        raise UserError(f"{quoted(request_id)} is not a request_id that /predict gave.")
    return int(found[1], 16) / 1000


def span_name(first_ms: int, last_ms: int, writer: str) -> str:
    """A file's name bounds the times of its requests."""
    return f"{first_ms:013}-{last_ms:013}-{writer}"


def span_of(path: Path) -> tuple[float, float]:
    first, last = path.name.split("-")[:2]
    return int(first) / 1000, int(last) / 1000


class LoopFiles:
    def __init__(self, store: Store) -> None:
        self.root = store.root / "log"
        self.requests = self.root / "requests"
        self.feedback = self.root / "feedback"
        self.joined = self.root / "joined"
        self.accuracy_path = store.root / "live-accuracy.json"
        self.schedule_path = store.root / "schedule.json"

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.requests, self.feedback, self.joined):
            folder.mkdir(exist_ok=True)

    def feedback_folder(self, requested: float) -> Path:
        return self.feedback / str(int(requested // FEEDBACK_FOLDER_SECONDS))

    def accuracy(self) -> LiveAccuracy:
        return read_model(self.accuracy_path, LiveAccuracy) or LiveAccuracy()

    def schedule(self) -> Schedule | None:
        return read_model(self.schedule_path, Schedule)
