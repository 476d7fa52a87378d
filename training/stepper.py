"""One gradient step, and the running average of the weights that the steps visit."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from model_store.recipe import FitSettings
from training import distributed
from training.data.rows import Rows
from training.machine import has_fast_bfloat16
from training.model import ClickModel
from training.models.grda import GRDA
from training.table_optimiser import LAZY_ROWS, TableOptimiser

_MAX_GRADIENT_NORM = 10.0
_STEPS_PER_AVERAGE = 4
_WARM_UP_STEPS = 3


class Stepper:
    def __init__(
        self,
        model: ClickModel,
        settings: FitSettings,
        forgetting: nn.Module | None,
        grda: GRDA | None,
    ) -> None:
        self.model, self.forgetting, self.grda = model, forgetting, grda
        device = model.table.device
        self.bfloat16 = (
            has_fast_bfloat16(device) if settings.bfloat16 is None else settings.bfloat16
        )
        lazy = len(model.table) > LAZY_ROWS if settings.lazy is None else settings.lazy
        self.table = TableOptimiser(
            model.table, model.slot_fields, settings.embedding_penalty or 0, lazy
        )
        self.rate = torch.tensor(settings.learning_rate, device=device)
        others = set(grda.weights if grda else ())
        self.weights = [weight for weight in model.parameters() if weight not in others]
        penalty, on_gpu = settings.network_penalty or 0, device.type == "cuda"
        self.adam = torch.optim.Adam(
            self.weights, self.rate, weight_decay=penalty, fused=True, capturable=on_gpu
        )
        # A captured graph needs fixed shapes, and no values that Python changes between steps.
        capturable = on_gpu and not (lazy or grda) and distributed.processes() == 1
        self._run = CapturedStep(self._step) if capturable else self._step

    def __call__(self, *batch: Tensor) -> None:
        self._run(*batch)

    def _step(self, ids: Tensor, weights: Tensor, labels: Tensor, row_weights: Tensor) -> None:
        if self.forgetting:
            ids, weights = self.forgetting(ids, weights)
        vectors = self.model.embed(ids, weights).requires_grad_()
        with torch.autocast(ids.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
            logits = self.model.network(vectors)
        self.adam.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels, row_weights).backward()
        assert vectors.grad is not None
        every = [*self.weights, *(self.grda.weights if self.grda else ())]
        gradients = [weight.grad for weight in every if weight.grad is not None]
        distributed.average(gradients)
        # Processes exchange their batches' gradients, which are far smaller than the table's.
        batch = map(
            distributed.concatenated, (ids, weights / distributed.processes(), vectors.grad)
        )
        rows, table_gradient = self.table.gradient(*batch)
        gradients.append(table_gradient)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if norm.is_cuda or norm > _MAX_GRADIENT_NORM:
            torch._foreach_mul_(gradients, (_MAX_GRADIENT_NORM / norm).clamp(max=1))
        self.adam.step()
        self.table.step(rows, table_gradient, self.rate)
        if self.grda:
            self.grda.step()

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self.adam.state_dict(), "table": self.table.state, "rate": self.rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.adam.load_state_dict(state["adam"])
        self.adam.param_groups[0]["lr"] = self.rate.copy_(state["rate"])
        for name, tensor in self.table.state.items():
            tensor.copy_(state["table"][name])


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

    A table that is updated lazily is not averaged, since that would touch every row.
    """

    def __init__(self, model: ClickModel, horizon: float, with_table: bool) -> None:
        with_table = with_table and horizon > 0
        self.model = copy.deepcopy(model, {} if with_table else {id(model.table): model.table})
        self._horizon = horizon
        self._averages, self._sources = (
            [weight.data for weight in each.parameters()] + [each.table] * with_table
            for each in (self.model, model)
        )

    def update(self, step: int) -> None:
        span = min(step / 5, self._horizon)
        stride = _STEPS_PER_AVERAGE if span > 2 * _STEPS_PER_AVERAGE else 1
        if step % stride == 0:
            torch._foreach_lerp_(self._averages, self._sources, stride / max(span, 1))

    def measured(self, rows: Rows) -> ClickModel:
        """The averaged model, ready to score."""
        self.model.measure_norms(rows)
        return self.model
