"""Live accuracy, as the monitor stores it for the service to show."""

from datetime import datetime

from model_store.common.data_models import Stored
from model_store.common.files import read_model
from model_store.registry.paths import StorePaths


class Estimate(Stored):
    value: float
    low: float
    high: float


class Accuracy(Stored):
    version: str
    role: str
    impressions: int
    clicks: int
    logloss: Estimate
    auc: Estimate | None
    predicted_over_observed: Estimate | None
    # (mean prediction, click rate) in groups of equal size
    reliability: list[tuple[float, float]]


class LiveAccuracy(Stored):
    updated: datetime | None = None
    versions: list[Accuracy] = []


def read_accuracy(paths: StorePaths) -> LiveAccuracy:
    return read_model(paths.live_accuracy, LiveAccuracy) or LiveAccuracy()
