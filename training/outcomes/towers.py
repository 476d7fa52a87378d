"""Adding a tower, with its calibration and its figures, for each further outcome."""

import copy
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from model_store.bundle.manifest import Calibration, Metrics, OutcomeResult
from model_store.common.compiled import Doubles
from model_store.common.errors import UserError, quoted
from model_store.features.outcomes import Outcome
from model_store.recipe import Recipe
from model_store.registry.paths import created
from model_store.scoring.scorer import to_probabilities
from training.common.metrics import summarise
from training.common.outcomes import Outcomes
from training.data.division import Retrain
from training.data.prepare import Prepared
from training.data.rows import Rows, Shards
from training.evaluate.calibration import ScoredRows, calibrate, level_shift
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import Fitted, is_small, is_taught
from training.fit.strategies.warm_start import carry_over
from training.fit.unreached import find_unreached
from training.models.click_model import ClickModel
from training.models.outcome_model import Shared, TowerWeights, take_towers, with_towers
from training.outcomes.fitting import FittedTower, Logits, TowerFitter
from training.outcomes.rows import OutcomeRows, with_labels

_TRAINING_SAMPLE_ROWS = 20_000

Held = dict[str, tuple[Rows, Outcomes]]


@dataclass
class WithTowers:
    model: ClickModel
    results: dict[str, OutcomeResult] = field(default_factory=dict)
    # For each outcome, the log's rows on which a gate may judge it
    reserved: dict[str, np.ndarray] = field(default_factory=dict)


@dataclass
class _Earlier:
    """A parent's tower, on the new vocabulary."""

    weights: TowerWeights
    logits: Logits
    calibration: Calibration

    def levelled(self, rows: Rows) -> TowerWeights:
        """Or the fit would ascribe a new rate to what these rows share, such as their weekday."""
        tower = copy.deepcopy(self.weights.tower)
        tower.bias.data += level_shift(self.logits(rows), rows.outcomes, scale=1.0)
        return self.weights._replace(tower=tower)


def _earlier_towers(retrain: Retrain | None, data: Prepared, fitter: Fitter) -> dict[str, _Earlier]:
    if not (retrain and (parent := retrain.parent) and parent.schema.outcomes):
        return {}
    whole = carry_over(parent, data).model.to(fitter.device)
    towers = take_towers(copy.deepcopy(whole))

    def column(at: int) -> Logits:
        return lambda rows: whole.logits(rows)[:, at]

    return {
        each.name: _Earlier(
            towers[at], column(1 + at), parent.manifest.outcomes[each.name].calibration
        )
        for at, each in enumerate(parent.schema.outcomes)
    }


