"""Adam for the embedding table, with an L2 penalty, from the gradient of each looked-up row."""

import numpy as np
import torch
from torch import Tensor

from model_store.common.compiled import FloatMatrix, IdMatrix, Int, Ints, kernel
from training.fit.adam import AdamState, adam_step

# Above this many rows, a step touches only the rows in its batch.
LAZY_ROWS = {"cpu": 200_000, "cuda": 20_000_000}


@kernel
def _sum_by_row(
    ids: IdMatrix, slot_weights: FloatMatrix, slot_fields: Ints, gradients: FloatMatrix, rows: Int
) -> FloatMatrix:
    """Torch's index_add_ spends most of its time between rows this short."""
    width = gradients.shape[1] // (slot_fields[-1] + 1)
    sums = np.zeros((rows, width), np.float32)
    for record in range(ids.shape[0]):
        for slot in range(ids.shape[1]):
            row = ids[record, slot]
            weight = slot_weights[record, slot]
            first = slot_fields[slot] * width
            for column in range(width):
                sums[row, column] += weight * gradients[record, first + column]
    return sums


def sum_by_row(
    ids: Tensor, slot_weights: Tensor, slot_fields: Tensor, gradients: Tensor, rows: int
) -> Tensor:
    """The table's gradient (rows, width) from that of the field vectors (B, F, width)."""
    if ids.is_cpu:
        arrays = (
            part.contiguous().numpy()
            for part in (ids, slot_weights, slot_fields, gradients.flatten(1))
        )
        return torch.from_numpy(_sum_by_row(*arrays, rows))  # type: ignore[call-arg, arg-type]
    by_slot = gradients.index_select(1, slot_fields) * slot_weights[..., None]
    return gradients.new_zeros(rows, gradients.shape[2]).index_add_(
        0, ids.flatten(), by_slot.flatten(0, 1)
    )


@kernel
def _distinct(ids: IdMatrix) -> tuple[Ints, IdMatrix]:
    """The distinct ids, and each id's place among them, without a sort."""
    size = 2
    while size < 2 * ids.size:
        size *= 2
    entries = np.full(size, -1, np.int32)
    distinct = np.empty(ids.size, np.int64)
    places = np.empty(ids.shape, np.int32)
    count = 0
    for record in range(ids.shape[0]):
        for slot in range(ids.shape[1]):
            row = ids[record, slot]
            entry = row * 2654435761 & (size - 1)
            while entries[entry] >= 0 and distinct[entries[entry]] != row:
                entry = (entry + 1) & (size - 1)
            if entries[entry] < 0:
                entries[entry] = count
                distinct[count] = row
                count += 1
            places[record, slot] = entries[entry]
    return distinct[:count], places


class TableOptimiser:
    def __init__(
        self, table: Tensor, slot_fields: Tensor, penalty: float, lazy: bool, warm: bool = False
    ) -> None:
        """With `warm`, rows keep what an earlier log taught them until this one uses them."""
        self.table = table
        self.slot_fields = slot_fields
        self.penalty = penalty
        self.lazy = lazy
        self.state = AdamState.of(table)
        self.last_steps = table.new_zeros(len(table) if lazy else 0)
        self.used = table.new_zeros(len(table) if warm and not lazy else 0)

    def gradient(
        self, ids: Tensor, slot_weights: Tensor, gradients: Tensor
    ) -> tuple[Tensor | None, Tensor]:
        """The rows to update (None for all), and their gradient."""
        if not self.lazy:
            if len(self.used):
                self.used.index_fill_(0, ids.flatten().long(), 1)
            return None, sum_by_row(ids, slot_weights, self.slot_fields, gradients, len(self.table))
        found = (
            _distinct(ids.contiguous().numpy())
            if ids.is_cpu
            else ids.long().unique(return_inverse=True)
        )
        rows, places = map(torch.as_tensor, found)
        return rows, sum_by_row(places, slot_weights, self.slot_fields, gradients, len(rows))

    def step(self, rows: Tensor | None, gradient: Tensor, rate: Tensor) -> None:
        if rows is not None:
            self._step_lazily(rows, gradient, rate)
        elif len(self.used):
            gradient.addcmul_(self.table, self.used[:, None], value=self.penalty)
            adam_step([self.table], [gradient], [self.state], rate, 0.0)
        else:
            adam_step([self.table], [gradient], [self.state], rate, self.penalty)

    def _step_lazily(self, rows: Tensor, gradient: Tensor, rate: Tensor) -> None:
        whole = self.table, self.state.mean, self.state.square
        weights, mean, square = (tensor.index_select(0, rows) for tensor in whole)
        # A row pays the penalty of every step since it was last touched.
        this_step = self.state.steps + 1
        gradient.addcmul_(weights, (this_step - self.last_steps[rows])[:, None], value=self.penalty)
        self.last_steps[rows] = this_step
        adam_step([weights], [gradient], [AdamState(mean, square, self.state.steps)], rate, 0.0)
        for tensor, part in zip(whole, (weights, mean, square), strict=True):
            tensor.index_copy_(0, rows, part)
