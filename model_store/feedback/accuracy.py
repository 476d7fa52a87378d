"""Live accuracy, as the monitor stores it for the service to show."""

from datetime import datetime

from model_store.common.data_models import Stored
from model_store.common.files import read_model
from model_store.registry.damage import aside_if_damaged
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
    too_few: bool = False

    @property
    def estimates(self) -> dict[str, Estimate | None]:
        """On too few clicks an interval is itself a guess, so none is given."""
        names = ("logloss", "auc", "predicted_over_observed")
        return {name: None if self.too_few else getattr(self, name) for name in names}


class LiveAccuracy(Stored):
    updated: datetime | None = None
    versions: list[Accuracy] = []
    outcomes: dict[str, list[Accuracy]] = {}  # The same for each further outcome
    # Impressions that are left out, since their feedback did not give a training-only field
    lacking_fields: int = 0


def read_accuracy(paths: StorePaths) -> LiveAccuracy:
    with aside_if_damaged(paths, paths.live_accuracy):
        return read_model(paths.live_accuracy, LiveAccuracy) or LiveAccuracy()
    return LiveAccuracy()
