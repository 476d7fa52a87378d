"""What the gate found when it compared a new version with the active one."""

from typing import Any, Literal

from model_store.common.data_models import Stored

VerdictName = Literal["better", "worse", "undecided"]


class Evidence(Stored):
    """Sums over rows that a candidate and its baseline both scored before either had seen them."""

    rows: int = 0
    clicked_rows: int = 0
    unclicked_rows: int = 0
    candidate_loss: float = 0.0
    baseline_loss: float = 0.0
    # Of the difference between those two sums
    variance: float = 0.0
    # How many verdicts have been asked of it
    looks: int = 0

    def __add__(self, other: "Evidence") -> "Evidence":
        sums = {name: getattr(self, name) + getattr(other, name) for name in Evidence.model_fields}
        return Evidence(**sums)


class Verdict(Stored):
    # None where there was nothing to compare.
    verdict: VerdictName | None = None
    passed: bool
    reason: str
    compared_with: str | None = None
    # That version's id, since its name means another model in another store.
    compared_with_id: str | None = None
    figures: dict[str, Any] = {}
    evidence: Evidence = Evidence()
    # Whether the next retrain goes on from this version's rows, while it is held.
    keeps_rows: bool = False
    outcomes: dict[str, "Verdict"] = {}


def standing(version: str, activated: bool) -> str:
    return f"{version} is {'live' if activated else 'published and held'}."
