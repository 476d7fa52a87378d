"""Fitting one tower on a finished click model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from model_store.common.compiled import Doubles
from model_store.recipe import Recipe
from training.common.metrics import logit
from training.data.rows import Rows, Shards, join_rows
from training.fit.loop import Fitter
from training.fit.strategies.adaptation import candidate_fitters, quick_teacher
from training.fit.strategies.distillation import distil
from training.models.architecture import architecture_for
from training.models.layers.tower import OWN_WIDTH, Tower
from training.models.outcome_model import OutcomeModel, Shared, TowerWeights, joint_logits

# As a tower gives them: for an outcome that follows a click, those of pCVR
Logits = Callable[[Rows], Doubles]
_MIXED_PER_ROW = 2


class FittedTower(NamedTuple):
    model: OutcomeModel
    # What is most like it, of those that have not learned the validation rows
    stand_in: Logits


class _AsTeacher(NamedTuple):
    shared: Shared
    of_tower: Logits
    after_click: bool

    def logits(self, rows: Rows) -> Doubles:
        logits = self.of_tower(rows)
        if not self.after_click:
            return logits
        model, calibration = self.shared.model, self.shared.calibration
        clicks = model.logits(rows) * calibration.scale + calibration.shift
        return joint_logits(torch.as_tensor(clicks), torch.as_tensor(logits)).numpy()


@dataclass
class TowerFitter:
    # With all impressions and, for an outcome that follows a click, with only the clicked ones
    fitter: Fitter
    given_click: Fitter | None
    shared: Shared
    start: TowerWeights | None
    title: str

    def _with_penalties(self, small: bool) -> list[Fitter]:
        """Those of a deep model, since a tower has batch norm too."""
        deep = architecture_for(Recipe(model="dcn"), len(self.fitter.layout.schema.fields))
        return list(candidate_fitters(deep, self.fitter, small).values())

    def _model(self, shared: Shared) -> OutcomeModel:
        schema, weights = self.fitter.layout.schema, self.start
        if not weights:
            self.fitter.new_seed()
            table = torch.empty(len(shared.model.table), OWN_WIDTH)
            tower = Tower(len(schema.fields), shared.model.architecture.width)
            rate = (self.given_click or self.fitter).train.sample().outcomes.click_rate
            torch.nn.init.constant_(tower.bias, logit(rate))
            weights = TowerWeights(tower, table.normal_(0, self.fitter.settings.embedding_std))
        return OutcomeModel(shared, schema, weights, after_click=self.given_click is not None)

    def imitating(self, teacher: Logits, rows: Rows) -> OutcomeModel:
        student = self._model(self.shared)
        joint = _AsTeacher(self.shared, teacher, self.given_click is not None)
        distil(joint, student, rows, self._with_penalties(small=True)[0], _MIXED_PER_ROW)
        return student

    def taught(self, own_validation: bool) -> FittedTower:
        fitter = self.fitter
        teacher, stand_in = quick_teacher(self.given_click or fitter, own_validation)
        rows = join_rows([*fitter.train, fitter.valid] if own_validation else fitter.train)
        return FittedTower(self.imitating(teacher.logits, rows), stand_in.logits)

    def plain(self, validated: Shared, small: bool) -> FittedTower:
        """`validated` is the click model before it learned the validation rows, if it has."""
        tried = []
        for fitter in self._with_penalties(small):
            model = self._model(validated)
            tried.append((fitter.fit(model, self.title), fitter, model))
        history, fitter, twin = min(tried, key=lambda each: each[0].best_score)
        if validated is self.shared:
            return FittedTower(twin, twin.tower_logits)
        model = self._model(self.shared)
        again = replace(
            fitter.varied(batch_size=fitter.batch_size),
            train=fitter.train + Shards.of(fitter.valid),
        )
        again.fit(model, f"{self.title}, with the validation rows", history.best_epoch)
        return FittedTower(model, twin.tower_logits)
