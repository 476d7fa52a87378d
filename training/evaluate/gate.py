"""Whether a new version may replace the active one, judged on rows that neither has learned."""

from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from model_store.bundle.manifest import Metrics
from model_store.bundle.reader import Bundle
from model_store.bundle.verdict import Evidence, Verdict, VerdictName
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError, quoted
from model_store.recipe import GateSettings
from model_store.scoring.scorer import Scorer
from training.common.metrics import losses, summarise
from training.common.outcomes import Outcomes
from training.data.intake import Intake
from training.evaluate.scoring import score_rows, some_of

_FALSE_PASSES = 0.05


def weigh(candidate: Doubles, baseline: Doubles, outcomes: Outcomes) -> Evidence:
    """From two versions' scores. `outcomes` count as they would at the true click rate."""
    if not outcomes.weights.any():
        return Evidence()
    own, others = (
        losses(each, outcomes.labels) * outcomes.weights for each in (candidate, baseline)
    )
    residuals = own - others * own.sum() / others.sum()
    clicked_rows, unclicked_rows = outcomes.class_rows
    return Evidence(
        rows=len(own),
        clicked_rows=clicked_rows,
        unclicked_rows=unclicked_rows,
        candidate_loss=own.sum(),
        baseline_loss=others.sum(),
        variance=residuals @ residuals,
    )