class TowerBuilder:
    def __init__(
        self,
        data: Prepared,
        clicks: Fitted,
        calibration: Calibration,
        fitter: Fitter,
        retrain: Retrain | None,
    ) -> None:
        self._data = data
        self._clicks = clicks
        self._calibration = calibration
        self._fitter = replace(fitter, histories=[])
        self._retrain = retrain
        self._earlier = _earlier_towers(retrain, data, fitter)

    def _fit(self, towers: TowerFitter) -> FittedTower:
        """In the way that the click model was."""
        clicks, architecture = self._clicks, self._clicks.model.architecture
        sized = replace(
            self._fitter, lineage_rows=self._data.division.lineage.rows if self._retrain else 0
        )
        if is_taught(architecture, sized):
            return towers.taught(self._data.own_validation)
        validated = towers.shared
        if clicks.validated is not clicks.model:
            validated = Shared(clicks.validated, self._calibration)
        return towers.plain(validated, is_small(architecture, sized))

    def _metrics(
        self, outcome: Outcome, tower: FittedTower, calibration: Calibration, held: Held
    ) -> dict[str, Metrics]:
        def probabilities(side: str, rows: Rows) -> Doubles:
            own = tower.stand_in if side == "valid" else tower.model.tower_logits
            clicks = self._clicks.stand_in if side == "valid" else self._clicks.model
            scores = to_probabilities(own(rows), calibration)
            if outcome.after_click:
                scores *= to_probabilities(clicks.logits(rows), self._calibration)
            return scores

        metrics = {}
        for side, (rows, found) in held.items():
            labels = found.of(outcome.name)
            if side != "recent" and (is_known := labels.weights > 0).any():
                metrics[side] = summarise(
                    probabilities(side, rows.take(is_known)), labels.take(is_known)
                )
        metrics["valid"]["estimate"] = self._data.own_validation
        return metrics

    def _learn(
        self, own: OutcomeRows, shared: Shared, folder: Path
    ) -> tuple[TowerWeights, OutcomeResult]:
        outcome = own.outcome
        train, held = own.encode(folder / "impressions")

        def labelled(side: str, given_click: bool = outcome.after_click) -> Rows:
            rows, found = held[side]
            return with_labels(rows, found.of(outcome.name, given_click=given_click))

        earlier = self._earlier.get(outcome.name) if own.validates_on_new else None
        valid = labelled("valid")
        everything = replace(
            self._fitter,
            train=train,
            valid=labelled("valid", False),
            warm=bool(earlier),
            unreached=find_unreached(self._data.schema, train.sample()),
        )
        clicked = None
        if outcome.after_click:
            clicked = replace(
                self._fitter, train=own.encode_clicked(folder / "clicks"), valid=valid
            )
        sample = (clicked or everything).train.sample(_TRAINING_SAMPLE_ROWS)
        start = earlier.levelled(sample) if earlier else None
        tower = self._fit(TowerFitter(everything, clicked, shared, start, outcome.name))

        def scored(rows: Rows) -> ScoredRows:
            return tower.model.tower_logits(rows), rows.outcomes

        recent = labelled("recent") if "recent" in held else valid
        calibration = calibrate(
            (tower.stand_in(valid), valid.outcomes),
            scored(recent if recent.outcomes.has_both_classes else valid),
            scored(sample),
            negative_rate=1.0,
            parent=earlier.calibration if earlier else None,
        )
        metrics = self._metrics(outcome, tower, calibration, held)
        return tower.model.weights, OutcomeResult(calibration=calibration, metrics=metrics)

    def _keep(self, outcome: Outcome, shared: Shared) -> tuple[TowerWeights, OutcomeResult]:
        """The shared embeddings have moved, so the tower learns its own earlier answers on them."""
        if not (earlier := self._earlier.get(outcome.name)):
            among = "clicked rows" if outcome.after_click else "rows"
            raise UserError(
                f"Too few {among} have {quoted(outcome.name)}, or lack it, to learn it from. "
                "Give more rows whose window has closed, or leave it out of `also`."
            )
        self._fitter.say(f"No new rows tell of {quoted(outcome.name)}, so it stays as it was.")
        rows = self._fitter.train.sample()
        fitter = replace(self._fitter, train=Shards.of(rows), warm=True)
        given_click = fitter if outcome.after_click else None
        towers = TowerFitter(fitter, given_click, shared, earlier.weights, outcome.name)
        result = OutcomeResult(calibration=earlier.calibration, metrics={})
        return towers.imitating(earlier.logits, rows).weights, result

    def build(self, recipe: Recipe, workspace: Path) -> WithTowers:
        data = self._data
        done = WithTowers(self._clicks.model)
        towers = []
        for at, outcome in enumerate(data.schema.outcomes):
            self._fitter.say(f"Training the outcome {quoted(outcome.name)}.")
            shared = Shared(self._clicks.model, self._calibration)
            own = OutcomeRows(outcome, data, recipe, self._retrain)
            if own.are_enough and (own.new.any() or outcome.name not in self._earlier):
                weights, result = self._learn(own, shared, created(workspace / f"outcome-{at}"))
                done.reserved[outcome.name] = own.reserved
                if own.seen_until is not None:
                    seen = data.division.lineage.outcomes_seen_until
                    seen[outcome.name] = max(own.seen_until, seen.get(outcome.name, -np.inf))
            else:
                weights, result = self._keep(outcome, shared)
            towers.append(weights)
            done.results[outcome.name] = result
        done.model = with_towers(done.model, towers)
        return done
