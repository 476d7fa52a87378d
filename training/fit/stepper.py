"""One gradient step, and the running average of the weights that the steps visit."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from model_store.recipe import FitSettings
from training.common.machine import has_fast_bfloat16
from training.data.rows import Rows
from training.fit import distributed
from training.fit.adam import adam_step
from training.fit.grda import GRDA
from training.fit.table_optimiser import LAZY_ROWS, TableOptimiser
from training.models.click_model import ClickModel

_MAX_GRADIENT_NORM = 10.0
_STEPS_PER_AVERAGE = 4
_WARM_UP_STEPS = 3
_AVERAGED_LAZY_ROWS = 200_000


class Stepper:
    def __init__(
        self,
        model: ClickModel,
        settings: FitSettings,
        forgetting: nn.Module | None,
        grda: GRDA | None,
        warm: bool,
    ) -> None:
        self.model, self.forgetting, self.grda = model, forgetting, grda
        device = model.table.device
        self.bfloat16 = (
            has_fast_bfloat16(device) if settings.bfloat16 is None else settings.bfloat16
        )
        # A GPU updates a far larger table in full for less than finding the batch's rows costs.
        lazy = len(model.table) > LAZY_ROWS[device.type] if settings.lazy is None else settings.lazy
        self.table = TableOptimiser(
            model.table, model.slot_fields, settings.embedding_penalty or 0, lazy, warm
        )
        self.penalty = settings.network_penalty or 0
        self.rate, self.steps = torch.tensor([settings.learning_rate, 0], device=device)
        others = set(grda.weights if grda else ())
        self.weights: list[Tensor] = [
            weight for weight in model.parameters() if weight not in others
        ]
        self.means, self.squares = (list(map(torch.zeros_like, self.weights)) for _ in range(2))
        # A captured graph needs fixed shapes, and no values that Python changes between steps.
        capturable = device.type == "cuda" and not (lazy or grda) and distributed.processes() == 1
        self._run = CapturedStep(self._step) if capturable else self._step

    def __call__(self, *batch: Tensor) -> None:
        self._run(*batch)

    def _step(self, ids: Tensor, weights: Tensor, labels: Tensor, row_weights: Tensor) -> None:
        if self.forgetting:
            ids, weights = self.forgetting(ids, weights)
        vectors = self.model.embed(ids, weights).requires_grad_()
        with torch.autocast(ids.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
            logits = self.model.network(vectors)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, row_weights)
        alphas = self.grda.weights if self.grda else []
        found = torch.autograd.grad(loss, [vectors, *self.weights, *alphas], materialize_grads=True)
        # Copies, since two gradients may share their memory and the next steps work in place.
        by_vector, gradients = (
            found[0],
            [g.clone(memory_format=torch.contiguous_format) for g in found[1:]],
        )
        distributed.average(gradients)
        # Processes exchange their batches' gradients, which are far smaller than the table's.
        batch = ids, weights / distributed.processes(), by_vector
        rows, of_table = self.table.gradient(*map(distributed.concatenated, batch))
        norm = torch.stack(torch._foreach_norm([*gradients, of_table])).norm()
        if norm.is_cuda or norm > _MAX_GRADIENT_NORM:
            torch._foreach_mul_([*gradients, of_table], (_MAX_GRADIENT_NORM / norm).clamp(max=1))
        self.steps += 1
        count = len(self.weights)
        with torch.no_grad():
            adam_step(
                self.weights,
                gradients[:count],
                self.means,
                self.squares,
                self.steps,
                self.rate,
                self.penalty,
            )
        self.table.step(rows, of_table, self.steps, self.rate)
        if self.grda:
            self.grda.step(gradients[count:])

    def state_dict(self) -> list[Tensor]:
        table = self.table
        return [
            self.rate,
            self.steps,
            *self.means,
            *self.squares,
            table.means,
            table.squares,
            table.last_steps,
            table.used,
        ]

    def load_state_dict(self, saved: list[Tensor]) -> None:
        for tensor, value in zip(self.state_dict(), saved, strict=True):
            tensor.copy_(value)


class CapturedStep:
    """Replays a step as one CUDA graph; launching its kernels singly takes longer than they run."""

    def __init__(self, step: Callable[..., None]) -> None:
        self._step, self._calls = step, 0
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []

    def __call__(self, *batch: Tensor) -> None:
        self._calls += 1
        if self._calls <= _WARM_UP_STEPS:  # On a side stream, as capture requires.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step(*batch)
            torch.cuda.current_stream().wait_stream(stream)
            return
        if not self._inputs:
            self._inputs = [tensor.clone() for tensor in batch]
            with torch.cuda.graph(self._graph):
                self._step(*self._inputs)
        for buffer, tensor in zip(self._inputs, batch, strict=True):
            buffer.copy_(tensor)
        self._graph.replay()


class Average:
    """An exponential moving average over about the last fifth of the steps, up to `horizon`.

    Of a table that is updated lazily, only the commonest rows are averaged, to bound a step's cost.
    """

    def __init__(self, model: ClickModel, horizon: float, lazy: bool) -> None:
        self.model, self._source, self._horizon = copy.deepcopy(model), model, horizon
        self._rows = _AVERAGED_LAZY_ROWS if lazy else len(model.table)
        self._averages, self._sources = (
            [weight.data for weight in each.parameters()] + [each.table[: self._rows]]
            for each in (self.model, model)
        )

    def update(self, step: int) -> None:
        span = min(step / 5, self._horizon)
        stride = _STEPS_PER_AVERAGE if span > 2 * _STEPS_PER_AVERAGE else 1
        if step % stride == 0:
            torch._foreach_lerp_(self._averages, self._sources, stride / max(span, 1))

    def measured(self, rows: Rows) -> ClickModel:
        """The averaged model, ready to score."""
        self.model.table[self._rows :] = self._source.table[self._rows :]
        self.model.measure_norms(rows)
        return self.model