class LossChange(NamedTuple):
    """The candidate's log loss over the baseline's, less 1, and its interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, evidence: Evidence) -> "LossChange":
        """A 95% interval at the first look, and a wider one at each later look.

        Look k may err upwards with chance 0.05 / (k (k + 1)), and those chances add up to 0.05.
        """
        look = max(evidence.looks, 1)
        errors = NormalDist().inv_cdf(1 - _FALSE_PASSES / (look * (look + 1)))
        value = evidence.candidate_loss / evidence.baseline_loss - 1
        margin = errors * evidence.variance**0.5 / evidence.baseline_loss
        return cls(value, value - margin, value + margin)

    def against(self, name: str) -> str:
        size = f"{abs(self.value):.2%} {'higher' if self.value > 0 else 'lower'}"
        return (
            f"its log loss is {size} than {name}'s (interval {self.low:+.2%} to {self.high:+.2%})"
        )


def has_enough(evidence: Evidence, settings: GateSettings) -> bool:
    return min(evidence.clicked_rows, evidence.unclicked_rows) >= settings.min_clicks


def _miscalibration(new: Metrics, active: Metrics, settings: GateSettings) -> str | None:
    """The hours that a gate sees may be unusual ones, so it also asks how the baseline does."""
    if not (interval := new["predicted_over_observed_interval"]) or interval[0] <= 1 <= interval[1]:
        return None
    ratio = new["predicted_over_observed"]
    if abs(ratio - 1) <= max(
        settings.calibration, abs(active["predicted_over_observed"] - 1) + settings.calibration / 2
    ):
        return None
    return f"it is not calibrated: it predicts {ratio:.2f} times what was observed"


def other_outcome(label: str | None, active: Bundle) -> str:
    return (
        f"it predicts {label!r}, and {active.version} predicts {active.outcome!r}, so activating "
        "it needs force"
    )


@dataclass
class Gate:
    baseline: Bundle
    settings: GateSettings
    # From the undecided versions that the candidate goes on from
    earlier: Evidence = field(default_factory=Evidence)
    # If the rows did not pass the data check, the labels may mean nothing.
    doubts_labels: bool = False
    # Whether the next retrain can go on from the candidate
    is_continued: bool = True
    # The further outcome that it judges, if not the click. The way on is then the clicks' to say.
    outcome: str | None = None

    def verdict(
        self,
        name: VerdictName,
        text: str,
        *,
        keeps_rows: bool = True,
        evidence: Evidence | None = None,
        figures: dict[str, Any] | None = None,
    ) -> Verdict:
        keeps_rows = keeps_rows and self.is_continued
        if name == "undecided" and not self.outcome:
            text += (
                ". The next retrain goes on from it; or try"
                if keeps_rows
                else ". To go further, try"
            )
            text += " it as a canary, or activate it"
        return Verdict(
            verdict=name,
            passed=name == "better",
            reason=f"{name.capitalize()}: {text}.",
            compared_with=self.baseline.version,
            compared_with_id=self.baseline.id,
            figures=figures or {},
            evidence=evidence or self.earlier,
            keeps_rows=keeps_rows,
        )

    def _doubt(
        self, own: Evidence, evidence: Evidence, new: Metrics, active: Metrics
    ) -> str | None:
        """Why the candidate cannot be called better, although it is not clearly worse."""
        if not has_enough(evidence, self.settings):
            fewest = self.settings.min_clicks
            what = quoted(self.outcome) if self.outcome else "a click"
            return f"under {fewest} rows with {what}, or without, are too few to tell"
        if LossChange.of(evidence).high > self.settings.margin:
            return f"the rows are too few to rule out a rise of {self.settings.margin:.2%}"
        if LossChange.of(own).low > 0:
            return "it does clearly worse on the latest rows"
        if self.doubts_labels and (new["auc_interval"] or (0, 0))[0] <= 0.5:
            return "it ranks them no better than chance; check the labels"
        return _miscalibration(new, active, self.settings)

    def judge(self, candidate: Doubles, baseline: Doubles, outcomes: Outcomes) -> Verdict:
        """From both versions' scores of rows that neither has learned."""
        name = self.baseline.version
        own = weigh(candidate, baseline, outcomes)
        if not own.rows:
            return self.verdict(
                "undecided", f"it or {name} has learned every row on which they could be compared"
            )
        evidence = self.earlier + own + Evidence(looks=1)
        change = LossChange.of(evidence)
        new, active = summarise(candidate, outcomes), summarise(baseline, outcomes)
        found = change.against(name)
        if self.earlier.rows:
            found += f", counting {self.earlier.rows:,} rows that judged the versions before it"
        events = f"of {quoted(self.outcome)}" if self.outcome else "clicks"
        both = (
            f"On {own.rows:,} rows with {new['clicks']:,.0f} {events} that neither has learned, it "
            f"scores {new['logloss']:.4f} and {name} scores {active['logloss']:.4f}"
        )
        figures = {
            "new": new,
            "active": active,
            "logloss_change": change.value,
            "logloss_change_interval": [change.low, change.high],
        }
        verdict = partial(self.verdict, evidence=evidence, figures=figures)
        if has_enough(evidence, self.settings) and change.low > 0:
            if self.outcome:
                return verdict("worse", f"{found}. {both}")
            is_slight = change.high <= self.settings.margin
            rows = (
                "learns its rows again"
                if is_slight and self.is_continued
                else "leaves its rows out"
            )
            step = (
                f"Check the log and the settings. The next retrain starts from {name}, and {rows}. "
                f"If good logs keep failing, the fault may lie in {name}'s own rows: roll back"
            )
            return verdict("worse", f"{found}. {both}. {step}", keeps_rows=is_slight)
        if doubt := self._doubt(own, evidence, new, active):
            return verdict("undecided", f"{found}, but {doubt}. {both}")
        if change.high >= 0:
            found += f", so it is level within the margin of {self.settings.margin:.2%}, and newer"
        return verdict("better", f"{found}. {both}")

    def run(
        self,
        candidate: Scorer,
        baseline: Scorer,
        intake: Intake,
        rows: np.ndarray,
        negative_rate: float,
    ) -> Verdict:
        chosen = some_of(intake.log, rows)
        try:
            scores = [score_rows(scorer, intake.log, chosen) for scorer in (candidate, baseline)]
        except UserError as error:
            cause = f"it and {baseline.version} cannot both score this log: {error}".rstrip(".")
            return self.verdict("undecided", cause, keeps_rows=False)
        outcomes = intake.outcomes.take(chosen[: len(rows)]).before_sampling(negative_rate)
        return self.judge(scores[0], scores[1], outcomes)
