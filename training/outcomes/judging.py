"""The verdicts on a retrain's further outcomes.

One that follows a click is judged on the clicks alone. Its rows are days old, and the click rate
of those days says nothing against today's model.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from model_store.bundle.verdict import Evidence, Verdict
from model_store.common.compiled import Doubles
from model_store.common.errors import quoted
from model_store.common.names import fold_name
from model_store.features.outcomes import Outcome
from model_store.scoring.scorer import MAX_LOGIT, Scorer, sigmoid
from training.common.outcomes import Outcomes
from training.data.intake import Intake
from training.evaluate.gate import Gate
from training.evaluate.scoring import score_all, some_of

_SURE = sigmoid(np.array([-MAX_LOGIT, MAX_LOGIT]))


def scored(
    scorers: list[Scorer], outcome: Outcome, intake: Intake, rows: np.ndarray, negative_rate: float
) -> tuple[list[Doubles], Outcomes, np.ndarray]:
    """Each version's probabilities for those of the rows that tell of it; what happened; and which
    rows those are."""
    found = intake.outcomes.before_sampling(negative_rate)
    found = found.of(outcome.name, given_click=outcome.after_click)
    chosen = some_of(intake.log, rows & (found.weights > 0))
    scores = []
    for scorer in scorers:
        names = [fold_name(each.name) for each in scorer.bundle.schema.outcomes]
        every = score_all(scorer, intake.log, chosen)
        own = every[1 + names.index(fold_name(outcome.name))]
        scores.append(np.clip(own / every[0] if outcome.after_click else own, *_SURE))
    return scores, found.take(chosen[: len(rows)]), chosen[: len(rows)]


def judge_outcomes(
    verdict: Verdict,
    gate: Gate,
    scorers: list[Scorer],
    intake: Intake,
    rows: Mapping[str, np.ndarray],
    negative_rate: float,
) -> Verdict:
    """The clicks' verdict, with each outcome's. `scorers` are the candidate and the baseline.

    Only an outcome that is clearly worse holds a version back, since a rare one is seldom sure.
    """
    candidate, baseline = (each.bundle for each in scorers)
    verdict = verdict.model_copy(deep=True)
    for outcome in candidate.schema.outcomes:
        name = quoted(outcome.name)
        own = replace(gate, earlier=Evidence(), doubts_labels=False, outcome=outcome.name)
        if not baseline.schema.outcome(outcome.name):
            found = own.verdict("undecided", f"{baseline.version} does not predict it")
        elif outcome.name not in rows:
            found = own.verdict("undecided", "it has learned nothing new")
        else:
            scores, happened, _ = scored(
                scorers, outcome, intake, rows[outcome.name], negative_rate
            )
            found = own.judge(scores[0], scores[1], happened)
        verdict.outcomes[outcome.name] = found
        if found.verdict == "worse" and verdict.verdict != "worse":
            verdict.reason = (
                f"Worse for {name}{found.reason.removeprefix('Worse')} For the clicks it is "
                f"{verdict.verdict}. Check that outcome's labels, or activate it all the same."
            )
            verdict.verdict = "worse"
            verdict.passed = False
        else:
            verdict.reason += f" For {name} it is {found.verdict}."
    return verdict
