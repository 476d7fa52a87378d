"""Whether a new version may replace the active one, judged on rows that neither has seen."""

import numpy as np

from model_store.common.compiled import Doubles
from model_store.common.errors import UserError
from model_store.recipe import GateSettings, recipe_of
from model_store.registry.jobs import Verdict
from model_store.scoring.scorer import Scorer
from training.common.metrics import losses, ratio_interval, summarise
from training.common.outcomes import Outcomes, join_outcomes
from training.data.encoding import encode_batch
from training.data.labels import read_outcomes
from training.data.prepare import Prepared
from training.readers.batch import Batch

_MAX_ROWS = 500_000


def judge(new: Doubles, active: Doubles, outcomes: Outcomes, settings: GateSettings) -> Verdict:
    """`outcomes` count as they would at the true click rate."""
    labels, weights = outcomes.labels, outcomes.weights
    rate = np.clip(np.average(labels, weights=weights), 1e-9, 1 - 1e-9)
    loss, active_loss, constant_loss = (
        losses(p, labels) * weights for p in (new, active, np.full(len(new), rate))
    )
    change = [ratio - 1 for ratio in ratio_interval(loss, active_loss)]
    entropy = ratio_interval(loss, constant_loss)
    level = ratio_interval(new * weights, labels * weights)
    figures = {
        "new": summarise(new, outcomes),
        "active": summarise(active, outcomes),
        "logloss_change": float(loss.sum() / active_loss.sum() - 1),
        "logloss_change_interval": change,
        "normalised_entropy_interval": entropy,
        "predicted_over_observed_interval": level,
    }
    predicted = float(new @ weights / (labels @ weights))
    found = f"changes log loss by {change[0]:+.2%} to {change[1]:+.2%}"
    if change[1] > settings.margin:
        reason = (
            f"it {found}, which does not rule out a loss beyond the margin of {settings.margin:.2%}"
        )
    elif entropy[1] >= 1:
        # With broken labels the active version looks bad too, and a constant would beat it.
        reason = "it is not clearly better than predicting the average click rate; check the labels"
    elif abs(predicted - 1) > settings.calibration and not level[0] <= 1 <= level[1]:
        reason = f"it is not calibrated: it predicts {predicted:.2f} times the observed clicks"
    else:
        return Verdict(passed=True, reason=f"it {found} and is calibrated", figures=figures)
    return Verdict(passed=False, reason=reason, figures=figures)


def run_gate(data: Prepared, new: Scorer, active: Scorer) -> Verdict:
    recipe = recipe_of(new.bundle)
    chosen = data.log.pick(_MAX_ROWS, data.division.split.gate_rows)

    def score(batch: Batch, span: slice) -> tuple[Doubles, Doubles, Outcomes]:
        rows = np.flatnonzero(chosen[span])
        part = batch.take(rows)
        scores = [scorer.score(encode_batch(scorer.encoder, part)) for scorer in (new, active)]
        return scores[0], scores[1], read_outcomes(part, data.schema, recipe)

    try:
        new_scores, active_scores, pieces = zip(*data.log.map(score), strict=True)
    except UserError as error:
        return Verdict(
            passed=False, reason=f"{active.version} cannot score this log: {error}".rstrip(".")
        )
    outcomes = join_outcomes(list(pieces))
    counted = outcomes.weights > 0
    clicks = int(min((outcomes.labels > 0)[counted].sum(), (outcomes.labels < 1)[counted].sum()))
    if clicks < recipe.gate.min_clicks:
        reason = (
            f"there are too few clicks to tell: the {len(counted)} rows that neither lineage has "
            f"seen have {clicks} of the rarer outcome, and the gate needs {recipe.gate.min_clicks}"
        )
        return Verdict(
            passed=False, reason=reason, figures={"rows": len(counted), "clicks": clicks}
        )
    scores = np.concatenate(new_scores), np.concatenate(active_scores)
    return judge(*scores, outcomes.before_sampling(recipe.negative_rate), recipe.gate)
