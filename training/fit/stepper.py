"""One gradient step."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn

from model_store.recipe import FitSettings
from training.common.machine import has_fast_bfloat16
from training.fit import distributed
from training.fit.adam import AdamState, adam_step
from training.fit.grda import GRDA
from training.fit.table_optimiser import LAZY_ROWS, TableOptimiser
from training.models.click_model import ClickModel

_MAX_GRADIENT_NORM = 10.0
_WARM_UP_STEPS = 3


def _clip(gradients: list[Tensor]) -> None:
    norm = nn.utils.get_total_norm(gradients)
    if norm.is_cuda or norm > _MAX_GRADIENT_NORM:  # A captured CUDA graph cannot branch.
        factor = (_MAX_GRADIENT_NORM / norm).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(factor)


class Stepper:
    def __init__(
        self,
        model: ClickModel,
        settings: FitSettings,
        id_dropout: nn.Module | None,
        grda: GRDA | None,
        warm: bool,
    ) -> None:
        self.model = model
        self.id_dropout = id_dropout
        self.grda = grda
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
        self.rate = torch.tensor(settings.learning_rate, device=device)
        others = set(grda.weights if grda else ())
        self.weights: list[Tensor] = [
            weight for weight in model.parameters() if weight not in others
        ]
        self.states = [AdamState.of(weight.detach()) for weight in self.weights]
        # A captured graph needs fixed shapes, and no values that Python changes between steps.
        capturable = device.type == "cuda" and not (lazy or grda) and distributed.world_size() == 1
        self._run = CapturedStep(self._step) if capturable else self._step

    def __call__(self, *batch: Tensor) -> None:
        self._run(*batch)

    def _step(
        self, ids: Tensor, slot_weights: Tensor, labels: Tensor, sample_weights: Tensor
    ) -> None:
        if self.id_dropout:
            ids, slot_weights = self.id_dropout(ids, slot_weights)
        vectors = self.model.embed(ids, slot_weights).requires_grad_()
        with torch.autocast(ids.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False):
            logits = self.model.network(vectors)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, sample_weights)
        alphas = self.grda.weights if self.grda else []
        of_vectors, *found = torch.autograd.grad(
            loss, [vectors, *self.weights, *alphas], materialize_grads=True
        )
        # Copies, since two gradients may share their memory and the next steps work in place.
        gradients = [each.clone(memory_format=torch.contiguous_format) for each in found]
        distributed.all_reduce_mean(gradients)
        # Processes exchange their batches' gradients, which are far smaller than the table's.
        of_vectors = of_vectors[
            ..., : self.model.table.shape[1]
        ].contiguous()  # The rest is frozen.
        batch = ids, slot_weights / distributed.world_size(), of_vectors
        rows, of_table = self.table.gradient(*map(distributed.all_gather_rows, batch))
        _clip([*gradients, of_table])
        count = len(self.weights)
        adam_step(self.weights, gradients[:count], self.states, self.rate, self.penalty)
        self.table.step(rows, of_table, self.rate)
        if self.grda:
            self.grda.step(gradients[count:])

    def state_dict(self) -> list[Tensor]:
        moments = chain(*self.states, self.table.state)
        return [self.rate, *moments, self.table.last_steps, self.table.used]

    def load_state_dict(self, saved: list[Tensor]) -> None:
        for tensor, value in zip(self.state_dict(), saved, strict=True):
            tensor.copy_(value)


class CapturedStep:
    """Replays a step as one CUDA graph; launching its kernels singly takes longer than they run."""

    def __init__(self, step: Callable[..., None]) -> None:
        self._step = step
        self._calls = 0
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
