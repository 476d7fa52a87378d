"""What a bundle says about itself."""

from datetime import datetime
from typing import Any

from model_store.bundle.lineage import Lineage, Promotion
from model_store.bundle.verdict import Verdict
from model_store.common.data_models import Stored

# Raised only for a change that an earlier release cannot ignore. New keys and files need none.
FORMAT = 1
# That of a version which needs tables or counters, or has further outcomes
EXTENDED_FORMAT = 2
Metrics = dict[str, Any]


class Calibration(Stored):
    """The served logit is scale * (the graph's logit) + shift."""

    scale: float
    shift: float


class OutcomeResult(Stored):
    # For an outcome that follows a click, that of its share of the clicks
    calibration: Calibration
    metrics: dict[str, Metrics]


class Manifest(Stored):
    format: int = FORMAT
    created: datetime
    synthetic: bool = False
    job: str | None = None
    model: str
    # Serving never looks into the recipe or the details; see `recipe_of` and `Bundle.details`.
    recipe: dict[str, Any]
    lineage: Lineage
    fingerprint: str
    calibration: Calibration
    metrics: dict[str, Metrics]
    outcomes: dict[str, OutcomeResult] = {}
    details: dict[str, Any] = {}
    gate: Verdict | None = None
    promoted_from: Promotion | None = None
    checksums: dict[str, str] = {}


class Probes(Stored):
    records: list[dict[str, Any]]
    probabilities: list[float]  # The click's, then each further outcome's
    int8_probabilities: list[float] | None = None
