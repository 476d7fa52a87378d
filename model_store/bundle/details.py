"""What training records in a bundle about the network, and about how its fits went."""

from typing import Any, Self

from model_store.common.data_models import Stored


class Architecture(Stored):
    """Everything needed to build the same network again."""

    model: str
    refine: str
    width: int
    first_order: bool
    network: dict[str, Any]
    frnet: dict[str, Any]
    towers: int = 0  # One for each further outcome

    @property
    def title(self) -> str:
        return self.model if self.refine == "none" else f"{self.model}+{self.refine}"

    @property
    def interactions(self) -> list[list[str]] | None:
        """The pairs and triples of fields that AutoFIS kept, if the network has a selection."""
        return self.network.get("interactions")

    def with_network(self, **settings: Any) -> Self:
        return self.model_copy(update={"network": self.network | settings})


class CurvePoint(Stored):
    """One validation during a fit."""

    epoch: float
    seconds: float
    logloss: float
    auc: float


class FitRecord(Stored):
    title: str
    settings: dict[str, Any]
    curve: list[CurvePoint] = []
    best_epoch: float = 0.0
    step: int = 0


class Int8Trial(Stored):
    kept: bool
    auc_loss: float
    calibration_shift: float


class Details(Stored):
    architecture: Architecture
    fits: list[FitRecord]
    # (mean prediction, click rate) in groups of equal size
    reliability: list[tuple[float, float]]
    # The rise in log loss when each field is shuffled
    importance: dict[str, float]
    int8: Int8Trial | None = None
    # Which of the candidate penalties won, for warm starts to go on with.
    penalty_level: str | None = None
