"""The training loop: shuffled batches, validation, early stopping and checkpoints."""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict
from torch import Tensor

from model_store.bundle.details import Architecture, CurvePoint, FitRecord
from model_store.common.errors import UserError
from model_store.recipe import FitSettings
from model_store.scoring.scorer import sigmoid
from training.common.allocators import keep_freed_memory
from training.common.metrics import auc, log_loss
from training.common.progress import Progress
from training.data.rows import Rows, Shards, without_counters
from training.fit import distributed
from training.fit.average import WeightAverage
from training.fit.checkpoint import Checkpoint
from training.fit.grda import GRDA
from training.fit.id_dropout import IdDropout, RowLayout
from training.fit.stepper import Stepper
from training.fit.unreached import Unreached
from training.models.click_model import ClickModel

_FEWEST_STEPS = 20
_ROWS_PER_VALIDATION = 250_000
_NORM_ROWS = 4096
_CLEAR_RISE = 0.01
_SURE_ROWS = 20_000


class FitProgress(FitRecord):
    """How a fit is going."""

    model_config = ConfigDict(allow_inf_nan=True)

    best_score: float = math.inf
    stale: int = 0
    done: bool = False

    def record(self, score: float, epoch: float, settings: FitSettings) -> bool:
        """Whether this is the best score so far. Too many without a clear gain end the fit."""
        gain = self.best_score - score
        self.stale = 0 if gain > settings.tolerance * abs(score) else self.stale + 1
        self.done = self.done or self.stale >= settings.patience
        if gain > 0:
            self.best_score, self.best_epoch = score, epoch
        return gain > 0


