"""How a canary's or a shadow's scores compare with the active version's on the same records."""

import numpy as np
from pydantic import BaseModel

from model_store.common.compiled import Doubles
from model_store.registry.heartbeats import Heartbeat, TrialSums
from service.telemetry.impression_log import Scored

_KEPT_PAIRS = 8


class TrialTotals:
    """One worker's sums, for the pairs of versions that it compared last."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str, str], Doubles] = {}

    def add(self, role: str, candidate: Scored, active: Scored) -> None:
        a, c = active.probabilities, candidate.probabilities
        sums = np.array([len(a), a.sum(), c.sum(), a @ a, c @ c, a @ c, np.abs(a - c).sum()])
        key = role, candidate.version, active.version
        self._sums[key] = self._sums.pop(key, 0.0) + sums
        if len(self._sums) > _KEPT_PAIRS:
            del self._sums[next(iter(self._sums))]

    def report(self) -> list[TrialSums]:
        """For the heartbeat."""
        return [TrialSums(*key, sums.tolist()) for key, sums in self._sums.copy().items()]


class Comparison(BaseModel):
    role: str
    version: str
    active: str
    records: int
    mean_score: float
    active_mean_score: float
    mean_absolute_difference: float
    correlation: float | None


def comparisons(workers: list[Heartbeat]) -> list[Comparison]:
    """What all workers have found, for each pair of versions."""
    totals: dict[tuple[str, str, str], Doubles] = {}
    for worker in workers:
        for trial in worker.statistics.trials:
            key = trial.role, trial.candidate, trial.active
            totals[key] = totals.get(key, 0.0) + np.array(trial.sums)
    found = []
    for (role, version, against), sums in totals.items():
        active, candidate, active_square, candidate_square, product, gap = sums[1:] / sums[0]
        variances = (active_square - active**2) * (candidate_square - candidate**2)
        covariance = product - active * candidate
        found.append(
            Comparison(
                role=role,
                version=version,
                active=against,
                records=int(sums[0]),
                mean_score=candidate,
                active_mean_score=active,
                mean_absolute_difference=gap,
                correlation=covariance / variances**0.5 if variances > 1e-24 else None,
            )
        )
    return found