@dataclass
class Fitter:
    layout: RowLayout
    train: Shards
    valid: Rows
    settings: FitSettings
    device: torch.device
    progress: Progress
    seed: int
    checkpoints: Path | None = None
    # Whether the model is trained already. Rows that this fit never uses then stay as they are.
    warm: bool = False
    # The rows that the model will have learned in all, if more than `train` has.
    lineage_rows: int = 0
    unreached: list[Unreached] = field(default_factory=list)
    # In each epoch this share of the rows lose their counters, so that the model can do without.
    uncounted_share: float = 0.3
    deadline: float = math.inf
    histories: list[FitProgress] = field(default_factory=list)
    stages: Iterator[int] = field(default_factory=count)

    def say(self, message: str) -> None:
        self.progress.say(message)

    def varied(self, **settings: Any) -> "Fitter":
        return replace(self, settings=self.settings.model_copy(update=settings))

    @property
    def batch_size(self) -> int:
        rows = self.train.size
        scaled = min(max(2 ** round(math.log2(rows / 100)), min(256, rows // 8), 16), 4096)
        return max(min(self.settings.batch_size or scaled, rows), 2)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.train.size // self.batch_size)

    def new_seed(self) -> int:
        """Each stage has its own seed, so a resumed run need not replay the earlier ones."""
        seed = int(np.random.SeedSequence([self.seed, next(self.stages)]).generate_state(1)[0])
        torch.manual_seed(seed)
        return seed

    def build(self, architecture: Architecture) -> ClickModel:
        self.new_seed()
        layout = self.layout
        sample = self.train.sample().outcomes
        model = ClickModel(
            architecture, layout.schema, len(layout.counts), self.settings.embedding_std
        )
        rate = np.average(sample.labels, weights=sample.weights).clip(1e-6, 1 - 1e-6)
        torch.nn.init.constant_(model.network.bias, math.log(rate / (1 - rate)))
        return model.to(self.device)

    def _batches(self, seed: int, skip: int = 0) -> Iterator[list[Tensor]]:
        """Batches of one size without end; each process takes its share of each."""
        size = self.batch_size
        random = np.random.default_rng(seed)
        share = max(size // distributed.world_size(), 2)
        first = min(distributed.rank() * share, size - share)
        mean_weight = float(self.train.sample().sample_weights.mean()) or 1.0
        while True:
            for pool in self.train.pools(random):
                # A pool's last batch is filled up with its first rows.
                order = np.resize(random.permutation(pool.size), (-(-pool.size // size), size))
                skipped = min(skip, len(order))
                skip -= skipped
                order = order[skipped:, first : first + share]
                arrays = pool._replace(sample_weights=pool.sample_weights / mean_weight)
                if self.layout.schema.live and self.uncounted_share:
                    stopped = random.random(pool.size) < self.uncounted_share
                    arrays = without_counters(arrays, self.layout.schema, stopped)
                tensors = [torch.as_tensor(array, device=self.device) for array in arrays]
                for chosen in torch.as_tensor(order, device=self.device):
                    yield [tensor.index_select(0, chosen) for tensor in tensors]
                del pool, arrays, tensors  # Before the next pool is loaded

    def with_values_hidden(self, rows: Rows) -> Rows:
        self.new_seed()
        hide = IdDropout(self.layout, self.train.sample(), strength=1.0)
        ids, slot_weights = hide(torch.as_tensor(rows.ids), torch.as_tensor(rows.slot_weights))
        return rows._replace(ids=ids.numpy(), slot_weights=slot_weights.numpy())

    def _stepper(self, model: ClickModel, seed: int, grda: GRDA | None = None) -> Stepper:
        keep_freed_memory()
        settings = self.settings
        distributed.broadcast(model.state_dict().values())
        torch.manual_seed(seed + distributed.rank())
        id_dropout = None
        if settings.forgetting:
            id_dropout = IdDropout(self.layout, self.train.sample(), settings.forgetting)
            id_dropout.to(self.device)
        return Stepper(model, settings, id_dropout, grda, warm=self.warm)

    def _is_out_of_time(self) -> bool:
        return (
            self.deadline < math.inf and distributed.all_gather(time.monotonic() > self.deadline)[0]
        )

    def run(self, model: ClickModel, steps: int, title: str, grda: GRDA | None = None) -> None:
        """Take a fixed number of steps, with no validation."""
        seed = self.new_seed()
        stepper = self._stepper(model.train(), seed, grda)
        with self.progress.stage(title, steps):
            for batch in islice(self._batches(seed), steps):
                stepper(*batch)
                self.progress.advance()
                if self._is_out_of_time():
                    break

    def _validate(self, model: ClickModel, history: FitProgress, started: float) -> float:
        """The monitored figure, of which less is better."""
        logits = model.logits(self.valid)
        outcomes = self.valid.outcomes
        if not np.isfinite(logits).all():
            if not history.curve:
                raise UserError("Training diverged. Lower [fit] learning_rate.")
            return math.inf
        epoch = history.step / self.steps_per_epoch
        loss = log_loss(sigmoid(logits), outcomes)
        ranking = auc(logits, outcomes) or 0.5
        seconds = time.monotonic() - started
        history.curve.append(CurvePoint(epoch=epoch, seconds=seconds, logloss=loss, auc=ranking))
        self.progress.show(f"epoch {epoch:.2f}, validation log loss {loss:.4f}, AUC {ranking:.4f}")
        return distributed.all_gather(-ranking if self.settings.monitor == "auc" else loss)[0]

    @property
    def _steps_per_validation(self) -> int:
        """Large logs often peak inside their first epoch."""
        per_epoch = self.steps_per_epoch
        if per_epoch < _FEWEST_STEPS:
            return per_epoch * -(-_FEWEST_STEPS // per_epoch)
        return -(-per_epoch // min(-(-self.train.size // _ROWS_PER_VALIDATION), 10))

    def _has_overfitted(self, score: float, best: float) -> bool:
        """A warm fit starts near its best, so it does not come back from a clear rise."""
        is_sure = self.warm and self.valid.size >= _SURE_ROWS
        return is_sure and score - best > _CLEAR_RISE * abs(best)

    def fit(self, model: ClickModel, title: str, epochs: float | None = None) -> FitProgress:
        """Leave the best weights in `model`. With `epochs`, run exactly so long, unvalidated."""
        settings = self.settings
        per_epoch = self.steps_per_epoch
        seed = self.new_seed()
        started = time.monotonic()
        stepper = self._stepper(model, seed)
        average = WeightAverage(model, settings.averaging * per_epoch, stepper.table.lazy)
        best = copy.deepcopy(model)
        checkpoint = Checkpoint(
            self.checkpoints and self.checkpoints / f"checkpoint-{seed}",
            {"model": model, "average": average.model, "best": best, "stepper": stepper},
        )
        history = FitProgress(
            **checkpoint.restore() or {"title": title, "settings": settings.model_dump()}
        )
        if history.step:
            self.say(f"{title}: resuming at epoch {history.step / per_epoch:.2f}.")
        batches = self._batches(seed, history.step)
        norm_rows = self.train.sample(_NORM_ROWS)
        norm_rows = norm_rows.take(np.arange(max(norm_rows.size, 2)) % norm_rows.size)
        last_step = max(round((epochs or settings.epochs) * per_epoch), 1)
        with self.progress.stage(title, last_step, history.step):
            while not history.done:
                model.train()
                late = False
                for batch in islice(
                    batches, min(self._steps_per_validation, last_step - history.step)
                ):
                    stepper(*batch)
                    history.step += 1
                    average.update(history.step)
                    self.progress.advance()
                    if late := self._is_out_of_time():
                        break
                history.done = late or history.step >= last_step
                if not epochs or history.done:
                    judged = average.measured(norm_rows)
                    for cycle in self.unreached:
                        cycle.fill(judged.table)
                    score = 0.0 if epochs else self._validate(judged, history, started)
                    if history.record(score, history.step / per_epoch, settings):
                        best.load_state_dict(judged.state_dict())
                    else:
                        stepper.rate.mul_(settings.rate_cut)
                        history.done |= self._has_overfitted(score, history.best_score)
                if not history.done:
                    checkpoint.save_if_due(history.model_dump())
        model.load_state_dict(best.state_dict())
        self.histories.append(history)
        return history
